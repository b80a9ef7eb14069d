//! Keeping the shortest prefix of the survivors, in some order, that holds a share of their mass.

use super::selection::Selection;
use super::survivors::Survivors;
use crate::kernels::{self, Cut, Fixed, Order, Softmax};
use crate::math::saturate;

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
    pub fn keeps(self, count: usize, mass: Fixed, total: Fixed) -> bool {
        let share = mass as f64 / total as f64;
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
    /// The mass of all those survivors, once it has been needed.
    pub known_total: Option<Fixed>,
}

impl Nucleus {
    pub fn new(cut: MassCut, survivors: &Survivors) -> Self {
        let (softmax, view) = (survivors.softmax(), survivors.view());
        let likely =
            Self { cut, order: Order::Likely, softmax, floor: view.floor, known_total: None };
        if cut.is_by_likelihood() {
            return likely;
        }
        let [total, gap] =
            kernels::mass_and_gap(view.level, &view.blocks, view.maxima, view.floor, softmax);
        let mean_gap = gap as f64 / total as f64 / softmax.rate();
        let order = Order::Typical { best: softmax.best * 0.5, gap: saturate(mean_gap * 0.5) };
        Self { order, known_total: Some(total), ..likely }
    }

    pub fn total(&mut self, survivors: &Survivors) -> Fixed {
        let view = survivors.view();
        *self.known_total.get_or_insert_with(|| {
            kernels::mass(view.level, &view.blocks, view.maxima, self.floor, self.softmax)
        })
    }

    /// Finds the cut. Only the tokens down to a little past it are sorted.
    pub fn apply(mut self, survivors: &mut Survivors) {
        let total = self.total(survivors);
        let keeps = |count, mass| self.cut.keeps(count, mass, total);
        for halvings in [4.0, 8.0, 11.0, 14.0, 17.0, 20.0, 24.0, 32.0, f64::INFINITY] {
            let depth = (halvings / self.softmax.rate()) as f32;
            let key = match self.order {
                Order::Likely => depth - self.softmax.best,
                Order::Typical { .. } => depth * 0.5,
            };
            let mut head =
                Selection::of(survivors, Cut { order: self.order, key, before: usize::MAX });
            if halvings == f64::INFINITY || !keeps(head.len(), head.mass(self.softmax)) {
                head.take_while(self.order, self.softmax, keeps);
                return head.keep();
            }
        }
    }
}
