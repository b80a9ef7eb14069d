//! All the work between two forward passes, for many requests. It never calls the model.

mod constraint;
mod healing;
mod late_start;
mod options;
mod request;
mod requests;
mod rows;
mod step;
mod transcript;
mod trigger;

pub use constraint::{Constraint, MaskBuffer};
pub use healing::Healing;
pub use late_start::LateStart;
pub use options::Options;
pub use request::Request;
pub use requests::Batch;
pub use rows::Processor;
pub use step::{Ask, Entry, FinishReason, Output, Run, Step, accepted_nodes};
pub use trigger::Trigger;
