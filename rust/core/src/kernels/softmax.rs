//! From logits to weights, with an exponential of our own.

use std::f64::consts::LOG2_E;
use std::hint::black_box;

use fearless_simd::prelude::*;

use super::blocks::OpenBlocks;
use super::decode::{Block, Buffer, lanes, splat, vector, vectors};
use super::level::dispatch;
use super::{Blocks, SimdLevel};

/// The most lanes of any instruction set.
const MOST_LANES: usize = 16;
/// A weight with this log2 is too small for any sum to see.
const NOTHING: f32 = -60.0;

/// Gives a logit the weight 2^((logit - best) * rate), so the best token weighs exactly 1.
#[derive(Clone, Copy, Debug)]
pub struct Softmax {
    pub best: f32,
    /// The rate as two factors, since one `f32` cannot hold that of every temperature.
    coarse: f32,
    pub(super) fine: f32,
}

impl Softmax {
    /// `scale` is one over the temperature, from 1e-60 to 1e70.
    pub fn new(best: f32, scale: f64) -> Self {
        const WIDE: f64 = (1u128 << 120) as f64;
        let coarse = if scale > 1e30 {
            WIDE
        } else if scale < 1e-30 {
            1.0 / WIDE
        } else {
            1.0
        };
        Self { best, coarse: coarse as f32, fine: (scale * LOG2_E / coarse) as f32 }
    }

    pub fn rate(&self) -> f64 {
        f64::from(self.coarse) * f64::from(self.fine)
    }

    /// Splits the log2 of a weight into a whole number, in the bits of an exponent, and the rest.
    #[inline(always)]
    fn split<S: Simd>(&self, gap: S::f32s) -> (S::u32s, S::f32s) {
        // Adding this leaves the nearest integer in the low bits.
        const ROUNDER: f32 = 12_582_912.0;
        let shifted = gap.mul_add_precise(self.fine, ROUNDER);
        (shifted.to_bits() << 23, gap.mul_sub_precise(self.fine, shifted - ROUNDER))
    }

    /// Fills `out` for one block. The weight of a token below `floor` sums as 0.
    ///
    /// In one loop with a fixed-point sum, each vector's steps would wait too long for each other.
    /// The `black_box`es keep the compiler from joining the loops.
    #[inline(always)]
    pub(super) fn weigh<S: Simd>(&self, simd: S, block: &Block, floor: f32, out: &mut Weighed) {
        let nothing = splat(simd, NOTHING / self.fine);
        if floor == f32::MIN && self.coarse == 1.0 {
            for (index, value) in vectors(simd, block).enumerate() {
                self.begin::<S>(index, (value - self.best).max(nothing), out);
            }
        } else {
            for (index, value) in vectors(simd, block).enumerate() {
                let gap = ((value - self.best) * self.coarse).max(nothing);
                self.begin::<S>(index, value.simd_ge(floor).select(gap, nothing), out);
            }
        }
        black_box(&mut *out);
        for (index, fraction) in vectors(simd, out.fractions.block()).enumerate() {
            let whole = vector(simd, out.weights.block(), index * lanes::<S>()).to_bits();
            out.weights.set::<S>(index, power_of_two(simd, whole, fraction));
        }
        black_box(&mut *out);
    }

    #[inline(always)]
    fn begin<S: Simd>(&self, index: usize, gap: S::f32s, out: &mut Weighed) {
        let (whole, fraction) = self.split::<S>(gap);
        out.gaps.set::<S>(index, gap);
        out.fractions.set::<S>(index, fraction);
        out.weights.set::<S>(index, whole.bitcast());
    }
}

#[inline(always)]
fn power_of_two<S: Simd>(simd: S, whole: S::u32s, fraction: S::f32s) -> S::f32s {
    // The minimax fit of 2^f on -0.5..=0.5 that is exact at 0. It is within 2e-7 of it.
    #[expect(clippy::approx_constant)]
    const POLYNOMIAL: [f32; 6] = [0.001326473, 0.009671513, 0.055507336, 0.24022242, 0.693147, 1.0];
    let mut power = splat(simd, POLYNOMIAL[0]);
    for &coefficient in &POLYNOMIAL[1..] {
        power = power.mul_add_precise(fraction, coefficient);
    }
    (power.to_bits() + whole).bitcast()
}

/// A block on its way to its weights.
#[derive(Default)]
pub(super) struct Weighed {
    /// Times the fine factor, these are the log2 of the weights.
    pub gaps: Buffer,
    fractions: Buffer,
    pub weights: Buffer,
}

/// Writes the weight of each of `values`, which is padded to whole blocks.
pub fn weights(level: SimdLevel, values: &[f32], softmax: Softmax, out: &mut Vec<f32>) {
    out.clear();
    dispatch!(level, simd => {
        let mut weighed = Weighed::default();
        for block in bytemuck::cast_slice(values) {
            softmax.weigh(simd, block, f32::MIN, &mut weighed);
            out.extend(&weighed.weights.0);
        }
    })
}

/// The mass of a whole row at temperature 1, for reports.
///
/// It adds in floating point, which is quicker than [`mass`](super::mass) and the same on every
/// instruction set. Its last bits depend on where each token lies, so it must never decide a cut.
pub fn row_mass(level: SimdLevel, blocks: &Blocks, maxima: &[f32], best: f32) -> f64 {
    dispatch!(level, simd => sum_row(simd, blocks, maxima, Softmax::new(best, 1.0)))
}

#[inline(always)]
fn sum_row<S: Simd>(simd: S, blocks: &Blocks, maxima: &[f32], softmax: Softmax) -> f64 {
    let nothing = splat(simd, NOTHING / softmax.fine);
    let (mut buffer, mut totals) = (Buffer::default(), [0.0; MOST_LANES]);
    for block in OpenBlocks::new(simd, maxima, f32::MIN) {
        let mut sums = [0.0; MOST_LANES];
        for values in blocks.load(simd, block, &mut buffer).as_chunks::<{ 4 * MOST_LANES }>().0 {
            for index in 0..MOST_LANES / lanes::<S>() {
                let offset = index * lanes::<S>();
                let gap = (vector(simd, values, offset) - softmax.best).max(nothing);
                let (whole, fraction) = softmax.split::<S>(gap);
                let sums = &mut sums[offset..][..lanes::<S>()];
                let sum = S::f32s::from_slice(simd, sums) + power_of_two(simd, whole, fraction);
                sum.store_slice(sums);
            }
        }
        for (total, sum) in totals.iter_mut().zip(sums) {
            *total += f64::from(sum);
        }
    }
    totals.iter().sum()
}
