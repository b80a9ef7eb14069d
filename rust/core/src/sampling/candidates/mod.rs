//! The tokens that are still in the running, from the caller's input on.

pub mod input;
pub mod survivors;
