//! Keeping the shortest prefix of the survivors, in some order, that holds a share of their mass.

use super::bracket;
use super::selection::{Edge, Selection};
use super::survivors::Survivors;
use crate::kernels::estimate::{self, Estimate};
use crate::kernels::{self, Cut, Order, Softmax, to_float};
use crate::math::{Bounds, saturate};

/// Up to this many tokens are quicker to copy out and weigh than the whole row is to sum.
pub const SHALLOW: usize = 2048;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ranking {
    Likelihood,
    /// By how near a token's surprise is to the entropy.
    Typicality,
}

#[derive(Clone, Copy, Debug)]
pub struct MassCut {
    pub ranking: Ranking,
    pub share: f64,
    pub min_keep: usize,
}

impl MassCut {
    pub fn is_by_likelihood(self) -> bool {
        self.ranking == Ranking::Likelihood
    }

    /// Whether a token stays, given how many rank before it and their mass.
    pub fn keeps(self, count: usize, mass: f64, total: f64) -> bool {
        let share = mass / total;
        count < self.min_keep.max(1)
            || if self.is_by_likelihood() { share < self.share } else { share <= self.share }
    }
}

/// One such cut, fixed by the survivors at its place among the stages.
#[derive(Clone, Copy)]
pub struct Nucleus {
    pub cut: MassCut,
    pub order: Order,
    pub softmax: Softmax,
    pub floor: f32,
    /// What is known so far of the mass of all those survivors.
    pub total: Bounds,
    /// While the entropy is only bounded, two keys that are this near may rank either way.
    pub blur: f32,
}

impl Nucleus {
    /// It sums nothing yet, so typicality has no order until `estimate` or `make_exact`.
    pub fn new(cut: MassCut, survivors: &Survivors) -> Self {
        let (softmax, floor) = (survivors.softmax(), survivors.view().floor);
        Self { cut, order: Order::Likely, softmax, floor, total: Bounds::ANY, blur: 0.0 }
    }

    /// Bounds the sums, unless that has been done.
    pub fn estimate(&mut self, survivors: &Survivors) {
        let (view, Self { floor, softmax, .. }) = (survivors.view(), *self);
        if self.total != Bounds::ANY {
            return;
        } else if survivors.is_small() {
            return self.make_exact(survivors);
        }
        let sums = if self.cut.is_by_likelihood() {
            estimate::mass(view.level, &view.blocks, view.maxima, floor, softmax)
                .map(|sum| [sum; 2])
        } else {
            estimate::mass_and_gap(view.level, &view.blocks, view.maxima, floor, softmax)
        };
        match sums {
            Some(sums) => self.take_sums(sums.map(Estimate::bounds)),
            None => self.make_exact(survivors),
        }
    }

    pub fn make_exact(&mut self, survivors: &Survivors) {
        let (view, Self { floor, softmax, .. }) = (survivors.view(), *self);
        if !self.total.is_exact() {
            let sums = if self.cut.is_by_likelihood() {
                [kernels::mass(view.level, &view.blocks, view.maxima, floor, softmax); 2]
            } else {
                kernels::mass_and_gap(view.level, &view.blocks, view.maxima, floor, softmax)
            };
            self.take_sums(sums.map(|sum| Bounds::exactly(to_float(sum))));
        }
    }

    fn take_sums(&mut self, [total, gap]: [Bounds; 2]) {
        self.total = total;
        if !self.cut.is_by_likelihood() {
            let [low, high] = [gap.low / total.high, gap.high / total.low]
                .map(|mean| saturate(mean / self.softmax.rate() * 0.5));
            self.order = Order::Typical { best: self.softmax.best * 0.5, gap: low };
            // Each key is off by high - low at most, and by its rounding, which the caller adds.
            self.blur = 2.0 * (high - low);
        }
    }

    /// Whether the token stays that so many rank before, with that mass. `None` if the bounds do not tell.
    pub fn verdict(&self, count: usize, mass: Bounds) -> Option<bool> {
        let surely = self.cut.keeps(count, mass.high, self.total.low);
        (surely || !self.cut.keeps(count, mass.low, self.total.high)).then_some(surely)
    }

    /// Finds the cut, with as few exact sums as it takes.
    pub fn apply(mut self, survivors: &mut Survivors) {
        if self.cut.is_by_likelihood() {
            self.estimate(survivors);
            if self.apply_within(survivors, SHALLOW) || self.apply_in_tail(survivors) {
                return;
            }
        }
        self.make_exact(survivors);
        self.apply_within(survivors, usize::MAX);
    }

    /// Makes the cut if it lies among the first `most` tokens, and is the same for any total within
    /// the bounds. Else it changes nothing.
    pub fn apply_within(&self, survivors: &mut Survivors, most: usize) -> bool {
        let keeps = |count, mass| self.cut.keeps(count, mass, self.total.low);
        for halvings in [4.0, 8.0, 11.0, 14.0, 17.0, 20.0, 24.0, 32.0, f64::INFINITY] {
            let depth = (halvings / self.softmax.rate()) as f32;
            let key =
                if self.cut.is_by_likelihood() { depth - self.softmax.best } else { depth * 0.5 };
            let cut = Cut { order: self.order, key, before: usize::MAX };
            // A block that is open mostly holds two such tokens or more.
            if self.cut.is_by_likelihood() && survivors.blocks_from(-key) > most / 3 {
                break;
            }
            let Some(mut head) = Selection::at_most(survivors, cut, most) else { break };
            if halvings == f64::INFINITY || !keeps(head.len(), to_float(head.mass(self.softmax))) {
                let Edge { cut, count, mass } = head.edge(self.order, self.softmax, (0, 0), keeps);
                let is_all = cut.is_none() && halvings == f64::INFINITY;
                if !is_all && self.verdict(count, Bounds::exactly(mass)) != Some(false) {
                    break;
                }
                cut.inspect(|&cut| head.narrow(cut));
                head.keep();
                return true;
            }
        }
        false
    }

    /// One exact pass gives the total and the mass above a band of logits. If the cut is in the band,
    /// only that is copied out, and the survivors stay in their row.
    fn apply_in_tail(&mut self, survivors: &mut Survivors) -> bool {
        if survivors.width() < 4 * SHALLOW {
            return false;
        }
        let (view, Self { floor, softmax, cut, .. }) = (survivors.view(), *self);
        let tail = (1.0 - cut.share) * self.total.low;
        let [low, high] = bracket::around(view, survivors.width(), softmax, tail);
        let [total, above] =
            kernels::mass_and_head(view.level, &view.blocks, view.maxima, floor, softmax, high);
        self.total = Bounds::exactly(to_float(total));
        // The count matters only beside min_keep.
        let count = if cut.min_keep > 1 { survivors.count_from(high) } else { 1 };
        let keeps = |count, mass| cut.keeps(count, mass, to_float(total));
        if !keeps(count, to_float(above)) {
            return false;
        }
        let mut band = Selection::between(survivors, low, high);
        let Edge { cut: Some(edge), mass, .. } =
            band.edge(Order::Likely, softmax, (count, above), keeps)
        else {
            return false;
        };
        let is_tie_split = band
            .iter()
            .any(|other| other.logit == -edge.key && (other.index as usize) < edge.before);
        if is_tie_split {
            Selection::of(survivors, edge).keep();
        } else {
            survivors.keep_from((-edge.key).next_up(), 1);
        }
        survivors.note_mass(softmax, mass);
        true
    }
}
