//! The Gumbel-max draw: the survivor with the largest logit - ln E wins.

use crate::kernels;
use crate::math::{ln, round_up};
use crate::sampling::candidates::survivors::{Survivors, View};
use crate::sampling::draw::noise::Noise;

/// Covers the `f32` rounding of the bounds. It costs a little work and never changes a result.
const MARGIN: f64 = 1e-3;

#[derive(Clone, Copy)]
pub struct Winner {
    pub token: u32,
    pub index: u32,
    pub value: f32,
}

/// `lower(token, logit)` gives an entrant's true logit, which is never a higher one.
struct Race<F> {
    noise: Noise,
    best: f64,
    scale: f64,
    lower: F,
    leader: Winner,
    leader_ln_e: f64,
    /// A token whose bound is below this cannot win.
    bar: f64,
}

impl<F: Fn(u32, f32) -> f32> Race<F> {
    /// The best token starts as the leader, which sets a high bar at once.
    fn new(noise: Noise, scale: f64, favourite: Winner, lower: F) -> Self {
        let best = favourite.value.into();
        let leader = Winner { value: lower(favourite.token, favourite.value), ..favourite };
        let mut race = Self { noise, best, scale, lower, leader, leader_ln_e: 0.0, bar: 0.0 };
        race.lead(leader, ln(noise.exponential(leader.token)));
        race
    }

    #[inline(always)]
    fn log_weight(&self, value: f32) -> f64 {
        (f64::from(value) - self.best) * self.scale
    }

    fn lead(&mut self, leader: Winner, ln_e: f64) {
        (self.leader, self.leader_ln_e) = (leader, ln_e);
        self.bar = self.log_weight(leader.value) - ln_e - MARGIN;
    }

    #[inline(always)]
    fn offer(&mut self, entrant: Winner) {
        let bound =
            self.log_weight(entrant.value) + f64::from(self.noise.token_bound(entrant.token));
        if bound >= self.bar && entrant.token != self.leader.token {
            self.compare(entrant);
        }
    }

    fn compare(&mut self, entrant: Winner) {
        let entrant = Winner { value: (self.lower)(entrant.token, entrant.value), ..entrant };
        let ln_e = ln(self.noise.exponential(entrant.token));
        // Comparing differences makes the outcome independent of which other tokens there are.
        let lead = (f64::from(entrant.value) - f64::from(self.leader.value)) * self.scale;
        let handicap = ln_e - self.leader_ln_e;
        if lead > handicap || (lead == handicap && entrant.token < self.leader.token) {
            self.lead(entrant, ln_e);
        }
    }

    /// Opens only the blocks whose maximum and noise could beat the leader. `bounds` is scratch space.
    fn over_row(mut self, view: View, bounds: &mut Vec<f32>) -> Winner {
        let (noise, best, scale, floor) = (self.noise, self.best, self.scale, view.floor);
        kernels::map_indexed(
            view.level,
            view.maxima,
            bounds,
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
                |token, value| self.offer(Winner { token, index: token, value }),
            );
            start = block + 1;
        }
        self.leader
    }
}

/// The winner among `entrants`, which hold the `best` logit.
fn draw_among(
    entrants: impl ExactSizeIterator<Item = Winner> + Clone,
    best: f32,
    floor: f32,
    noise: Noise,
    scale: f64,
) -> Winner {
    let favourite =
        entrants.clone().find(|entrant| entrant.value == best).expect("one is the best");
    if entrants.len() == 1 {
        return favourite;
    }
    let mut race = Race::new(noise, scale, favourite, |_, value| value);
    entrants.filter(|entrant| entrant.value >= floor).for_each(|entrant| race.offer(entrant));
    race.leader
}

impl Survivors<'_> {
    pub fn draw(&mut self, noise: Noise) -> Winner {
        let (best, scale) = (self.best, self.scale);
        let (view, spare) = self.split();
        match view.list {
            Some(list) => {
                let entrant =
                    |(index, (token, value))| Winner { token, index: index as u32, value };
                draw_among(list.iter().enumerate().map(entrant), best, view.floor, noise, scale)
            }
            None => Race::new(noise, scale, favourite(view, best), |_, value| value)
                .over_row(view, &mut spare.floats),
        }
    }

    /// Draws from the spare list, which must hold the best token.
    pub fn draw_gathered(&mut self, noise: Noise, scale: f64) -> Winner {
        let best = self.best;
        let (view, spare) = self.split();
        let entrant = |(index, value)| Winner { token: view.token(index), index, value };
        draw_among(spare.list.iter().map(entrant), best, view.floor, noise, scale)
    }

    /// Draws from a row as if each logit were `lower(token, logit)`, which is finite and no higher.
    /// It declines if the best token falls so far that `MARGIN` would not cover the rounding.
    pub fn draw_lowered(
        &mut self,
        noise: Noise,
        scale: f64,
        lower: impl Fn(u32, f32) -> f32,
    ) -> Option<Winner> {
        let best = self.best;
        let (view, spare) = self.split();
        let race = Race::new(noise, scale, favourite(view, best), lower);
        (race.bar > -100.0).then(|| race.over_row(view, &mut spare.floats))
    }
}

/// The first token of a row with the `best` logit.
fn favourite(view: View, best: f32) -> Winner {
    let block = kernels::first_at_least(view.level, view.maxima, 0, best).unwrap_or(0);
    let mut token = u32::MAX;
    kernels::visit_block(view.level, &view.blocks, block, best, |found, _| {
        token = token.min(found)
    });
    Winner { token, index: token, value: best }
}
