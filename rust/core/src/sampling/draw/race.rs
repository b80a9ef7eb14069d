//! The Gumbel-max draw: the survivor with the largest logit - ln E wins.

use crate::kernels;
use crate::math::{exp, ln, round_up};
use crate::sampling::candidates::selection::Selection;
use crate::sampling::candidates::survivors::{Candidate, Survivors, View};
use crate::sampling::noise::Noise;

/// Covers the `f32` rounding of the bounds. It costs a little work and never changes a result.
const MARGIN: f64 = 1e-3;

/// `lower(token, logit)` gives an entrant's true logit, which is never a higher one.
struct GumbelMax<F> {
    noise: Noise,
    best: f64,
    scale: f64,
    lower: F,
    leader: Candidate,
    leader_ln_e: f64,
    /// A token whose bound is below this cannot win.
    bar: f64,
}

impl<F: Fn(u32, f32) -> f32> GumbelMax<F> {
    /// The best token starts as the leader, which sets a high bar at once.
    fn new(noise: Noise, scale: f64, favourite: Candidate, lower: F) -> Self {
        let best = favourite.logit.into();
        let leader = Candidate { logit: lower(favourite.token, favourite.logit), ..favourite };
        let mut race = Self { noise, best, scale, lower, leader, leader_ln_e: 0.0, bar: 0.0 };
        race.lead(leader, ln(noise.exponential(leader.token)));
        race
    }

    #[inline(always)]
    fn log_weight(&self, logit: f32) -> f64 {
        (f64::from(logit) - self.best) * self.scale
    }

    fn lead(&mut self, leader: Candidate, ln_e: f64) {
        (self.leader, self.leader_ln_e) = (leader, ln_e);
        self.bar = self.log_weight(leader.logit) - ln_e - MARGIN;
    }

    #[inline(always)]
    fn offer(&mut self, entrant: Candidate) {
        let bound =
            self.log_weight(entrant.logit) + f64::from(self.noise.token_bound(entrant.token));
        if bound >= self.bar && entrant.token != self.leader.token {
            self.compare(entrant);
        }
    }

    fn compare(&mut self, entrant: Candidate) {
        let entrant = Candidate { logit: (self.lower)(entrant.token, entrant.logit), ..entrant };
        let ln_e = ln(self.noise.exponential(entrant.token));
        // Comparing differences makes the outcome independent of which other tokens there are.
        let lead = (f64::from(entrant.logit) - f64::from(self.leader.logit)) * self.scale;
        let handicap = ln_e - self.leader_ln_e;
        if lead > handicap || (lead == handicap && entrant.token < self.leader.token) {
            self.lead(entrant, ln_e);
        }
    }

    /// Opens only the blocks whose maximum and noise could beat the leader.
    fn over_row(mut self, survivors: &mut Survivors) -> Candidate {
        let (noise, best, scale, floor) =
            (self.noise, self.best, self.scale, survivors.view().floor);
        let (view, bounds) = survivors.bound_blocks(
            #[inline(always)]
            move |block, maximum| {
                let bound = ((f64::from(maximum) - best) * scale) as f32 + noise.block_bound(block);
                if maximum >= floor { bound } else { f32::NEG_INFINITY }
            },
        );
        let mut start = 0;
        while let Some(block) = kernels::first_at_least(view.level, bounds, start, self.bar as f32)
        {
            let least = round_up(best + (self.bar - f64::from(noise.block_bound(block))) / scale);
            kernels::visit_block(
                view.level,
                &view.blocks,
                block,
                least.max(floor),
                #[inline(always)]
                |token, logit| self.offer(Candidate { token, index: token, logit }),
            );
            start = block + 1;
        }
        self.leader
    }
}

/// The winner among those of `entrants` that reach `floor`, of which there is one at least.
fn over_list(
    entrants: impl ExactSizeIterator<Item = Candidate> + Clone,
    floor: f32,
    noise: Noise,
    scale: f64,
) -> Candidate {
    let favourite = entrants
        .clone()
        .reduce(|best, other| if other.logit > best.logit { other } else { best })
        .expect("one is the best");
    if entrants.len() == 1 {
        return favourite;
    }
    let mut race = GumbelMax::new(noise, scale, favourite, |_, logit| logit);
    entrants.filter(|entrant| entrant.logit >= floor).for_each(|entrant| race.offer(entrant));
    race.leader
}

/// The winner among all the survivors.
pub fn run(survivors: &mut Survivors, noise: Noise) -> Candidate {
    run_at(survivors.scale, survivors, noise)
}

/// The same at another temperature.
pub fn run_at(scale: f64, survivors: &mut Survivors, noise: Noise) -> Candidate {
    let (best, view) = (survivors.best, survivors.view());
    match view.list {
        Some(list) => {
            let entrant = |(index, (token, logit))| Candidate { token, index: index as u32, logit };
            over_list(list.iter().enumerate().map(entrant), view.floor, noise, scale)
        }
        None => GumbelMax::new(noise, scale, favourite(view, best), |_, logit| logit)
            .over_row(survivors),
    }
}

/// The winner within a selection, which must hold a token.
pub fn among(selection: &Selection, noise: Noise) -> Candidate {
    among_at(selection.survivors().scale, selection, noise)
}

/// The same at another temperature.
pub fn among_at(scale: f64, selection: &Selection, noise: Noise) -> Candidate {
    over_list(selection.iter(), f32::MIN, noise, scale)
}

/// For a token that has not been seen, what it takes to beat a leader.
#[derive(Clone, Copy)]
pub struct Bar {
    noise: Noise,
    scale: f64,
    logit: f64,
    ln_e: f64,
}

impl Bar {
    pub fn new(leader: Candidate, noise: Noise, scale: f64) -> Self {
        let ln_e = ln(noise.exponential(leader.token));
        Self { noise, scale, logit: leader.logit.into(), ln_e }
    }

    /// With a logit below about this, `token` loses.
    pub fn least_logit(self, token: u32) -> f32 {
        let gumbel = f64::from(self.noise.token_bound(token)) + MARGIN;
        (self.logit - (gumbel + self.ln_e) / self.scale) as f32
    }

    /// With a logit up to `ceiling`, a token whose E is above this loses.
    pub fn most_noise(self, ceiling: f32) -> f64 {
        exp(self.ln_e + (f64::from(ceiling) - self.logit) * self.scale + MARGIN)
    }
}

/// Draws from a row as if each logit were `lower(token, logit)`, which is finite and no higher.
/// It declines if the best token falls so far that `MARGIN` would not cover the rounding.
pub fn lowered(
    survivors: &mut Survivors,
    noise: Noise,
    scale: f64,
    lower: impl Fn(u32, f32) -> f32,
) -> Option<Candidate> {
    let race = GumbelMax::new(noise, scale, favourite(survivors.view(), survivors.best), lower);
    (race.bar > -100.0).then(|| race.over_row(survivors))
}

/// The first token of a row with the `best` logit.
fn favourite(view: View, best: f32) -> Candidate {
    let block = kernels::first_at_least(view.level, view.maxima, 0, best).unwrap_or(0);
    let mut token = u32::MAX;
    kernels::visit_block(view.level, &view.blocks, block, best, |found, _| {
        token = token.min(found)
    });
    Candidate { token, index: token, logit: best }
}
