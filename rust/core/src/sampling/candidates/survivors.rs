//! The tokens that are still in the running, and the few operations that all stages are made of.
//!
//! They start as the caller's row, read in place, with the maximum of each block. A threshold only
//! raises a floor, and an edit goes into an overlay. A cut by rank moves what is left into a list.

use std::f64::consts::LN_2;

use super::buffers::{Buffers, Selected, Store, TokenList};
use super::input::{Input, list_candidates, not_finite, pack_row};
use crate::error::{Error, Result};
use crate::kernels::{self, BLOCK, Blocks, Cut, Fixed, List, Row, SimdLevel, Softmax, to_float};
use crate::limits::{MAX_VOCABULARY, check_size};
use crate::math::{ln, round_up};

/// One survivor. Indices are in the order of token ids.
#[derive(Clone, Copy, PartialEq)]
pub struct Candidate {
    pub token: u32,
    pub index: u32,
    pub logit: f32,
}

/// The survivors as the kernels read them.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub level: SimdLevel,
    pub blocks: Blocks<'a>,
    pub maxima: &'a [f32],
    /// Logits below this are out.
    pub floor: f32,
    /// The list, once the survivors are in one. Until then an index is a token id.
    pub list: Option<&'a TokenList>,
}

impl<'a> View<'a> {
    fn new(level: SimdLevel, row: Option<Row<'a>>, store: &'a Store, floor: f32) -> Self {
        let (blocks, list) = match row {
            Some(row) => (Blocks::new(row, &store.allowed, &store.overlay), None),
            None => (store.list.logits().into(), Some(&store.list)),
        };
        Self { level, blocks, maxima: &store.maxima, floor, list }
    }

    pub fn token(&self, index: u32) -> u32 {
        self.list.map_or(index, |list| list.token(index))
    }
}

pub struct Survivors<'a> {
    level: SimdLevel,
    /// `None` once the survivors are in the store's list.
    row: Option<Row<'a>>,
    store: &'a mut Store,
    selected: &'a mut Selected,
    block_bounds: &'a mut Vec<f32>,
    floor: f32,
    /// The highest logit.
    pub best: f32,
    /// One over the temperature so far. Applying it lazily keeps the order of logits exact.
    pub scale: f64,
}

impl<'a> Survivors<'a> {
    /// Reads `input` once, and starts with the tokens that its mask allows.
    #[inline]
    pub fn read(
        input: Input<'a>,
        vocab_size: Option<usize>,
        buffers: &'a mut Buffers,
    ) -> Result<Self> {
        let level = SimdLevel::current()?;
        check_size("the length of a row of logits", input.row.len(), MAX_VOCABULARY)?;
        let Buffers { packed_row, id_order, store, selected, block_bounds } = buffers;
        store.overlay.clear();
        store.allowed.clear();
        let row = match input.ids {
            Some(ids) => list_candidates(input, ids, vocab_size, id_order, &mut store.list.0)
                .map(|()| None)?,
            None => Some(pack_row(input, vocab_size, packed_row, &mut store.allowed)?),
        };
        let mut survivors = Self {
            level,
            row,
            store,
            selected,
            block_bounds,
            floor: f32::MIN,
            best: 0.0,
            scale: 1.0,
        };
        if !survivors.scan() {
            return Err(not_finite(input.row, None));
        }
        survivors.ensure_any(if input.mask.is_some() {
            "the mask allows no token with a finite logit"
        } else {
            "every logit is -inf"
        })?;
        Ok(survivors)
    }

    pub fn ensure_any(&self, why: &str) -> Result<()> {
        if self.best == f32::NEG_INFINITY {
            Err(Error::Logits(format!("no token is left: {why}")))
        } else {
            Ok(())
        }
    }

    pub fn view(&self) -> View<'_> {
        View::new(self.level, self.row, self.store, self.floor)
    }

    pub fn list(&self) -> Option<&TokenList> {
        self.row.is_none().then_some(&self.store.list)
    }

    /// Finds the block maxima and the best logit. Returns false at NaN or +inf.
    fn scan(&mut self) -> bool {
        let Store { allowed, overlay, list, maxima } = &mut *self.store;
        let blocks =
            self.row.map_or(list.logits().into(), |row| Blocks::new(row, allowed, overlay));
        kernels::block_maxima(self.level, &blocks, maxima).map(|best| self.best = best).is_some()
    }

    pub fn softmax(&self) -> Softmax {
        Softmax::new(self.best, self.scale)
    }

    /// The sum of the weights, of which the best token's is 1.
    pub fn mass(&self) -> Fixed {
        let view = self.view();
        kernels::mass(view.level, &view.blocks, view.maxima, view.floor, self.softmax())
    }

    pub fn mass_and_entropy(&self) -> (f64, f64) {
        let view = self.view();
        let [mass, gap] = kernels::mass_and_gap(
            view.level,
            &view.blocks,
            view.maxima,
            view.floor,
            self.softmax(),
        )
        .map(to_float);
        (mass, ln(mass) + LN_2 * gap / mass)
    }

    pub fn count(&self) -> usize {
        self.count_from(f32::MIN)
    }

    fn count_from(&self, floor: f32) -> usize {
        let view = self.view();
        kernels::count(view.level, &view.blocks, view.maxima, view.floor.max(floor))
    }

    /// A survivor's logit over the temperature, less the best one's.
    pub fn log_weight(&self, logit: f32) -> f64 {
        (f64::from(logit) - f64::from(self.best)) * self.scale
    }

    /// The least logit whose log weight reaches `log_weight`.
    pub fn threshold(&self, log_weight: f64) -> f32 {
        self.threshold_at(self.scale, log_weight)
    }

    /// The same at another temperature.
    pub fn threshold_at(&self, scale: f64, log_weight: f64) -> f32 {
        let threshold = round_up(f64::from(self.best) + log_weight / scale);
        // At a tiny temperature the sum rounds to the best logit, whose log weight is only 0.
        if log_weight > 0.0 { threshold.max(self.best.next_up()) } else { threshold }
    }

    /// The logit of `token`, which is -inf if it is out.
    pub fn logit(&self, token: u32) -> f32 {
        let index = match self.row {
            Some(row) => Some(token as usize).filter(|&index| index < row.len()),
            None => self.store.list.index_of(token),
        };
        let logit = index.map(|index| self.view().blocks.get(index));
        logit.filter(|&logit| logit >= self.floor).unwrap_or(f32::NEG_INFINITY)
    }

    /// `bound(block, its highest logit)` for each block.
    #[inline(always)]
    pub fn bound_blocks(&mut self, bound: impl Fn(usize, f32) -> f32) -> (View<'_>, &[f32]) {
        kernels::map_indexed(self.level, &self.store.maxima, self.block_bounds, bound);
        (self.view(), self.block_bounds)
    }

    pub(super) fn selected(&self) -> &Selected {
        self.selected
    }

    pub(super) fn selected_mut(&mut self) -> (View<'_>, &mut Selected) {
        (View::new(self.level, self.row, self.store, self.floor), self.selected)
    }

    /// Selects what `cut` admits. It gives up and returns false if that is more than `most`.
    pub(super) fn gather(&mut self, cut: Cut, most: usize) -> bool {
        let (view, Selected { logits, .. }) = self.selected_mut();
        kernels::gather(view.level, &view.blocks, view.maxima, view.floor, cut, most, logits);
        logits.len() <= most
    }

    /// Selects the `k` likeliest.
    pub(super) fn gather_top(&mut self, k: usize) {
        // Each block holds its own maximum, so the k best tokens lie in the k best blocks.
        let (maxima, mut cut) = (&self.store.maxima, Cut::at_least(self.best));
        if k == 1 {
            cut.before = kernels::first_at_least(self.level, maxima, 0, self.best)
                .map_or(0, |block| block + 1);
        } else {
            cut = kernels::leaders(self.level, maxima, self.floor, self.best, k, k / 8);
        }
        self.gather(Cut { before: cut.before.saturating_mul(BLOCK), ..cut }, usize::MAX);
        let found = &mut self.selected.logits;
        if found.len() > k {
            found.retain(kernels::leaders(self.level, &found.values, -cut.key, self.best, k, 0));
        }
    }

    /// Drops all that is not selected, which must leave some.
    pub(super) fn keep_selected(&mut self) {
        let (view, selected) = self.selected_mut();
        selected.logits.indices.iter_mut().for_each(|index| *index = view.token(*index));
        std::mem::swap(&mut self.store.list.0, &mut self.selected.logits);
        (self.row, self.floor) = (None, f32::MIN);
        self.scan();
    }

    /// Moves the survivors into a list of their own.
    pub fn compact(&mut self) -> &TokenList {
        self.gather(Cut::at_least(f32::MIN), usize::MAX);
        self.keep_selected();
        &self.store.list
    }

    pub fn keep_top(&mut self, k: usize) {
        if k < self.row.map_or(self.store.list.len(), |row| row.len()) {
            self.gather_top(k);
            self.keep_selected();
        }
    }

    /// Keeps the logits that reach `threshold`, or the `min_keep` best if that is more.
    pub fn keep_from(&mut self, threshold: f32, min_keep: usize) {
        if threshold > self.best || (min_keep > 1 && self.count_from(threshold) < min_keep) {
            self.keep_top(min_keep.max(1));
        } else {
            self.floor = self.floor.max(threshold);
        }
    }

    /// Gives each named survivor the logit `change(old, argument)`, which is finite or -inf.
    /// A token may be named twice only if that gives the same logit as once.
    #[inline(always)]
    pub fn edit<A: Copy + Default>(
        &mut self,
        edits: impl Iterator<Item = (u32, A)> + Clone,
        change: impl Fn(f32, A) -> f32,
    ) {
        if edits.clone().next().is_none() {
            return;
        }
        // A floor would take an edited survivor for a token that was cut.
        if self.floor > f32::MIN {
            self.compact();
        }
        let Store { allowed, overlay, list, maxima } = &mut *self.store;
        if let Some(row) = self.row {
            kernels::edit(self.level, row, allowed, overlay, maxima, edits, change);
            self.best = kernels::largest(self.level, maxima);
            return;
        }
        for (token, argument) in edits {
            if let Some(index) =
                list.index_of(token).filter(|&index| list.logits()[index].is_finite())
            {
                list.0.values[index] = change(list.0.values[index], argument);
            }
        }
        self.scan();
    }

    /// Gives each survivor the logit `new(candidate)`. They must be in a list.
    pub fn replace(&mut self, new: impl Fn(Candidate) -> f32) {
        let List { indices, values } = &mut self.store.list.0;
        for (index, (&token, logit)) in (0..).zip(indices.iter().zip(values)) {
            let candidate = Candidate { token, index, logit: *logit };
            *logit = if *logit >= self.floor { new(candidate) } else { f32::NEG_INFINITY };
        }
        self.floor = f32::MIN;
        self.scan();
    }
}
