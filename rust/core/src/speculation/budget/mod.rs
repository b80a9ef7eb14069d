//! Sizing drafts by time. Times are inputs here, and are never read.

mod costs;
mod draft_model;
mod share;
mod source;
mod table;
mod worth;

pub use costs::CostModel;
pub use draft_model::DraftModelStats;
pub use share::{Budget, Sizing};
pub use source::Costs;
pub use table::CostTable;
pub use worth::token_worths;
