//! Guessing, from a sample of a row, between which logits a cut deep in its tail falls.
//!
//! A wrong guess costs time and nothing else: exact sums then show that the cut is not there.

use super::survivors::View;
use crate::kernels::Softmax;

/// A prime, so that no pattern among the ids is in step with it.
const STRIDE: usize = 31;
const BINS_IN_A_HALVING: f64 = 16.0;
const BINS: usize = 640;

/// Two logits, such that the tokens below the first weigh less than `tail` and those below the
/// second more.
pub fn around(view: View, width: usize, softmax: Softmax, tail: f64) -> [f32; 2] {
    let bins_in_a_unit = softmax.rate() * BINS_IN_A_HALVING;
    let mut counts = [0u32; BINS + 1];
    for logit in (0..width).step_by(STRIDE).map(|index| view.blocks.get(index)) {
        let bin = ((softmax.best - logit) * bins_in_a_unit as f32) as usize;
        counts[if logit >= view.floor { bin.min(BINS) } else { BINS }] += 1;
    }
    // The bin in which the sampled mass, from the lowest up, reaches `mass`, and a token's share there.
    let bin_of = |mass: f64| {
        let (mut sum, step) = (0.0, (1.0 / BINS_IN_A_HALVING).exp2());
        let mut weight = STRIDE as f64 * ((0.5 - BINS as f64) / BINS_IN_A_HALVING).exp2();
        for bin in (0..BINS).rev() {
            sum += f64::from(counts[bin]) * weight;
            if sum >= mass {
                return (bin, weight / mass);
            }
            weight *= step;
        }
        (0, 1.0)
    };
    // The sample's own error is below the root of that share.
    let margin = (1.7 * bin_of(tail).1.sqrt()).clamp(0.01, 0.6);
    [bin_of(tail * (1.0 - margin)).0 + 1, bin_of(tail * (1.0 + margin)).0]
        .map(|edge| (softmax.best - (edge as f64 / bins_in_a_unit) as f32).max(view.floor))
}
