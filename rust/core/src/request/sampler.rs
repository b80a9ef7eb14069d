//! One request's sampler together with its grammar, for a host that has its own loop and its own text.
//!
//! The sampler's history is the only record of the output. The grammar follows it lazily: it is shown the
//! new tokens when a mask is next needed, and reads the output afresh after a rewind. A clone starts its own
//! grammar only if it is used, so one that is kept to go back to costs little.

use std::sync::Arc;

use super::body::refusal;
use super::build::{Callbacks, RequestBuilder, check_prompt_length, prompt_tokens};
use super::spec::{Prompt, RequestOptions, RequestSpec};
use crate::batch::{AllOf, Constraint, FinishReason, MaskBuffer, Request, packed};
use crate::error::{Error, Result, ensure};
use crate::limits::{MAX_HISTORY, check_ids};
use crate::model::ModelInfo;
use crate::sampling::noise::random_seed;
use crate::sampling::{
    Distribution, Input, LogprobMode, LogprobRequest, Logprobs, Pending, Sampler, Settings,
    raw_logprobs,
};
use crate::speculation::tree::Tree;
use crate::speculation::verify::{Rule, Verification, verify};

/// All of a request but its prompt.
struct Recipe {
    model: ModelInfo,
    builder: RequestBuilder,
    settings: Settings,
    seed: u64,
    max_tokens: usize,
}

impl Recipe {
    fn start(&self, prompt: &[u32]) -> Result<(Sampler, GrammarProgress, usize)> {
        let Self { model, builder, settings, seed, max_tokens } = self;
        check_prompt_length(prompt.len().max(1), model.longest_prompt())?;
        let own = builder.own_options(Some(*seed), *max_tokens);
        let (sampler, options) =
            builder.parts(model, prompt.into(), settings.clone(), own, Callbacks::default())?;
        let vocab_size = sampler.settings().vocab_size.unwrap_or(model.vocab_size);
        let grammar = match options.constraints {
            constraints if constraints.is_empty() => GrammarProgress::Absent,
            constraints => GrammarProgress::Shown(AllOf { constraints, vocab_size }, 0),
        };
        Ok((sampler, grammar, options.max_tokens))
    }
}

enum GrammarProgress {
    Absent,
    NotStarted,
    /// With the number of the output's tokens that it has been shown.
    Shown(AllOf, usize),
}

impl Clone for GrammarProgress {
    fn clone(&self) -> Self {
        if matches!(self, Self::Absent) { Self::Absent } else { Self::NotStarted }
    }
}

/// Samples one request under its settings, its grammars, its tools and its reasoning budget, for a host that
/// has its own loop.
///
/// The sampler reads no text, so stop strings are the host's to match. A call that fails changes nothing.
#[derive(Clone)]
pub struct RequestSampler {
    recipe: Arc<Recipe>,
    sampler: Sampler,
    grammar: GrammarProgress,
    max_tokens: usize,
    /// The places in the output of the tokens that ended it. No grammar is shown those.
    ends: Vec<usize>,
    /// The last draw, if nothing has been accepted since.
    pending: Option<Pending>,
}

impl RequestSampler {
    /// Starts a request. Banned strings and `heal_prompt` are refused, since they need a batch.
    ///
    /// The prompt may be empty, to be given later with [`restart`](Self::restart).
    pub fn new(model: &ModelInfo, spec: RequestSpec) -> Result<Self> {
        let RequestSpec { prompt, settings, seed, max_tokens, options } = spec;
        model.validate()?;
        for (key, is_given) in [
            ("banned_strings", !options.banned_strings.is_empty()),
            ("heal_prompt", options.heal_prompt),
        ] {
            if is_given {
                return Err(refusal(key, "needs a batch: a sampler reads no text"));
            }
        }
        let prompt = match prompt {
            Prompt::Tokens(tokens) => tokens,
            other => prompt_tokens(model, other)?,
        };
        let (builder, seed) = (RequestBuilder::new(options)?, seed.map_or_else(random_seed, Ok)?);
        let recipe = Recipe { model: model.clone(), builder, settings, seed, max_tokens };
        Self::started(recipe.into(), &prompt)
    }

    /// A copy of a batch's request's sampler, for a draft head to draw from. It has no grammar and no limit.
    pub fn fork_of(model: &ModelInfo, request: &Request) -> Result<Self> {
        let (sampler, max_tokens) = (request.sampler().clone(), MAX_HISTORY);
        let options =
            RequestOptions { watermark: sampler.watermark().cloned(), ..Default::default() };
        let (builder, settings) = (RequestBuilder::new(options)?, sampler.settings().clone());
        let recipe =
            Recipe { model: model.clone(), builder, settings, seed: sampler.seed(), max_tokens };
        let (recipe, grammar) = (recipe.into(), GrammarProgress::Absent);
        Ok(Self { recipe, sampler, grammar, max_tokens, ends: Vec::new(), pending: None })
    }

    fn started(recipe: Arc<Recipe>, prompt: &[u32]) -> Result<Self> {
        let (sampler, grammar, max_tokens) = recipe.start(prompt)?;
        Ok(Self { recipe, sampler, grammar, max_tokens, ends: Vec::new(), pending: None })
    }

    /// Begins again after this prompt, with the same seed and no output.
    pub fn restart(&mut self, prompt: &[u32]) -> Result<()> {
        Self::started(self.recipe.clone(), prompt).map(|started| *self = started)
    }

    /// The sampler within, for its seed, its settings and its history.
    pub fn sampler(&self) -> &Sampler {
        &self.sampler
    }

    /// The tokens that have been accepted since the prompt.
    pub fn output(&self) -> &[u32] {
        &self.sampler.history()[self.sampler.prompt_len()..]
    }

    /// Why the output should end here, if it should. The host may go on sampling all the same.
    pub fn finish_reason(&self) -> Option<FinishReason> {
        let length = self.output().len();
        if self.ends.last().is_some_and(|&place| place + 1 == length) {
            Some(FinishReason::Stop)
        } else if self.sampler.is_looping() {
            Some(FinishReason::Repetition)
        } else {
            (length >= self.max_tokens).then_some(FinishReason::Length)
        }
    }

    fn vocab_size(&self) -> usize {
        self.sampler.settings().vocab_size.unwrap_or(self.recipe.model.vocab_size)
    }

    /// The grammar, once it has been shown the whole output.
    fn grammar(&mut self) -> Result<Option<&mut AllOf>> {
        let (prompt, output) = self.sampler.history().split_at(self.sampler.prompt_len());
        if matches!(self.grammar, GrammarProgress::NotStarted) {
            self.grammar = self.recipe.start(prompt)?.1;
        }
        let GrammarProgress::Shown(grammar, shown) = &mut self.grammar else { return Ok(None) };
        let new = (*shown..output.len()).filter(|place| self.ends.binary_search(place).is_err());
        grammar.accept(&new.map(|place| output[place]).collect::<Vec<_>>())?;
        *shown = output.len();
        Ok(Some(grammar))
    }

    fn grammar_mask(&mut self) -> Result<Option<MaskBuffer>> {
        self.grammar()?.map_or(Ok(None), |grammar| grammar.mask(&[]))
    }

    /// The tokens that the grammar allows next, as [`Mask::Bits`](crate::Mask::Bits). `None` is all.
    pub fn mask(&mut self) -> Result<Option<Vec<u32>>> {
        Ok(match self.grammar_mask()? {
            Some(MaskBuffer::Bits(words)) => Some(words),
            other => other.map(|mask| packed(mask.mask(), self.vocab_size())).transpose()?,
        })
    }

    /// Runs `work` on the input under the grammar's mask. Where the grammar can only end and the settings ban
    /// that, the result is the end token.
    #[inline]
    fn masked<T>(
        &mut self,
        input: Input,
        work: impl FnOnce(&mut Sampler, Input) -> Result<T>,
    ) -> Result<Result<T, u32>> {
        let (own, vocab_size) = (self.grammar_mask()?, self.vocab_size());
        let both = own.as_ref().zip(input.mask);
        let both = both.map(|(own, given)| MaskBuffer::of_both(own.mask(), given, vocab_size));
        let buffer = both.transpose()?.or(own);
        let mask = buffer.as_ref().map(MaskBuffer::mask).or(input.mask);
        let why = match work(&mut self.sampler, Input { mask, ..input }) {
            Err(Error::Logits(why)) => why,
            result => return result.map(Ok),
        };
        let counted = if input.ids.is_some() { input.row } else { input.row.truncated(vocab_size) };
        let row = counted.whole()?;
        ensure!(Logits: row.first_unusable().is_none() && row.has_tokens(), "{why}");
        let end = buffer.and_then(|mask| mask.first_if_only(self.sampler.end_tokens(), vocab_size));
        end.map(Err).ok_or(Error::DeadEnd(why))
    }

    /// Draws the next token. The output stays as it is until [`accept`](Self::accept).
    pub fn sample<'a>(&mut self, input: impl Into<Input<'a>>) -> Result<u32> {
        let drawn = self.masked(input.into(), |sampler, input| sampler.draw_pending(input))?;
        self.pending = drawn.ok();
        Ok(drawn.map_or_else(|end| end, |pending| pending.token))
    }

    /// The logprobs of `token` and of the likeliest ones, as the next token.
    pub fn logprobs<'a>(
        &mut self,
        input: impl Into<Input<'a>>,
        token: u32,
        request: LogprobRequest,
    ) -> Result<Logprobs> {
        let input = input.into();
        match self.masked(input, |sampler, input| sampler.report(input, token, request))? {
            Ok(report) => Ok(report),
            Err(_) if request.mode == LogprobMode::Raw => {
                raw_logprobs(input.row.truncated(self.vocab_size()), token, request.top)
            }
            Err(end) => {
                let (top_tokens, top_logprobs) = [(end, 0.0)].into_iter().take(request.top).unzip();
                let logprob = if token == end { 0.0 } else { f64::NEG_INFINITY };
                Ok(Logprobs { token, logprob, top_tokens, top_logprobs, survivors: None })
            }
        }
    }

    /// Adds tokens to the output. One that the grammar does not allow is an error. Mirostat and adaptive-p
    /// learn only from the token that [`sample`](Self::sample) has just drawn.
    pub fn accept(&mut self, tokens: &[u32]) -> Result<()> {
        check_ids("tokens", tokens, self.vocab_size())?;
        self.or_unchanged(|this| tokens.iter().try_for_each(|&token| this.accept_one(token)))
    }

    fn accept_one(&mut self, token: u32) -> Result<()> {
        let (drawn, is_end) =
            (self.pending.filter(|drawn| drawn.token == token), self.ends_with(token)?);
        if let (None, false) = (drawn, is_end)
            && let Some(grammar) = self.grammar()?
        {
            // The question moves the grammar over the token, which fails if it cannot go there.
            grammar.may_end_before(&[token], "")?;
        }
        let place = self.output().len();
        match drawn {
            Some(drawn) => self.sampler.commit_pending(drawn),
            None => self.sampler.accept(&[token])?,
        }
        self.ends.extend(is_end.then_some(place));
        self.pending = None;
        Ok(())
    }

    /// Whether `token` would end the output. To an unfinished grammar, an end token is only text.
    fn ends_with(&mut self, token: u32) -> Result<bool> {
        Ok(self.sampler.is_end(token)
            && self.grammar()?.map_or(Ok(true), |grammar| grammar.may_end_before(&[], ""))?)
    }

    /// Takes back the output's last `count` tokens.
    pub fn rewind(&mut self, count: usize) -> Result<()> {
        self.sampler.rewind(count)?;
        let length = self.output().len();
        self.ends.truncate(self.ends.partition_point(|&place| place < length));
        self.pending = self.pending.filter(|_| count == 0);
        if let GrammarProgress::Shown(grammar, shown) = &mut self.grammar
            && *shown > length
        {
            *shown = 0;
            grammar.restart()?;
        }
        Ok(())
    }

    #[inline]
    fn or_unchanged<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let (length, pending) = (self.output().len(), self.pending);
        work(self).or_else(|error| {
            self.rewind(self.output().len() - length)?;
            self.pending = pending;
            Err(error)
        })
    }

    /// Accepts a token for each row, up to the first that is not the draft's or that ends the output, and returns
    /// them. Row i follows the draft's first i tokens, and the row after its last token may be left out.
    ///
    /// With no `distributions`, the tokens are those that [`sample`](Self::sample) would draw. With the one from
    /// which each draft token was drawn, this is rejection sampling.
    pub fn verify(
        &mut self,
        rows: &[Input],
        draft: &[u32],
        distributions: &[Distribution],
    ) -> Result<&[u32]> {
        let (length, drafted) = (self.output().len(), draft.len());
        check_ids("draft", draft, self.vocab_size())?;
        ensure!(
            Shape: (drafted.max(1)..=drafted + 1).contains(&rows.len()),
            "logits must have a row for each of the {drafted} draft tokens and at most one more, got {}",
            rows.len()
        );
        ensure!(
            [0, drafted].contains(&distributions.len()),
            "a draft of {drafted} tokens must have as many distributions or none, got {}",
            distributions.len()
        );
        self.or_unchanged(|this| {
            for (place, &row) in rows.iter().enumerate() {
                match distributions.get(place) {
                    Some(distribution) => {
                        this.accept_or_resample(row, draft[place], distribution)?
                    }
                    None => this.sample(row).and_then(|token| this.accept_one(token))?,
                }
                if this.output().last() != draft.get(place) || this.finish_reason().is_some() {
                    break;
                }
            }
            Ok(())
        })?;
        Ok(&self.output()[length..])
    }

    fn accept_or_resample(&mut self, row: Input, token: u32, from: &Distribution) -> Result<()> {
        let (draft, distributions) = (&Tree::chain(vec![token])?, &[from][..]);
        let verification =
            Verification { rule: Rule::Rejection, distributions, max_tokens: 1, ..draft.into() };
        let decided = self.masked(row, |sampler, input| {
            verify(sampler, &mut &[input, input][..], verification)
                .map(|_| sampler.take_back_last())
        })?;
        self.pending = decided.ok();
        self.accept_one(decided.map_or_else(|end| end, |pending| pending.token))
    }
}
