//! All the work between two forward passes, for many requests. It never calls the model.

mod constraint;
mod healing;
mod host;
mod options;
mod output_buffer;
mod request;
mod rows;
mod sections;
mod step;
mod stepping;

pub(crate) use constraint::{AllOf, packed};
pub use constraint::{Constraint, MaskBuffer};
pub(crate) use healing::Healing;
pub use host::{Batch, StepLimits};
pub(crate) use options::Options;
pub use request::Request;
pub use rows::Processor;
pub(crate) use sections::{Answer, Sections};
pub(crate) use step::ScheduledRequest;
pub use step::{Counts, Entry, FinishReason, Output, Run, Step};
pub(crate) use stepping::Requests;
