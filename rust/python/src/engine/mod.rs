//! The core's engine on a Python backend, for any number of threads. All is private to the package.

pub mod handle;
pub mod lock;
pub mod model;
pub mod runner;
pub mod scoring;
