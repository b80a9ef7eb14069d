//! The policy: which source drafts for each text of a step, and what is learnt from the outcome.

mod chains;
mod ouroboros;
mod policy;
mod recycling;
mod sources;
mod text;

pub use chains::{DraftModel, Seat};
pub use policy::{DraftModelConfig, Speculator};
pub use recycling::Recycling;
pub(crate) use text::{Drafting, Text};
