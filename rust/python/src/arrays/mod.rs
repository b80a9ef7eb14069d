//! The host's arrays, read in place.

pub mod array;
pub mod dlpack;
pub mod rows;
