//! The sampler, its settings and its reports.

pub mod batch;
pub mod distribution;
pub mod reports;
pub mod sampler;
pub mod settings;
pub mod verify;
pub mod watermark;
