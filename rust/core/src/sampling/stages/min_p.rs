//! min_p: keep the tokens that have a share of the best token's probability.

use super::rule::{Built, Context, Effect, Rule, built};
use crate::math::ln;
use crate::sampling::candidates::survivors::Survivors;
use crate::sampling::settings::Settings;

#[derive(Debug)]
struct MinP {
    log_ratio: f64,
    min_keep: usize,
}

pub fn build(settings: &Settings) -> Built {
    built(settings.min_p > 0.0, MinP { log_ratio: ln(settings.min_p), min_keep: settings.min_keep })
}

impl Rule for MinP {
    fn effect(&self) -> Effect<'_> {
        Effect::KeepsNearBest { log_ratio: self.log_ratio, min_keep: self.min_keep }
    }

    fn apply(&self, _: Context, survivors: &mut Survivors) {
        survivors.keep_from(survivors.threshold(self.log_ratio), self.min_keep);
    }
}
