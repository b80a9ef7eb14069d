//! What each stage did to one row.

use crate::Result;
use crate::math::exp;
use crate::sampling::candidates::survivors::Survivors;
use crate::sampling::{Input, Sampler};

/// What is left after one stage.
#[derive(Clone, Debug, PartialEq)]
pub struct StageReport {
    pub name: &'static str,
    /// How many tokens survive.
    pub tokens: usize,
    /// Their share of the model's own distribution.
    pub mass: f64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Explanation {
    pub stages: Vec<StageReport>,
    /// In the order of ids: each token with a finite logit, its probability, and the stages it passed.
    tokens: Vec<(u32, f64, usize)>,
}

impl Explanation {
    /// The stage that removed `token`: "logits" if it never had a finite one, `None` if it survives.
    pub fn removed_by(&self, token: u32) -> Option<&'static str> {
        let passed = self
            .tokens
            .binary_search_by_key(&token, |entry| entry.0)
            .map_or(0, |at| self.tokens[at].2);
        self.stages.get(passed).map(|stage| stage.name)
    }

    fn record(&mut self, name: &'static str, survivors: &Survivors) {
        let mut report = StageReport { name, tokens: 0, mass: 0.0 };
        for (token, probability, passed) in &mut self.tokens {
            if survivors.value(*token).is_finite() {
                *passed += 1;
                report.tokens += 1;
                report.mass += *probability;
            }
        }
        report.mass = report.mass.min(1.0);
        self.stages.push(report);
    }
}

impl Sampler {
    /// Shows what survives each stage. It changes nothing.
    pub fn explain<'a>(&self, input: impl Into<Input<'a>>) -> Result<Explanation> {
        let (input, settings) = (input.into(), self.settings());
        self.check_width(input)?;
        let mut explanation = Explanation::default();
        Survivors::with(Input { mask: None, ..input }, settings.vocab_size, |survivors| {
            let best = f64::from(survivors.best);
            explanation.tokens.extend(
                survivors
                    .compact()
                    .iter()
                    .map(|(token, value)| (token, exp(f64::from(value) - best), 0)),
            );
            let total: f64 = explanation.tokens.iter().map(|entry| entry.1).sum();
            explanation.tokens.iter_mut().for_each(|entry| entry.1 /= total);
            explanation.record("logits", survivors);
            Ok(())
        })?;
        Survivors::with(input, settings.vocab_size, |survivors| {
            if input.mask.is_some() {
                explanation.record("mask", survivors);
            }
            self.apply_bias_and_bans(survivors)?;
            if !settings.logit_bias.is_empty() || self.history.banned(settings).next().is_some() {
                explanation.record("bans", survivors);
            }
            for &stage in &self.chain.stages {
                self.apply(stage, survivors);
                explanation.record(stage.name(), survivors);
            }
            if let Some(name) = self.apply_feedback(input, survivors) {
                explanation.record(name, survivors);
            }
            Ok(())
        })?;
        Ok(explanation)
    }
}
