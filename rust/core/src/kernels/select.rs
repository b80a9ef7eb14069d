//! Finding and collecting the tokens that rank before a cut, without a sort.

use fearless_simd::prelude::*;

use super::blocks::{OpenBlocks, reaching, set_bits};
use super::decode::{Block, Buffer, lanes, splat, vector, vectors};
use super::level::dispatch;
use super::{BLOCK, Blocks, SimdLevel};
use crate::math::{from_ordinal, ordinal, saturate};

/// Ranks tokens by a key, the smallest first, and ties by index.
#[derive(Clone, Copy, Debug)]
pub enum Order {
    /// The key is minus the logit.
    Likely,
    /// The key is the logit.
    Unlikely,
    /// The key is how far a logit is from their mean under the softmax, which is `best` - `gap`.
    /// All of these are halved, so that no difference overflows.
    Typical { best: f32, gap: f32 },
}

impl Order {
    #[inline(always)]
    pub fn key(&self, value: f32) -> f32 {
        match *self {
            Self::Likely => -value,
            Self::Unlikely => value,
            Self::Typical { best, gap } => (value * 0.5 - best + gap).abs(),
        }
    }

    #[inline(always)]
    fn keys<S: Simd>(&self, _: S, values: S::f32s) -> S::f32s {
        match *self {
            Self::Likely => -values,
            Self::Unlikely => values,
            Self::Typical { best, gap } => (values * 0.5 - best + gap).abs(),
        }
    }

    /// Which of `values` have a key from the first of `range` to the second.
    #[inline(always)]
    fn holds<S: Simd>(&self, simd: S, range: [f32; 2], values: S::f32s) -> S::mask32s {
        let keys = self.keys(simd, values);
        keys.simd_ge(range[0]) & keys.simd_le(range[1])
    }
}

/// Admits keys below `key`, and keys equal to it at indices below `before`.
#[derive(Clone, Copy, Debug)]
pub struct Cut {
    pub order: Order,
    pub key: f32,
    pub before: usize,
}

impl Cut {
    pub fn at_least(value: f32) -> Self {
        Self { order: Order::Likely, key: -value, before: usize::MAX }
    }

    /// No admitted value is lower than this.
    fn lowest(&self) -> f32 {
        match self.order {
            Order::Likely => -self.key,
            Order::Unlikely => f32::MIN,
            Order::Typical { best, gap } => {
                // The margins cover the rounding of the key.
                let reach = (f64::from(self.key) + f64::from(gap)) * 1.001 + 1e-30;
                saturate(2.0 * (f64::from(best) - reach))
            }
        }
    }
}

/// Tokens that were collected from a row, in the row's order.
#[derive(Default)]
pub struct List {
    pub indices: Vec<u32>,
    /// Padded with -inf to whole blocks.
    pub values: Vec<f32>,
}

impl List {
    pub fn len(&self) -> usize {
        self.indices.len()
    }

    pub fn clear(&mut self) {
        self.indices.clear();
        self.values.clear();
    }

    #[inline(always)]
    pub fn push(&mut self, index: u32, value: f32) {
        self.indices.push(index);
        self.values.push(value);
    }

    #[inline(always)]
    fn extend_compressed<S: Simd>(&mut self, simd: S, values: &Block, block: usize, bits: u128) {
        let (mut len, width) = (self.len(), lanes::<S>());
        self.indices.extend([0; BLOCK]);
        self.values.extend([0.0; BLOCK]);
        let first = S::u32s::from_fn(simd, |lane| (block * BLOCK + lane) as u32);
        for (index, value) in vectors(simd, values).enumerate() {
            let chosen = (bits >> (index * width)) as u64 & ((1 << width) - 1);
            let mask = S::mask32s::from_bitmask(simd, chosen);
            (first + (index * width) as u32)
                .compress(mask)
                .store_slice(&mut self.indices[len..][..width]);
            value.compress(mask).store_slice(&mut self.values[len..][..width]);
            len += chosen.count_ones() as usize;
        }
        self.indices.truncate(len);
        self.values.truncate(len);
    }

    pub fn pad(&mut self) {
        self.values.resize(self.len().next_multiple_of(BLOCK), f32::NEG_INFINITY);
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (u32, f32)> + Clone {
        self.indices.iter().copied().zip(self.values.iter().copied())
    }

    /// Keeps what `cut` admits, counting indices within this list.
    pub fn retain(&mut self, cut: Cut) {
        let mut kept = 0;
        for place in 0..self.len() {
            let key = cut.order.key(self.values[place]);
            self.indices[kept] = self.indices[place];
            self.values[kept] = self.values[place];
            kept += usize::from((key < cut.key) | ((key == cut.key) & (place < cut.before)));
        }
        self.indices.truncate(kept);
        self.values.truncate(kept);
        self.pad();
    }
}

#[inline(always)]
fn at_least<S: Simd>(simd: S, values: &Block, floor: f32) -> u128 {
    let (low, high) = values.split_at(values.len() / 2);
    u128::from(reaching(simd, low, floor)) | u128::from(reaching(simd, high, floor)) << 64
}

/// The tokens of a block that `cut` admits, of which `early` can win a tie.
#[inline(always)]
fn admitted<S: Simd>(simd: S, values: &Block, cut: Cut, early: usize) -> u128 {
    let (mut below, mut tied) = (0, 0);
    for (index, value) in vectors(simd, values).enumerate() {
        let keys = cut.order.keys(simd, value);
        below |= u128::from(keys.simd_lt(cut.key).to_bitmask()) << (index * lanes::<S>());
        tied |= u128::from(keys.simd_eq(cut.key).to_bitmask()) << (index * lanes::<S>());
    }
    below | (tied & if early >= BLOCK { u128::MAX } else { (1 << early) - 1 })
}

#[inline(always)]
fn visit_bits(values: &Block, block: usize, bits: u128, mut visit: impl FnMut(u32, f32)) {
    for offset in set_bits(bits) {
        visit((block * BLOCK + offset) as u32, f32::from_ne_bytes(values.as_chunks().0[offset]));
    }
}

/// Calls `visit` with the index and value of each token of one block that reaches `floor`.
#[inline]
pub fn visit_block(
    level: SimdLevel,
    blocks: &Blocks,
    block: usize,
    floor: f32,
    mut visit: impl FnMut(u32, f32),
) {
    dispatch!(level, simd => {
        let mut buffer = Buffer::default();
        let values = blocks.load(simd, block, &mut buffer);
        visit_bits(values, block, at_least(simd, values, floor), &mut visit);
    })
}

/// The first index from `start` on whose value reaches `floor`. `values` is padded to whole blocks.
pub fn first_at_least(level: SimdLevel, values: &[f32], start: usize, floor: f32) -> Option<usize> {
    dispatch!(level, simd => {
        let mut ahead = u64::MAX << (start % 64);
        for (group, values) in values.chunks_exact(64).enumerate().skip(start / 64) {
            let hits = reaching(simd, bytemuck::cast_slice(values), floor) & ahead;
            if hits != 0 {
                return Some(group * 64 + hits.trailing_zeros() as usize);
            }
            ahead = u64::MAX;
        }
        None
    })
}

/// Collects the tokens that reach `floor` and that `cut` admits. It stops once it has over `most`.
pub fn gather(
    level: SimdLevel,
    blocks: &Blocks,
    maxima: &[f32],
    floor: f32,
    cut: Cut,
    most: usize,
    out: &mut List,
) {
    out.clear();
    let lowest = cut.lowest().max(floor);
    dispatch!(level, simd => {
        let mut buffer = Buffer::default();
        for block in OpenBlocks::new(simd, maxima, lowest) {
            let early = cut.before.saturating_sub(block * BLOCK);
            let (values, bits);
            if let (Order::Likely, 0 | BLOCK..) = (cut.order, early) {
                let least = if early == 0 { (-cut.key).next_up().max(floor) } else { lowest };
                if maxima[block] < least {
                    continue;
                }
                values = blocks.load(simd, block, &mut buffer);
                bits = at_least(simd, values, least);
            } else {
                values = blocks.load(simd, block, &mut buffer);
                bits = at_least(simd, values, floor) & admitted(simd, values, cut, early);
            }
            if bits.count_ones() > 6 {
                out.extend_compressed(simd, values, block, bits);
            } else {
                visit_bits(values, block, bits, #[inline(always)] |index, value| out.push(index, value));
            }
            if out.len() > most {
                break;
            }
        }
    });
    out.pad();
}

/// How many tokens reach `floor`.
pub fn count(level: SimdLevel, blocks: &Blocks, maxima: &[f32], floor: f32) -> usize {
    dispatch!(level, simd => {
        let mut total = 0;
        blocks.each_open(simd, maxima, floor, 64, #[inline(always)] |values| {
            total += count_reaching(simd, values, floor)
        });
        total
    })
}

/// The same for bare values, padded to whole blocks.
pub fn count_of(level: SimdLevel, values: &[f32], floor: f32) -> usize {
    dispatch!(level, simd => count_reaching(simd, bytemuck::cast_slice(values), floor))
}

/// How many tokens before index `end` have this very logit.
pub fn count_ties(
    level: SimdLevel,
    blocks: &Blocks,
    maxima: &[f32],
    logit: f32,
    end: usize,
) -> usize {
    dispatch!(level, simd => {
        let (mut total, mut buffer) = (0, Buffer::default());
        for block in OpenBlocks::new(simd, maxima, logit).take_while(|&block| block * BLOCK < end) {
            let values = blocks.load(simd, block, &mut buffer);
            let mut any = vector(simd, values, 0).simd_eq(logit);
            for value in vectors(simd, values) {
                any |= value.simd_eq(logit);
            }
            if any.any_true() {
                let ties = at_least(simd, values, logit) & !at_least(simd, values, logit.next_up());
                total += (ties << ((block + 1) * BLOCK).saturating_sub(end)).count_ones() as usize;
            }
        }
        total
    })
}

/// How many tokens that reach `floor` have a key in `keys`, and a logit other than `except`.
pub fn count_between(
    level: SimdLevel,
    blocks: &Blocks,
    maxima: &[f32],
    floor: f32,
    (order, keys): (Order, [f32; 2]),
    except: f32,
) -> usize {
    let lowest = Cut { order, key: keys[1], before: 0 }.lowest().max(floor);
    dispatch!(level, simd => {
        let mut counts = splat(simd, 0.0).simd_lt(0.0).to_vector();
        blocks.each_open(simd, maxima, lowest, 8, #[inline(always)] |values| {
            for value in vectors(simd, values) {
                counts -= (order.holds(simd, keys, value) & value.simd_ge(floor) & !value.simd_eq(except)).to_vector();
            }
        });
        counts.reduce_sum() as usize
    })
}

#[inline(always)]
fn count_reaching<S: Simd>(simd: S, bytes: &[u8], floor: f32) -> usize {
    let mut counts = [S::i32s::splat(simd, 0); 4];
    for group in bytes.chunks_exact(16 * lanes::<S>()) {
        for (index, count) in counts.iter_mut().enumerate() {
            *count -= vector(simd, group, index * lanes::<S>()).simd_ge(floor).to_vector();
        }
    }
    ((counts[0] + counts[1]) + (counts[2] + counts[3])).reduce_sum() as usize
}

/// A cut that admits the `k` largest of the values in `floor..=best`, and at most `slack` more.
///
/// `values` is padded to whole blocks.
pub fn leaders(
    level: SimdLevel,
    values: &[f32],
    floor: f32,
    best: f32,
    k: usize,
    slack: usize,
) -> Cut {
    let bytes = bytemuck::cast_slice(values);
    dispatch!(level, simd => {
        // More than k + slack values reach `low`, and fewer than k reach `high`.
        let (mut low, mut high, mut above) = (ordinal(floor), ordinal(best) + 1, 0);
        if count_reaching(simd, bytes, floor) <= k + slack {
            return Cut::at_least(floor);
        }
        // Logits that matter lie near the best, so look there before halving the whole range.
        let mut probe = ordinal(best - 16.0).clamp(low, high - 1);
        while high - low > 1 {
            match count_reaching(simd, bytes, from_ordinal(probe)) {
                found if found < k => (high, above) = (probe, found),
                found if found > k + slack => low = probe,
                _ => return Cut::at_least(from_ordinal(probe)),
            }
            let middle = ordinal(from_ordinal(low) * 0.5 + from_ordinal(high) * 0.5);
            let near = from_ordinal(high) - from_ordinal(low);
            let useful = (1e-3..=16.0).contains(&near) && low < middle && middle < high;
            probe = if useful { middle } else { low + (high - low) / 2 };
        }
        let value = from_ordinal(low);
        let last_tie = values.iter().enumerate().filter(|tie| *tie.1 == value).nth(k - above - 1);
        Cut { order: Order::Likely, key: -value, before: last_tie.map_or(usize::MAX, |tie| tie.0 + 1) }
    })
}
