//! Epsilon sampling (Hewitt et al. 2022): keep the tokens whose probability reaches a cutoff.

use super::rule::{Built, Context, Effect, Rule, built};
use crate::math::ln;
use crate::sampling::candidates::survivors::Survivors;
use crate::sampling::settings::Settings;

#[derive(Debug)]
struct Epsilon {
    cutoff: f64,
    min_keep: usize,
}

pub fn build(settings: &Settings) -> Built {
    let cutoff = settings.epsilon_cutoff;
    built(cutoff > 0.0, Epsilon { cutoff, min_keep: settings.min_keep })
}

impl Rule for Epsilon {
    fn effect(&self) -> Effect<'_> {
        Effect::TrimsTail
    }

    fn apply(&self, _: Context, survivors: &mut Survivors) {
        let least = survivors.threshold_by_mass(|mass| ln(self.cutoff * mass));
        survivors.keep_from(least, self.min_keep);
    }
}
