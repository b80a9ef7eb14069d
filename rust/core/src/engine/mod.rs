//! A batch and a backend: continuous batching, chunked prefill and prefix reuse.

mod admission;
mod backend;
mod cache;
mod learnt;
mod model;
mod pass;
mod progress;
mod prompt;
mod queue;
mod schedule;
mod score;

pub use backend::{Abilities, Backend, Feed};
pub use cache::KvCache;
pub use learnt::Learnt;
pub use model::{Clock, Runtime};
pub use pass::{Config, Engine};
pub use progress::{Chunk, Progress, Stats};
pub use prompt::PromptScoring;
pub use queue::{CallOptions, Queue, RequestHandle};
pub use score::Scoring;
