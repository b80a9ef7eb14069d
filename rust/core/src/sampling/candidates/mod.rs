//! The tokens that are still in the running, from the caller's input on.

pub mod buffers;
pub mod input;
pub mod nucleus;
pub mod selection;
pub mod survivors;
