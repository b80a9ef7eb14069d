//! top_p and typical: keep the shortest prefix, in some order, that holds a share of the mass.

use crate::kernels::{self, BLOCK, Cut, Fixed, Order, Softmax};
use crate::math::{ordinal, saturate};
use crate::sampling::candidates::survivors::Survivors;
use crate::sampling::draw::noise::Noise;
use crate::sampling::draw::race::Winner;

/// One such cut, fixed by the survivors at its place in the chain.
#[derive(Clone, Copy)]
pub struct Nucleus {
    order: Order,
    share: f64,
    min_keep: usize,
    softmax: Softmax,
    floor: f32,
    /// The mass of all those survivors, once it has been needed.
    total: Option<Fixed>,
}

impl Nucleus {
    pub fn top_p(survivors: &mut Survivors, share: f64, min_keep: usize) -> Self {
        let (softmax, floor) = (survivors.softmax(), survivors.split().0.floor);
        Self { order: Order::Likely, share, min_keep: min_keep.max(1), softmax, floor, total: None }
    }

    pub fn typical(survivors: &mut Survivors, share: f64, min_keep: usize) -> Self {
        let base = Self::top_p(survivors, share, min_keep);
        let (view, _) = survivors.split();
        let [total, gap] =
            kernels::mass_and_gap(view.level, &view.blocks, view.maxima, view.floor, base.softmax);
        let mean_gap = gap as f64 / total as f64 / base.softmax.rate();
        let order = Order::Typical { best: base.softmax.best * 0.5, gap: saturate(mean_gap * 0.5) };
        Self { order, total: Some(total), ..base }
    }

    /// Whether a token stays, given how many rank before it and their mass.
    fn keeps(&self, count: usize, mass: Fixed, total: Fixed) -> bool {
        let share = mass as f64 / total as f64;
        count < self.min_keep
            || match self.order {
                Order::Likely => share < self.share,
                Order::Typical { .. } => share <= self.share,
            }
    }

    fn total(&mut self, survivors: &mut Survivors) -> Fixed {
        let (view, _) = survivors.split();
        *self.total.get_or_insert_with(|| {
            kernels::mass(view.level, &view.blocks, view.maxima, self.floor, self.softmax)
        })
    }

    /// Gathers what `cut` admits, and returns the count and the mass.
    fn gather(&self, survivors: &mut Survivors, cut: Cut) -> (usize, Fixed) {
        survivors.gather(cut);
        let (view, spare) = survivors.split();
        if spare.list.len() == 0 {
            return (0, 0);
        }
        (spare.list.len(), kernels::mass_of(view.level, &spare.list.values, f32::MIN, self.softmax))
    }

    /// Finds the cut. Only the tokens down to a little past it are sorted.
    pub fn apply(mut self, survivors: &mut Survivors) {
        let total = self.total(survivors);
        for halvings in [4.0, 8.0, 11.0, 14.0, 17.0, 20.0, 24.0, 32.0, f64::INFINITY] {
            let reach = (halvings / self.softmax.rate()) as f32;
            let key = match self.order {
                Order::Likely => reach - self.softmax.best,
                Order::Typical { .. } => reach * 0.5,
            };
            let (count, mass) =
                self.gather(survivors, Cut { order: self.order, key, before: usize::MAX });
            if !self.keeps(count, mass, total) {
                break;
            }
        }
        let (view, spare) = survivors.split();
        kernels::weights(view.level, &spare.list.values, self.softmax, &mut spare.floats);
        spare.ranks.clear();
        let rank = |((_, value), place)| u64::from(ordinal(self.order.key(value))) << 32 | place;
        spare.ranks.extend(spare.list.iter().zip(0u64..).map(rank));
        spare.ranks.sort_unstable();
        let mut mass = 0;
        for (count, place) in spare.ranks.iter().map(|&rank| rank as u32 as usize).enumerate() {
            if !self.keeps(count, mass, total) {
                spare.list.retain(Cut {
                    order: self.order,
                    key: self.order.key(spare.list.values[place]),
                    before: place,
                });
                break;
            }
            mass += kernels::fixed(spare.floats[place]);
        }
        survivors.adopt();
    }

    /// Draws the token that `apply` and a draw would, without finding the cut.
    ///
    /// If the winner among all is inside the cut, it is the winner inside too. If not, the cut lies
    /// among the tokens that rank before it, so the draw is repeated there with the same noise.
    pub fn draw(mut self, survivors: &mut Survivors, noise: Noise) -> Winner {
        for _ in 0..8 {
            let winner = survivors.draw(noise);
            let cut = Cut {
                order: self.order,
                key: self.order.key(winner.value),
                before: winner.index as usize,
            };
            let (count, mass) = self.gather(survivors, cut);
            if count < self.min_keep || self.surely_keeps(survivors, winner, count, mass) {
                return winner;
            }
            let total = self.total(survivors);
            if self.keeps(count, mass, total) {
                return winner;
            }
            survivors.adopt();
        }
        self.apply(survivors);
        survivors.draw(noise)
    }

    /// Tests against a lower bound on the total, which saves most passes over a whole row: the
    /// winner, the tokens before it, and the best token of each block that lies wholly below it.
    fn surely_keeps(
        &self,
        survivors: &mut Survivors,
        winner: Winner,
        count: usize,
        mass: Fixed,
    ) -> bool {
        let (view, spare) = survivors.split();
        if self.total.is_some() || view.list.is_some() {
            return false;
        }
        let maxima_from = |floor| kernels::mass_of(view.level, view.maxima, floor, self.softmax);
        kernels::weights(view.level, &[winner.value; BLOCK], self.softmax, &mut spare.floats);
        let rest =
            kernels::fixed(spare.floats[0]) + maxima_from(self.floor) - maxima_from(winner.value);
        self.keeps(count, mass, mass + rest)
    }
}

/// Whether top_p is sure to keep `winner`, going by the spare list alone. That must hold the winner
/// and all that rank before it. Any other survivors in it raise the lower bound on the total.
pub fn surely_in_top_p(
    survivors: &mut Survivors,
    winner: Winner,
    softmax: Softmax,
    share: f64,
) -> bool {
    let (view, spare) = survivors.split();
    let is_before = |(index, value): (u32, f32)| {
        value > winner.value || (value == winner.value && index < winner.index)
    };
    let count = spare.list.iter().filter(|&entry| is_before(entry)).count();
    if count == 0 {
        return true;
    }
    kernels::weights(view.level, &spare.list.values, softmax, &mut spare.floats);
    let (mut mass, mut total) = (0, 0);
    for (entry, &weight) in spare.list.iter().zip(&spare.floats) {
        total += kernels::fixed(weight);
        mass += if is_before(entry) { kernels::fixed(weight) } else { 0 };
    }
    Nucleus::top_p(survivors, share, 1).keeps(count, mass, total)
}
