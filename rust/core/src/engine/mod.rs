//! A batch and a backend: continuous batching, chunked prefill and prefix reuse.

mod backend;
mod cache;
mod learnt;
mod model;
mod pass;
mod prompt;
mod schedule;
mod score;
mod ticket;

pub use backend::{Abilities, Backend, Feed};
pub use cache::KvCache;
pub use learnt::Learnt;
pub use model::{Clock, Runtime};
pub use pass::{Config, Engine};
pub use prompt::PromptScoring;
pub use score::Scoring;
pub use ticket::{Chunk, Progress, Stats, Ticket};
