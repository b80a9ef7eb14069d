//! Guessing the next tokens, and choosing how many of the guesses are worth verifying.

mod drafter;
mod mixer;
mod ngrams;
mod ouroboros;
mod payoff;
mod pool;
mod recycled;
mod request;
mod sizing;
mod successors;

pub use drafter::Drafter;
pub use mixer::Source;
pub use ouroboros::{JacobiWindow, Lengthened};
pub use payoff::Payoff;
pub use pool::{CandidatePool, Occupancy};
pub use request::{Guess, Request};
pub use sizing::{CostModel, WIDTHS};
