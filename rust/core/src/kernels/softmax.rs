//! From logits to weights, with an exponential of our own.

use std::f64::consts::LOG2_E;
use std::hint::black_box;

use fearless_simd::prelude::*;

use super::decode::{Block, lanes, splat, store_next, vector};
use super::level::dispatch;
use super::{BLOCK, SimdLevel};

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

    /// The rate, unless it takes two factors.
    pub(super) fn plain_rate(&self) -> Option<f32> {
        (self.coarse == 1.0).then_some(self.fine)
    }

    /// Shows `each` the vectors of whole blocks in order. The weight of a token below `floor` sums as 0.
    #[inline(always)]
    pub(super) fn weigh<S: Simd>(
        &self,
        simd: S,
        block: &[u8],
        floor: f32,
        each: impl FnMut(Weighed<S>),
    ) {
        let nothing = splat(simd, NOTHING / self.fine);
        if self.coarse != 1.0 {
            self.weigh_gaps(
                simd,
                block,
                each,
                #[inline(always)]
                |logits| {
                    let gaps = ((logits - self.best) * self.coarse).max(nothing);
                    logits.simd_ge(floor).select(gaps, nothing)
                },
            )
        } else if (floor - self.best) * self.fine > NOTHING {
            self.weigh_gaps(
                simd,
                block,
                each,
                #[inline(always)]
                |logits| logits.simd_ge(floor).select(logits - self.best, nothing),
            )
        } else {
            self.weigh_gaps(
                simd,
                block,
                each,
                #[inline(always)]
                |logits| (logits - self.best).max(nothing),
            )
        }
    }

    /// Each step is taken for four vectors at once, or they would wait too long for each other.
    #[inline(always)]
    fn weigh_gaps<S: Simd>(
        &self,
        simd: S,
        block: &[u8],
        mut each: impl FnMut(Weighed<S>),
        gaps_of: impl Fn(S::f32s) -> S::f32s,
    ) {
        let zero = splat(simd, 0.0);
        // Hiding the length keeps the compiler from unrolling the loop and undoing that.
        for group in black_box(block).chunks_exact(16 * lanes::<S>()) {
            let (mut wholes, mut fractions) = ([zero.to_bits(); 4], [zero; 4]);
            for index in 0..4 {
                let gaps = gaps_of(vector(simd, group, index * lanes::<S>()));
                (wholes[index], fractions[index]) = self.split::<S>(gaps);
            }
            let weights = powers_of_two(simd, wholes, fractions);
            for (index, &weights) in weights.iter().enumerate() {
                let logits = vector(simd, group, index * lanes::<S>());
                each(Weighed { logits, gaps: gaps_of(logits), weights });
            }
        }
    }
}

#[inline(always)]
pub(super) fn powers_of_two<S: Simd, const N: usize>(
    simd: S,
    wholes: [S::u32s; N],
    fractions: [S::f32s; N],
) -> [S::f32s; N] {
    // The minimax fit of 2^f on -0.5..=0.5 that is exact at 0. It is within 3e-7 of it.
    #[expect(clippy::approx_constant)]
    const POLYNOMIAL: [f32; 6] = [0.001326473, 0.009671513, 0.055507336, 0.24022242, 0.693147, 1.0];
    let mut powers = [splat(simd, POLYNOMIAL[0]); N];
    for &coefficient in &POLYNOMIAL[1..] {
        for (power, &fraction) in powers.iter_mut().zip(&fractions) {
            *power = power.mul_add_precise(fraction, coefficient);
        }
    }
    for (power, &whole) in powers.iter_mut().zip(&wholes) {
        *power = (power.to_bits() + whole).bitcast();
    }
    powers
}

pub(super) struct Weighed<S: Simd> {
    pub logits: S::f32s,
    /// Times the fine factor, these are the log2 of the weights.
    pub gaps: S::f32s,
    pub weights: S::f32s,
}

/// The weight of one logit, as any sum sees it.
pub fn weight(level: SimdLevel, logit: f32, softmax: Softmax) -> f32 {
    let (values, mut out) = ([logit; BLOCK], [0.0; BLOCK]);
    dispatch!(level, simd => write_weights(simd, &[bytemuck::cast(values)], softmax, &mut out));
    out[0]
}

/// Writes the weight of each of `values`, which is padded to whole blocks.
pub fn weights(level: SimdLevel, values: &[f32], softmax: Softmax, out: &mut Vec<f32>) {
    out.resize(values.len(), 0.0);
    dispatch!(level, simd => write_weights(simd, bytemuck::cast_slice(values), softmax, out))
}

#[inline(always)]
pub(super) fn write_weights<S: Simd>(
    simd: S,
    blocks: &[Block],
    softmax: Softmax,
    mut out: &mut [f32],
) {
    softmax.weigh(
        simd,
        blocks.as_flattened(),
        f32::MIN,
        #[inline(always)]
        |weighed| store_next(simd, weighed.weights, &mut out),
    );
}
