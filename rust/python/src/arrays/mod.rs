//! The host's arrays, read in place.

pub mod array;
mod device;
mod dlpack;
mod element;
mod queries;
pub mod rows;
