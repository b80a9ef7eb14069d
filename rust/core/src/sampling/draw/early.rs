//! Drawing before the last stages have run, and proving that they would keep the winner.
//!
//! A cut only removes tokens, so a winner that it keeps is the winner after it too. Where the proof
//! fails, nothing has changed and the stages run as usual.

use super::lowering::{self, Lowering};
use super::race;
use crate::kernels::{Cut, Softmax};
use crate::math::saturate;
use crate::sampling::candidates::nucleus::MassCut;
use crate::sampling::candidates::selection::Selection;
use crate::sampling::candidates::survivors::{Candidate, Survivors};
use crate::sampling::noise::Noise;
use crate::sampling::stages::Active;
use crate::sampling::stages::rule::{Context, Effect};

/// Up to this many tokens are quicker to go through one by one than a row is.
const FEW: usize = 256;

/// One over the temperature at some stage. `None` is whatever the earlier stages left.
type Scale = Option<f64>;

/// What the last stages do, if none of them does the same as another.
#[derive(Clone, Copy, Debug, Default)]
struct LastStages {
    top: Option<usize>,
    near_best: Option<(f64, Scale)>,
    mass: Option<(MassCut, Scale)>,
    scale: Scale,
}

impl LastStages {
    fn of(stages: &[Active]) -> Option<Self> {
        let mut last = Self::default();
        for stage in stages {
            let is_new = match stage.effect() {
                Effect::Scales(scale) => last.scale.replace(scale).is_none(),
                Effect::KeepsTop(k) => last.top.replace(k).is_none(),
                Effect::KeepsNearBest { log_ratio, min_keep: 0 | 1 } => {
                    last.near_best.replace((log_ratio, last.scale)).is_none()
                }
                Effect::KeepsMass(cut) if cut.is_by_likelihood() && cut.min_keep <= 1 => {
                    last.mass.replace((cut, last.scale)).is_none()
                }
                _ => false,
            };
            is_new.then_some(())?;
        }
        Some(last)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct EarlyDraw {
    /// How many stages run before it is tried.
    pub start: usize,
    /// How many stages it stands for that only lower logits.
    lowering: usize,
    last: LastStages,
}

impl EarlyDraw {
    pub fn plan(stages: &[Active]) -> Option<Self> {
        let (start, last) = (0..=stages.len())
            .find_map(|start| Some((start, LastStages::of(&stages[start..])?)))?;
        if last.near_best.is_some() {
            return Some(Self { start, lowering: 0, last });
        }
        let follows_lowering = start > 0 && start == lowering::leading(stages);
        (follows_lowering && last.top.is_none()).then_some(Self { start: 0, lowering: start, last })
    }

    /// The token that the stages from `start` on and the draw would give, if it is easy to tell.
    pub fn attempt(
        &self,
        stages: &[Active],
        context: Context,
        survivors: &mut Survivors,
        noise: Noise,
    ) -> Option<u32> {
        let winner = match self.last.near_best {
            Some((log_ratio, scale)) => {
                let least = survivors.threshold_at(scale.unwrap_or(survivors.scale), log_ratio);
                self.among_near_best(least, survivors, noise)
            }
            None => self.before_lowering(
                Lowering { stages: &stages[..self.lowering], context },
                survivors,
                noise,
            ),
        };
        winner.map(|winner| winner.token)
    }

    /// If min_p keeps no more tokens than top_k, top_k matters only to the total in top_p.
    fn among_near_best(
        &self,
        least: f32,
        survivors: &mut Survivors,
        noise: Noise,
    ) -> Option<Candidate> {
        let (best, scale_so_far) = (survivors.best, survivors.scale);
        let most = self.last.top.map_or(FEW, |k| k.min(FEW));
        let near = Selection::at_most(survivors, Cut::at_least(least), most)?;
        let winner = race::among(&near, noise, self.last.scale.unwrap_or(scale_so_far));
        let is_kept = self.last.mass.is_none_or(|(cut, scale)| {
            surely_keeps(cut, near, winner, Softmax::new(best, scale.unwrap_or(scale_so_far)))
        });
        is_kept.then_some(winner)
    }

    /// A logit before its penalties is a bound, so they are looked up only for tokens that could win.
    fn before_lowering(
        &self,
        lowering: Lowering,
        survivors: &mut Survivors,
        noise: Noise,
    ) -> Option<Candidate> {
        let lowered_tokens = lowering.most_tokens();
        if lowered_tokens <= FEW || survivors.list().is_some() {
            return None;
        }
        let lowered = |token, logit| lowering.lowered(token, logit);
        let winner = race::lowered(survivors, noise, self.last.scale.unwrap_or(1.0), lowered)?;
        let Some((cut, scale)) = self.last.mass else { return Some(winner) };
        let scale = scale.unwrap_or(1.0);
        // The tokens a little below the winner make the bound on the total a useful one.
        let least = saturate(f64::from(winner.logit) - 2.0 / scale);
        let mut head = Selection::at_most(survivors, Cut::at_least(least), lowered_tokens / 2)?;
        head.map_logits(lowered);
        let best = head.iter().fold(winner.logit, |best, other| best.max(other.logit));
        surely_keeps(cut, head, winner, Softmax::new(best, scale)).then_some(winner)
    }
}

/// Whether `cut` is sure to keep `winner`, going by `head` alone. That must hold the winner and all
/// that rank before it. Any other survivors in it raise the lower bound on the total.
fn surely_keeps(cut: MassCut, mut head: Selection, winner: Candidate, softmax: Softmax) -> bool {
    let is_before = |other: Candidate| {
        other.logit > winner.logit || (other.logit == winner.logit && other.index < winner.index)
    };
    let count = head.iter().filter(|&other| is_before(other)).count();
    if count == 0 {
        return true;
    }
    let (mut mass, mut total) = (0, 0);
    for (other, weight) in head.weighted(softmax) {
        total += weight;
        mass += if is_before(other) { weight } else { 0 };
    }
    cut.keeps(count, mass, total)
}
