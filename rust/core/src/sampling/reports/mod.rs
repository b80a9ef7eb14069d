//! What a sampler can say about a row beside its token.

pub mod distribution;
pub mod explain;
mod lazy_softmax;
pub mod logprobs;
pub mod raw;
pub mod residual;
mod spare;
