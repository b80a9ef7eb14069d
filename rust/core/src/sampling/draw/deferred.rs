//! Drawing without finding the last cut by mass: only the winner is tested against it.

use super::race;
use crate::kernels::{self, BLOCK, Cut, Fixed};
use crate::sampling::candidates::nucleus::{MassCut, Nucleus};
use crate::sampling::candidates::selection::Selection;
use crate::sampling::candidates::survivors::{Candidate, Survivors};
use crate::sampling::noise::Noise;
use crate::sampling::stages::Active;
use crate::sampling::stages::rule::Effect;

/// A cut that gives the same survivors after the stages that follow it as before them.
#[derive(Clone, Copy, Debug)]
pub struct DeferredCut {
    /// Its place among the stages.
    pub place: usize,
    pub cut: MassCut,
}

impl DeferredCut {
    pub fn plan(stages: &[Active]) -> Option<Self> {
        let (place, cut) =
            stages.iter().enumerate().rev().find_map(|(place, stage)| match stage.effect() {
                Effect::KeepsMass(cut) => Some((place, cut)),
                _ => None,
            })?;
        let commutes = |later: &Active| match later.effect() {
            Effect::Scales(_) => true,
            Effect::KeepsNearBest { min_keep, .. } => cut.is_by_likelihood() && min_keep <= 1,
            _ => false,
        };
        stages[place + 1..].iter().all(commutes).then_some(Self { place, cut })
    }
}

/// The token that `nucleus.apply` and a draw would give.
///
/// If the winner among all is inside the cut, it is the winner inside too. If not, the cut lies
/// among the tokens that rank before it, so the draw is repeated there with the same noise.
pub fn draw(mut nucleus: Nucleus, survivors: &mut Survivors, noise: Noise) -> Candidate {
    for _ in 0..8 {
        let (winner, order) = (race::run(survivors, noise), nucleus.order);
        let before = Selection::of(
            survivors,
            Cut { order, key: order.key(winner.logit), before: winner.index as usize },
        );
        let (cut, count, mass) = (nucleus.cut, before.len(), before.mass(nucleus.softmax));
        let keeps = |total| cut.keeps(count, mass, total);
        if count < cut.min_keep.max(1)
            || least_rest(&nucleus, before.survivors(), winner)
                .is_some_and(|rest| keeps(mass + rest))
            || keeps(nucleus.total(before.survivors()))
        {
            return winner;
        }
        before.keep();
    }
    nucleus.apply(survivors);
    race::run(survivors, noise)
}

/// A lower bound on the mass from the winner on, which saves most passes over a whole row: the winner,
/// and the best token of each block that lies wholly below it.
fn least_rest(nucleus: &Nucleus, survivors: &Survivors, winner: Candidate) -> Option<Fixed> {
    let view = survivors.view();
    if nucleus.known_total.is_some() || view.list.is_some() {
        return None;
    }
    let mass_from = |logits, floor| kernels::mass_of(view.level, logits, floor, nucleus.softmax);
    let mut alone = [f32::NEG_INFINITY; BLOCK];
    alone[0] = winner.logit;
    Some(
        mass_from(&alone, f32::MIN) + mass_from(view.maxima, nucleus.floor)
            - mass_from(view.maxima, winner.logit),
    )
}
