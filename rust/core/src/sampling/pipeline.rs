//! A plan at work on one row: mask, bans, stages, draw. Nothing here changes a sampler.

use super::candidates::input::Input;
use super::candidates::nucleus::Nucleus;
use super::candidates::survivors::Survivors;
use super::draw::adaptive::AdaptiveDraw;
use super::draw::{deferred, race};
use super::history::History;
use super::noise::Noise;
use super::plan::Plan;
use super::reports::distribution::Distribution;
use super::reports::explain::Explanation;
use super::reports::logprobs::{LogprobMode, LogprobRequest, Logprobs, Summary};
use super::stages::rule::Context;
use super::stages::{self, Active, bans};
use super::workspace::Workspace;
use crate::error::{Result, ensure};
use crate::math::{exp, saturate};

/// A token, and the adaptive draw as committing it would leave it.
pub struct Choice {
    pub token: u32,
    pub adaptive: Option<AdaptiveDraw>,
    pub logprobs: Option<Logprobs>,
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
    probabilities: &'a mut Vec<f32>,
}

impl Flow<'_> {
    fn run(&mut self, stages: &[Active]) {
        stages::run(stages, self.context, &mut self.survivors);
    }

    fn reshape(&mut self, adaptive: AdaptiveDraw) -> Option<f64> {
        adaptive.reshape(self.vocab_size, &mut self.survivors, self.probabilities)
    }
}

impl Pipeline<'_> {
    fn check_width(&self, input: Input) -> Result<()> {
        let (settings, width) = (&self.plan.settings, input.row.len());
        if input.ids.is_some() {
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
    fn read<T>(&self, input: Input, work: impl FnOnce(&mut Flow) -> Result<T>) -> Result<T> {
        let settings = &self.plan.settings;
        self.check_width(input)?;
        Workspace::with(|Workspace { candidates, repeats, probabilities }| {
            self.history.find_repeats(settings, repeats);
            work(&mut Flow {
                survivors: Survivors::read(input, settings.vocab_size, candidates)?,
                context: Context { history: self.history, repeats, seed: self.seed },
                vocab_size: settings.vocab_size.unwrap_or(input.row.len()),
                probabilities,
            })
        })
    }

    fn ban(&self, flow: &mut Flow) -> Result<()> {
        bans::apply(&self.plan.settings, self.history, &mut flow.survivors)
    }

    /// Runs `work` on exactly the tokens that the draw comes from.
    fn with_final<T>(&self, input: Input, work: impl FnOnce(&mut Survivors) -> T) -> Result<T> {
        self.read(input, |flow| {
            self.ban(flow)?;
            flow.run(&self.plan.needed);
            self.adaptive.map(|adaptive| flow.reshape(adaptive));
            Ok(work(&mut flow.survivors))
        })
    }

    /// Draws a token, or takes `given`, which must be one that could be drawn.
    pub fn choose(
        &self,
        input: Input,
        given: Option<u32>,
        request: Option<LogprobRequest>,
    ) -> Result<Choice> {
        self.history.check_room(1)?;
        // Raw logprobs come from the same read of the row, unless a mask hides a part of it.
        let in_same_read = request.filter(|request| {
            request.mode == LogprobMode::Raw && input.mask.is_none() && input.ids.is_none()
        });
        let mut choice = match (given, self.adaptive, in_same_read) {
            (Some(token), None, None) => self.check_width(input).map(|()| Choice {
                token,
                adaptive: None,
                logprobs: None,
            })?,
            _ => self.read(input, |flow| {
                let summary = in_same_read
                    .map(|request| {
                        Summary::raw(&mut flow.survivors, request.top, request.logsumexp)
                    })
                    .transpose()?;
                self.ban(flow)?;
                let (token, adaptive) = self.pick(flow, given);
                let logprobs =
                    summary.map(|summary| summary.report(token, input.row.get(token as usize)));
                Ok(Choice { token, adaptive, logprobs })
            })?,
        };
        if let (Some(request), None) = (request, in_same_read) {
            choice.logprobs = Some(self.logprobs(input, choice.token, request)?);
        }
        Ok(choice)
    }

    fn pick(&self, flow: &mut Flow, given: Option<u32>) -> (u32, Option<AdaptiveDraw>) {
        let (stages, noise) = (&self.plan.needed, Noise::new(self.seed, self.history.position()));
        if let Some(shortlist) = self.plan.shortlist {
            shortlist.apply(stages, flow.context, &mut flow.survivors);
        }
        let Some(adaptive) = self.adaptive else {
            return (given.unwrap_or_else(|| self.draw(flow, noise)), None);
        };
        flow.run(stages);
        let log_mass = flow.reshape(adaptive);
        let token = given.unwrap_or_else(|| race::run(&mut flow.survivors, noise).token);
        (token, Some(adaptive.after(token, &flow.survivors, flow.probabilities, log_mass)))
    }

    /// Runs as few of the stages as it takes to know the winner.
    fn draw(&self, flow: &mut Flow, noise: Noise) -> u32 {
        let (stages, mut done) = (&self.plan.needed, 0);
        if let Some(early) = &self.plan.early_draw {
            flow.run(&stages[..early.start]);
            if let Some(token) = early.attempt(stages, flow.context, &mut flow.survivors, noise) {
                return token;
            }
            done = early.start;
        }
        let Some(deferred) = self.plan.deferred else {
            flow.run(&stages[done..]);
            return race::run(&mut flow.survivors, noise).token;
        };
        flow.run(&stages[done..deferred.place]);
        let nucleus = Nucleus::new(deferred.cut, &flow.survivors);
        flow.run(&stages[deferred.place + 1..]);
        deferred::draw(nucleus, &mut flow.survivors, noise).token
    }

    /// Reports on `token` as the next one, from a read of its own.
    fn logprobs(&self, input: Input, token: u32, request: LogprobRequest) -> Result<Logprobs> {
        let report = |survivors: &mut Survivors| {
            Summary::of(survivors, request.top).report(token, survivors.logit(token))
        };
        match request.mode {
            LogprobMode::Raw => {
                ensure!(
                    Shape: input.ids.is_none() || request.logsumexp.is_some(),
                    "raw logprobs over ids need the whole row's logsumexp: pass it, or choose the \
                     mode \"adjusted\" or \"final\""
                );
                self.read(Input { mask: None, ..input }, |Flow { survivors, .. }| {
                    let summary = Summary::raw(survivors, request.top, request.logsumexp)?;
                    Ok(summary.report(token, survivors.logit(token)))
                })
            }
            LogprobMode::Adjusted => self.read(input, |flow| {
                self.ban(flow)?;
                flow.run(&self.plan.adjusting);
                Ok(report(&mut flow.survivors))
            }),
            LogprobMode::Final => self.with_final(input, report),
        }
    }

    pub fn distribution(&self, input: Input) -> Result<Distribution> {
        self.with_final(input, |survivors| {
            let (best, scale) = (f64::from(survivors.best), survivors.scale);
            let weight = |(token, logit)| (token, exp((f64::from(logit) - best) * scale));
            Distribution::from_weights(survivors.compact().iter().map(weight).collect())
        })
    }

    pub fn process(&self, input: Input) -> Result<Vec<f32>> {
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

    pub fn explain(&self, input: Input) -> Result<Explanation> {
        let unmasked = Input { mask: None, ..input };
        let mut explanation =
            self.read(unmasked, |flow| Ok(Explanation::of_row(&mut flow.survivors)))?;
        self.read(input, |flow| {
            let mut record = |name, survivors: &Survivors| explanation.record(name, survivors);
            if input.mask.is_some() {
                record("mask", &flow.survivors);
            }
            self.ban(flow)?;
            if bans::biases(&self.plan.settings, self.history).next().is_some() {
                record("bans", &flow.survivors);
            }
            stages::run_watched(&self.plan.stages, flow.context, &mut flow.survivors, &mut record);
            if let Some(adaptive) = self.adaptive {
                flow.reshape(adaptive);
                record(adaptive.name(), &flow.survivors);
            }
            Ok(())
        })?;
        Ok(explanation)
    }

    pub fn adjusted_ids(&self) -> Vec<u32> {
        let (settings, history) = (&self.plan.settings, self.history);
        let mut ids: Vec<_> = bans::biases(settings, history).map(|entry| entry.0).collect();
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
