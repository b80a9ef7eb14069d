//! Drawing before a long history's penalties, where no cut would make a head of use.
//!
//! A logit before stages that raise none is a bound, so they are looked up only for tokens that
//! could win. Where the proof fails, nothing has changed and the stages run as usual.

use super::deferred::surely_keeps;
use super::race;
use crate::kernels::{Cut, Softmax};
use crate::math::saturate;
use crate::sampling::candidates::nucleus::MassCut;
use crate::sampling::candidates::selection::Selection;
use crate::sampling::candidates::survivors::Survivors;
use crate::sampling::noise::Noise;
use crate::sampling::stages::Active;
use crate::sampling::stages::rule::{Adjustment, Context, Effect};

/// Up to this many edits are quicker to make than to avoid.
const FEW: usize = 256;

/// The most tokens that the first stages change, as far as they only lower logits.
pub fn lowered_tokens(stages: &[Active], context: Context) -> usize {
    lowering(stages).map(|stage| stage.most_tokens(context)).sum()
}

fn lowering(stages: &[Active]) -> impl Iterator<Item = &dyn Adjustment> {
    stages.iter().map_while(|stage| stage.adjustment().filter(|stage| stage.only_lowers()))
}

/// For stages that lower logits, and then at most a temperature and top_p.
#[derive(Clone, Copy, Debug)]
pub struct LoweredDraw {
    scale: f64,
    /// With one over the temperature at its place.
    top_p: Option<(MassCut, f64)>,
}

impl LoweredDraw {
    pub fn plan(stages: &[Active]) -> Option<Self> {
        let start = Some(lowering(stages).count()).filter(|&count| count > 0)?;
        let mut draw = Self { scale: 1.0, top_p: None };
        for stage in &stages[start..] {
            match stage.effect() {
                Effect::Scales(scale) => draw.scale = scale,
                Effect::KeepsMass(cut) if cut.is_by_likelihood() => {
                    draw.top_p = Some((cut, draw.scale))
                }
                _ => return None,
            }
        }
        Some(draw)
    }

    /// The token that the stages and the draw would give, if it is easy to tell.
    pub fn attempt(
        &self,
        stages: &[Active],
        context: Context,
        survivors: &mut Survivors,
        noise: Noise,
    ) -> Option<u32> {
        let count = lowered_tokens(stages, context);
        if count <= FEW || survivors.list().is_some() {
            return None;
        }
        let lowered = |token, logit| {
            lowering(stages).fold(logit, |logit, stage| stage.adjusted(context, token, logit))
        };
        let winner = race::lowered(survivors, noise, self.scale, lowered)?;
        let Some((cut, scale)) = self.top_p else { return Some(winner.token) };
        // The tokens a little below the winner make the lower bound on the total a useful one.
        let least = saturate(f64::from(winner.logit) - 2.0 / scale);
        let mut near = Selection::at_most(survivors, Cut::at_least(least), count / 2)?;
        near.map_logits(lowered);
        let best = near.iter().fold(winner.logit, |best, other| best.max(other.logit));
        surely_keeps(cut, near, winner, Softmax::new(best, scale)).then_some(winner.token)
    }
}
