//! All the work between two forward passes, for many requests. It never calls the model.

mod constraint;
mod request;
mod requests;
mod step;

pub use constraint::{Constraint, MaskBuffer};
pub use request::{Options, Request};
pub use requests::Batch;
pub use step::{Ask, Entry, FinishReason, Output, Step, accepted_nodes};
