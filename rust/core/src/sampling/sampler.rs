//! The state of one sequence, and the calls that change it.

use std::sync::Arc;

use super::candidates::buffers::Buffers;
use super::candidates::input::Input;
use super::candidates::survivors::Survivors;
use super::draw::adaptive::AdaptiveDraw;
use super::forced::Forced;
use super::history::History;
use super::history::breakers::{BreakerTables, Breakers, Encode};
use super::history::reasoning::ReasoningTags;
use super::noise::{Purpose, key};
use super::pipeline::{Choice, Pipeline, Wanted};
use super::plan::Plan;
use super::reports::distribution::Distribution;
use super::reports::explain::Explanation;
use super::reports::logprobs::{LogprobMode, LogprobRequest, Logprobs};
use super::reports::raw::raw_logprobs;
use super::settings::Settings;
use super::stages::dry;
use super::summarized;
use super::target::{Precision, Target};
use super::watermark::contexts::Contexts;
use super::watermark::key::Watermark;
use crate::error::{Result, ensure};
use crate::kernels::SimdLevel;
use crate::shared::Detach;
use crate::storage::{Kind, Reader, Writer};

/// A token, with its report if one was requested.
pub type Drawn = (u32, Option<Logprobs>);

/// A drawn token that is not yet in the history, and the adaptive draw as it would leave it.
#[derive(Clone, Copy)]
pub(crate) struct Pending {
    pub token: u32,
    adaptive: Option<AdaptiveDraw>,
}

/// Taking in a longer prompt than this is long work.
const LONG_PROMPT: usize = 1 << 14;

const SAVED: Kind = Kind { name: "sampler", tag: *b"tdrawSMP", version: 3 };

/// Draws the tokens of one sequence. A call that fails leaves it as it was.
#[derive(Clone)]
pub struct Sampler {
    plan: Arc<Plan>,
    history: History,
    seed: u64,
    /// The adaptive draw after each token that moved it, with the history's length then.
    states: Vec<(usize, AdaptiveDraw)>,
}

impl Sampler {
    /// Starts a sequence after `prompt`. The same seed, settings and logits give the same tokens.
    ///
    /// DRY with text breakers needs `breakers`, from [`BreakerTables`].
    pub fn new(
        plan: Arc<Plan>,
        seed: u64,
        prompt: &[u32],
        breakers: Option<Arc<Breakers>>,
    ) -> Result<Self> {
        Self::with_tags(plan, seed, prompt, breakers, None)
    }

    /// Like [`new`](Self::new), with the `tags` that a reasoning budget needs if its tags or message are
    /// texts.
    pub fn with_tags(
        plan: Arc<Plan>,
        seed: u64,
        prompt: &[u32],
        breakers: Option<Arc<Breakers>>,
        tags: Option<Arc<ReasoningTags>>,
    ) -> Result<Self> {
        let breakers = match breakers {
            Some(breakers) => breakers,
            None if plan.settings.has_dry() => {
                Breakers::without_vocabulary(&plan.settings.dry_breakers)?.into()
            }
            None => Arc::default(),
        };
        Ok(Self {
            history: History::new(&plan.settings, prompt, breakers, tags)?,
            plan,
            seed,
            states: Vec::new(),
        })
    }

    /// Makes the breakers and the tags from a vocabulary's `tables`, if the settings need them.
    #[doc(hidden)]
    pub fn with_tables(
        plan: Arc<Plan>,
        seed: u64,
        prompt: &[u32],
        tables: Option<(&BreakerTables, Option<Encode>)>,
        detach: Detach,
    ) -> Result<Self> {
        let settings = &plan.settings;
        let tags =
            tables.filter(|_| settings.reasoning_budget.is_some()).map(|(tables, encode)| {
                ReasoningTags::new(settings, Some(tables.vocabulary().clone()), encode)
                    .map(Arc::new)
            });
        let breakers = tables.filter(|_| settings.has_dry()).map(|(tables, encode)| {
            let breakers = &settings.dry_breakers;
            let build =
                |vocabulary: &_| detach.run(true, || Breakers::new(vocabulary, breakers, encode));
            tables.get_or_build(breakers, build)
        });
        let (tags, breakers) = (tags.transpose()?, breakers.transpose()?);
        detach
            .run(prompt.len() > LONG_PROMPT, || Self::with_tags(plan, seed, prompt, breakers, tags))
    }

    /// Marks the output with `watermark`, from the next token on.
    #[must_use]
    pub fn with_watermark(mut self, watermark: &Watermark) -> Self {
        let mut contexts = Contexts::new(watermark.clone());
        contexts.extend(&self.history()[self.prompt_len()..]);
        self.history.contexts = Some(contexts.into());
        self
    }

    /// The watermark that the sampler was given.
    pub fn watermark(&self) -> Option<&Watermark> {
        self.history.contexts.as_ref().map(|contexts| &contexts.watermark)
    }

    /// Whether the output carries a watermark. Greedy settings leave no choice in which to put one.
    pub fn is_watermarked(&self) -> bool {
        self.watermark().is_some() && !self.plan.is_greedy()
    }

    /// The plan that the sampler runs.
    pub fn plan(&self) -> &Arc<Plan> {
        &self.plan
    }

    /// The settings of the sampler's plan.
    pub fn settings(&self) -> &Settings {
        &self.plan.settings
    }

    /// The tokens that end the text, sorted.
    pub fn end_tokens(&self) -> &[u32] {
        &self.plan.end_tokens
    }

    /// Whether `token` is one of the [`end_tokens`](Self::end_tokens).
    pub fn is_end(&self, token: u32) -> bool {
        self.end_tokens().binary_search(&token).is_ok()
    }

    /// The seed from which a draw's noise is derived, where no watermark gives it.
    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// The prompt and every token since.
    pub fn history(&self) -> &[u32] {
        self.history.tokens()
    }

    /// How many tokens of the history are the prompt.
    pub fn prompt_len(&self) -> usize {
        self.history.prompt_len()
    }

    /// Whether the output ends in a loop, at which the text should end.
    pub fn is_looping(&self) -> bool {
        self.history.is_looping()
    }

    /// The tokens that come next whatever the logits, to close a reasoning block.
    pub fn forced(&self) -> &[u32] {
        self.history.forced()
    }

    /// The most draft nodes that one step should verify, if each token reports `top` logprobs.
    ///
    /// Every row goes through the biases, the bans and the matches again, at up to 0.1 µs for each.
    #[doc(hidden)]
    pub fn affordable_nodes(&self, top: usize) -> usize {
        const ENTRIES_IN_A_STEP: usize = 1 << 20;
        let Settings { logit_bias, banned_sequences, .. } = self.settings();
        let entries = logit_bias.len() + banned_sequences.len() + self.history.match_count();
        (ENTRIES_IN_A_STEP / entries.saturating_add(top).max(1)).saturating_sub(1)
    }

    /// Only this end of the prompt can open a thinking block. With `single`, the output has one block at most,
    /// and that says whether it may open one. The output must be empty.
    pub(crate) fn begin_reasoning(&mut self, prompt_end: &[u32], single: Option<bool>) {
        if let Some(reasoning) = &mut self.history.reasoning {
            reasoning.begin_after(prompt_end);
            single.into_iter().for_each(|may_open| reasoning.allow_one_block(may_open));
        }
    }

    /// Lets the output, which must be empty, begin with this many bytes of its own choice.
    pub(crate) fn force_nothing_for(&mut self, bytes: usize) {
        self.history.reasoning.iter_mut().for_each(|reasoning| reasoning.wait_for(bytes));
    }

    pub(crate) fn position(&self) -> u64 {
        self.history.position()
    }

    fn pipeline(&self) -> Pipeline<'_> {
        let adaptive = self.states.last().map(|entry| entry.1).or(self.plan.adaptive);
        Pipeline { plan: &self.plan, history: &self.history, seed: self.seed, adaptive }
    }

    /// Exactly what the next draw comes from.
    pub fn distribution<'a>(&self, input: impl Into<Input<'a>>) -> Result<Distribution> {
        let (pipeline, input) = (self.pipeline(), input.into());
        if let Some(forced) = Forced::next(&self.history, &input)? {
            return forced.distribution();
        }
        let wanted = Wanted { distribution: true, ..Wanted::default() };
        match summarized::choose(pipeline, input, wanted)?.and_then(|choice| choice.distribution) {
            Some(distribution) => Ok(*distribution),
            None => pipeline.distribution(input.on_host()?),
        }
    }

    /// Runs `work` on that distribution, with no copy of the row.
    pub(crate) fn with_target<T>(
        &self,
        input: Input,
        precision: Precision,
        work: impl FnOnce(&mut Target) -> T,
    ) -> Result<T> {
        let (pipeline, level) = (self.pipeline(), SimdLevel::current()?);
        let work = |survivors: &mut Survivors| work(&mut Target::new(survivors, precision));
        if let Some(Forced(token)) = Forced::next(&self.history, &input)? {
            let only = [(token, 0.0)].into_iter();
            return Ok(work(&mut Survivors::of_list(level, only, 1.0, &mut Buffers::default())));
        }
        let wanted = Wanted { distribution: true, ..Wanted::default() };
        let summed_up = summarized::choose(pipeline, input, wanted)?;
        let (summed_up, mut buffers) =
            (summed_up.and_then(|choice| choice.distribution), Buffers::default());
        match summed_up.and_then(|distribution| distribution.survivors(&mut buffers)) {
            Some(mut survivors) => Ok(work(&mut survivors)),
            None => pipeline.with_final(input.on_host()?, work),
        }
    }

    /// The row after every stage, with removed tokens at -inf. The softmax of the result is the distribution.
    pub fn process<'a>(&self, input: impl Into<Input<'a>>) -> Result<Vec<f32>> {
        let input = input.into();
        match Forced::next(&self.history, &input)?.filter(|_| input.ids.is_none()) {
            Some(forced) => Ok(forced.row(input.row.len())),
            None => self.pipeline().process(input.on_host()?),
        }
    }

    /// Shows what survives each stage.
    pub fn explain<'a>(&self, input: impl Into<Input<'a>>) -> Result<Explanation> {
        let input = input.into();
        let forced = Forced::next(&self.history, &input)?;
        self.pipeline().explain(input.on_host()?, forced.map(|forced| forced.0))
    }

    /// Draws the next token and commits it.
    pub fn sample<'a>(&mut self, input: impl Into<Input<'a>>) -> Result<u32> {
        Ok(self.advance(input.into(), None, None)?.0)
    }

    /// Draws the token that `sample` would, commits it, and reports log-probabilities.
    pub fn sample_with_logprobs<'a>(
        &mut self,
        input: impl Into<Input<'a>>,
        request: LogprobRequest,
    ) -> Result<Logprobs> {
        let (_, logprobs) = self.advance(input.into(), None, Some(request))?;
        Ok(logprobs.expect("a report was requested"))
    }

    /// Commits `given`, or else a drawn token, as if it had been drawn from `input`.
    pub(crate) fn advance(
        &mut self,
        input: Input,
        given: Option<u32>,
        request: Option<LogprobRequest>,
    ) -> Result<Drawn> {
        let choice =
            self.commit(input, Wanted { given, logprobs: request, distribution: false })?;
        Ok((choice.token, choice.logprobs))
    }

    /// Draws a token and commits it, and from the same read gives what it was drawn from.
    pub(crate) fn sample_with_distribution(
        &mut self,
        input: Input,
        request: Option<LogprobRequest>,
    ) -> Result<(Drawn, Distribution)> {
        let Choice { token, logprobs, distribution, .. } =
            self.commit(input, Wanted { given: None, logprobs: request, distribution: true })?;
        Ok(((token, logprobs), *distribution.expect("it was wanted")))
    }

    /// The token that `sample` would draw. Nothing changes until it is given to `commit_pending`.
    #[inline]
    pub(crate) fn draw_pending(&self, input: Input) -> Result<Pending> {
        let Choice { token, adaptive, .. } = self.choose(input, Wanted::default())?;
        Ok(Pending { token, adaptive })
    }

    #[inline]
    pub(crate) fn commit_pending(&mut self, Pending { token, adaptive }: Pending) {
        self.history.extend(&[token]);
        self.states.extend(adaptive.map(|state| (self.history.tokens().len(), state)));
    }

    /// Undoes the commit of the last token, which must follow the prompt.
    pub(crate) fn take_back_last(&mut self) -> Pending {
        let len = self.history().len();
        let adaptive = self.states.last().filter(|entry| entry.0 == len).map(|entry| entry.1);
        let token = self.history()[len - 1];
        self.restore(len - 1);
        Pending { token, adaptive }
    }

    /// The report that `token` would get if it were drawn next.
    pub(crate) fn report(
        &self,
        input: Input,
        token: u32,
        request: LogprobRequest,
    ) -> Result<Logprobs> {
        self.history.check("token", &[token], self.settings())?;
        let wanted = Wanted { given: Some(token), logprobs: Some(request), distribution: false };
        let report = self.choose(input, wanted)?.logprobs.expect("a report was requested");
        // A forced token is reported in place of the one that was asked for.
        match request.mode {
            _ if report.token == token => Ok(report),
            LogprobMode::Raw => raw_logprobs(input.row, token, request.top),
            _ => Ok(Logprobs { token, logprob: f64::NEG_INFINITY, ..report }),
        }
    }

    #[inline]
    fn commit(&mut self, input: Input, wanted: Wanted) -> Result<Choice> {
        let choice = self.choose(input, wanted)?;
        self.commit_pending(Pending { token: choice.token, adaptive: choice.adaptive });
        Ok(choice)
    }

    #[inline]
    fn choose(&self, input: Input, mut wanted: Wanted) -> Result<Choice> {
        self.history.check_room(1)?;
        let lists_survivors = wanted.logprobs.is_some_and(|request| request.survivors);
        wanted.distribution |= lists_survivors;
        let mut choice = match Forced::next(&self.history, &input)? {
            Some(forced) => self.take_forced(forced, input, wanted)?,
            None => choose(self.pipeline(), input, wanted)?,
        };
        if let Some(report) = choice.logprobs.as_mut().filter(|_| lists_survivors) {
            report.survivors = choice
                .distribution
                .as_ref()
                .map(|last| last.entries().map(|entry| entry.0).collect());
        }
        Ok(choice)
    }

    /// Only raw logprobs read the row, and the adaptive draw learns nothing.
    #[cold]
    fn take_forced(&self, forced: Forced, input: Input, wanted: Wanted) -> Result<Choice> {
        let raw = wanted.report(LogprobMode::Raw);
        let given = Wanted { given: Some(forced.0), logprobs: raw, distribution: false };
        let choice = choose(Pipeline { adaptive: None, ..self.pipeline() }, input, given)?;
        Ok(Choice {
            logprobs: choice.logprobs.or(wanted.logprobs.map(|request| forced.report(request.top))),
            distribution: wanted
                .distribution
                .then(|| forced.distribution().map(Box::new))
                .transpose()?,
            ..choice
        })
    }

    /// Commits tokens that came from elsewhere. With no row, mirostat and adaptive state stay put.
    pub fn accept(&mut self, tokens: &[u32]) -> Result<()> {
        self.history.check("tokens", tokens, self.settings())?;
        if !tokens.is_empty() {
            self.history.extend(tokens);
        }
        Ok(())
    }

    /// Takes back the last `count` tokens, and all the state that they moved.
    pub fn rewind(&mut self, count: usize) -> Result<()> {
        let generated = self.history.generated();
        ensure!(
            count <= generated,
            "cannot rewind {count} tokens: only {generated} follow the prompt"
        );
        self.restore(self.history().len() - count);
        Ok(())
    }

    /// Goes back to an earlier length of the history.
    pub(crate) fn restore(&mut self, len: usize) {
        if len < self.history().len() {
            self.history.truncate(len);
            self.states.truncate(self.states.partition_point(|entry| entry.0 <= len));
        }
    }

    /// A copy. With a `stream`, its seed is derived from this one's and that number.
    pub fn fork(&self, stream: Option<u64>) -> Self {
        Self {
            seed: stream.map_or(self.seed, |stream| key(self.seed, Purpose::Fork, stream)),
            ..self.clone()
        }
    }

    /// Takes the seed that `fork` would give, with no copy, and returns the one that it had.
    pub(crate) fn switch_to_stream(&mut self, stream: u64) -> u64 {
        let seed = self.seed;
        self.seed = key(seed, Purpose::Fork, stream);
        seed
    }

    pub(crate) fn set_seed(&mut self, seed: u64) {
        self.seed = seed;
    }

    /// The ids, ascending, that bias, bans, penalties and DRY will change in the next row, and a
    /// token that is forced there.
    pub fn adjusted_ids(&self) -> Vec<u32> {
        self.pipeline().adjusted_ids()
    }

    /// What DRY takes from each token's logit in the next row, and in the row after each token of a
    /// `draft` chain. It leaves the sampler as it was.
    #[doc(hidden)]
    pub fn dry_losses(&mut self, draft: &[u32]) -> Result<Vec<Vec<(u32, f64)>>> {
        self.history.check("draft", draft, self.settings())?;
        let len = self.history().len();
        let mut rows = vec![dry::losses(self.settings(), &self.history)];
        for &token in draft {
            self.history.extend(&[token]);
            rows.push(dry::losses(self.settings(), &self.history));
        }
        self.restore(len);
        Ok(rows)
    }

    /// All of this sampler but its settings, in a versioned form. One with a watermark is refused.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        ensure!(
            Type: self.watermark().is_none(),
            "a sampler with a watermark cannot be saved, since that would store or lose its key"
        );
        let mut writer = Writer::new(SAVED);
        let (prompt, generated) = self.history().split_at(self.history.prompt_len());
        writer.u64(self.seed);
        writer.list(prompt);
        writer.list(generated);
        self.history.breakers.write(&mut writer);
        self.history.reasoning.iter().for_each(|reasoning| reasoning.tags().write(&mut writer));
        self.write_adaptive_states(&mut writer);
        Ok(writer.finish())
    }

    pub(crate) fn write_adaptive_states(&self, writer: &mut Writer) {
        writer.size(self.states.len());
        for (len, state) in &self.states {
            writer.size(*len);
            state.saved().iter().for_each(|&value| writer.f64(value));
        }
    }

    /// For a sampler that has accepted its output, and drawn none of it.
    pub(crate) fn read_adaptive_states(&mut self, reader: &mut Reader) -> Result<()> {
        for _ in 0..reader.count()? {
            let (len, state) = (reader.size()?, [reader.f64()?, reader.f64()?]);
            let earlier = self.states.last().map_or(self.prompt_len(), |entry| entry.0);
            let state = self.plan.adaptive.and_then(|draw| draw.restored(state));
            ensure!(
                earlier < len && len <= self.history().len() && state.is_some(),
                "its state does not fit its history and settings"
            );
            self.states.extend(state.map(|state| (len, state)));
        }
        Ok(())
    }

    /// Reads what `to_bytes` wrote, for the same settings.
    pub fn from_bytes(plan: Arc<Plan>, bytes: &[u8]) -> Result<Self> {
        Reader::parse(SAVED, bytes, |reader| {
            let (seed, prompt, generated) = (reader.u64()?, reader.list()?, reader.list()?);
            let (breakers, settings) = (Breakers::read(reader)?.into(), &plan.settings);
            let tags = settings.reasoning_budget.map(|_| ReasoningTags::read(settings, reader));
            let tags = tags.transpose()?.map(Arc::new);
            let mut sampler = Self::with_tags(plan, seed, &prompt, Some(breakers), tags)?;
            sampler.accept(&generated)?;
            sampler.read_adaptive_states(reader).map(|()| sampler)
        })
    }
}

/// Reads as little of the row as it can: none, a device's summary, or all.
#[inline]
fn choose(pipeline: Pipeline, input: Input, wanted: Wanted) -> Result<Choice> {
    pipeline.check_width(input.row.len(), input.ids.is_some())?;
    let needs_row = wanted.logprobs.is_some() || pipeline.needs_survivors(wanted);
    if let Some(token) = wanted.given.filter(|_| !needs_row) {
        return Ok(token.into());
    }
    match summarized::choose(pipeline, input, wanted)? {
        Some(choice) => Ok(choice),
        None => pipeline.choose(input.on_host()?, wanted),
    }
}
