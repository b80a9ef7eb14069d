//! The tokens that are still in the running, and the few operations that all stages are made of.
//!
//! They start as the caller's row, read in place, with the maximum of each block. A threshold only
//! raises a floor, and an edit goes into an overlay. A cut by rank moves what is left into a list.

use super::buffers::{Buffers, Selected, Store, TokenList};
use super::input::{HostInput, list_candidates, not_finite, pack_row};
use crate::error::{Error, Result};
use crate::kernels::{self, BLOCK, Blocks, Cut, List, Row, SimdLevel, Softmax};
use crate::limits::{MAX_VOCABULARY, check_size};
use crate::math::round_up;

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

/// Where the survivors' logits are.
#[derive(Clone, Copy)]
enum Place<'a> {
    /// In the caller's row, with the mask and the overlay.
    Row(Row<'a>),
    /// In a row of our own, made from that one.
    Rewritten(Row<'a>),
    List,
}

impl<'a> View<'a> {
    #[inline]
    fn new(level: SimdLevel, place: Place<'a>, store: &'a Store, floor: f32) -> Self {
        let (blocks, list) = match place {
            Place::Row(row) => (Blocks::new(row, &store.allowed, &store.overlay), None),
            Place::Rewritten(_) => (store.rewritten[..].into(), None),
            Place::List => (store.list.logits().into(), Some(&store.list)),
        };
        Self { level, blocks, maxima: &store.maxima, floor, list }
    }

    pub fn token(&self, index: u32) -> u32 {
        self.list.map_or(index, |list| list.token(index))
    }
}

pub struct Survivors<'a> {
    level: SimdLevel,
    place: Place<'a>,
    store: &'a mut Store,
    selected: &'a mut Selected,
    block_bounds: &'a mut Vec<f32>,
    floor: f32,
    /// Whether every logit is sure to be finite.
    is_dense: bool,
    /// Their mass at some rate, if the last cut came upon it.
    pub(super) known_mass: Option<(f64, f64)>,
    /// The highest logit.
    pub best: f32,
    /// One over the temperature so far. Applying it lazily keeps the order of logits exact.
    pub scale: f64,
}

impl<'a> Survivors<'a> {
    /// Reads `input` once, and starts with the tokens that its mask allows.
    #[inline]
    pub fn read(
        input: HostInput<'a>,
        vocab_size: Option<usize>,
        buffers: &'a mut Buffers,
    ) -> Result<Self> {
        let level = SimdLevel::current()?;
        check_size("the length of a row of logits", input.row.len(), MAX_VOCABULARY)?;
        let Buffers { packed_row, id_order, store, selected, block_bounds } = buffers;
        store.overlay.clear();
        store.allowed.clear();
        let place = match input.ids {
            Some(ids) => list_candidates(input, ids, vocab_size, id_order, &mut store.list.0)
                .map(|()| Place::List)?,
            None => Place::Row(pack_row(input, vocab_size, packed_row, &mut store.allowed)?),
        };
        let mut survivors = Self::unscanned(level, place, store, selected, block_bounds);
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

    /// Starts with these tokens, which are in the order of their ids and have no NaN or +inf.
    pub fn of_list(
        level: SimdLevel,
        logits: impl Iterator<Item = (u32, f32)> + Clone,
        scale: f64,
        Buffers { store, selected, block_bounds, .. }: &'a mut Buffers,
    ) -> Self {
        let list = &mut store.list.0;
        list.clear();
        list.indices.extend(logits.clone().map(|entry| entry.0));
        list.values.extend(logits.map(|entry| entry.1));
        list.pad();
        let mut survivors =
            Self { scale, ..Self::unscanned(level, Place::List, store, selected, block_bounds) };
        survivors.scan();
        survivors
    }

    #[inline]
    fn unscanned(
        level: SimdLevel,
        place: Place<'a>,
        store: &'a mut Store,
        selected: &'a mut Selected,
        block_bounds: &'a mut Vec<f32>,
    ) -> Self {
        Self {
            level,
            place,
            store,
            selected,
            block_bounds,
            floor: f32::MIN,
            is_dense: false,
            known_mass: None,
            best: 0.0,
            scale: 1.0,
        }
    }

    pub fn ensure_any(&self, why: &str) -> Result<()> {
        if self.best == f32::NEG_INFINITY {
            Err(Error::Logits(format!("no token is left: {why}")))
        } else {
            Ok(())
        }
    }

    pub fn view(&self) -> View<'_> {
        View::new(self.level, self.place, self.store, self.floor)
    }

    pub fn list(&self) -> Option<&TokenList> {
        matches!(self.place, Place::List).then_some(&self.store.list)
    }

    /// How many logits there are to read, of tokens that are out too.
    pub fn width(&self) -> usize {
        match self.place {
            Place::Row(row) | Place::Rewritten(row) => row.len(),
            Place::List => self.store.list.len(),
        }
    }

    /// Finds the block maxima and the best logit. Returns false at NaN or +inf.
    fn scan(&mut self) -> bool {
        let mut maxima = std::mem::take(&mut self.store.maxima);
        let scanned = kernels::block_maxima(self.level, &self.view().blocks, &mut maxima);
        (self.store.maxima, self.known_mass) = (maxima, None);
        scanned
            .map(|scanned| (self.best, self.is_dense) = (scanned.best, scanned.is_dense))
            .is_some()
    }

    pub fn softmax(&self) -> Softmax {
        Softmax::new(self.best, self.scale)
    }

    pub fn count(&self) -> usize {
        if self.is_dense && self.floor == f32::MIN {
            self.width()
        } else {
            self.count_from(f32::MIN)
        }
    }

    pub fn count_from(&self, floor: f32) -> usize {
        let view = self.view();
        kernels::count(view.level, &view.blocks, view.maxima, view.floor.max(floor))
    }

    /// How many blocks hold a logit that reaches `least`.
    pub fn blocks_from(&self, least: f32) -> usize {
        kernels::count_of(self.level, &self.store.maxima, least)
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

    fn index_of(&self, token: u32) -> Option<usize> {
        match self.list() {
            Some(list) => list.index_of(token),
            None => Some(token as usize).filter(|&index| index < self.width()),
        }
    }

    /// The logit of `token`, which is -inf if it is out.
    pub fn logit(&self, token: u32) -> f32 {
        let logit = self.index_of(token).map(|index| self.view().blocks.get(index));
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
        (View::new(self.level, self.place, self.store, self.floor), self.selected)
    }

    /// Selects what reaches `least` and `cut` admits. It gives up and returns false past `most`.
    pub(super) fn gather(&mut self, least: f32, cut: Cut, most: usize) -> bool {
        let (view, Selected { logits, .. }) = self.selected_mut();
        let floor = view.floor.max(least);
        kernels::gather(view.level, &view.blocks, view.maxima, floor, cut, most, logits);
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
        self.gather(f32::MIN, Cut { before: cut.before.saturating_mul(BLOCK), ..cut }, usize::MAX);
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
        (self.place, self.floor) = (Place::List, f32::MIN);
        self.scan();
    }

    /// Moves the survivors into a list of their own.
    pub fn compact(&mut self) -> &TokenList {
        self.gather(f32::MIN, Cut::at_least(f32::MIN), usize::MAX);
        self.keep_selected();
        &self.store.list
    }

    pub fn keep_top(&mut self, k: usize) {
        if k < self.width() {
            self.gather_top(k);
            self.keep_selected();
        }
    }

    /// Keeps the logits that reach `threshold`, or the `min_keep` best if that is more.
    pub fn keep_from(&mut self, threshold: f32, min_keep: usize) {
        if threshold > self.best || (min_keep > 1 && self.count_from(threshold) < min_keep) {
            self.keep_top(min_keep.max(1));
        } else {
            (self.floor, self.known_mass) = (self.floor.max(threshold), None);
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
        if self.floor > f32::MIN || matches!(self.place, Place::Rewritten(_)) {
            self.compact();
        }
        let Store { allowed, overlay, list, maxima, .. } = &mut *self.store;
        if let Place::Row(row) = self.place {
            kernels::edit(self.level, row, allowed, overlay, maxima, edits, change);
            self.best = kernels::largest(self.level, maxima);
            (self.is_dense, self.known_mass) = (false, None);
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

    /// Gives each survivor the logit `new(its weight)`, at a temperature of 1.
    #[inline]
    pub fn rewrite(&mut self, new: impl Fn(f32) -> f32) {
        if let Place::Rewritten(_) = self.place {
            self.compact();
        }
        let mut out = std::mem::take(&mut self.store.rewritten);
        kernels::rewrite(
            self.level,
            &self.view().blocks,
            self.floor,
            self.softmax(),
            &mut out,
            new,
        );
        match self.place {
            Place::Row(row) => self.place = Place::Rewritten(row),
            _ => std::mem::swap(&mut out, &mut self.store.list.0.values),
        }
        (self.store.rewritten, self.floor, self.scale) = (out, f32::MIN, 1.0);
        self.scan();
    }

    /// The logit that a survivor had before `rewrite`, which must be the last change.
    pub fn logit_before_rewrite(&self, token: u32) -> f32 {
        self.index_of(token).map_or(f32::NEG_INFINITY, |index| match self.place {
            Place::Rewritten(row) => {
                Blocks::new(row, &self.store.allowed, &self.store.overlay).get(index)
            }
            _ => self.store.rewritten[index],
        })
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
