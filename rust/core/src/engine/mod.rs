//! A batch and a backend: continuous batching, chunked prefill and prefix reuse.

mod admission;
mod backend;
mod cache;
mod config;
mod model;
mod pass;
mod progress;
mod prompt;
mod queue;
mod schedule;
mod score;
mod snapshot;

pub use backend::{Backend, Capabilities, Feed};
pub use cache::KvCache;
pub use config::{Config, CostSource, Profile, SingleCall};
pub use model::{Clock, Runtime};
pub use pass::Engine;
pub use progress::{Chunk, Progress, Stats};
pub use prompt::PromptScoring;
pub use queue::{CallOptions, Queue, RequestHandle};
pub use score::Scoring;
pub use snapshot::{EngineSnapshot, Learning};
