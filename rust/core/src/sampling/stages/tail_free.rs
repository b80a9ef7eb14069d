//! Tail-free sampling (Bricken 2019): cut where the curve of sorted probabilities has done its bending.

use super::rule::{Built, Context, Effect, Rule, built};
use crate::kernels::Cut;
use crate::math::exp;
use crate::sampling::candidates::selection::Selection;
use crate::sampling::candidates::survivors::Survivors;
use crate::sampling::settings::Settings;

#[derive(Debug)]
struct TailFree {
    share: f64,
    min_keep: usize,
}

pub fn build(settings: &Settings) -> Built {
    let share = settings.tail_free;
    built(share < 1.0, TailFree { share, min_keep: settings.min_keep })
}

impl Rule for TailFree {
    fn effect(&self) -> Effect<'_> {
        Effect::TrimsTail
    }

    fn apply(&self, _: Context, survivors: &mut Survivors) {
        let (best, scale) = (f64::from(survivors.best), survivors.scale);
        let logits = Selection::of(survivors, Cut::at_least(f32::MIN)).into_sorted_logits();
        let weights = logits.iter().map(|&logit| exp((f64::from(logit) - best) * scale));
        // The running sum of the absolute second differences.
        let sums = || {
            let add = |(sum, [first, second]): &mut (f64, [f64; 2]),
                       (place, third): (usize, f64)| {
                *sum +=
                    if place < 2 { 0.0 } else { ((*first - *second) - (*second - third)).abs() };
                (*first, *second) = (*second, third);
                Some(*sum)
            };
            weights.clone().enumerate().scan((0.0, [0.0; 2]), add).skip(2)
        };
        let most = self.share * sums().last().unwrap_or(0.0);
        let count = 1 + sums().take_while(|&sum| sum <= most).count();
        survivors.keep_top(count.max(self.min_keep));
    }
}
