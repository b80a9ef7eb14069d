//! The tokens that are still in the running, from the caller's input on.

mod bracket;
pub mod buffers;
pub mod input;
pub mod nucleus;
pub mod selection;
mod sums;
pub mod survivors;
