//! Making a request for one model. The order matters: the settings are filled in, then the prompt is
//! healed, then the sampler reads the shorter prompt, and last the grammars learn the end tokens
//! and are put in their sections.

use std::sync::Arc;

use super::body::blame;
use super::constraints::{ConstraintContext, StartConstraint};
use super::origin::Origin;
use super::sections::{Calls, arrange};
use super::spec::{Prompt, RequestOptions, RequestSpec};
use super::thinking::Thinking;
use crate::Salt;
use crate::batch::{Healing, Options, Processor, Request};
use crate::error::{Error, Result, ensure};
use crate::limits::{MAX_HISTORY, MAX_PREDICTION};
use crate::model::{Encoding, ModelInfo, Tokenizer};
use crate::sampling::noise::random_seed;
use crate::sampling::{Phrase, Plan, Sampler, Settings};
use crate::speculation::guides::Prediction;
use crate::text::{BannedStrings, StopStrings};

/// The host's own code that one request runs.
#[derive(Default)]
pub struct Callbacks<'a> {
    /// Constraints that must all allow each token, as must the request's grammars.
    pub constraints: Vec<Box<dyn StartConstraint + 'a>>,
    /// Stages that change each row of logits, in this order, before any mask or setting.
    pub processors: Vec<Box<dyn Processor>>,
}

/// Makes requests that have the same options, and share the matchers of their strings.
#[doc(hidden)]
pub struct RequestBuilder {
    /// Without the salt's secret.
    options: Arc<RequestOptions>,
    stops: Arc<StopStrings>,
    banned: Arc<BannedStrings>,
    calls: Option<Calls>,
    pub salt: Salt,
}

/// What may differ between the requests of one builder, beside their prompts and settings. The fields are
/// those of [`RequestSpec`] and [`RequestOptions`].
#[doc(hidden)]
#[derive(Clone, Copy)]
pub struct OwnOptions<'a> {
    pub seed: Option<u64>,
    pub salt: Salt,
    pub max_tokens: usize,
    pub reasoning: bool,
    pub generation_prompt: Option<&'a str>,
    pub prediction: Option<&'a Phrase>,
}

impl RequestSpec {
    /// Tokenises the prompt, compiles the grammars and makes a request for
    /// [`Batch::insert`](crate::batch::Batch::insert). Any thread may do this beside a batch's loop.
    pub fn build(self, model: &ModelInfo, callbacks: Callbacks) -> Result<Request> {
        let Self { prompt, settings, seed, max_tokens, options } = self;
        let builder = RequestBuilder::new(options)?;
        builder.build(model, prompt, settings, builder.own_options(seed, max_tokens), callbacks)
    }
}

impl RequestBuilder {
    pub fn new(mut options: RequestOptions) -> Result<Self> {
        options.rule.check_beside(options.watermark.as_ref())?;
        let banned = options.banned_strings.clone();
        Ok(Self {
            calls: options
                .tools
                .clone()
                .map(|tools| Calls::new(tools, !banned.is_empty()))
                .transpose()?,
            stops: StopStrings::new(options.stop.clone())?.into(),
            banned: BannedStrings::new(banned, options.banned_strings_ignore_case)?.into(),
            salt: options.cache_salt.take().map_or(Ok(Salt::default()), |salt| Salt::new(&salt))?,
            options: options.into(),
        })
    }

    /// Those of a request that has no salt and no reasoning but the builder's.
    pub(super) fn own_options(&self, seed: Option<u64>, max_tokens: usize) -> OwnOptions<'_> {
        let RequestOptions { reasoning, ref generation_prompt, ref prediction, .. } = *self.options;
        let (generation_prompt, prediction) = (generation_prompt.as_deref(), prediction.as_ref());
        OwnOptions { seed, salt: self.salt, max_tokens, reasoning, generation_prompt, prediction }
    }

    pub fn build(
        &self,
        model: &ModelInfo,
        prompt: Prompt,
        settings: Settings,
        own: OwnOptions,
        callbacks: Callbacks,
    ) -> Result<Request> {
        let prompt = prompt_tokens(model, prompt)?;
        let Callbacks { constraints, processors } = &callbacks;
        let grammars: Vec<_> =
            constraints.iter().filter_map(|each| each.grammar().cloned()).collect();
        let mut origin = Origin {
            shared_options: self.options.clone(),
            settings: settings.clone(),
            whole_prompt: self.options.heal_prompt.then(|| prompt.clone()),
            reasoning: own.reasoning,
            generation_prompt: own.generation_prompt.map(Into::into),
            callbacks: [constraints.len() - grammars.len(), processors.len()],
            grammars,
            vocab_size: model.vocab_size,
            eos_tokens: model.eos_tokens.clone(),
            detokenizer: None,
        };
        let (sampler, options) = self.parts(model, prompt, settings, own, callbacks)?;
        origin.detokenizer = options.detokenizer.clone();
        let mut request = Request::new(sampler, options, origin)?;
        let prediction = own.prediction.map(|given| prediction(model, given).map(Box::new));
        request.drafting.prediction = prediction.transpose().map_err(blame("prediction"))?;
        Ok(request)
    }

    pub(super) fn parts(
        &self,
        model: &ModelInfo,
        mut prompt: Vec<u32>,
        mut settings: Settings,
        OwnOptions { seed, salt, max_tokens, reasoning, generation_prompt, .. }: OwnOptions,
        Callbacks { constraints, processors }: Callbacks,
    ) -> Result<(Sampler, Options)> {
        let RequestOptions { heal_prompt, logprobs, rule, width, .. } = *self.options;
        let tokenizer = model.tokenizer.as_deref();
        for (name, is_given) in [
            ("stop strings", !self.stops.is_empty()),
            ("banned strings", !self.banned.is_empty()),
            ("heal_prompt", heal_prompt),
            ("reasoning", reasoning),
            ("tools", self.calls.is_some()),
        ] {
            ensure!(
                !is_given || tokenizer.is_some(),
                "there is no tokenizer, so a request cannot have {name}"
            );
        }
        let grammars = self.options.grammars.iter().map(|grammar| grammar as &dyn StartConstraint);
        let constraints: Vec<_> =
            grammars.chain(constraints.iter().map(|each| &**each as _)).collect();
        let must_end = self.calls.is_some() || constraints.iter().any(|each| each.must_end());
        // A budget would force its end tag into a call that the thinking had begun.
        let reasoning = reasoning || (self.calls.is_some() && settings.reasoning_budget.is_some());
        let thinking = tokenizer
            .filter(|_| reasoning || settings.reasoning_budget.is_some())
            .map(|tokenizer| {
                Thinking::new(tokenizer, &mut settings, &prompt, generation_prompt, reasoning)
            })
            .transpose()?;
        let plan = filled_plan(model, settings, must_end)?;
        let (seed, end_tokens) = (seed.map_or_else(random_seed, Ok)?, plan.settings().end_tokens());
        let whole_prompt = heal_prompt.then(|| prompt.clone());
        let healing = match tokenizer.filter(|_| heal_prompt) {
            Some(tokenizer) => heal(model, tokenizer, &mut prompt, plan.settings())?,
            None => None,
        };
        let mut sampler = sampler(model, plan, seed, &prompt)?;
        if let Some(watermark) = &self.options.watermark {
            sampler = sampler.with_watermark(watermark);
        }
        let whole_prompt = whole_prompt.as_ref().unwrap_or(&prompt);
        if let Some(thinking) = &thinking {
            thinking.begin(&mut sampler, whole_prompt);
        }
        let thinking_end = thinking.as_ref().and_then(Thinking::end_before_answer);
        let context = ConstraintContext {
            model,
            end_tokens: &end_tokens,
            prompt: whole_prompt,
            salt,
            thinking_end,
        };
        let constraints =
            constraints.iter().map(|each| each.start(&context)).collect::<Result<_>>()?;
        let has_strings = !(self.stops.is_empty() && self.banned.is_empty());
        let thinking = thinking.as_ref().filter(|_| reasoning || has_strings);
        let (constraints, layout) =
            arrange(&context, thinking, self.calls.as_ref(), constraints, seed)?;
        let options = Options {
            max_tokens: max_tokens.min(model.longest_sequence() - prompt.len()),
            detokenizer: tokenizer.map(Tokenizer::detokenizer).transpose()?.flatten(),
            stops: self.stops.clone(),
            banned: self.banned.clone(),
            constraints,
            layout,
            processors,
            healing,
            logprobs,
            rule,
            width,
            salt,
        };
        Ok((sampler, options))
    }
}

pub(super) fn prompt_tokens(model: &ModelInfo, prompt: Prompt) -> Result<Vec<u32>> {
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

fn prediction(model: &ModelInfo, given: &Phrase) -> Result<Prediction> {
    let tokens = match (given, &model.tokenizer) {
        (Phrase::Tokens(tokens), _) => tokens.clone(),
        (Phrase::Text(text), Some(tokenizer)) => {
            let length = text.chars().count();
            ensure!(
                length <= MAX_PREDICTION,
                "prediction may hold {MAX_PREDICTION} characters, got {length}"
            );
            tokenizer.encode(text, Encoding::Fragment)?
        }
        (Phrase::Text(_), None) => {
            return Err(Error::Invalid(
                "there is no tokenizer, so prediction must be token ids".into(),
            ));
        }
    };
    model.detach.run(tokens.len() > 1 << 14, || Prediction::new(tokens, model.vocab_size))
}

#[doc(hidden)]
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
    Plan::with_ignored_eos(settings, &ignored)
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
