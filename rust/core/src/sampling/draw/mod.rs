//! Picking one of the survivors, and the ways to do that with less work.

pub mod adaptive;
pub mod deferred;
pub mod early;
mod lowering;
pub mod race;
pub mod shortlist;
