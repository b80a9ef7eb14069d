//! top_n_sigma: keep the logits within n standard deviations of the best.

use super::rule::{Built, Context, Effect, Rule, built};
use crate::kernels::{self, to_float};
use crate::math::round_up;
use crate::sampling::candidates::survivors::Survivors;
use crate::sampling::settings::Settings;

#[derive(Debug)]
struct TopNSigma(f64);

pub fn build(settings: &Settings) -> Built {
    built(settings.top_n_sigma > 0.0, TopNSigma(settings.top_n_sigma))
}

impl Rule for TopNSigma {
    fn effect(&self) -> Effect<'_> {
        Effect::TrimsTail
    }

    fn apply(&self, _: Context, survivors: &mut Survivors) {
        let (best, count, view) = (survivors.best, survivors.count() as f64, survivors.view());
        let range = f64::from(best)
            - f64::from(kernels::smallest(view.level, &view.blocks, view.maxima, view.floor));
        if range == 0.0 {
            return;
        }
        // Fixed point needs terms within 1. Scaling by a power of two rounds nothing.
        let exponent = ((range.to_bits() >> 52) as i64 - 1022).max(-126);
        let unit = f64::from_bits(((1023 - exponent) as u64) << 52) as f32;
        let mean_distances = |center| {
            kernels::deviation(view.level, &view.blocks, view.maxima, view.floor, unit, center)
                .map(|sum| to_float(sum) / count)
        };
        let mean = f64::from(best * unit) - mean_distances(best * unit)[0];
        let rounding = mean - f64::from(mean as f32);
        let variance =
            (mean_distances(mean as f32)[1] - rounding * rounding).max(f64::MIN_POSITIVE);
        survivors
            .keep_from(round_up(f64::from(best) - self.0 * variance.sqrt() / f64::from(unit)), 1);
    }
}
