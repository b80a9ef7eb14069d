//! Sums over a row, in fixed point so that neither vector width nor token order can change them.

use fearless_simd::prelude::*;

use super::decode::{lanes, splat, store_next, vectors};
use super::level::dispatch;
use super::softmax::Weighed;
use super::{BLOCK, Blocks, SimdLevel, Softmax};

/// A sum of terms in 0..=1, each rounded to the nearest multiple of 2^-44.
pub type Fixed = u128;
/// So many blocks are summed at a time.
const RUN: usize = 8;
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
    /// Up to 511 terms of 2^22 fit in a lane, and a run of blocks adds 256 at most.
    const MOST_PENDING: i32 = 255;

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
    fn end(&mut self, bytes: &[u8]) {
        self.pending += (bytes.len() / (4 * lanes::<S>())) as i32;
        if self.pending > Self::MOST_PENDING {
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

/// The weight of the tokens that reach `floor`.
pub fn mass(
    level: SimdLevel,
    blocks: &Blocks,
    maxima: &[f32],
    floor: f32,
    softmax: Softmax,
) -> Fixed {
    dispatch!(level, simd => {
        let mut mass = Accumulator::new(simd);
        blocks.each_open(simd, maxima, floor, RUN, #[inline(always)] |logits| {
            softmax.weigh(simd, logits, floor, #[inline(always)] |weighed| mass.add(weighed.weights));
            mass.end(logits);
        });
        mass.flush()
    })
}

/// The same for bare values, padded to whole blocks.
pub fn mass_of(level: SimdLevel, values: &[f32], floor: f32, softmax: Softmax) -> Fixed {
    dispatch!(level, simd => {
        let mut mass = Accumulator::new(simd);
        for logits in bytemuck::cast_slice(values).chunks(4 * BLOCK * RUN) {
            softmax.weigh(simd, logits, floor, #[inline(always)] |weighed| mass.add(weighed.weights));
            mass.end(logits);
        }
        mass.flush()
    })
}

/// The mass of the tokens that reach `floor`, and then of those that reach `least(that mass)`, which is
/// returned too. Each weight is found once and kept in `weights`.
pub fn mass_after_cut(
    level: SimdLevel,
    blocks: &Blocks,
    (floor, softmax): (f32, Softmax),
    weights: &mut Vec<f32>,
    least: impl FnOnce(Fixed) -> f32,
) -> (f32, Fixed) {
    let count = blocks.row.len().div_ceil(BLOCK);
    weights.resize(count * BLOCK, 0.0);
    let total = dispatch!(level, simd => {
        let (mut mass, mut out) = (Accumulator::new(simd), &mut weights[..]);
        blocks.each_run(simd, 0..count, RUN, #[inline(always)] |logits| {
            softmax.weigh(simd, logits, floor, #[inline(always)] |weighed| {
                mass.add(weighed.weights);
                store_next(simd, weighed.weights, &mut out);
            });
            mass.end(logits);
        });
        mass.flush()
    });
    let least = least(total);
    let mass = dispatch!(level, simd => {
        let (mut mass, mut kept) = (Accumulator::new(simd), bytemuck::cast_slice(weights));
        blocks.each_run(simd, 0..count, RUN, #[inline(always)] |logits| {
            let weights = kept.split_off(..logits.len()).expect("each has a weight");
            for (logits, weights) in vectors(simd, logits).zip(vectors(simd, weights)) {
                mass.add(logits.simd_ge(least).select(weights, splat(simd, 0.0)));
            }
            mass.end(logits);
        });
        mass.flush()
    });
    (least, mass)
}

/// The mass, and the sum of another term for each token.
#[inline(always)]
fn mass_and<S: Simd>(
    simd: S,
    blocks: &Blocks,
    maxima: &[f32],
    floor: f32,
    softmax: Softmax,
    term: impl Fn(Weighed<S>) -> S::f32s,
) -> [Fixed; 2] {
    let (mut mass, mut other) = (Accumulator::new(simd), Accumulator::new(simd));
    blocks.each_open(
        simd,
        maxima,
        floor,
        RUN,
        #[inline(always)]
        |logits| {
            softmax.weigh(
                simd,
                logits,
                floor,
                #[inline(always)]
                |weighed| {
                    mass.add(weighed.weights);
                    other.add(term(weighed));
                },
            );
            mass.end(logits);
            other.end(logits);
        },
    );
    [mass.flush(), other.flush()]
}

/// The same mass, and the sum of -w log2 w over the weights w.
pub fn mass_and_gap(
    level: SimdLevel,
    blocks: &Blocks,
    maxima: &[f32],
    floor: f32,
    softmax: Softmax,
) -> [Fixed; 2] {
    dispatch!(level, simd => mass_and(
        simd, blocks, maxima, floor, softmax,
        #[inline(always)] |Weighed { gaps, weights, .. }| weights * (gaps * -softmax.fine),
    ))
}

/// The same mass, and that of the tokens that reach `least`.
pub fn mass_and_head(
    level: SimdLevel,
    blocks: &Blocks,
    maxima: &[f32],
    floor: f32,
    softmax: Softmax,
    least: f32,
) -> [Fixed; 2] {
    dispatch!(level, simd => mass_and(
        simd, blocks, maxima, floor, softmax,
        #[inline(always)] |Weighed { logits, weights, .. }| {
            logits.simd_ge(least).select(weights, splat(simd, 0.0))
        },
    ))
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
        let zero = splat(simd, 0.0);
        let (mut distances, mut squares) = (Accumulator::new(simd), Accumulator::new(simd));
        blocks.each_open(simd, maxima, floor, RUN, #[inline(always)] |logits| {
            for value in vectors(simd, logits) {
                let distance = value.simd_ge(floor).select((value * unit - center).abs(), zero);
                distances.add(distance);
                squares.add(distance * distance);
            }
            distances.end(logits);
            squares.end(logits);
        });
        [distances.flush(), squares.flush()]
    })
}
