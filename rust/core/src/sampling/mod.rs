//! From a row of logits to a token: settings, the stages, the noise and the sampler.

mod candidates;
mod draw;
mod history;
mod pipeline;
mod plan;
mod reports;
mod sampler;
mod settings;
mod stages;
mod workers;

pub use candidates::input::Input;
pub use candidates::survivors::with_simd_level;
pub use draw::noise;
pub use history::breakers::{Breakers, Encode, Vocabulary};
pub use plan::Chain;
pub use reports::distribution::Distribution;
pub(crate) use reports::distribution::check_uniform;
pub use reports::explain::{Explanation, StageReport};
pub(crate) use reports::logprobs::log_softmax;
pub use reports::logprobs::{LogprobMode, LogprobRequest, Logprobs, logprobs, top_tokens};
pub use sampler::Sampler;
pub use settings::{Breaker, PromptScope, Settings, Stage};
pub use workers::{Drawn, OnError, Workers};
