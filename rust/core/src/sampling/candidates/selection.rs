//! Some of the survivors, copied out to be looked at, kept or removed.

use super::buffers::{Buffers, Selected};
use super::survivors::{Candidate, Survivors};
use crate::kernels::{self, Cut, Fixed, Order, Softmax, to_float};
use crate::math::ordinal;

/// Where a cut by mass falls.
pub struct Edge {
    /// What admits the tokens that stay, unless all do.
    pub cut: Option<Cut>,
    /// How many stay, and their mass.
    pub count: usize,
    pub mass: f64,
}

/// It borrows the survivors, so no other selection can overwrite it.
pub struct Selection<'s, 'a>(&'s mut Survivors<'a>);

impl<'s, 'a> Selection<'s, 'a> {
    /// The survivors that `cut` admits.
    pub fn of(survivors: &'s mut Survivors<'a>, cut: Cut) -> Self {
        survivors.gather(f32::MIN, cut, usize::MAX);
        Self(survivors)
    }

    /// The same, unless there are more than `most`.
    pub fn at_most(survivors: &'s mut Survivors<'a>, cut: Cut, most: usize) -> Option<Self> {
        survivors.gather(f32::MIN, cut, most).then_some(Self(survivors))
    }

    /// The survivors that reach `low` and not `high`.
    pub fn between(survivors: &'s mut Survivors<'a>, low: f32, high: f32) -> Self {
        survivors.gather(low, Cut { order: Order::Unlikely, key: high, before: 0 }, usize::MAX);
        Self(survivors)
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

    /// How many have a key below `key`, and their mass.
    pub fn tally_below(&mut self, order: Order, key: f32, softmax: Softmax) -> (usize, f64) {
        let below = self.weighted(softmax).filter(|(other, _)| order.key(other.logit) < key);
        let (count, mass) =
            below.fold((0, 0), |(count, mass), (_, weight)| (count + 1, mass + weight));
        (count, to_float(mass))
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

    /// Finds the first candidate in `order` for which `keeps` fails. That is given how many tokens
    /// rank before it and their mass, counting on from `ahead`. It halves the candidates, and sorts
    /// only the last few.
    pub fn edge(
        &mut self,
        order: Order,
        softmax: Softmax,
        ahead: (usize, Fixed),
        keeps: impl Fn(usize, f64) -> bool,
    ) -> Edge {
        self.weigh(softmax);
        let Selected { logits, weights, sort_keys, .. } = self.0.selected_mut().1;
        let sort_key = |((_, logit), place)| u64::from(ordinal(order.key(logit))) << 32 | place;
        sort_keys.clear();
        sort_keys.extend(logits.iter().zip(0u64..).map(sort_key));
        let weight = |key: &u64| kernels::fixed(weights[*key as u32 as usize]);
        let (mut keys, (mut count, mut mass)) = (&mut sort_keys[..], ahead);
        while keys.len() > 32 {
            let half = keys.len() / 2;
            let more = mass + keys.select_nth_unstable(half).0.iter().map(weight).sum::<Fixed>();
            if keeps(count + half, to_float(more)) {
                (keys, count, mass) = (&mut keys[half..], count + half, more);
            } else {
                keys = &mut keys[..=half];
            }
        }
        keys.sort_unstable();
        for key in &*keys {
            if !keeps(count, to_float(mass)) {
                let place = *key as u32 as usize;
                let (key, before) =
                    (order.key(logits.values[place]), logits.indices[place] as usize);
                return Edge { cut: Some(Cut { order, key, before }), count, mass: to_float(mass) };
            }
            (count, mass) = (count + 1, mass + weight(key));
        }
        Edge { cut: None, count, mass: to_float(mass) }
    }

    /// Narrows it to what `cut` admits.
    pub fn narrow(&mut self, cut: Cut) {
        let logits = &mut self.0.selected_mut().1.logits;
        let before = logits.indices.partition_point(|&index| (index as usize) < cut.before);
        logits.retain(Cut { before, ..cut });
    }

    /// These as survivors of their own, which leaves the others as they are. There must be one at least.
    pub fn copy_to<'b>(&self, buffers: &'b mut Buffers) -> Survivors<'b> {
        let logits = self.iter().map(|candidate| (candidate.token, candidate.logit));
        Survivors::of_list(self.0.view().level, logits, self.0.scale, buffers)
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
