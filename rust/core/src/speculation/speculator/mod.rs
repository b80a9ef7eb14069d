//! The policy: which source drafts for each text of a step, and what is learnt from the outcome.

mod chains;
mod ouroboros;
mod policy;
mod recycling;
mod text;

pub use chains::{DraftModel, DraftModelRecord, DraftModelSpeculator, Seat};
pub use ouroboros::Ouroboros;
pub(crate) use policy::Outcome;
pub use policy::Speculator;
pub use recycling::Recycling;
pub(crate) use text::{Drafting, Text};
