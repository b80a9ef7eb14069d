//! Picking one of the survivors, and the ways to do that with less work.

pub mod adaptive;
pub mod deferred;
pub mod head;
pub mod lowering;
pub mod near_best;
pub mod opening;
pub mod race;
pub mod summary;
