#![doc = include_str!("../README.md")]
//!
//! ## Stability
//!
//! The items in this documentation follow Cargo's versioning rules. Items that are hidden from it serve the
//! Python package, and may change in any release.

#![forbid(unsafe_code)]
#![warn(missing_docs)]

pub mod batch;
#[doc(hidden)]
pub mod device;
#[doc(hidden)]
pub mod engine;
mod error;
pub mod grammar;
mod kernels;
pub mod limits;
#[doc(hidden)]
pub mod math;
mod model;
pub mod request;
mod salt;
pub mod sampling;
#[doc(hidden)]
pub mod scoring;
#[doc(hidden)]
pub mod shared;
pub mod speculation;
mod storage;
pub mod text;
pub mod tools;
mod value;

#[doc(inline)]
pub use device::AnyRow;
pub use error::{Error, Result};
#[doc(hidden)]
pub use kernels::SimdLevel;
pub use kernels::{Format, Mask, Row};
pub use model::{EncodeText, Encoding, ModelInfo, TokenTable, Tokenizer};
pub use salt::Salt;
#[doc(hidden)]
pub use storage::write_atomically;
pub use value::Value;
