//! The Gumbel-max draw: the survivor with the largest logit - ln E wins.

use super::noise::Noise;
use super::survivors::Survivors;
use crate::kernels::{self, BLOCK, Cut};
use crate::math::{ln, round_up};

/// Covers the `f32` rounding of the bounds. It costs a little work and never changes a result.
const MARGIN: f64 = 1e-3;

#[derive(Clone, Copy)]
pub struct Winner {
    pub token: u32,
    pub index: u32,
    pub value: f32,
}

struct Race {
    noise: Noise,
    best: f64,
    scale: f64,
    leader: Winner,
    leader_ln_e: f64,
    /// A token whose bound is below this cannot win.
    bar: f64,
}

impl Race {
    #[inline(always)]
    fn offer(&mut self, entrant: Winner) {
        let log_weight = (f64::from(entrant.value) - self.best) * self.scale;
        if log_weight + f64::from(self.noise.token_bound(entrant.token)) >= self.bar {
            self.compare(entrant, log_weight);
        }
    }

    fn compare(&mut self, entrant: Winner, log_weight: f64) {
        if entrant.token == self.leader.token {
            return;
        }
        let ln_e = ln(self.noise.exponential(entrant.token));
        // Comparing differences makes the outcome independent of which other tokens there are.
        let lead = (f64::from(entrant.value) - f64::from(self.leader.value)) * self.scale;
        let handicap = ln_e - self.leader_ln_e;
        if lead > handicap || (lead == handicap && entrant.token < self.leader.token) {
            (self.leader, self.leader_ln_e, self.bar) = (entrant, ln_e, log_weight - ln_e - MARGIN);
        }
    }
}

impl Survivors<'_> {
    pub fn draw(&mut self, noise: Noise) -> Winner {
        // The best token starts as the leader, which sets a high bar at once.
        let (best, scale) = (self.best, self.scale);
        let (view, _) = self.split();
        let block = kernels::first_at_least(view.level, view.maxima, 0, best).unwrap_or(0);
        self.gather(Cut { before: (block + 1) * BLOCK, ..Cut::at_least(best) });
        let (view, spare) = self.split();
        let index = spare.list.indices.first().copied().unwrap_or(0);
        let leader = Winner { token: view.token(index), index, value: best };
        if view.list.is_some_and(|list| list.len() == 1) {
            return leader;
        }
        let leader_ln_e = ln(noise.exponential(leader.token));
        let best = f64::from(best);
        let mut race = Race { noise, best, scale, leader, leader_ln_e, bar: -leader_ln_e - MARGIN };

        if let Some(list) = view.list {
            for ((token, value), index) in
                list.iter().zip(0..).filter(|((_, value), _)| *value >= view.floor)
            {
                race.offer(Winner { token, index, value });
            }
            return race.leader;
        }
        let (bounds, floor) = (&mut spare.floats, view.floor);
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
        while let Some(block) = kernels::first_at_least(view.level, bounds, start, race.bar as f32)
        {
            let least = round_up(best + (race.bar - f64::from(noise.block_bound(block))) / scale);
            kernels::visit_block(
                view.level,
                &view.blocks,
                block,
                least.max(floor),
                #[inline(always)]
                |token, value| {
                    race.offer(Winner { token, index: token, value });
                },
            );
            start = block + 1;
        }
        race.leader
    }
}
