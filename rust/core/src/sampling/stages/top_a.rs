//! top_a: a cutoff on probability that follows the square of the best token's.

use super::rule::{Built, Context, Effect, Rule, built};
use crate::math::ln;
use crate::sampling::candidates::survivors::Survivors;
use crate::sampling::settings::Settings;

#[derive(Debug)]
struct TopA {
    factor: f64,
    min_keep: usize,
}

pub fn build(settings: &Settings) -> Built {
    built(settings.top_a > 0.0, TopA { factor: settings.top_a, min_keep: settings.min_keep })
}

impl Rule for TopA {
    fn effect(&self) -> Effect<'_> {
        Effect::TrimsTail
    }

    fn apply(&self, _: Context, survivors: &mut Survivors) {
        // The best token's weight is 1, so its probability is one over the mass.
        let least = survivors.threshold(ln(self.factor) - ln(survivors.mass()));
        survivors.keep_from(least, self.min_keep);
    }
}
