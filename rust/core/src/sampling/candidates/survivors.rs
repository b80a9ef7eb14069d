//! The tokens that are still in the running, and the few operations that all stages are made of.
//!
//! They start as the caller's row, read in place, with the maximum of each block. A threshold only
//! raises a floor, and an edit goes into an overlay. A cut by rank moves what is left into a list.

use std::cell::{Cell, RefCell};

use foldhash::HashMap;

use crate::error::{Error, Result};
use crate::kernels::{self, BLOCK, Blocks, Cut, Fixed, List, Overlay, Row, SimdLevel, Softmax};
use crate::limits::{MAX_VOCABULARY, check_size};
use crate::math::round_up;
use crate::sampling::candidates::input::{Input, list_candidates, not_finite, pack_row};

/// Where the logits are. In both forms, indices are in the order of token ids.
#[derive(Default)]
struct Store {
    allowed: Vec<u32>,
    overlay: Overlay,
    list: List,
}

/// Buffers that each operation may overwrite.
#[derive(Default)]
pub struct Spare {
    pub list: List,
    pub floats: Vec<f32>,
    pub probabilities: Vec<f32>,
    pub ranks: Vec<u64>,
    pub lengths: HashMap<u32, u32>,
}

/// Memory in proportion to the vocabulary. It belongs to a thread, so that samplers stay small.
#[derive(Default)]
struct Scratch {
    copy: Vec<f32>,
    store: Store,
    maxima: Vec<f32>,
    spare: Spare,
}

thread_local! {
    static SCRATCH: RefCell<Scratch> = RefCell::default();
    static FORCED_LEVEL: Cell<Option<SimdLevel>> = const { Cell::new(None) };
}

/// Runs `work` with this thread's sampling on the given instruction set, to compare them.
pub fn with_simd_level<T>(level: SimdLevel, work: impl FnOnce() -> T) -> T {
    let before = FORCED_LEVEL.replace(Some(level));
    let result = work();
    FORCED_LEVEL.set(before);
    result
}

/// A read-only view of the survivors.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub level: SimdLevel,
    pub blocks: Blocks<'a>,
    pub maxima: &'a [f32],
    /// Logits below this are out.
    pub floor: f32,
    /// The list, once the survivors are in one. Until then an index is a token id.
    pub list: Option<&'a List>,
}

impl View<'_> {
    pub fn token(&self, index: u32) -> u32 {
        self.list.map_or(index, |list| list.indices[index as usize])
    }
}

pub struct Survivors<'a> {
    level: SimdLevel,
    /// `None` once the survivors are in the store's list.
    row: Option<Row<'a>>,
    store: &'a mut Store,
    maxima: &'a mut Vec<f32>,
    pub spare: &'a mut Spare,
    floor: f32,
    /// The highest logit.
    pub best: f32,
    /// One over the temperature so far. Applying it lazily keeps the order of logits exact.
    pub scale: f64,
}

impl Survivors<'_> {
    /// Reads `input` once and runs `work` on the tokens that its mask allows.
    pub fn with<T>(
        input: Input,
        vocab_size: Option<usize>,
        work: impl FnOnce(&mut Survivors) -> Result<T>,
    ) -> Result<T> {
        let level = FORCED_LEVEL.get().map_or_else(SimdLevel::chosen, Ok)?;
        check_size("the length of a row of logits", input.row.len(), MAX_VOCABULARY)?;
        SCRATCH.with_borrow_mut(|Scratch { copy, store, maxima, spare }| {
            store.overlay.clear();
            store.allowed.clear();
            let row = match input.ids {
                Some(ids) => {
                    list_candidates(input, ids, vocab_size, &mut spare.ranks, &mut store.list)
                        .map(|()| None)?
                }
                None => Some(pack_row(input, vocab_size, copy, &mut store.allowed)?),
            };
            let mut survivors = Survivors {
                level,
                row,
                store,
                maxima,
                spare,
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
            work(&mut survivors)
        })
    }

    pub fn ensure_any(&self, why: &str) -> Result<()> {
        if self.best == f32::NEG_INFINITY {
            Err(Error::Logits(format!("no token is left: {why}")))
        } else {
            Ok(())
        }
    }

    fn blocks<'s>(row: Option<Row<'s>>, store: &'s Store) -> Blocks<'s> {
        row.map_or(store.list.values[..].into(), |row| {
            Blocks::new(row, &store.allowed, &store.overlay)
        })
    }

    pub fn split(&mut self) -> (View<'_>, &mut Spare) {
        let list = self.row.is_none().then_some(&self.store.list);
        let blocks = Self::blocks(self.row, self.store);
        (
            View { level: self.level, blocks, maxima: self.maxima, floor: self.floor, list },
            self.spare,
        )
    }

    fn scan(&mut self) -> bool {
        let best =
            kernels::block_maxima(self.level, &Self::blocks(self.row, self.store), self.maxima);
        best.map(|best| self.best = best).is_some()
    }

    pub fn softmax(&self) -> Softmax {
        Softmax::new(self.best, self.scale)
    }

    pub fn mass(&mut self) -> Fixed {
        let softmax = self.softmax();
        let (view, _) = self.split();
        kernels::mass(view.level, &view.blocks, view.maxima, view.floor, softmax)
    }

    pub fn count_from(&mut self, floor: f32) -> usize {
        let (view, _) = self.split();
        kernels::count(view.level, &view.blocks, view.maxima, view.floor.max(floor))
    }

    /// A survivor's logit over the temperature, less the best one's.
    pub fn log_weight(&self, value: f32) -> f64 {
        (f64::from(value) - f64::from(self.best)) * self.scale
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
    pub fn value(&self, token: u32) -> f32 {
        let index = match self.row {
            Some(row) => Some(token as usize).filter(|&index| index < row.len()),
            None => self.store.list.indices.binary_search(&token).ok(),
        };
        let value = index.map(|index| Self::blocks(self.row, self.store).get(index));
        value.filter(|&value| value >= self.floor).unwrap_or(f32::NEG_INFINITY)
    }

    /// Copies the survivors that `cut` admits into the spare list, by index.
    pub fn gather(&mut self, cut: Cut) {
        self.gather_few(cut, usize::MAX);
    }

    /// The same, but it gives up and returns false if there are more than `most`.
    pub fn gather_few(&mut self, cut: Cut, most: usize) -> bool {
        let (view, Spare { list, .. }) = self.split();
        kernels::gather(view.level, &view.blocks, view.maxima, view.floor, cut, most, list);
        list.len() <= most
    }

    /// Copies the `k` likeliest survivors into the spare list, by index.
    pub fn gather_top(&mut self, k: usize) {
        // Each block holds its own maximum, so the k best tokens lie in the k best blocks.
        let mut cut = Cut::at_least(self.best);
        if k == 1 {
            cut.before = kernels::first_at_least(self.level, self.maxima, 0, self.best)
                .map_or(0, |block| block + 1);
        } else {
            cut = kernels::leaders(self.level, self.maxima, self.floor, self.best, k, k / 8);
        }
        self.gather(Cut { before: cut.before.saturating_mul(BLOCK), ..cut });
        let found = &mut self.spare.list;
        if found.len() > k {
            found.retain(kernels::leaders(self.level, &found.values, -cut.key, self.best, k, 0));
        }
    }

    /// Makes the spare list, which must not be empty, the only survivors.
    pub fn adopt(&mut self) {
        let (view, spare) = self.split();
        for index in &mut spare.list.indices {
            *index = view.token(*index);
        }
        std::mem::swap(&mut self.store.list, &mut self.spare.list);
        (self.row, self.floor) = (None, f32::MIN);
        self.scan();
    }

    /// Moves the survivors into a list of their own, and returns it by token.
    pub fn compact(&mut self) -> &List {
        self.gather(Cut::at_least(f32::MIN));
        self.adopt();
        &self.store.list
    }

    pub fn keep_top(&mut self, k: usize) {
        if k < self.row.map_or(self.store.list.len(), |row| row.len()) {
            self.gather_top(k);
            self.adopt();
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
        let Some(row) = self.row else {
            let list = &mut self.store.list;
            for (token, argument) in edits {
                if let Some(index) = list
                    .indices
                    .binary_search(&token)
                    .ok()
                    .filter(|&index| list.values[index].is_finite())
                {
                    list.values[index] = change(list.values[index], argument);
                }
            }
            self.scan();
            return;
        };
        let Store { allowed, overlay, .. } = &mut *self.store;
        kernels::edit(self.level, row, allowed, overlay, self.maxima, edits, change);
        self.best = kernels::largest(self.level, self.maxima);
    }

    /// Gives each survivor in the list the logit `new(index, token, old)`.
    pub fn replace(&mut self, new: impl Fn(usize, u32, f32) -> f32) {
        let List { indices, values } = &mut self.store.list;
        for (index, (&token, value)) in indices.iter().zip(values).enumerate() {
            *value =
                if *value >= self.floor { new(index, token, *value) } else { f32::NEG_INFINITY };
        }
        self.floor = f32::MIN;
        self.scan();
    }
}
