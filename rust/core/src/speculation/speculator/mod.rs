//! The policy: which source drafts for each text of a step, and what is learnt from the outcome.

mod chains;
mod ouroboros;
mod policy;
mod recycling;
mod sequence;
mod sources;

pub use chains::{DraftModel, DraftSlot};
pub use policy::{DraftModelConfig, Speculator};
pub use recycling::Recycling;
pub(crate) use sequence::{Drafting, SequenceState};
