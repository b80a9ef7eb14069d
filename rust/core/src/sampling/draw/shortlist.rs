//! Sparing a long history's penalties for the tokens that the first cut will drop.

use super::lowering::{self, Lowering};
use crate::sampling::candidates::selection::Selection;
use crate::sampling::candidates::survivors::Survivors;
use crate::sampling::stages::Active;
use crate::sampling::stages::rule::{Context, Effect};

/// For stages that only lower logits, and then a cut that keeps no more than the `k` best tokens and
/// those within `gap` of them.
#[derive(Clone, Copy, Debug)]
pub struct Shortlist {
    lowering: usize,
    k: usize,
    gap: f64,
}

impl Shortlist {
    pub fn plan(stages: &[Active]) -> Option<Self> {
        let lowering = Some(lowering::leading(stages)).filter(|&count| count > 0)?;
        let mut scale = 1.0;
        for stage in &stages[lowering..] {
            match stage.effect() {
                Effect::Scales(new) => scale = new,
                Effect::KeepsTop(k) => return Some(Self { lowering, k, gap: 0.0 }),
                Effect::KeepsNearBest { log_ratio, min_keep } => {
                    // The extra covers the rounding of the threshold.
                    return Some(Self {
                        lowering,
                        k: min_keep.max(1),
                        gap: -log_ratio / scale * 1.001,
                    });
                }
                _ => break,
            }
        }
        None
    }

    /// Drops tokens that the cut is sure to drop, so that the stages look up only the rest.
    pub fn apply(self, stages: &[Active], context: Context, survivors: &mut Survivors) {
        let lowering = Lowering { stages: &stages[..self.lowering], context };
        let (mut size, most) =
            (self.k.saturating_mul(3).saturating_add(32), lowering.most_tokens() / 2);
        while size < most && survivors.list().is_none() {
            let top = Selection::top(survivors, size);
            // No token outside the list is above its last, and the stages can only lower it.
            let bar =
                f64::from(top.iter().fold(f32::INFINITY, |least, other| least.min(other.logit)))
                    + self.gap;
            let lowered =
                top.iter().map(|candidate| lowering.lowered(candidate.token, candidate.logit));
            if lowered.filter(|&logit| f64::from(logit) > bar).nth(self.k - 1).is_some() {
                return top.keep();
            }
            size *= 4;
        }
    }
}
