//! Picking one of the survivors, and the ways to do that with less work.

pub mod adaptive;
pub mod early;
pub mod noise;
pub mod race;
pub mod shortlist;
