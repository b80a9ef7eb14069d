//! Smoothing, or quadratic sampling: tokens near the best come nearer, and the rest fall away.

use super::rule::{Built, Context, Effect, Rule, built};
use crate::math::saturate;
use crate::sampling::candidates::survivors::Survivors;
use crate::sampling::settings::Settings;

#[derive(Debug)]
struct Smoothing {
    factor: f64,
    curve: f64,
}

pub fn build(settings: &Settings) -> Built {
    let Settings { smoothing_factor: factor, smoothing_curve: curve, .. } = *settings;
    built(factor > 0.0, Smoothing { factor, curve })
}

impl Rule for Smoothing {
    fn effect(&self) -> Effect<'_> {
        Effect::Reshapes
    }

    fn apply(&self, _: Context, survivors: &mut Survivors) {
        let (best, scale) = (f64::from(survivors.best), survivors.scale);
        let (square, cube) = ((self.curve - 3.0) / 2.0, (self.curve - 1.0) / 2.0);
        survivors.compact();
        // The rule sees logits after the temperature, and they are kept before it.
        survivors.replace(|candidate| {
            let gap = (f64::from(candidate.logit) - best) * scale;
            saturate(best + gap * gap * (square + cube * gap) * self.factor / scale)
        });
    }
}
