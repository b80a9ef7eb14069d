//! A request as plain data.

use crate::grammar::GrammarSpec;
use crate::sampling::{LogprobRequest, Phrase, Settings, Watermark};
use crate::speculation::verify::Rule;
use crate::tools::Tools;
use crate::value::Value;

/// What the model is to continue.
#[derive(Clone, Debug, PartialEq)]
pub enum Prompt {
    /// A text, which the model's tokenizer encodes with [`Encoding::Prompt`](crate::Encoding::Prompt).
    Text(String),
    /// Token ids, used as they are.
    Tokens(Vec<u32>),
    /// Messages, which the host must turn into tokens with the model's chat template.
    Chat(Vec<Value>),
}

/// What a request asks for, beside its prompt and its sampling settings.
#[derive(Clone, Debug, Default)]
pub struct RequestOptions {
    /// Strings that end the output. The one that does is left out of the text.
    pub stop: Vec<String>,
    /// Strings that may not appear. The output goes back to where one began, and takes another token.
    pub banned_strings: Vec<String>,
    /// Whether banned strings match in either case.
    pub banned_strings_ignore_case: bool,
    /// Drops the prompt's last token, and lets the model spell it again.
    pub heal_prompt: bool,
    /// The report to give with each token, if any.
    pub logprobs: Option<LogprobRequest>,
    /// Grammars that the answer must all fit.
    pub grammars: Vec<GrammarSpec>,
    /// The functions that the model may call.
    pub tools: Option<Tools>,
    /// Whether the output may open with a thinking block, or go on with one that the prompt opened.
    /// Grammars, stop strings and tools then wait for the answer.
    pub reasoning: bool,
    /// The end of a chat's prompt that the template added for the model's turn. Only that can open a
    /// thinking block. With none, it is all that follows the prompt's last special token.
    pub generation_prompt: Option<String>,
    /// Arguments for the chat template, as an object. Only the host reads these.
    pub template: Option<Value>,
    /// What the output is expected to be, such as a file that is to be edited. The request drafts from it, and
    /// its tokens do not change.
    pub prediction: Option<Phrase>,
    /// The secret for the request's [`Salt`](crate::Salt).
    pub cache_salt: Option<Vec<u8>>,
    /// Marks the output. No key of a body sets this.
    pub watermark: Option<Watermark>,
    /// How drafts that were sampled from known distributions are verified. A batch's own drafts are always
    /// matched.
    pub rule: Rule,
    /// A fixed number of draft nodes, in place of a share of the step's budget.
    pub width: Option<usize>,
}

/// One request as plain data, which is tied to no model yet.
#[derive(Clone, Debug)]
pub struct RequestSpec {
    /// What the model is to continue.
    pub prompt: Prompt,
    /// How tokens are drawn. The model fills in `vocab_size` and `eos_tokens` where they are `None`.
    pub settings: Settings,
    /// The seed of every draw. With `None`, the operating system gives one.
    pub seed: Option<u64>,
    /// The most new tokens. The model's context length may allow fewer.
    pub max_tokens: usize,
    /// Stop strings, grammars, tools and the like.
    pub options: RequestOptions,
}

impl RequestSpec {
    /// The limit on new tokens where nothing else sets one.
    pub const DEFAULT_MAX_TOKENS: usize = 256;

    /// A request with the default settings and options, and a random seed.
    pub fn new(prompt: Prompt) -> Self {
        let (settings, seed, options) = Default::default();
        Self { prompt, settings, seed, max_tokens: Self::DEFAULT_MAX_TOKENS, options }
    }
}
