//! Eta sampling (Hewitt et al. 2022): a cutoff on probability that falls as the entropy rises.

use super::rule::{Built, Context, Effect, Rule, built};
use crate::math::{Bounds, exp, ln};
use crate::sampling::candidates::survivors::Survivors;
use crate::sampling::settings::Settings;

#[derive(Debug)]
struct Eta {
    cutoff: f64,
    min_keep: usize,
}

pub fn build(settings: &Settings) -> Built {
    let cutoff = settings.eta_cutoff;
    built(cutoff > 0.0, Eta { cutoff, min_keep: settings.min_keep })
}

impl Rule for Eta {
    fn effect(&self) -> Effect<'_> {
        Effect::TrimsTail
    }

    fn apply(&self, _: Context, survivors: &mut Survivors) {
        let least = |(mass, entropy): (f64, f64)| {
            ln(self.cutoff.min(self.cutoff.sqrt() * exp(-entropy)) * mass)
        };
        let bounds = survivors.bound_mass_and_entropy().map(|(mass, entropy)| Bounds {
            low: least((mass.low, entropy.high)),
            high: least((mass.high, entropy.low)),
        });
        let threshold = bounds
            .and_then(|bounds| survivors.settle_log_weight(bounds))
            .unwrap_or_else(|| survivors.threshold(least(survivors.mass_and_entropy())));
        survivors.keep_from(threshold, self.min_keep);
    }
}
