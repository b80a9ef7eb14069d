//! Drafts, and the stores that they come from.

pub mod config;
pub mod draft;
pub mod drafter;
pub mod pool;
