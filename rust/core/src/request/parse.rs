//! The one parser of request bodies.
//!
//! A body is read in three steps. The table of keys turns it into one value for each meaning, and sets
//! aside what the dialect does not read. The dialect's own file then makes the settings. Last come the
//! prompt and the options, which all dialects read alike.

use super::body::{Body, Scope, blame};
use super::dialects::read_settings;
use super::keys::Dialect;
use super::options::{read_choices, read_max_tokens, read_options, read_seed};
use super::prompts::read_prompts;
use super::spec::{Prompt, RequestOptions, RequestSpec};
use crate::error::{Error, Result};
use crate::limits::MAX_HISTORY;
use crate::model::Tokenizer;
use crate::sampling::noise::output_seed;
use crate::sampling::{Plan, Settings};
use crate::value::Value;
use std::sync::Arc;

/// What OpenAI and vLLM give a completion that names no limit.
const COMPLETION_TOKENS: usize = 16;

/// A body that has been read and checked. [`specs`](Self::specs) gives its requests.
pub struct Parsed {
    /// The body's prompts. A completion may have several, and a body of settings alone has none.
    pub prompts: Vec<Prompt>,
    /// The number of choices for each prompt.
    pub n: usize,
    /// The validated sampling settings.
    pub plan: Arc<Plan>,
    /// The body's seed, or `None` for a random one.
    pub seed: Option<u64>,
    /// The body's limit on new tokens or else, if it has a prompt, its dialect's default.
    pub max_tokens: Option<usize>,
    /// What the body asks for beside sampling, such as stop strings, grammars and tools.
    pub options: RequestOptions,
    /// Whether the client wants the output as it comes. Streaming is the host's job.
    pub stream: bool,
    /// Whether the client wants token counts at the end of a stream.
    pub include_usage: bool,
    /// The keys that nothing read. The host handles these itself, or refuses the body.
    pub unread: Vec<String>,
    /// Each key that was read, with the name of the setting or option that it stands for.
    pub sources: Vec<(&'static str, &'static str)>,
}

impl Parsed {
    /// A request for each choice of each prompt. All but the first derive their seeds.
    pub fn specs(&self) -> impl Iterator<Item = RequestSpec> {
        let prompts = self.prompts.iter().flat_map(|prompt| std::iter::repeat_n(prompt, self.n));
        prompts.enumerate().map(|(choice, prompt)| self.spec(choice, prompt.clone()))
    }

    /// The request for one choice, counted over all prompts. The host gives the prompt, such as a chat's tokens.
    pub fn spec(&self, choice: usize, prompt: Prompt) -> RequestSpec {
        RequestSpec {
            prompt,
            settings: self.plan.settings().clone(),
            seed: self.seed.map(|seed| output_seed(seed, choice as u64)),
            max_tokens: self.max_tokens.unwrap_or(RequestSpec::DEFAULT_MAX_TOKENS),
            options: self.options.clone(),
        }
    }
}

/// Reads the sampling keys alone, as a preset does. `Plan::new` checks the result as a whole.
pub fn parse_settings(
    body: Value,
    dialect: Dialect,
    tokenizer: Option<&dyn Tokenizer>,
    defaults: Option<Value>,
) -> Result<Settings> {
    let mut body = Body::new(body, dialect, Scope::Settings)?;
    defaults.map_or(Ok(()), |defaults| body.fill_in(defaults, Scope::Settings))?;
    if body.flag("heal_prompt")? == Some(true) {
        return Err(body.cannot(
            "token_healing",
            "token_healing",
            "pass heal_prompt=True to generate",
        ));
    }
    read_settings(&mut body, tokenizer)
}

/// Reads and checks a request's body. A bad body is an [`Error::Request`].
///
/// `defaults` is an object of the same keys, such as a model's generation config. The tokenizer is needed
/// only for texts in `logit_bias` and `bad_words`.
pub fn parse_request(
    body: Value,
    dialect: Dialect,
    tokenizer: Option<&dyn Tokenizer>,
    defaults: Option<Value>,
) -> Result<Parsed> {
    let Some(defaults) = defaults else { return read(body, dialect, tokenizer, None) };
    // A fault in the defaults is the host's, and not the client's.
    read(body, dialect, tokenizer, Some(defaults.clone())).map_err(|error| {
        match read(Value::Object(Vec::new()), dialect, tokenizer, Some(defaults)) {
            Err(own) if own.to_string() == error.to_string() => {
                Error::Invalid(format!("defaults cannot be used: {own}"))
            }
            _ => error,
        }
    })
}

fn read(
    body: Value,
    dialect: Dialect,
    tokenizer: Option<&dyn Tokenizer>,
    defaults: Option<Value>,
) -> Result<Parsed> {
    let mut body = Body::new(body, dialect, Scope::Request)?;
    defaults.map_or(Ok(()), |defaults| body.fill_in(defaults, Scope::Request))?;
    let prompts = read_prompts(&mut body)?;
    let is_chat = matches!(prompts[..], [Prompt::Chat(_)]);
    let settings = read_settings(&mut body, tokenizer)?;
    let plan = Plan::new(settings).map_err(|error| blame_setting(&body, error))?;
    let usual_limit = match dialect {
        _ if prompts.is_empty() => None,
        Dialect::Transformers => Some(RequestSpec::DEFAULT_MAX_TOKENS),
        Dialect::LlamaCpp => Some(MAX_HISTORY),
        _ => Some(if is_chat { MAX_HISTORY } else { COMPLETION_TOKENS }),
    };
    Ok(Parsed {
        n: read_choices(&mut body)?,
        seed: read_seed(&mut body)?,
        max_tokens: read_max_tokens(&mut body)?.or(usual_limit),
        options: read_options(&mut body, is_chat, !prompts.is_empty())?,
        stream: body.flag("stream")?.unwrap_or(false),
        include_usage: body.flag("stream_options.include_usage")?.unwrap_or(false),
        unread: body.unread,
        sources: body.sources,
        prompts,
        plan,
    })
}

/// A check of the settings as a whole names a field. This finds the key that set that field.
fn blame_setting(body: &Body, error: Error) -> Error {
    let message = error.to_string();
    let mut words = message.split(|letter: char| !(letter.is_alphanumeric() || letter == '_'));
    match words.find_map(|word| body.sources.iter().find(|source| source.1 == word)) {
        Some((key, _)) => blame(key)(error),
        None => Error::Request { param: None, cause: error.into() },
    }
}
