//! Some of the survivors, copied out to be looked at, kept or removed.

use super::survivors::{Candidate, Survivors};
use crate::kernels::{self, Cut, Fixed, Order, Softmax};
use crate::math::ordinal;

/// It borrows the survivors, so no other selection can overwrite it.
pub struct Selection<'s, 'a>(&'s mut Survivors<'a>);

impl<'s, 'a> Selection<'s, 'a> {
    /// The survivors that `cut` admits.
    pub fn of(survivors: &'s mut Survivors<'a>, cut: Cut) -> Self {
        survivors.gather(cut, usize::MAX);
        Self(survivors)
    }

    /// The same, unless there are more than `most`.
    pub fn at_most(survivors: &'s mut Survivors<'a>, cut: Cut, most: usize) -> Option<Self> {
        survivors.gather(cut, most).then_some(Self(survivors))
    }

    /// The `k` likeliest survivors.
    pub fn top(survivors: &'s mut Survivors<'a>, k: usize) -> Self {
        survivors.gather_top(k);
        Self(survivors)
    }

    pub fn survivors(&self) -> &Survivors<'a> {
        self.0
    }

    pub fn len(&self) -> usize {
        self.0.selected().logits.len()
    }

    /// In the order of token ids.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Candidate> + Clone {
        let list = self.0.list();
        self.0.selected().logits.iter().map(move |(index, logit)| Candidate {
            token: list.map_or(index, |list| list.token(index)),
            index,
            logit,
        })
    }

    pub fn mass(&self, softmax: Softmax) -> Fixed {
        if self.len() == 0 {
            return 0;
        }
        kernels::mass_of(self.0.view().level, &self.0.selected().logits.values, f32::MIN, softmax)
    }

    /// Each candidate with its weight.
    pub fn weighted(&mut self, softmax: Softmax) -> impl Iterator<Item = (Candidate, Fixed)> {
        self.weigh(softmax);
        self.iter().zip(self.0.selected().weights.iter().map(|&weight| kernels::fixed(weight)))
    }

    fn weigh(&mut self, softmax: Softmax) {
        let (view, selected) = self.0.selected_mut();
        kernels::weights(view.level, &selected.logits.values, softmax, &mut selected.weights);
    }

    /// Changes the copies of the logits, and not the survivors' own.
    pub fn map_logits(&mut self, new: impl Fn(u32, f32) -> f32) {
        let (view, selected) = self.0.selected_mut();
        for (&index, logit) in selected.logits.indices.iter().zip(&mut selected.logits.values) {
            *logit = new(view.token(index), *logit);
        }
    }

    /// The highest first.
    pub fn into_sorted_logits(self) -> &'s [f32] {
        let count = self.len();
        let logits = &mut self.0.selected_mut().1.logits.values[..count];
        logits.sort_unstable_by(|a, b| b.total_cmp(a));
        logits
    }

    /// Narrows it to the candidates, taken in `order`, for which `goes_on` holds. That is given how
    /// many came before, and their mass.
    pub fn take_while(
        &mut self,
        order: Order,
        softmax: Softmax,
        goes_on: impl Fn(usize, Fixed) -> bool,
    ) {
        self.weigh(softmax);
        let (_, selected) = self.0.selected_mut();
        let sort_key = |((_, logit), place)| u64::from(ordinal(order.key(logit))) << 32 | place;
        selected.sort_keys.clear();
        selected.sort_keys.extend(selected.logits.iter().zip(0u64..).map(sort_key));
        selected.sort_keys.sort_unstable();
        let mut mass = 0;
        for (count, place) in selected.sort_keys.iter().map(|&key| key as u32 as usize).enumerate()
        {
            if !goes_on(count, mass) {
                let key = order.key(selected.logits.values[place]);
                return selected.logits.retain(Cut { order, key, before: place });
            }
            mass += kernels::fixed(selected.weights[place]);
        }
    }

    /// Makes these the only survivors. There must be one at least.
    pub fn keep(self) {
        self.0.keep_selected();
    }

    /// Takes all of these but `spared` out of the survivors.
    pub fn remove_except(self, spared: u32) {
        // An edit may select anew, so the tokens are set aside.
        let mut removed = std::mem::take(&mut self.0.selected_mut().1.removed);
        removed.clear();
        removed
            .extend(self.iter().map(|candidate| candidate.token).filter(|&token| token != spared));
        self.0.edit(removed.iter().map(|&token| (token, ())), |_, ()| f32::NEG_INFINITY);
        self.0.selected_mut().1.removed = removed;
    }
}
