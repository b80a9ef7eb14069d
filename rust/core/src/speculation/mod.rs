//! Guessing the next tokens, choosing how many of the guesses are worth a pass, and verifying them.

#[doc(hidden)]
pub mod budget;
mod config;
mod draft;
#[doc(hidden)]
pub mod drafter;
pub(crate) mod guides;
mod logits;
mod parts;
#[doc(hidden)]
pub mod pool;
#[doc(hidden)]
pub mod salted;
pub(crate) mod speculator;
#[doc(hidden)]
pub mod tree;
pub(crate) mod tuning;
pub mod verify;

#[doc(hidden)]
pub use config::Timings;
pub use config::{Mode, Speculation};
pub use draft::{Draft, Source};
#[doc(inline)]
pub use drafter::Drafter;
pub use logits::Logits;
#[doc(hidden)]
pub use parts::Parts;
#[doc(inline)]
pub use salted::Salted;
#[doc(inline)]
pub use tree::{ROOT, Tree};
