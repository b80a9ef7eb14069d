//! Everything between a language model's logits and its next tokens.
//!
//! ```
//! use tokendraw_core::sampling::{Plan, Sampler, Settings};
//!
//! let plan = Plan::new(Settings { temperature: 0.8, top_k: 2, ..Settings::default() })?;
//! let mut sampler = Sampler::new(plan, 42, &[], None)?;
//! let token = sampler.sample(&[0.5, 3.0, 2.5, -1.0][..])?;
//! assert!(token == 1 || token == 2);
//! # Ok::<(), tokendraw_core::Error>(())
//! ```

#![forbid(unsafe_code)]

pub mod batch;
pub mod device;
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
pub mod scoring;
pub mod shared;
pub mod speculation;
mod storage;
pub mod text;
pub mod tools;
mod value;

pub use device::AnyRow;
pub use error::{Error, Result};
pub use kernels::{Format, Mask, Row, SimdLevel};
pub use model::{EncodeText, Encoding, ModelInfo, TokenTable, Tokenizer};
pub use salt::Salt;
pub use storage::write_atomically;
pub use value::Value;
