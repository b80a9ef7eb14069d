//! The head of a row: its likeliest tokens exactly, and bounds on the rest.
//!
//! The stages run on the head alone. Each shows that it treats the head as it would in the whole
//! row, or gives up, and then the caller takes a wider head and at last the row.

use super::{deferred, race};
use crate::device::RestMass;
use crate::kernels::Cut;
use crate::math::{Bounds, exp};
use crate::sampling::candidates::nucleus::Nucleus;
use crate::sampling::candidates::selection::Selection;
use crate::sampling::candidates::survivors::{Candidate, Survivors};
use crate::sampling::noise::Noise;
use crate::sampling::stages::rule::{Context, Effect};
use crate::sampling::stages::{self, Active};

/// What is known of the tokens that are not in the head.
#[derive(Clone, Copy)]
pub struct Rest {
    /// None has a higher logit. It is -inf if there is none.
    pub ceiling: f32,
    /// Whether the bias, the bans, the penalties and DRY change none of them.
    pub is_unadjusted: bool,
    /// Their mass, which is of use only if they are unadjusted.
    pub mass: Option<RestMass>,
}

impl Rest {
    pub fn below(ceiling: f32) -> Self {
        Self { ceiling, is_unadjusted: false, mass: None }
    }
}

pub struct TopTokens<'a> {
    pub survivors: Survivors<'a>,
    rest: Rest,
    /// Whether a cut may have dropped some of the rest, and not all.
    is_rest_cut: bool,
    /// Whether top_k reaches past the head, so that its tokens up to the ceiling may be out.
    is_rank_in_doubt: bool,
    /// A cut by mass that has not been made. It keeps a prefix, so other such cuts may go first.
    nucleus: Option<Nucleus>,
    /// The rest's mass, and what turns it into that cut's weights.
    weighed: Option<(RestMass, f64)>,
}

impl<'a> TopTokens<'a> {
    pub fn new(survivors: Survivors<'a>, rest: Rest) -> Self {
        Self {
            survivors,
            rest,
            is_rest_cut: false,
            is_rank_in_doubt: false,
            nucleus: None,
            weighed: None,
        }
    }

    /// Whether no token outside the head survives.
    pub fn is_closed(&self) -> bool {
        self.rest.ceiling == f32::NEG_INFINITY
    }

    /// The tokens from this logit on are, in their order, the likeliest of the whole row.
    fn least_sure(&self) -> f32 {
        self.rest.ceiling.next_up()
    }

    pub fn has_sure(&self, count: usize) -> bool {
        self.is_closed()
            || (self.survivors.best > self.rest.ceiling
                && (count <= 1 || self.survivors.count_from(self.least_sure()) >= count))
    }

    fn close(&mut self) {
        self.survivors.keep_from(self.least_sure(), 1);
        (self.rest.ceiling, self.is_rank_in_doubt) = (f32::NEG_INFINITY, false);
    }

    /// What turns the rest's mass into weights beside the best token's, at the present temperature.
    fn unit_of_rest(&self) -> Option<f64> {
        let scale = self.rest.mass?.scale;
        (self.rest.is_unadjusted && scale == self.survivors.scale)
            .then(|| exp(self.survivors.log_weight(self.rest.ceiling)))
    }

    /// Runs `stages`, unless the head is too narrow for one of them.
    pub fn run(&mut self, stages: &[Active], context: Context) -> Option<()> {
        for stage in stages {
            let mut closes = false;
            match stage.effect() {
                Effect::Scales(_) => {}
                Effect::KeepsTop(k) if !self.has_sure(k) => {
                    (self.is_rest_cut, self.is_rank_in_doubt) = (true, true);
                    continue;
                }
                Effect::KeepsTop(_) => closes = true,
                Effect::KeepsNearBest { log_ratio, min_keep } => {
                    let kept_anyway =
                        self.nucleus.map_or(usize::MAX, |nucleus| nucleus.cut.min_keep);
                    (self.has_sure(min_keep) && min_keep <= kept_anyway.max(1)).then_some(())?;
                    closes = self.survivors.threshold(log_ratio) > self.rest.ceiling;
                    self.is_rest_cut = true;
                }
                Effect::KeepsMass(cut) if cut.is_by_likelihood() && self.nucleus.is_none() => {
                    self.has_sure(cut.min_keep).then_some(())?;
                    self.defer(Nucleus::new(cut, &self.survivors));
                    continue;
                }
                Effect::Adjusts(adjustment) if !self.is_closed() && !self.is_rest_cut => {
                    (adjustment.only_lowers() || self.rest.is_unadjusted).then_some(())?;
                }
                _ => self.finish()?,
            }
            stages::run(std::slice::from_ref(stage), context, &mut self.survivors);
            if closes {
                self.close();
            }
        }
        Some(())
    }

    /// Bounds the cut's total now, and closes the head if the cut is sure to fall within it.
    fn defer(&mut self, mut nucleus: Nucleus) {
        self.weighed = self.rest.mass.zip(self.unit_of_rest());
        let own = self.survivors.mass();
        nucleus.total = Bounds::exactly(own);
        if !self.is_closed() {
            let rest = self.weighed.map(|(mass, unit)| mass.bound(mass.value * unit));
            let sure = self.survivors.mass_from(self.least_sure());
            nucleus.total = rest.unwrap_or(Bounds::ANY).plus(nucleus.total);
            if self.is_rest_cut {
                nucleus.total.low = sure;
            }
            if nucleus.verdict(usize::MAX, Bounds::exactly(sure)) == Some(false) {
                self.close();
            }
        }
        (self.nucleus, self.is_rest_cut) = (Some(nucleus), true);
    }

    /// Leaves exactly the survivors of the whole row, if they are all in the head.
    pub fn finish(&mut self) -> Option<()> {
        self.is_closed().then_some(())?;
        let nucleus = self.nucleus.take();
        nucleus
            .is_none_or(|nucleus| nucleus.apply_within(&mut self.survivors, usize::MAX))
            .then_some(())
    }

    /// The mass of the whole row's survivors, for a report, if it is known.
    pub fn reported_mass(&mut self) -> Option<f64> {
        if self.is_closed() {
            return self.finish().map(|()| self.survivors.reported_mass());
        }
        (self.has_sure(1) && !self.is_rest_cut).then_some(())?;
        Some(self.survivors.reported_mass() + self.rest.mass?.value * self.unit_of_rest()?)
    }

    /// The winner among the tokens above the ceiling. Once the head is closed, that is the winner.
    pub fn leader(&mut self, noise: Noise) -> Option<Candidate> {
        self.winner_from(self.least_sure(), noise, |_| None)
    }

    /// The winner among the tokens that top_p keeps even if the rest weighs nothing.
    pub fn surely_kept_leader(&mut self, noise: Noise) -> Option<Candidate> {
        let nucleus = self.nucleus?;
        self.nucleus = Some(Nucleus { total: Bounds::exactly(nucleus.total.low), ..nucleus });
        let leader = self.leader(noise);
        self.nucleus = Some(nucleus);
        leader
    }

    /// The winner among all the head's tokens. `probed(token)` is the mass of the
    /// rest that ranks before one that is not above the ceiling.
    pub fn winner(
        &mut self,
        noise: Noise,
        probed: impl Fn(Candidate) -> Option<f64>,
    ) -> Option<Candidate> {
        self.winner_from(f32::MIN, noise, probed)
    }

    fn winner_from(
        &mut self,
        least: f32,
        noise: Noise,
        probed: impl Fn(Candidate) -> Option<f64>,
    ) -> Option<Candidate> {
        (self.has_sure(1) && !self.is_rank_in_doubt).then_some(())?;
        let (ceiling, weighed) = (self.rest.ceiling, self.weighed);
        let entrants = Selection::of(&mut self.survivors, Cut::at_least(least));
        let Some(nucleus) = &self.nucleus else { return Some(race::among(&entrants, noise)) };
        deferred::draw_among(nucleus, entrants, noise, |winner| {
            if winner.logit > ceiling {
                return Some(Bounds::exactly(0.0));
            }
            let (mass, unit) = weighed?;
            Some(mass.bound(probed(winner)? * unit))
        })
    }
}
