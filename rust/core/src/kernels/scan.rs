//! The one full read of a row, and the extremes that follow from it.

use fearless_simd::{f32x16, mask32x16, prelude::*, u8x64};

use super::blocks::{Block, LANES, OpenBlocks, decode};
use super::level::dispatch;
use super::{BLOCK, Blocks, Format, SimdLevel};

#[inline(always)]
fn lane_maxima<S: Simd>([a, b, c, d, e, f, g, h]: Block<S>) -> f32x16<S> {
    (a.max(b).max(c.max(d))).max(e.max(f).max(g.max(h)))
}

#[inline(always)]
fn nan_lanes<S: Simd>([a, b, c, d, e, f, g, h]: Block<S>) -> mask32x16<S> {
    ((a.is_nan() | b.is_nan()) | (c.is_nan() | d.is_nan()))
        | ((e.is_nan() | f.is_nan()) | (g.is_nan() | h.is_nan()))
}

/// Reduces 16 vectors at once: lane i of the result is the maximum of vector i.
#[inline(always)]
fn transposed_maxima<S: Simd>(mut vectors: [f32x16<S>; LANES]) -> f32x16<S> {
    for half in [8, 4, 2, 1] {
        for pair in 0..half {
            let (even, odd) = vectors[2 * pair].deinterleave(vectors[2 * pair + 1]);
            vectors[pair] = even.max(odd);
        }
    }
    vectors[0]
}

/// Covers an `f32` block that starts `skew` bytes before a cache line, as NumPy's rows do, with nine
/// vectors that overlap. Only the first and the last straddle two lines.
#[inline(always)]
fn load_skewed<S: Simd>(simd: S, bytes: &[u8], skew: usize) -> (Block<S>, f32x16<S>) {
    let mut values = [u8x64::from_slice(simd, &bytes[BLOCK * 4 - 64..][..64]).bitcast(); 8];
    for (value, line) in values[..7].iter_mut().zip(bytes[skew % 64..][..7 * 64].chunks_exact(64)) {
        *value = u8x64::from_slice(simd, line).bitcast();
    }
    (values, u8x64::from_slice(simd, &bytes[..64]).bitcast())
}

/// Scans whole groups of 16 blocks of a row with no mask. Returns whether there is no NaN.
#[inline(always)]
fn scan_groups<S: Simd>(
    simd: S,
    bytes: &[u8],
    format: Format,
    maxima: &mut [[f32; LANES]],
) -> bool {
    let block_bytes = BLOCK * format.size();
    let to_next_line = bytes.as_ptr().addr().wrapping_neg() % 64;
    let skew =
        if format == Format::F32 && to_next_line.is_multiple_of(4) { to_next_line } else { 0 };
    let mut nan = mask32x16::splat(simd, false);
    for (group, out) in bytes.chunks_exact(LANES * block_bytes).zip(maxima) {
        let mut vectors = [f32x16::splat(simd, 0.0); LANES];
        for (block, vector) in vectors.iter_mut().enumerate() {
            let bytes = &group[block * block_bytes..][..block_bytes];
            let values = if skew == 0 {
                decode(simd, bytes, format)
            } else {
                let (values, head) = load_skewed(simd, bytes, skew);
                nan |= head.is_nan() | values[0].is_nan();
                let [first, b, c, d, e, f, g, h] = values;
                [first.max(head), b, c, d, e, f, g, h]
            };
            nan |= nan_lanes(values);
            *vector = lane_maxima(values);
        }
        transposed_maxima(vectors).store_array(out);
    }
    !nan.any_true()
}

#[inline(always)]
fn scan<S: Simd>(simd: S, blocks: &Blocks, maxima: &mut [f32]) -> bool {
    let row = blocks.row;
    let groups = if blocks.is_plain() { row.len() / (LANES * BLOCK) } else { 0 };
    let out = &mut maxima.as_chunks_mut().0[..groups];
    // One loop for each format keeps the choice out of the loop.
    let clean = match row.format {
        Format::F16 => scan_groups(simd, row.bytes, Format::F16, out),
        Format::BF16 => scan_groups(simd, row.bytes, Format::BF16, out),
        Format::F32 | Format::F64 => scan_groups(simd, row.bytes, Format::F32, out),
    };
    let mut bad = mask32x16::splat(simd, false);
    for (block, out) in
        maxima[..row.len().div_ceil(BLOCK)].iter_mut().enumerate().skip(groups * LANES)
    {
        let values = blocks.load_raw(simd, block);
        bad |= nan_lanes(values) | lane_maxima(values).simd_eq(f32::INFINITY);
        *out = lane_maxima(blocks.adjust(simd, block, values)).reduce_max();
    }
    clean && !bad.any_true()
}

/// Writes each block's maximum, padded with -inf to whole blocks, and returns the largest.
///
/// `None` means NaN or +inf in the row, whether or not the mask allows that token.
pub fn block_maxima(level: SimdLevel, blocks: &Blocks, maxima: &mut Vec<f32>) -> Option<f32> {
    maxima.clear();
    maxima.resize(blocks.row.len().div_ceil(BLOCK).next_multiple_of(BLOCK), f32::NEG_INFINITY);
    let clean = dispatch!(level, simd => scan(simd, blocks, maxima));
    let best = largest(level, maxima);
    (clean && best < f32::INFINITY).then_some(best)
}

/// Recomputes every maximum that is marked stale by +inf.
pub(super) fn repair_maxima(level: SimdLevel, blocks: &Blocks, maxima: &mut [f32]) {
    dispatch!(level, simd => {
        for (group, maxima) in maxima.as_chunks_mut::<BLOCK>().0.iter_mut().enumerate() {
            let marks = *maxima;
            for block in OpenBlocks::new(simd, &marks, f32::INFINITY) {
                maxima[block] = lane_maxima(blocks.load(simd, group * BLOCK + block)).reduce_max();
            }
        }
    })
}

/// The largest of `values`, which is padded to whole blocks.
pub fn largest(level: SimdLevel, values: &[f32]) -> f32 {
    dispatch!(level, simd => {
        let mut best = f32x16::splat(simd, f32::NEG_INFINITY);
        for block in values.chunks_exact(BLOCK) {
            best = best.max(lane_maxima(decode(simd, bytemuck::cast_slice(block), Format::F32)));
        }
        best.reduce_max()
    })
}

/// The smallest value that reaches `floor`.
pub fn smallest(level: SimdLevel, blocks: &Blocks, maxima: &[f32], floor: f32) -> f32 {
    dispatch!(level, simd => {
        let none = f32x16::splat(simd, f32::INFINITY);
        let mut least = none;
        for block in OpenBlocks::new(simd, maxima, floor) {
            let mut in_block = none;
            for value in blocks.load(simd, block) {
                in_block = in_block.min(value.simd_ge(floor).select(value, none));
            }
            least = least.min(in_block);
        }
        least.reduce_min()
    })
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
