//! Sums over a row, in fixed point so that neither vector width nor token order can change them.

use fearless_simd::prelude::*;

use super::blocks::OpenBlocks;
use super::decode::{Buffer, lanes, splat, vectors};
use super::level::dispatch;
use super::softmax::Weighed;
use super::{BLOCK, Blocks, SimdLevel, Softmax};

/// A sum of terms in 0..=1, each rounded to the nearest multiple of 2^-44.
pub type Fixed = u128;
const ONE: f64 = (1u64 << 44) as f64;
/// The log of a term that is safely below half a step, and so adds nothing.
pub const LOG_UNSEEN: f64 = -46.0 * std::f64::consts::LN_2;

pub fn fixed(term: f32) -> Fixed {
    // Adding 2^52 rounds to an integer, ties to even.
    const ROUNDER: f64 = (1u64 << 52) as f64;
    Fixed::from((f64::from(term) * ONE + ROUNDER).to_bits() - ROUNDER.to_bits())
}

pub fn to_float(sum: Fixed) -> f64 {
    sum as f64 / ONE
}

/// Adds up [`fixed`] of each term, as two halves of 22 bits in 32-bit lanes.
struct Accumulator<S: Simd> {
    simd: S,
    high: S::i32s,
    low: S::i32s,
    pending: i32,
    total: i128,
}

impl<S: Simd> Accumulator<S> {
    /// Adding these rounds to multiples of 2^-22 and 2^-44, and leaves the count in the low bits.
    const HIGH: f32 = 2.0;
    const LOW: f32 = 1.5 / (1 << 21) as f32;
    /// So many terms of 2^22 still fit in a lane.
    const MOST_PENDING: i32 = 256;

    #[inline(always)]
    fn new(simd: S) -> Self {
        let zero = S::i32s::splat(simd, 0);
        Self { simd, high: zero, low: zero, pending: 0, total: 0 }
    }

    #[inline(always)]
    fn add(&mut self, terms: S::f32s) {
        let high = terms + Self::HIGH;
        let low = terms + (splat(self.simd, Self::HIGH + Self::LOW) - high);
        self.high += high.bitcast::<S::i32s>();
        self.low += low.bitcast::<S::i32s>();
    }

    #[inline(always)]
    fn end_block(&mut self) {
        self.pending += (BLOCK / lanes::<S>()) as i32;
        if self.pending == Self::MOST_PENDING {
            self.flush();
        }
    }

    #[inline(always)]
    fn flush(&mut self) -> Fixed {
        let high = self.high - (Self::HIGH.to_bits() as i32).wrapping_mul(self.pending);
        let low = self.low - (Self::LOW.to_bits() as i32).wrapping_mul(self.pending);
        let mut sum = 0;
        for lane in 0..lanes::<S>() {
            sum += (i64::from(high[lane]) << 22) + i64::from(low[lane]);
        }
        *self = Self { total: self.total + i128::from(sum), ..Self::new(self.simd) };
        self.total as Fixed
    }
}

#[inline(always)]
fn sum_weights<S: Simd>(
    simd: S,
    blocks: &Blocks,
    open: impl Iterator<Item = usize>,
    floor: f32,
    softmax: Softmax,
) -> Fixed {
    let (mut buffer, mut weighed) = Default::default();
    let mut mass = Accumulator::new(simd);
    for block in open {
        softmax.weigh(simd, blocks.load(simd, block, &mut buffer), floor, &mut weighed);
        for weight in vectors(simd, weighed.weights.block()) {
            mass.add(weight);
        }
        mass.end_block();
    }
    mass.flush()
}

/// The weight of the tokens that reach `floor`.
pub fn mass(
    level: SimdLevel,
    blocks: &Blocks,
    maxima: &[f32],
    floor: f32,
    softmax: Softmax,
) -> Fixed {
    dispatch!(level, simd => {
        sum_weights(simd, blocks, OpenBlocks::new(simd, maxima, floor), floor, softmax)
    })
}

/// The same for bare values, padded to whole blocks.
pub fn mass_of(level: SimdLevel, values: &[f32], floor: f32, softmax: Softmax) -> Fixed {
    let open = 0..values.len() / BLOCK;
    dispatch!(level, simd => sum_weights(simd, &values.into(), open, floor, softmax))
}

/// The same mass, and the sum of -w log2 w over the weights w.
pub fn mass_and_gap(
    level: SimdLevel,
    blocks: &Blocks,
    maxima: &[f32],
    floor: f32,
    softmax: Softmax,
) -> [Fixed; 2] {
    dispatch!(level, simd => {
        let (mut buffer, mut weighed) = Default::default();
        let (mut mass, mut spread) = (Accumulator::new(simd), Accumulator::new(simd));
        for block in OpenBlocks::new(simd, maxima, floor) {
            softmax.weigh(simd, blocks.load(simd, block, &mut buffer), floor, &mut weighed);
            let Weighed { gaps, weights, .. } = &weighed;
            for (weight, gap) in vectors(simd, weights.block()).zip(vectors(simd, gaps.block())) {
                mass.add(weight);
                spread.add(weight * (gap * -softmax.fine));
            }
            mass.end_block();
            spread.end_block();
        }
        [mass.flush(), spread.flush()]
    })
}

/// The sums of |d| and of d², where d = `center` - value * `unit` must lie in -1..=1.
pub fn deviation(
    level: SimdLevel,
    blocks: &Blocks,
    maxima: &[f32],
    floor: f32,
    unit: f32,
    center: f32,
) -> [Fixed; 2] {
    dispatch!(level, simd => {
        let (mut buffer, zero) = (Buffer::default(), splat(simd, 0.0));
        let (mut distances, mut squares) = (Accumulator::new(simd), Accumulator::new(simd));
        for block in OpenBlocks::new(simd, maxima, floor) {
            for value in vectors(simd, blocks.load(simd, block, &mut buffer)) {
                let distance = value.simd_ge(floor).select((value * unit - center).abs(), zero);
                distances.add(distance);
                squares.add(distance * distance);
            }
            distances.end_block();
            squares.end_block();
        }
        [distances.flush(), squares.flush()]
    })
}
