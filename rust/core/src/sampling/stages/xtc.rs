//! XTC, exclude top choices: now and then, drop all but the least likely of the likely tokens.

use super::rule::{Built, Context, Effect, Rule, built};
use crate::kernels::Cut;
use crate::math::ln;
use crate::sampling::candidates::selection::Selection;
use crate::sampling::candidates::survivors::Survivors;
use crate::sampling::noise::{Purpose, keyed_uniform};
use crate::sampling::settings::Settings;

#[derive(Debug)]
struct Xtc {
    probability: f64,
    threshold: f64,
    min_keep: usize,
}

pub fn build(settings: &Settings) -> Built {
    let Settings { xtc_probability: probability, xtc_threshold: threshold, min_keep, .. } =
        *settings;
    built(probability > 0.0, Xtc { probability, threshold, min_keep })
}

impl Rule for Xtc {
    fn effect(&self) -> Effect<'_> {
        Effect::Reshapes
    }

    fn apply(&self, context: Context, survivors: &mut Survivors) {
        if keyed_uniform(context.seed, Purpose::Xtc, context.history.position(), 0)
            >= self.probability
        {
            return;
        }
        let least_logit = survivors.threshold_by_mass(|mass| ln(self.threshold * mass));
        let likely = Selection::of(survivors, Cut::at_least(least_logit));
        // The least likely is the last in the order of likelihood, so of equals the highest id.
        let least = likely
            .iter()
            .reduce(|least, other| if other.logit <= least.logit { other } else { least });
        if let Some(least) = least
            && (self.min_keep <= 1
                || likely.survivors().count() - (likely.len() - 1) >= self.min_keep)
        {
            likely.remove_except(least.token);
        }
    }
}
