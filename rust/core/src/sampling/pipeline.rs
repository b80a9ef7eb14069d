//! Running a sampler's chain over one row. Nothing here changes the sampler.

use crate::error::{Result, ensure};
use crate::math::{exp, saturate};
use crate::sampling::candidates::survivors::Survivors;
use crate::sampling::draw::adaptive::{Feedback, State};
use crate::sampling::draw::noise::Noise;
use crate::sampling::reports::logprobs::Summary;
use crate::sampling::{Distribution, Input, LogprobMode, LogprobRequest, Logprobs, Sampler};

/// A token, and the feedback state that committing it leads to.
pub(crate) struct Choice {
    pub token: u32,
    pub state: Option<State>,
    pub logprobs: Option<Logprobs>,
}

impl Sampler {
    /// Runs `work` on the tokens that the mask, the bias and the bans leave.
    pub(crate) fn with_allowed<T>(
        &self,
        input: Input,
        work: impl FnOnce(&mut Survivors) -> T,
    ) -> Result<T> {
        self.check_width(input)?;
        Survivors::with(input, self.settings().vocab_size, |survivors| {
            self.apply_bias_and_bans(survivors)?;
            Ok(work(survivors))
        })
    }

    pub(crate) fn check_width(&self, input: Input) -> Result<()> {
        let (settings, width) = (self.settings(), input.row.len());
        if input.ids.is_some() {
            ensure!(
                settings.mirostat != 1 || settings.vocab_size.is_some(),
                "mirostat 1 needs the size of the vocabulary: with ids, set vocab_size"
            );
        } else if let Some((token, name)) = self.chain.highest_named {
            ensure!(
                (token as usize) < width,
                "{name} must hold token ids below the row's length {width}, got {token}"
            );
        }
        Ok(())
    }

    fn width(&self, input: Input) -> usize {
        self.settings().vocab_size.unwrap_or(input.row.len())
    }

    /// Applies the final draw's own cut or reshaping, if there is one, and returns its name.
    pub(crate) fn apply_feedback(
        &self,
        input: Input,
        survivors: &mut Survivors,
    ) -> Option<&'static str> {
        let feedback = Feedback::of(self.settings())?;
        feedback.reshape(self.state(feedback), self.width(input), survivors, &mut Vec::new());
        Some(feedback.name())
    }

    /// Runs `work` on exactly the tokens that the draw comes from.
    pub(crate) fn with_final<T>(
        &self,
        input: Input,
        work: impl FnOnce(&mut Survivors) -> T,
    ) -> Result<T> {
        self.with_allowed(input, |survivors| {
            self.chain.needed.iter().for_each(|&stage| self.apply(stage, survivors));
            self.apply_feedback(input, survivors);
            work(survivors)
        })
    }

    /// Draws a token, or takes `given`, which must be one that could be drawn.
    pub(crate) fn choose(
        &self,
        input: Input,
        given: Option<u32>,
        request: Option<LogprobRequest>,
    ) -> Result<Choice> {
        self.history.check_room(1)?;
        self.check_width(input)?;
        // Raw logprobs come from the same read of the row, unless a mask hides a part of it.
        let early = request.filter(|request| {
            request.mode == LogprobMode::Raw && input.mask.is_none() && input.ids.is_none()
        });
        let mut choice = match (given, Feedback::of(self.settings()), early) {
            (Some(token), None, None) => Choice { token, state: None, logprobs: None },
            _ => Survivors::with(input, self.settings().vocab_size, |survivors| {
                let summary = early
                    .map(|request| Summary::raw(survivors, request.top, request.logsumexp))
                    .transpose()?;
                self.apply_bias_and_bans(survivors)?;
                let (token, state) = self.run_chain(input, survivors, given);
                Ok(Choice {
                    token,
                    state,
                    logprobs: summary
                        .map(|summary| summary.report(token, input.row.get(token as usize))),
                })
            })?,
        };
        if let (Some(request), None) = (request, early) {
            choice.logprobs = Some(self.logprobs(input, choice.token, request)?);
        }
        Ok(choice)
    }

    fn run_chain(
        &self,
        input: Input,
        survivors: &mut Survivors,
        given: Option<u32>,
    ) -> (u32, Option<State>) {
        self.shortlist(survivors);
        let noise = Noise::new(self.seed(), self.position());
        let tail = self.chain.tail.as_ref().filter(|_| given.is_none());
        let mut deferred = None;
        for (place, &stage) in self.chain.needed.iter().enumerate() {
            if let Some(tail) = tail.filter(|tail| tail.start == place)
                && let Some(token) = self.try_draw(tail, survivors, noise)
            {
                return (token, None);
            }
            if self.chain.deferred == Some(stage) {
                deferred = Some(self.nucleus(stage, survivors));
            } else {
                self.apply(stage, survivors);
            }
        }
        let pick = |survivors: &mut Survivors| match (given, deferred) {
            (Some(token), _) => token,
            (None, Some(nucleus)) => nucleus.draw(survivors, noise).token,
            (None, None) => survivors.draw(noise).token,
        };
        match Feedback::of(self.settings()) {
            Some(feedback) => {
                let (token, state) =
                    feedback.steer(self.state(feedback), self.width(input), survivors, pick);
                (token, Some(state))
            }
            None => (pick(survivors), None),
        }
    }

    /// Exactly what the next draw comes from.
    pub fn distribution<'a>(&self, input: impl Into<Input<'a>>) -> Result<Distribution> {
        self.with_final(input.into(), |survivors| {
            let (best, scale) = (f64::from(survivors.best), survivors.scale);
            let weight = |(token, value)| (token, exp((f64::from(value) - best) * scale));
            Distribution::from_weights(survivors.compact().iter().map(weight).collect())
        })
    }

    /// The row after the whole chain, with removed tokens at -inf. Its softmax is the distribution.
    pub fn process<'a>(&self, input: impl Into<Input<'a>>) -> Result<Vec<f32>> {
        let input = input.into();
        ensure!(input.ids.is_none(), "process takes a full row, without ids");
        self.with_final(input, |survivors| {
            let (best, scale) = (f64::from(survivors.best), survivors.scale);
            // Where a tiny temperature would overflow, the row is shifted, which no softmax can see.
            let shift =
                if (best * scale).abs() < f64::from(f32::MAX) || scale == 1.0 { 0.0 } else { best };
            let mut row = vec![f32::NEG_INFINITY; input.row.len()];
            for (token, value) in survivors.compact().iter() {
                row[token as usize] = saturate((f64::from(value) - shift) * scale);
            }
            row
        })
    }
}
