//! Guessing the next tokens, choosing how many of the guesses are worth a pass, and verifying them.

pub mod budget;
mod config;
mod draft;
pub mod drafter;
mod logits;
mod parts;
pub mod pool;
pub mod salted;
pub(crate) mod speculator;
pub mod tree;
pub mod tuning;
pub mod verify;

pub use config::{Mode, Speculation, Timings};
pub use draft::{Draft, Source};
pub use logits::Logits;
pub use parts::Parts;
