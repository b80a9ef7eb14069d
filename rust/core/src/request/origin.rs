//! What a request keeps of its making, so that it can be exported.

use std::sync::Arc;

use super::spec::RequestOptions;
use crate::grammar::GrammarSpec;
use crate::sampling::Settings;
use crate::text::Detokenizer;

/// What a request was built from, as far as the request itself does not hold that.
pub struct Origin {
    pub(super) shared_options: Arc<RequestOptions>,
    pub(super) settings: Settings,
    /// The prompt, if healing may have changed it.
    pub(super) whole_prompt: Option<Vec<u32>>,
    pub(super) reasoning: bool,
    pub(super) generation_prompt: Option<String>,
    /// Those that came among the host's constraints.
    pub(super) grammars: Vec<GrammarSpec>,
    /// How many other constraints it has, and how many processors.
    pub(super) callbacks: [usize; 2],
    pub(super) vocab_size: usize,
    pub(super) eos_tokens: Vec<u32>,
    pub(super) detokenizer: Option<Detokenizer>,
}
