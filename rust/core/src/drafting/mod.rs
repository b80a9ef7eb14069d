//! Guessing the next tokens, and choosing how many of the guesses are worth verifying.

mod drafter;
mod jacobi;
mod lengthened;
mod mixer;
mod ngrams;
mod payoff;
mod pool;
mod recycled;
mod request;
mod sizing;
mod successors;

pub use drafter::Drafter;
pub use jacobi::JacobiWindow;
pub use lengthened::Lengthened;
pub use mixer::Source;
pub use payoff::Payoff;
pub use pool::{CandidatePool, Occupancy};
pub use request::{Guess, Request};
pub use sizing::{CostModel, WIDTHS};

use crate::Result;

/// A model's best token after a node, or after the text for -1. It is asked only where it is needed.
pub trait Best: FnMut(i32) -> Result<u32> {}
impl<F: FnMut(i32) -> Result<u32>> Best for F {}
