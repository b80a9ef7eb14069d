//! From a row of logits to a token: settings, the stages, the noise and the sampler.

mod batch;
mod breakers;
mod chain;
mod counts;
mod distribution;
mod draw;
mod evaluate;
mod explain;
mod feedback;
mod history;
mod input;
mod logprobs;
mod matches;
pub mod noise;
mod nucleus;
mod sampler;
mod settings;
mod shortlist;
mod stages;
mod survivors;
mod trial;

pub use batch::{Drawn, OnError, Workers};
pub use breakers::{Breakers, Encode, Vocabulary};
pub use chain::Chain;
pub use distribution::Distribution;
pub(crate) use distribution::check_uniform;
pub use explain::{Explanation, StageReport};
pub use input::Input;
pub(crate) use logprobs::log_softmax;
pub use logprobs::{LogprobMode, LogprobRequest, Logprobs, logprobs, top_tokens};
pub use sampler::Sampler;
pub use settings::{Breaker, PromptScope, Settings, Stage};
pub use survivors::with_simd_level;
