//! Drawing among the tokens above min_p, which are a head that needs no search.
//!
//! A cut only removes tokens, so a winner that the other cuts keep is the winner after them too. This
//! is the commonest chain, and running its stages on a [`TopTokens`](super::head::TopTokens) is 6% slower.

use super::deferred::surely_keeps;
use super::race;
use crate::kernels::{Cut, Softmax};
use crate::sampling::candidates::nucleus::MassCut;
use crate::sampling::candidates::selection::Selection;
use crate::sampling::candidates::survivors::Survivors;
use crate::sampling::noise::Noise;
use crate::sampling::stages::Active;
use crate::sampling::stages::rule::Effect;

/// Up to this many tokens are quicker to go through one by one than a row is.
const FEW: usize = 256;

/// One over the temperature at some stage. `None` is whatever the earlier stages left.
type Scale = Option<f64>;

/// The last stages, where they only scale and drop the least likely, and min_p is one of them.
#[derive(Clone, Copy, Debug)]
pub struct NearBest {
    /// How many stages come before them.
    pub start: usize,
    min_p: (f64, Scale),
    top_p: Option<(MassCut, Scale)>,
    /// If min_p keeps no more tokens than top_k, top_k matters only to the total in top_p.
    most: usize,
    scale: Scale,
}

impl NearBest {
    pub fn plan(stages: &[Active]) -> Option<Self> {
        let is_plain = |stage: &Active| match stage.effect() {
            Effect::Scales(_) | Effect::KeepsTop(_) => true,
            Effect::KeepsNearBest { min_keep, .. } => min_keep <= 1,
            Effect::KeepsMass(cut) => cut.is_by_likelihood(),
            _ => false,
        };
        let start = stages.iter().rposition(|stage| !is_plain(stage)).map_or(0, |last| last + 1);
        let (mut min_p, mut top_p, mut top_k, mut scale) = (None, None, None, None);
        for stage in &stages[start..] {
            let is_new = match stage.effect() {
                Effect::KeepsNearBest { log_ratio, .. } => {
                    min_p.replace((log_ratio, scale)).is_none()
                }
                Effect::KeepsMass(cut) => top_p.replace((cut, scale)).is_none(),
                Effect::Scales(new) => scale.replace(new).is_none(),
                Effect::KeepsTop(k) => top_k.replace(k).is_none(),
                _ => false,
            };
            is_new.then_some(())?;
        }
        Some(Self { start, min_p: min_p?, top_p, most: top_k.map_or(FEW, |k| k.min(FEW)), scale })
    }

    /// The token that those stages and the draw would give, if it is easy to tell.
    #[inline]
    pub fn attempt(&self, survivors: &mut Survivors, noise: Noise) -> Option<u32> {
        let (best, so_far, (log_ratio, scale)) = (survivors.best, survivors.scale, self.min_p);
        let least = survivors.threshold_at(scale.unwrap_or(so_far), log_ratio);
        let near = Selection::at_most(survivors, Cut::at_least(least), self.most)?;
        let winner = race::among_at(self.scale.unwrap_or(so_far), &near, noise);
        let is_kept = self.top_p.is_none_or(|(cut, scale)| {
            surely_keeps(cut, near, winner, Softmax::new(best, scale.unwrap_or(so_far)))
        });
        is_kept.then_some(winner.token)
    }
}
