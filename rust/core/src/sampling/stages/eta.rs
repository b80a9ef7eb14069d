//! Eta sampling (Hewitt et al. 2022): a cutoff on probability that falls as the entropy rises.

use super::rule::{Built, Context, Effect, Rule, built};
use crate::math::{exp, ln};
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
        let (mass, entropy) = survivors.mass_and_entropy();
        let cutoff = self.cutoff.min(self.cutoff.sqrt() * exp(-entropy));
        survivors.keep_from(survivors.threshold(ln(cutoff * mass)), self.min_keep);
    }
}
