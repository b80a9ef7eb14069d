//! A plan at work on one row: mask, bans, stages, draw. Nothing here changes a sampler.

use super::candidates::buffers::Buffers;
use super::candidates::input::HostInput;
use super::candidates::nucleus::Nucleus;
use super::candidates::selection::Selection;
use super::candidates::survivors::Survivors;
use super::draw::adaptive::AdaptiveDraw;
use super::draw::head::{Rest, TopTokens};
use super::draw::opening::{FirstCut, FirstTruncation, head_for};
use super::draw::{deferred, lowering, race};
use super::history::History;
use super::noise::{Noise, Purpose, keyed_uniform};
use super::plan::Plan;
use super::reports::distribution::Distribution;
use super::reports::explain::Explanation;
use super::reports::logprobs::{LogSoftmax, LogprobMode, LogprobRequest, Logprobs};
use super::stages::rule::{Context, Effect};
use super::stages::{self, Active, bans};
use super::workspace::Workspace;
use crate::error::{Result, ensure};
use crate::math::{ln, saturate};

/// Under a watermark, this share of the positions keep the seed's noise, so that seeds give different texts.
const UNMARKED_SHARE: f64 = 0.125;

/// What a caller wants of a row.
#[derive(Clone, Copy, Default)]
pub struct Wanted {
    /// A token that could be drawn, to take in place of a draw.
    pub given: Option<u32>,
    pub logprobs: Option<LogprobRequest>,
    pub distribution: bool,
}

impl Wanted {
    pub fn report(self, mode: LogprobMode) -> Option<LogprobRequest> {
        self.logprobs.filter(|request| request.mode == mode)
    }
}

/// A token, and the adaptive draw as committing it would leave it.
#[derive(Default)]
pub struct Choice {
    pub token: u32,
    pub adaptive: Option<AdaptiveDraw>,
    pub logprobs: Option<Logprobs>,
    pub distribution: Option<Box<Distribution>>,
}

impl From<u32> for Choice {
    fn from(token: u32) -> Self {
        Self { token, ..Self::default() }
    }
}

#[derive(Clone, Copy)]
pub struct Pipeline<'a> {
    pub plan: &'a Plan,
    pub history: &'a History,
    pub seed: u64,
    pub adaptive: Option<AdaptiveDraw>,
}

/// One row on its way through.
struct Flow<'a> {
    survivors: Survivors<'a>,
    context: Context<'a>,
    vocab_size: usize,
    head: &'a mut Buffers,
    /// How many of the needed stages have run.
    done: usize,
}

impl Flow<'_> {
    fn run(&mut self, stages: &[Active]) {
        stages::run(stages, self.context, &mut self.survivors);
    }

    /// Runs those of the first `count` of the needed stages that have not run yet.
    fn run_up_to(&mut self, needed: &[Active], count: usize) {
        self.run(&needed[self.done..count.max(self.done)]);
        self.done = count.max(self.done);
    }
}

impl Pipeline<'_> {
    pub fn noise(&self) -> Noise {
        let position = self.history.position();
        let is_marked =
            |_: &u64| keyed_uniform(self.seed, Purpose::Unmarked, position, 0) >= UNMARKED_SHARE;
        let marked = self.history.contexts.as_ref().and_then(|contexts| contexts.next_seed());
        marked
            .filter(is_marked)
            .map_or_else(|| Noise::new(self.seed, position), |seed| Noise::new(seed, 0))
    }

    pub fn check_width(&self, width: usize, has_ids: bool) -> Result<()> {
        let settings = &self.plan.settings;
        if has_ids {
            ensure!(
                settings.mirostat != 1 || settings.vocab_size.is_some(),
                "mirostat 1 needs the size of the vocabulary: with ids, set vocab_size"
            );
        } else if let Some((token, name)) = self.plan.highest_named {
            ensure!(
                (token as usize) < width,
                "{name} must hold token ids below the row's length {width}, got {token}"
            );
        }
        Ok(())
    }

    /// Reads the row, and runs `work` on the tokens that the mask allows.
    #[inline]
    fn read<T>(&self, input: HostInput, work: impl FnOnce(&mut Flow) -> Result<T>) -> Result<T> {
        let settings = &self.plan.settings;
        self.check_width(input.row.len(), input.ids.is_some())?;
        Workspace::with(|Workspace { candidates, head, repeats }| {
            self.history.find_repeats(settings, repeats);
            work(&mut Flow {
                survivors: Survivors::read(input, settings.vocab_size, candidates)?,
                context: Context { history: self.history, repeats, seed: self.seed },
                vocab_size: settings.vocab_size.unwrap_or(input.row.len()),
                head,
                done: 0,
            })
        })
    }

    fn ban(&self, flow: &mut Flow) -> Result<()> {
        bans::apply(self.plan, self.history, &mut flow.survivors)
    }

    /// Runs `work` on exactly the tokens that the draw comes from.
    pub fn with_final<T>(
        &self,
        input: HostInput,
        work: impl FnOnce(&mut Survivors) -> T,
    ) -> Result<T> {
        self.read(input, |flow| {
            self.ban(flow)?;
            flow.run(&self.plan.needed);
            self.adaptive.map(|adaptive| adaptive.reshape(flow.vocab_size, &mut flow.survivors));
            Ok(work(&mut flow.survivors))
        })
    }

    /// Whether the choice needs every survivor, and not the winner alone.
    pub fn needs_survivors(&self, wanted: Wanted) -> bool {
        self.adaptive.is_some()
            || wanted.distribution
            || wanted.report(LogprobMode::Final).is_some()
    }

    pub fn choose(&self, input: HostInput, wanted: Wanted) -> Result<Choice> {
        // A report comes from the draw's own read of the row, where that passes by what it needs.
        let raw =
            wanted.report(LogprobMode::Raw).filter(|_| input.mask.is_none() && input.ids.is_none());
        let adjusted = wanted.report(LogprobMode::Adjusted).filter(|_| self.plan.adjusts_first);
        let mut choice = match (wanted.given, raw.or(adjusted)) {
            (Some(token), None) if !self.needs_survivors(wanted) => token.into(),
            _ => self.read(input, |flow| {
                let raw = raw
                    .map(|request| {
                        LogSoftmax::raw(&mut flow.survivors, request.top, request.logsumexp)
                    })
                    .transpose()?;
                self.ban(flow)?;
                let adjusted = adjusted.map(|request| {
                    flow.run_up_to(&self.plan.needed, self.plan.adjusting.len());
                    LogSoftmax::of(&mut flow.survivors, request.top)
                });
                let mut choice = self.pick(flow, wanted);
                let token = choice.token;
                if let Some(raw) = raw {
                    choice.logprobs = Some(raw.report(token, input.row.get(token as usize)));
                } else if let Some(adjusted) = adjusted {
                    choice.logprobs = Some(adjusted.report(token, flow.survivors.logit(token)));
                }
                Ok(choice)
            })?,
        };
        if let (Some(request), None) = (wanted.logprobs, &choice.logprobs) {
            choice.logprobs = Some(self.logprobs(input, choice.token, request)?);
        }
        Ok(choice)
    }

    #[inline]
    fn pick(&self, flow: &mut Flow, wanted: Wanted) -> Choice {
        let needs_survivors = self.needs_survivors(wanted);
        if let Some(token) = wanted.given.filter(|_| !needs_survivors) {
            token.into()
        } else if let Some(choice) = self.pick_before_penalties(flow, wanted) {
            choice
        } else if needs_survivors {
            flow.run_up_to(&self.plan.needed, self.plan.needed.len());
            self.pick_among(&mut flow.survivors, flow.vocab_size, wanted)
        } else {
            self.draw(flow).into()
        }
    }

    /// Chooses among the survivors of all the stages.
    pub fn pick_among(
        &self,
        survivors: &mut Survivors,
        vocab_size: usize,
        wanted: Wanted,
    ) -> Choice {
        let reshaped = self.adaptive.map(|draw| (draw, draw.reshape(vocab_size, survivors)));
        let token = wanted.given.unwrap_or_else(|| race::run(survivors, self.noise()).token);
        Choice {
            token,
            adaptive: reshaped.map(|(draw, reshaped)| draw.after(token, survivors, reshaped)),
            logprobs: wanted.report(LogprobMode::Final).map(|request| {
                // An adaptive draw reports the very surprise that it steers by.
                let mass =
                    if reshaped.is_some() { survivors.mass() } else { survivors.reported_mass() };
                LogSoftmax::new(survivors, request.top, ln(mass))
                    .report(token, survivors.logit(token))
            }),
            distribution: wanted.distribution.then(|| Distribution::of(survivors).into()),
        }
    }

    /// Chooses from a head that has been through all the stages, if no other token is left.
    pub fn pick_in(
        &self,
        head: &mut TopTokens,
        vocab_size: usize,
        wanted: Wanted,
    ) -> Option<Choice> {
        if self.needs_survivors(wanted) {
            head.finish().map(|()| self.pick_among(&mut head.survivors, vocab_size, wanted))
        } else {
            head.is_closed().then(|| head.leader(self.noise()))?.map(|winner| winner.token.into())
        }
    }

    /// Where top_k or min_p follows a long history's penalties, they are looked up for a head alone.
    #[inline]
    fn pick_before_penalties(&self, flow: &mut Flow, wanted: Wanted) -> Option<Choice> {
        let Some(FirstTruncation {
            cut: FirstCut::Top(k) | FirstCut::Near(k),
            only_lowers: true,
            ..
        }) = self.plan.opening
        else {
            return None;
        };
        let stages = &self.plan.needed[flow.done..];
        let (mut size, most) = (head_for(k), lowering::lowered_tokens(stages, flow.context) / 2);
        while size < most && flow.survivors.list().is_none() {
            let top = Selection::top(&mut flow.survivors, size);
            let ceiling = top.iter().fold(f32::INFINITY, |least, other| least.min(other.logit));
            let mut head = TopTokens::new(top.copy_to(flow.head), Rest::below(ceiling));
            let ran = head.run(stages, flow.context);
            if let Some(choice) =
                ran.and_then(|()| self.pick_in(&mut head, flow.vocab_size, wanted))
            {
                return Some(choice);
            }
            size *= 4;
        }
        None
    }

    /// Runs as few of the stages as it takes to know the winner.
    fn draw(&self, flow: &mut Flow) -> u32 {
        let (Plan { needed, near_best, lowered_draw, .. }, noise) = (self.plan, self.noise());
        let early = near_best
            .and_then(|near| {
                flow.run_up_to(needed, near.start);
                near.attempt(&mut flow.survivors, noise)
            })
            .or_else(|| {
                lowered_draw.filter(|_| flow.done == 0)?.attempt(
                    needed,
                    flow.context,
                    &mut flow.survivors,
                    noise,
                )
            });
        if let Some(token) = early {
            return token;
        }
        if let Some(deferred) = self.plan.deferred {
            flow.run_up_to(needed, deferred.place);
            let nucleus = Nucleus::new(deferred.cut, &flow.survivors);
            flow.run(&needed[deferred.place + 1..]);
            return deferred::draw(nucleus, &mut flow.survivors, noise).token;
        }
        if let Some(Effect::ScalesByRow(stage)) = needed.last().map(Active::effect) {
            flow.run_up_to(needed, needed.len() - 1);
            // A score is linear in the scale, so a token that wins at both bounds wins between them.
            if let Some(scale) = stage.bound_scale(&flow.survivors) {
                let [low, high] = [scale.low, scale.high]
                    .map(|scale| race::run_at(scale, &mut flow.survivors, noise).token);
                if low == high {
                    return low;
                }
            }
        }
        flow.run_up_to(needed, needed.len());
        race::run(&mut flow.survivors, noise).token
    }

    /// Reports on `token` as the next one, from a read of its own.
    fn logprobs(&self, input: HostInput, token: u32, request: LogprobRequest) -> Result<Logprobs> {
        if request.mode == LogprobMode::Adjusted {
            return self.read(input, |flow| {
                self.ban(flow)?;
                flow.run(&self.plan.adjusting);
                let survivors = &mut flow.survivors;
                Ok(LogSoftmax::of(survivors, request.top).report(token, survivors.logit(token)))
            });
        }
        ensure!(
            Shape: input.ids.is_none() || request.logsumexp.is_some(),
            "raw logprobs over ids need the whole row's logsumexp: pass it, or choose the \
             mode \"adjusted\" or \"final\""
        );
        self.read(HostInput { mask: None, ..input }, |Flow { survivors, .. }| {
            let raw = LogSoftmax::raw(survivors, request.top, request.logsumexp)?;
            Ok(raw.report(token, survivors.logit(token)))
        })
    }

    pub fn distribution(&self, input: HostInput) -> Result<Distribution> {
        self.with_final(input, Distribution::of)
    }

    pub fn process(&self, input: HostInput) -> Result<Vec<f32>> {
        ensure!(input.ids.is_none(), "process takes a full row, without ids");
        self.with_final(input, |survivors| {
            let (best, scale) = (f64::from(survivors.best), survivors.scale);
            // Where a tiny temperature would overflow, the row is shifted, which no softmax can see.
            let shift =
                if (best * scale).abs() < f64::from(f32::MAX) || scale == 1.0 { 0.0 } else { best };
            let mut row = vec![f32::NEG_INFINITY; input.row.len()];
            for (token, logit) in survivors.compact().iter() {
                row[token as usize] = saturate((f64::from(logit) - shift) * scale);
            }
            row
        })
    }

    pub fn explain(&self, input: HostInput, forced: Option<u32>) -> Result<Explanation> {
        let unmasked = HostInput { mask: None, ..input };
        let mut explanation =
            self.read(unmasked, |flow| Ok(Explanation::of_row(&mut flow.survivors)))?;
        if let Some(token) = forced {
            explanation.record_only("reasoning", token);
            return Ok(explanation);
        }
        self.read(input, |flow| {
            let mut record = |name, survivors: &Survivors| explanation.record(name, survivors);
            if input.mask.is_some() {
                record("mask", &flow.survivors);
            }
            self.ban(flow)?;
            if bans::biases(self.plan, self.history).next().is_some() {
                record("bans", &flow.survivors);
            }
            stages::run_watched(&self.plan.stages, flow.context, &mut flow.survivors, &mut record);
            if let Some(adaptive) = self.adaptive {
                adaptive.reshape(flow.vocab_size, &mut flow.survivors);
                record(adaptive.name(), &flow.survivors);
            }
            Ok(())
        })?;
        Ok(explanation)
    }

    pub fn adjusted_ids(&self) -> Vec<u32> {
        let (settings, history) = (&self.plan.settings, self.history);
        let mut ids: Vec<_> = bans::biases(self.plan, history).map(|entry| entry.0).collect();
        ids.extend(history.forced().first());
        Workspace::with(|Workspace { repeats, .. }| {
            history.find_repeats(settings, repeats);
            for adjustment in self.plan.adjusting.iter().filter_map(Active::adjustment) {
                adjustment.list_tokens(Context { history, repeats, seed: self.seed }, &mut ids);
            }
        });
        ids.sort_unstable();
        ids.dedup();
        ids
    }
}
