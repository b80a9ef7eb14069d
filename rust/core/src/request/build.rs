//! Making a request for one model. The order matters: the settings are filled in, then the prompt is
//! healed, then the sampler reads the shorter prompt, and last the grammars learn the end tokens.

use std::sync::Arc;

use super::spec::{Prompt, RequestOptions, RequestSpec};
use crate::Salt;
use crate::batch::{Constraint, Healing, Options, Processor, Request};
use crate::error::{Error, Result, ensure};
use crate::limits::MAX_HISTORY;
use crate::model::{Encoding, ModelInfo, Tokenizer};
use crate::sampling::noise::random_seed;
use crate::sampling::{Phrase, Plan, Sampler, Settings};
use crate::text::{BannedStrings, StopStrings};

/// A grammar or another constraint, before it has begun on a request.
pub trait StartConstraint {
    /// Its masks must allow `end_tokens` wherever the text may end.
    fn start(&self, end_tokens: &[u32]) -> Result<Box<dyn Constraint>>;

    /// Whether it needs an end token, and so gets the model's even where the settings ignore them.
    fn must_end(&self) -> bool {
        false
    }
}

/// The host's own code that one request runs.
#[derive(Default)]
pub struct Callbacks<'a> {
    pub constraints: Vec<Box<dyn StartConstraint + 'a>>,
    pub processors: Vec<Box<dyn Processor>>,
}

/// Makes requests that have the same options, and share the matchers of their strings.
pub struct RequestBuilder {
    options: RequestOptions,
    stops: Arc<StopStrings>,
    banned: Arc<BannedStrings>,
    pub salt: Salt,
}

impl RequestSpec {
    /// It changes nothing shared, so any thread may do it beside a batch's loop.
    pub fn build(self, model: &ModelInfo, callbacks: Callbacks) -> Result<Request> {
        let Self { prompt, settings, seed, max_tokens, options } = self;
        let builder = RequestBuilder::new(options)?;
        builder.build(model, prompt, settings, (seed, builder.salt), max_tokens, callbacks)
    }
}

impl RequestBuilder {
    pub fn new(mut options: RequestOptions) -> Result<Self> {
        if let Some(grammar) = options.grammars.first() {
            let why = "the core compiles no grammars: take it out, and pass a constraint for it";
            return Err(Error::Invalid(format!("{} cannot be used, since {why}", grammar.key)));
        }
        let banned = std::mem::take(&mut options.banned_strings);
        Ok(Self {
            stops: StopStrings::new(std::mem::take(&mut options.stop))?.into(),
            banned: BannedStrings::new(banned, options.banned_strings_ignore_case)?.into(),
            salt: options.cache_salt.take().map_or(Ok(Salt::default()), |salt| Salt::new(&salt))?,
            options,
        })
    }

    pub fn build(
        &self,
        model: &ModelInfo,
        prompt: Prompt,
        settings: Settings,
        (seed, salt): (Option<u64>, Salt),
        max_tokens: usize,
        Callbacks { constraints, processors }: Callbacks,
    ) -> Result<Request> {
        let RequestOptions { heal_prompt, logprobs, rule, width, .. } = self.options;
        let tokenizer = model.tokenizer.as_deref();
        for (name, is_given) in [
            ("stop strings", !self.stops.is_empty()),
            ("banned strings", !self.banned.is_empty()),
            ("heal_prompt", heal_prompt),
        ] {
            ensure!(
                !is_given || tokenizer.is_some(),
                "there is no tokenizer, so a request cannot have {name}"
            );
        }
        let mut prompt = prompt_tokens(model, prompt)?;
        let must_end = constraints.iter().any(|constraint| constraint.must_end());
        let plan = filled_plan(model, settings, must_end)?;
        let end_tokens = plan.settings().end_tokens();
        let healing = match tokenizer.filter(|_| heal_prompt) {
            Some(tokenizer) => heal(model, tokenizer, &mut prompt, plan.settings())?,
            None => None,
        };
        let sampler = sampler(model, plan, seed.map_or_else(random_seed, Ok)?, &prompt)?;
        let options = Options {
            max_tokens: max_tokens.min(model.longest_sequence() - prompt.len()),
            detokenizer: tokenizer.map(Tokenizer::detokenizer).transpose()?.flatten(),
            stops: self.stops.clone(),
            banned: self.banned.clone(),
            constraints: constraints
                .iter()
                .map(|each| each.start(&end_tokens))
                .collect::<Result<_>>()?,
            processors,
            healing,
            logprobs,
            rule,
            width,
            salt,
        };
        Request::new(sampler, options)
    }
}

fn prompt_tokens(model: &ModelInfo, prompt: Prompt) -> Result<Vec<u32>> {
    let mut tokens = match (prompt, &model.tokenizer) {
        (Prompt::Tokens(tokens), _) => tokens,
        (Prompt::Text(text), Some(tokenizer)) => tokenizer.encode(&text, Encoding::Prompt)?,
        (Prompt::Text(_), None) => {
            return Err(Error::Invalid(
                "there is no tokenizer, so prompt must be token ids".into(),
            ));
        }
        (Prompt::Chat(_), _) => {
            return Err(Error::Invalid(
                "messages need the model's chat template: give the tokens".into(),
            ));
        }
    };
    if let (true, Some(tokenizer)) = (tokens.is_empty(), &model.tokenizer) {
        tokens.extend(tokenizer.start_token()?);
    }
    check_prompt_length(tokens.len(), model.longest_prompt()).map(|()| tokens)
}

pub fn check_prompt_length(length: usize, longest: usize) -> Result<()> {
    ensure!(length > 0, "prompt must have at least one token, got none");
    ensure!(
        length <= longest,
        "prompt has {length} tokens, and the model's context or cache holds {longest}"
    );
    Ok(())
}

/// Takes from the model what the settings leave open.
fn filled_plan(model: &ModelInfo, mut settings: Settings, must_end: bool) -> Result<Arc<Plan>> {
    let vocab_size = settings.vocab_size.unwrap_or(model.vocab_size).min(model.vocab_size);
    settings.vocab_size = Some(vocab_size);
    let mut own_ends = model.eos_tokens.clone();
    own_ends.retain(|&token| (token as usize) < vocab_size);
    let mut ignored = Vec::new();
    match settings.eos_tokens.as_deref() {
        None => settings.eos_tokens = Some(own_ends),
        // The end tokens are ignored, so the text goes on for as long as its grammar can.
        Some([]) if must_end && settings.stop_tokens.is_empty() => {
            settings.min_tokens_holds_stops &= settings.min_tokens > 0;
            (settings.eos_tokens, settings.min_tokens) = (Some(own_ends), MAX_HISTORY);
        }
        // vLLM's `ignore_eos`, under which `min_tokens` still bans them.
        Some([]) if settings.min_tokens_holds_stops => ignored = own_ends,
        Some(_) => {}
    }
    if let Some(tokenizer) =
        model.tokenizer.as_deref().filter(|_| settings.reasoning_budget.is_some())
    {
        resolve_reasoning(tokenizer, &mut settings)?;
    }
    Plan::with_ignored_eos(settings, &ignored)
}

/// A tag that is a special token is that token alone, so text that spells it stays text. The message is
/// always plain text.
fn resolve_reasoning(tokenizer: &dyn Tokenizer, settings: &mut Settings) -> Result<()> {
    let specials = tokenizer.special_tokens()?;
    for tag in [&mut settings.reasoning_start, &mut settings.reasoning_end] {
        if let Some((token, _)) =
            specials.iter().rfind(|special| tag.bytes() == Some(special.1.as_bytes()))
        {
            *tag = Phrase::Tokens(vec![*token]);
        }
    }
    if let Phrase::Text(message) = &settings.reasoning_message
        && specials.iter().any(|special| message.contains(&special.1))
    {
        settings.reasoning_message = Phrase::Tokens(tokenizer.encode(message, Encoding::Plain)?);
    }
    Ok(())
}

/// Drops the prompt's last token, unless that has no other spelling.
fn heal(
    model: &ModelInfo,
    tokenizer: &dyn Tokenizer,
    prompt: &mut Vec<u32>,
    settings: &Settings,
) -> Result<Option<Healing>> {
    let specials = tokenizer.special_tokens()?.into_iter().map(|special| special.0);
    let specials = specials.chain(model.eos_tokens.iter().copied()).chain(settings.end_tokens());
    let (last, vocab_size) =
        (prompt[prompt.len() - 1], settings.vocab_size.unwrap_or(model.vocab_size));
    let healing = Healing::new(tokenizer.spellings()?, last, specials.collect(), vocab_size);
    if healing.is_some() && prompt.pop().is_some() && prompt.is_empty() {
        prompt.extend(tokenizer.start_token()?);
        ensure!(
            !prompt.is_empty(),
            "heal_prompt needs a prompt of two tokens, or a model with a start token"
        );
    }
    Ok(healing)
}

fn sampler(model: &ModelInfo, plan: Arc<Plan>, seed: u64, prompt: &[u32]) -> Result<Sampler> {
    let settings = plan.settings();
    let has_texts =
        settings.has_dry() && settings.dry_breakers.iter().any(|each| each.bytes().is_some());
    let mut made = None;
    if let Some(tokenizer) = &model.tokenizer
        && (has_texts || settings.reasoning_budget.is_some())
    {
        tokenizer.with_tables(&mut |tables, encode| {
            let texts = Some((tables, encode));
            Sampler::with_tables(plan.clone(), seed, prompt, texts, model.detach)
                .map(|new| made = Some(new))
        })?;
    }
    made.map_or_else(|| Sampler::with_tables(plan, seed, prompt, None, model.detach), Ok)
}
