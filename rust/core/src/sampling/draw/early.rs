//! Drawing before the last stages have run, and proving that they would keep the winner.
//!
//! A cut only removes tokens, so a winner that it keeps is the winner after it too. Where the proof
//! fails, nothing has changed and the stages run as usual.

use crate::kernels::{Cut, Softmax};
use crate::math::{ln, saturate};
use crate::sampling::candidates::survivors::Survivors;
use crate::sampling::draw::noise::Noise;
use crate::sampling::draw::race::Winner;
use crate::sampling::history::counts::Penalties;
use crate::sampling::stages::nucleus::surely_in_top_p;
use crate::sampling::stages::scale_of;
use crate::sampling::{Sampler, Settings, Stage};

/// Up to this many tokens are quicker to go through one by one than a row is.
const FEW: usize = 256;

/// The stages at the end of a chain that are a fixed temperature, top_k, top_p or min_p.
#[derive(Debug)]
pub(crate) struct Tail {
    /// Where among the needed stages the trial is made.
    pub start: usize,
    /// Whether it stands for the penalties and DRY too, since there is no min_p to narrow the row.
    before_penalties: bool,
    stages: Vec<Stage>,
}

impl Tail {
    pub fn find(settings: &Settings, needed: &[Stage]) -> Option<Self> {
        let is_fixed = settings.dynatemp_range == 0.0 && settings.temperature > 0.0;
        let fits = |stage: &Stage| match stage {
            Stage::Temperature => is_fixed,
            Stage::TopK | Stage::TopP | Stage::MinP => settings.min_keep <= 1,
            _ => false,
        };
        let start = needed.iter().rposition(|stage| !fits(stage)).map_or(0, |last| last + 1);
        let (head, stages) = (&needed[..start], needed[start..].to_vec());
        if stages.contains(&Stage::MinP) {
            return Some(Self { start, before_penalties: false, stages });
        }
        let penalises = matches!(head, [Stage::Penalties] | [Stage::Penalties, Stage::Dry]);
        (penalises && settings.only_lowers() && !stages.contains(&Stage::TopK)).then_some(Self {
            start: 0,
            before_penalties: true,
            stages,
        })
    }
}

impl Sampler {
    /// The token that the stages from `tail.start` on and the draw would give, if it is easy to tell.
    pub(crate) fn try_draw(
        &self,
        tail: &Tail,
        survivors: &mut Survivors,
        noise: Noise,
    ) -> Option<u32> {
        let winner = if tail.before_penalties {
            self.draw_before_penalties(tail, survivors, noise)
        } else {
            self.draw_above_min_p(tail, survivors, noise)
        };
        winner.map(|winner| winner.token)
    }

    /// One over the temperature that `stage` sees, or with `None` the draw.
    fn scale_at(&self, tail: &Tail, stage: Option<Stage>, survivors: &Survivors) -> f64 {
        let mut earlier = tail.stages.iter().take_while(|&&other| Some(other) != stage);
        if earlier.any(|&other| other == Stage::Temperature) {
            scale_of(self.settings().temperature)
        } else {
            survivors.scale
        }
    }

    /// If min_p keeps no more tokens than top_k, top_k matters only to the total in top_p.
    fn draw_above_min_p(
        &self,
        tail: &Tail,
        survivors: &mut Survivors,
        noise: Noise,
    ) -> Option<Winner> {
        let settings = self.settings();
        let scale = |stage| self.scale_at(tail, stage, survivors);
        let [for_min_p, for_top_p, for_draw] =
            [Some(Stage::MinP), Some(Stage::TopP), None].map(scale);
        let most = if tail.stages.contains(&Stage::TopK) { settings.top_k.min(FEW) } else { FEW };
        let cut = Cut::at_least(survivors.threshold_at(for_min_p, ln(settings.min_p)));
        if !survivors.gather_few(cut, most) {
            return None;
        }
        let winner = survivors.draw_gathered(noise, for_draw);
        let softmax = Softmax::new(survivors.best, for_top_p);
        (!tail.stages.contains(&Stage::TopP)
            || surely_in_top_p(survivors, winner, softmax, settings.top_p))
        .then_some(winner)
    }

    /// A logit before its penalties is a bound, so they are looked up only for tokens that could win.
    fn draw_before_penalties(
        &self,
        tail: &Tail,
        survivors: &mut Survivors,
        noise: Noise,
    ) -> Option<Winner> {
        let (settings, history) = (self.settings(), &self.history);
        if history.counted().len() <= FEW || survivors.split().0.list.is_some() {
            return None;
        }
        let [for_top_p, for_draw] =
            [Some(Stage::TopP), None].map(|stage| self.scale_at(tail, stage, survivors));
        let mut lengths = std::mem::take(&mut survivors.spare.lengths);
        let (penalties, dry) =
            (Penalties::of(settings), history.dry_losses(settings, &mut lengths));
        let lower = |token, logit| {
            saturate(f64::from(penalties.apply(logit, history.count(token), 1.0)) - dry.of(token))
        };
        let winner = survivors.draw_lowered(noise, for_draw, lower).filter(|&winner| {
            if !tail.stages.contains(&Stage::TopP) {
                return true;
            }
            // The tokens a little below the winner make the bound on the total a useful one.
            let cut = Cut::at_least(saturate(f64::from(winner.value) - 2.0 / for_top_p));
            if !survivors.gather_few(cut, history.counted().len() / 2) {
                return false;
            }
            let (list, mut best) = (&mut survivors.spare.list, winner.value);
            for (&token, value) in list.indices.iter().zip(&mut list.values) {
                *value = lower(token, *value);
                best = best.max(*value);
            }
            surely_in_top_p(survivors, winner, Softmax::new(best, for_top_p), settings.top_p)
        });
        survivors.spare.lengths = lengths;
        winner
    }
}
