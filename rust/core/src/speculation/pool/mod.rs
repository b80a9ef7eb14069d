//! The candidate pool, and the parts of Ouroboros that fill it and draft from it.

mod extended;
mod jacobi;
mod store;

pub(crate) use extended::ExtendedDraft;
pub(crate) use jacobi::JacobiWindow;
pub use store::{CandidatePool, Occupancy};
