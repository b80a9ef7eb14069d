//! All the work between two forward passes, for many requests. It never calls the model.

mod constraint;
mod healing;
mod host;
mod lazy_constraint;
mod options;
mod output_buffer;
mod request;
mod rows;
mod step;
mod stepping;
mod trigger;

pub use constraint::{Constraint, MaskBuffer};
pub(crate) use healing::Healing;
pub use host::{Batch, StepLimits};
pub use lazy_constraint::LazyConstraint;
pub(crate) use options::Options;
pub use request::Request;
pub use rows::Processor;
pub use step::{Entry, FinishReason, Output, Run, Step};
pub(crate) use step::{ScheduledRequest, accepted_nodes};
pub(crate) use stepping::Requests;
pub use trigger::Trigger;
