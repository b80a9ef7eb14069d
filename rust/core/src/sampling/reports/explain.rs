//! What each stage did to one row.

use crate::math::exp;
use crate::sampling::candidates::survivors::Survivors;

/// What is left after one stage.
#[derive(Clone, Debug, PartialEq)]
pub struct StageReport {
    /// The stage's name. The first report is `"logits"`, for the row as it came.
    pub name: &'static str,
    /// How many tokens survive.
    pub tokens: usize,
    /// The survivors' share of the model's own distribution.
    pub mass: f64,
}

/// What each stage did to one row, from [`Sampler::explain`](crate::sampling::Sampler::explain).
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Explanation {
    /// A report for each stage, in the order in which they ran.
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

    /// Starts from the whole row, with no mask.
    pub(crate) fn of_row(row: &mut Survivors) -> Self {
        let best = f64::from(row.best);
        let weight = |(token, logit)| (token, exp(f64::from(logit) - best), 0);
        let mut tokens: Vec<_> = row.compact().iter().map(weight).collect();
        let total: f64 = tokens.iter().map(|entry| entry.1).sum();
        tokens.iter_mut().for_each(|entry| entry.1 /= total);
        let mut explanation = Self { stages: Vec::new(), tokens };
        explanation.record("logits", row);
        explanation
    }

    pub(crate) fn record(&mut self, name: &'static str, survivors: &Survivors) {
        self.record_those(name, |token| survivors.logit(token).is_finite());
    }

    pub(crate) fn record_only(&mut self, name: &'static str, survivor: u32) {
        self.record_those(name, |token| token == survivor);
    }

    fn record_those(&mut self, name: &'static str, survives: impl Fn(u32) -> bool) {
        let mut report = StageReport { name, tokens: 0, mass: 0.0 };
        for (token, probability, passed) in &mut self.tokens {
            if survives(*token) {
                *passed += 1;
                report.tokens += 1;
                report.mass += *probability;
            }
        }
        report.mass = report.mass.min(1.0);
        self.stages.push(report);
    }
}
