//! A request as plain data.

use crate::grammar::GrammarSpec;
use crate::sampling::{LogprobRequest, Settings};
use crate::speculation::verify::Rule;
use crate::tools::Tools;
use crate::value::Value;

#[derive(Clone, Debug, PartialEq)]
pub enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
    /// Messages, which the host must turn into tokens with the model's chat template.
    Chat(Vec<Value>),
}

/// What the requests of one call have in common.
#[derive(Clone, Debug, Default)]
pub struct RequestOptions {
    pub stop: Vec<String>,
    pub banned_strings: Vec<String>,
    pub banned_strings_ignore_case: bool,
    /// Drops the prompt's last token, and lets the model spell it again.
    pub heal_prompt: bool,
    pub logprobs: Option<LogprobRequest>,
    /// The answer must fit them all.
    pub grammars: Vec<GrammarSpec>,
    pub tools: Option<Tools>,
    /// Whether the output may open with a thinking block, or go on with one that the prompt opened.
    /// Grammars, stop strings and tools then wait for the answer.
    pub reasoning: bool,
    /// The end of a chat's prompt that the template added for the model's turn. Only that can open a
    /// thinking block. With none, it is all that follows the prompt's last special token.
    pub generation_prompt: Option<String>,
    /// Arguments for the chat template, as an object.
    pub template: Option<Value>,
    pub cache_salt: Option<Vec<u8>>,
    pub rule: Rule,
    /// A fixed number of draft nodes, in place of a share of the step's budget.
    pub width: Option<usize>,
}

#[derive(Clone, Debug)]
pub struct RequestSpec {
    pub prompt: Prompt,
    pub settings: Settings,
    /// With none, the OS gives one.
    pub seed: Option<u64>,
    pub max_tokens: usize,
    pub options: RequestOptions,
}

impl RequestSpec {
    pub const DEFAULT_MAX_TOKENS: usize = 256;

    pub fn new(prompt: Prompt) -> Self {
        let (settings, seed, options) = Default::default();
        Self { prompt, settings, seed, max_tokens: Self::DEFAULT_MAX_TOKENS, options }
    }
}
