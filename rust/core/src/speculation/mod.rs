//! Guessing the next tokens, and choosing how many of the guesses are worth verifying.

mod budget;
mod drafter;
mod pool;
pub mod tree;
pub mod verify;

pub use budget::costs::{CostModel, WIDTHS};
pub use budget::draft_model::Payoff;
pub use drafter::Drafter;
pub use drafter::calibrator::Source;
pub use drafter::request::{Guess, Request};
pub use pool::extended::Lengthened;
pub use pool::jacobi::JacobiWindow;
pub use pool::{CandidatePool, Occupancy};

use crate::Result;

/// A model's best token after a node, or after the text for -1. It is asked only where it is needed.
pub trait Best: FnMut(i32) -> Result<u32> {}
impl<F: FnMut(i32) -> Result<u32>> Best for F {}
