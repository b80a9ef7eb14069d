//! Top-H (Baghaei Potraghloo et al. 2025): keep the likeliest tokens within a share of the entropy.

use super::rule::{Built, Context, Effect, Rule, built};
use crate::math::{exp, ln};
use crate::sampling::candidates::selection::Selection;
use crate::sampling::candidates::survivors::Survivors;
use crate::sampling::settings::Settings;

/// As in transformers, no other token counts.
const LIKELIEST: usize = 100;

#[derive(Debug)]
struct TopH(f64);

pub fn build(settings: &Settings) -> Built {
    built(true, TopH(settings.top_h?))
}

impl Rule for TopH {
    fn effect(&self) -> Effect<'_> {
        Effect::TrimsTail
    }

    fn apply(&self, _: Context, survivors: &mut Survivors) {
        let (best, scale) = (f64::from(survivors.best), survivors.scale);
        let logits = Selection::top(survivors, LIKELIEST).into_sorted_logits();
        let gaps = logits.iter().map(|&logit| (best - f64::from(logit)) * scale);
        let log_mass = ln(gaps.clone().map(|gap| exp(-gap)).sum());
        let entropies = gaps.map(|gap| gap + log_mass).scan(0.0, |sum, surprise| {
            *sum += exp(-surprise) * surprise;
            Some(*sum)
        });
        let most = self.0 * entropies.clone().last().unwrap_or(0.0);
        let count = entropies.take_while(|&entropy| entropy <= most).count();
        survivors.keep_top(count.max(1));
    }
}
