//! Changing logits: a few in the overlay, with the block maxima kept exact, or all at once.

use fearless_simd::prelude::*;

use super::decode::Buffer;
use super::level::dispatch;
use super::scan::repair_maxima;
use super::softmax::write_weights;
use super::{BLOCK, Blocks, Overlay, Row, SimdLevel, Softmax};

/// Reading, changing and writing a batch in turn lets the loads overlap and the change vectorise.
const BATCH: usize = 64;

/// Gives each named token of `row` that is not -inf the value `change(old, argument)`.
#[inline(always)]
pub fn edit<A: Copy + Default>(
    level: SimdLevel,
    row: Row,
    allowed: &[u32],
    overlay: &mut Overlay,
    maxima: &mut [f32],
    mut edits: impl Iterator<Item = (u32, A)>,
    change: impl Fn(f32, A) -> f32,
) {
    overlay.prepare(row.len());
    let (mut indices, mut arguments) = ([0; BATCH], [A::default(); BATCH]);
    let (mut old, mut new) = ([0.0; BATCH], [0.0; BATCH]);
    let mut len = BATCH;
    while len == BATCH {
        len = 0;
        let blocks = Blocks::new(row, allowed, overlay);
        for (token, argument) in edits.by_ref().filter(|edit| (edit.0 as usize) < row.len()) {
            (indices[len], arguments[len], old[len]) =
                (token as usize, argument, blocks.get(token as usize));
            len += 1;
            if len == BATCH {
                break;
            }
        }
        dispatch!(level, simd => for place in 0..BATCH {
            new[place] = change(old[place], arguments[place]);
        });
        for place in (0..len).filter(|&place| old[place] != f32::NEG_INFINITY) {
            overlay.set(indices[place], new[place]);
            let maximum = &mut maxima[indices[place] / BLOCK];
            let stale = (old[place] == *maximum) | (new[place] > *maximum);
            *maximum = f32::from_bits(std::hint::select_unpredictable(
                stale,
                f32::INFINITY.to_bits(),
                maximum.to_bits(),
            ));
        }
    }
    repair_maxima(level, &Blocks::new(row, allowed, overlay), maxima);
}

/// Writes `new(its weight)` for each token that reaches `floor`, and -inf for the others and as padding.
/// `new` runs in a loop that the compiler may vectorise.
#[inline]
pub fn rewrite(
    level: SimdLevel,
    blocks: &Blocks,
    floor: f32,
    softmax: Softmax,
    out: &mut Vec<f32>,
    new: impl Fn(f32) -> f32,
) {
    out.resize(blocks.row.len().next_multiple_of(BLOCK), 0.0);
    dispatch!(level, simd => {
        let (mut buffer, mut logits) = (Buffer::default(), Buffer::default());
        for (block, out) in out.as_chunks_mut::<BLOCK>().0.iter_mut().enumerate() {
            let values = blocks.load(simd, block, &mut buffer);
            logits.0 = bytemuck::pod_read_unaligned(values);
            write_weights(simd, std::slice::from_ref(values), softmax, out);
            for (out, &logit) in out.iter_mut().zip(&logits.0) {
                let value = new(*out);
                *out = if logit >= floor { value } else { f32::NEG_INFINITY };
            }
        }
    })
}
