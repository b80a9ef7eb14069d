//! The one full read of a row, and the extremes that follow from it.

use fearless_simd::prelude::*;

use super::blocks::{OpenBlocks, Words, block_words, lane_mask};
use super::decode::{Block, Buffer, decode, lanes, pad, prefetch_after, splat, vector, vectors};
use super::level::dispatch;
use super::{BLOCK, Blocks, Format, SimdLevel};

#[inline(always)]
fn lane_maxima<S: Simd>(simd: S, block: &Block) -> S::f32s {
    let mut best = splat(simd, f32::NEG_INFINITY);
    for pair in block.chunks_exact(8 * lanes::<S>()) {
        best = best.max(vector(simd, pair, 0).max(vector(simd, pair, lanes::<S>())));
    }
    best
}

/// The lane maxima and the lane sums of a block.
///
/// Where vectors are as wide as a cache line, a block that starts `skew` bytes before one, as NumPy's
/// rows do, is covered with vectors that overlap. Only the first and the last then straddle two lines.
#[inline(always)]
fn scan_block<S: Simd>(simd: S, block: &Block, skew: usize) -> [S::f32s; 2] {
    let width = lanes::<S>();
    let (first, last) = (vector(simd, block, 0), vector(simd, block, BLOCK - width));
    let (mut best, mut sum) = (first.max(last), first + last);
    let middle = if 4 * width == 64 {
        let lines = &block[skew % 64..][..4 * (BLOCK - width)];
        let odd_one = vector(simd, lines, BLOCK - 2 * width);
        (best, sum) = (best.max(odd_one), sum + odd_one);
        lines
    } else {
        &block[4 * width..4 * (BLOCK - width)]
    };
    for pair in middle.chunks_exact(8 * width) {
        let (first, second) = (vector(simd, pair, 0), vector(simd, pair, width));
        (best, sum) = (best.max(first.max(second)), sum + (first + second));
    }
    [best, sum]
}

/// The lane maxima of what is allowed, and the lane sums of all.
#[inline(always)]
fn scan_masked<S: Simd>(simd: S, block: &Block, allowed: &Words) -> [S::f32s; 2] {
    let banned = splat(simd, f32::NEG_INFINITY);
    let (mut best, mut sum) = (banned, splat(simd, 0.0));
    for index in 0..BLOCK / lanes::<S>() {
        let values = vector(simd, block, index * lanes::<S>());
        best = best.max(lane_mask(simd, allowed, index * lanes::<S>()).select(values, banned));
        sum += values;
    }
    [best, sum]
}

/// Writes the maxima of a row that has no edits yet, and returns its sum.
#[inline(always)]
fn scan<S: Simd>(
    simd: S,
    blocks: &Blocks,
    format: Format,
    is_cold: bool,
    maxima: &mut [f32],
) -> f32 {
    // The end of a row was written last, so it is read first, while it may still be in the cache.
    // Memory is quicker to read in one stretch.
    let length = if is_cold { maxima.len() } else { 256 };
    let size = BLOCK * format.size();
    let bytes = &blocks.row.bytes[..blocks.row.len() * format.size()];
    let misfit = bytes.as_ptr().addr().wrapping_neg();
    let skew = if format == Format::F32 && misfit.is_multiple_of(4) { misfit } else { 0 };
    let (mut total, mut buffer) = (splat(simd, 0.0), Buffer::default());
    for (stretch, bytes) in bytes.chunks(length * size).enumerate().rev() {
        for (index, mut bytes) in (stretch * length..).zip(bytes.chunks(size)) {
            let padded;
            if bytes.len() < size {
                padded = pad(bytes, format);
                bytes = &padded;
            }
            prefetch_after(simd, &bytes[..size], is_cold);
            let block = decode(simd, bytes, format, &mut buffer);
            let [best, sum] = match block_words(blocks.allowed, index) {
                Some(allowed) => scan_masked(simd, block, allowed),
                None => scan_block(simd, block, skew),
            };
            maxima[index] = best.reduce_max();
            total += sum;
        }
    }
    total.reduce_sum()
}

pub struct Scanned {
    pub best: f32,
    /// Whether the row is sure to hold no -inf.
    pub is_dense: bool,
}

/// Writes each block's maximum, padded with -inf to whole blocks.
///
/// `None` means NaN or +inf in the row, whether or not the mask allows that token.
pub fn block_maxima(level: SimdLevel, blocks: &Blocks, maxima: &mut Vec<f32>) -> Option<Scanned> {
    let count = blocks.row.len().div_ceil(BLOCK);
    maxima.truncate(count);
    maxima.resize(count.next_multiple_of(BLOCK), f32::NEG_INFINITY);
    // One loop for each kind of row keeps the choice out of the loop.
    let sum = dispatch!(level, simd => match (blocks.row.format, blocks.row.is_cold) {
        (Format::F16, false) => scan(simd, blocks, Format::F16, false, maxima),
        (Format::F16, true) => scan(simd, blocks, Format::F16, true, maxima),
        (Format::BF16, false) => scan(simd, blocks, Format::BF16, false, maxima),
        (Format::BF16, true) => scan(simd, blocks, Format::BF16, true, maxima),
        (Format::F32 | Format::F64, false) => scan(simd, blocks, Format::F32, false, maxima),
        (Format::F32 | Format::F64, true) => scan(simd, blocks, Format::F32, true, maxima),
    });
    // NaN and +inf both show in the sum, but so does an overflow of finite values.
    (sum < f32::INFINITY || blocks.row.first_unusable().is_none()).then(|| Scanned {
        best: largest(level, maxima),
        is_dense: sum.is_finite() && blocks.allowed.is_empty(),
    })
}

/// Recomputes every maximum that is marked stale by +inf.
pub(super) fn repair_maxima(level: SimdLevel, blocks: &Blocks, maxima: &mut [f32]) {
    dispatch!(level, simd => {
        let mut buffer = Buffer::default();
        for (group, maxima) in maxima.as_chunks_mut::<BLOCK>().0.iter_mut().enumerate() {
            let marks = *maxima;
            for block in OpenBlocks::new(simd, &marks, f32::INFINITY) {
                let values = blocks.load(simd, group * BLOCK + block, &mut buffer);
                maxima[block] = lane_maxima(simd, values).reduce_max();
            }
        }
    })
}

/// The largest of `values`, which is padded to whole blocks.
pub fn largest(level: SimdLevel, values: &[f32]) -> f32 {
    dispatch!(level, simd => {
        let mut best = splat(simd, f32::NEG_INFINITY);
        for block in bytemuck::cast_slice::<_, Block>(values) {
            best = best.max(lane_maxima(simd, block));
        }
        best.reduce_max()
    })
}

/// The smallest value that reaches `floor`.
pub fn smallest(level: SimdLevel, blocks: &Blocks, maxima: &[f32], floor: f32) -> f32 {
    dispatch!(level, simd => {
        let (mut least, mut buffer) = (splat(simd, f32::INFINITY), Buffer::default());
        for block in OpenBlocks::new(simd, maxima, floor) {
            least = least.min(smallest_in(simd, blocks.load(simd, block, &mut buffer), floor));
        }
        least.reduce_min()
    })
}

/// The same for bare values, padded to whole blocks.
pub fn smallest_of(level: SimdLevel, values: &[f32], floor: f32) -> f32 {
    dispatch!(level, simd => smallest_in(simd, bytemuck::cast_slice(values), floor).reduce_min())
}

#[inline(always)]
fn smallest_in<S: Simd>(simd: S, bytes: &[u8], floor: f32) -> S::f32s {
    let none = splat(simd, f32::INFINITY);
    let mut least = none;
    for value in vectors(simd, bytes) {
        least = least.min(value.simd_ge(floor).select(value, none));
    }
    least
}

/// Writes `map(index, value)` for each value, in a loop that the compiler may vectorise.
#[inline]
pub fn map_indexed(
    level: SimdLevel,
    values: &[f32],
    out: &mut Vec<f32>,
    map: impl Fn(usize, f32) -> f32,
) {
    out.resize(values.len(), 0.0);
    let out = &mut out[..];
    dispatch!(level, simd => {
        for (index, (out, &value)) in out.iter_mut().zip(values).enumerate() {
            *out = map(index, value);
        }
    })
}

/// Calls `visit` with each index below `count` whose `value` is at most `most`, where few are.
#[inline]
pub fn each_at_most(
    level: SimdLevel,
    count: u64,
    most: u64,
    value: impl Fn(u64) -> u64,
    mut visit: impl FnMut(u64),
) {
    const GROUP: u64 = 32;
    dispatch!(level, simd => {
        for first in (0..count).step_by(GROUP as usize) {
            let mut values = [0; GROUP as usize];
            for (offset, out) in (0..).zip(&mut values) {
                *out = value(first + offset);
            }
            if values.iter().fold(false, |any, &value| any | (value <= most)) {
                let found = (first..count).zip(values).filter(|entry| entry.1 <= most);
                found.for_each(|entry| visit(entry.0));
            }
        }
    })
}
