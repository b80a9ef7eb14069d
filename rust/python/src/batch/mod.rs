//! Requests, and the batch that a host steps itself.

pub mod callbacks;
pub mod handle;
pub mod host;
pub mod logits;
pub mod request;
pub mod step;
