//! From a row of logits to a token.
//!
//! [`Settings`] become a [`Plan`]. For each row, a [`Sampler`] runs that plan's stages over the
//! candidates, with its history, and draws one.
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

mod candidates;
mod draw;
mod fields;
mod forced;
mod history;
#[doc(hidden)]
pub mod noise;
mod order;
mod pipeline;
mod plan;
mod reports;
mod sampler;
mod settings;
mod stages;
mod summarized;
mod target;
mod watermark;
mod workers;
mod workspace;

pub use candidates::input::Input;
pub use fields::{Breaker, Phrase, PromptScope};
#[doc(hidden)]
pub use fields::{FieldInfo, FieldKind};
pub use history::breakers::{BreakerTables, Breakers, Encode};
pub use history::reasoning::ReasoningTags;
pub use order::Stage;
pub use plan::Plan;
pub use reports::distribution::Distribution;
pub use reports::explain::{Explanation, StageReport};
pub use reports::logprobs::{LogprobMode, LogprobRequest, Logprobs};
pub(crate) use reports::raw::{check_temperature, each_row, log_softmax};
pub use reports::raw::{logprobs, raw_logprobs, top_tokens};
pub(crate) use reports::residual::{Residual, check_uniform};
pub(crate) use sampler::Pending;
pub use sampler::{Drawn, Sampler};
pub use settings::Settings;
pub(crate) use target::{Precision, Target};
pub use watermark::detect::Detection;
pub use watermark::key::Watermark;
pub use workers::{OnError, Workers};

#[doc(hidden)]
pub use crate::kernels::with_simd_level;
