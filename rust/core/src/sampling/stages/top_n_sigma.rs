//! top_n_sigma: keep the logits within n standard deviations of the best.

use super::rule::{Built, Context, Effect, Rule, built};
use crate::kernels::{self, estimate, to_float};
use crate::math::{Bounds, round_up};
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
        let best = f64::from(survivors.best);
        let least = |deviation: f64| round_up(best - self.0 * deviation);
        let settled = bound_deviation(survivors)
            .and_then(|bounds| survivors.settle([least(bounds.high), least(bounds.low)]));
        if let Some(threshold) = settled.or_else(|| self.exact_threshold(survivors)) {
            survivors.keep_from(threshold, 1);
        }
    }
}

/// Bounds on the standard deviation that `exact_threshold` finds, from one pass.
///
/// With s the mean square about our centre, which is at least the variance v, our v is within
/// 7e-6 s of the true one. The exact one is within 2e-5 s of that:
///
/// - its terms round by 2e-7 of their mean square about the `f32` nearest the mean, which is at most 2 v;
/// - fixed point rounds each by 2^-45 (2 range)², and range² is at most 4 n s, with n at most 2^24;
/// - its mean is off by 2^-24 of the way to the best, which at 64 deviations moves v by 8e-6 v.
fn bound_deviation(survivors: &Survivors) -> Option<Bounds> {
    let view = Some(survivors.view()).filter(|_| !survivors.is_small())?;
    // The lowest block maximum is near enough to the mean to keep s near v.
    let center = kernels::smallest_of(view.level, view.maxima, view.floor);
    let [count, sum, squares] =
        estimate::moments(view.level, &view.blocks, view.maxima, view.floor, center);
    let (mean, square) = (sum / count, squares / count);
    let (variance, slack) = (square - mean * mean, 3e-5 * square);
    let bounds = Bounds { low: variance - slack, high: variance + slack };
    let to_best = f64::from(survivors.best) - f64::from(center) - mean;
    ((1e-20..1e30).contains(&bounds.low) && to_best * to_best <= 64.0 * 64.0 * bounds.low)
        .then(|| bounds.map(f64::sqrt))
}

impl TopNSigma {
    /// `None` if all logits are equal.
    fn exact_threshold(&self, survivors: &Survivors) -> Option<f32> {
        let (best, count, view) = (survivors.best, survivors.count() as f64, survivors.view());
        let range = f64::from(best)
            - f64::from(kernels::smallest(view.level, &view.blocks, view.maxima, view.floor));
        if range == 0.0 {
            return None;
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
        Some(round_up(f64::from(best) - self.0 * variance.sqrt() / f64::from(unit)))
    }
}
