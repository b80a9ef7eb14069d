//! The softmax in `f64`, as a distribution holds it.

use fearless_simd::prelude::*;

use super::blocks::set_bits;
use super::decode::Buffer;
use super::level::dispatch;
use super::{BLOCK, Blocks, SimdLevel};
use crate::math::exp_of_each;

/// Appends the logits as the kernels see them, padded with -inf to whole blocks.
pub fn copy_out(level: SimdLevel, blocks: &Blocks, out: &mut Vec<f32>) {
    let count = blocks.row.len().div_ceil(BLOCK);
    out.reserve_exact(count * BLOCK);
    dispatch!(level, simd => {
        let mut buffer = Buffer::default();
        for block in 0..count {
            let logits: [f32; BLOCK] = bytemuck::pod_read_unaligned(blocks.load(simd, block, &mut buffer));
            out.extend_from_slice(&logits);
        }
    })
}

/// Writes the softmax in `f64`, with 0 for a logit below `floor`. The sum is taken in the row's order.
/// Returns how many probabilities are above 0.
pub fn probabilities(
    level: SimdLevel,
    blocks: &Blocks,
    floor: f32,
    best: f32,
    scale: f64,
    out: &mut Vec<f64>,
) -> usize {
    const GROUP: usize = 32;
    let len = blocks.row.len();
    out.clear();
    out.reserve_exact(len.next_multiple_of(BLOCK));
    dispatch!(level, simd => {
        let (mut sum, mut weights, mut buffer) = (0.0, [0.0; GROUP], Buffer::default());
        for block in 0..len.div_ceil(BLOCK) {
            for bytes in blocks.load(simd, block, &mut buffer).as_chunks::<{ 4 * GROUP }>().0 {
                // Each addition waits for the last, so those of one group run beside the next one's weights.
                sum = weights.iter().fold(sum, |sum, weight| sum + weight);
                let logits: [f32; GROUP] = bytemuck::pod_read_unaligned(bytes);
                for (weight, &logit) in weights.iter_mut().zip(&logits) {
                    let logit = if logit >= floor { logit } else { f32::NEG_INFINITY };
                    *weight = (f64::from(logit) - f64::from(best)) * scale;
                }
                exp_of_each(&mut weights);
                out.extend_from_slice(&weights);
            }
        }
        sum = weights.iter().fold(sum, |sum, weight| sum + weight);
        out.truncate(len);
        let mut possible = 0;
        for prob in out.iter_mut() {
            *prob /= sum;
            possible += usize::from(*prob > 0.0);
        }
        possible
    })
}

/// Calls `visit` with the place of each probability from `low` up to, but not including, `high`.
#[inline]
pub fn each_between(
    level: SimdLevel,
    probs: &[f64],
    low: f64,
    high: f64,
    mut visit: impl FnMut(usize),
) {
    dispatch!(level, simd => {
        let (whole, rest) = probs.as_chunks::<32>();
        for (chunk, first) in whole.iter().zip((0..).step_by(32)) {
            let mut bits = 0;
            for (index, values) in chunk.chunks_exact(lanes_of_f64(simd)).enumerate() {
                bits |= between(simd, values, low, high) << (index * lanes_of_f64(simd));
            }
            set_bits(bits.into()).for_each(|offset| visit(first + offset));
        }
        for (place, prob) in (32 * whole.len()..).zip(rest) {
            if (low..high).contains(prob) {
                visit(place);
            }
        }
    })
}

#[inline(always)]
fn lanes_of_f64<S: Simd>(_: S) -> usize {
    S::f64s::LEN
}

#[inline(always)]
fn between<S: Simd>(simd: S, values: &[f64], low: f64, high: f64) -> u64 {
    let values = S::f64s::from_slice(simd, values);
    (values.simd_ge(low) & values.simd_lt(high)).to_bitmask()
}
