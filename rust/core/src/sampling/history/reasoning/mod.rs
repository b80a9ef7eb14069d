//! The reasoning budget: where a text stands in its reasoning block, and what it must say next.

mod state;
mod tags;

pub use state::Reasoning;
pub use tags::ReasoningTags;
