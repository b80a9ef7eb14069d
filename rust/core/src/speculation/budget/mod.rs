//! Sizing drafts by time.

pub mod costs;
pub mod draft_model;
