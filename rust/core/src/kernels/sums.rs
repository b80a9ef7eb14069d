//! Sums over a row, in fixed point so that neither vector width nor token order can change them.

use std::f64::consts::LOG2_E;

use fearless_simd::{f32x16, i32x16, prelude::*};

use super::blocks::{LANES, OpenBlocks, VECTORS};
use super::level::dispatch;
use super::{BLOCK, Blocks, SimdLevel};

/// A sum of terms in 0..=1, each rounded to the nearest multiple of 2^-44.
pub type Fixed = u128;
const ONE: f64 = (1u64 << 44) as f64;

pub fn fixed(term: f32) -> Fixed {
    // Adding 2^52 rounds to an integer, ties to even.
    const ROUNDER: f64 = (1u64 << 52) as f64;
    Fixed::from((f64::from(term) * ONE + ROUNDER).to_bits() - ROUNDER.to_bits())
}

pub fn to_float(sum: Fixed) -> f64 {
    sum as f64 / ONE
}

/// Each step is done on this many vectors in turn. One vector's steps all wait for each other.
const GROUP: usize = 4;
type Group<S> = [f32x16<S>; GROUP];

macro_rules! each {
    (|$at:ident| $value:expr) => {
        each!($at, $value, 0 1 2 3)
    };
    ($at:ident, $value:expr, $($index:literal)+) => {
        [$({ let $at = $index; $value }),+]
    };
}

/// Gives a logit the weight 2^((logit - best) * rate), so the best token weighs exactly 1.
#[derive(Clone, Copy, Debug)]
pub struct Softmax {
    pub best: f32,
    /// The rate as two factors, since one `f32` cannot hold that of every temperature.
    factors: [f32; 2],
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
        Self { best, factors: [coarse as f32, (scale * LOG2_E / coarse) as f32] }
    }

    pub fn rate(&self) -> f64 {
        f64::from(self.factors[0]) * f64::from(self.factors[1])
    }

    /// The log2 of each weight, and the weight. That of a token below `floor` sums as 0.
    ///
    /// `PLAIN` leaves out the steps that [`Self::is_plain`] says would change nothing.
    #[inline(always)]
    fn weigh<S: Simd, const PLAIN: bool>(&self, values: Group<S>, floor: f32) -> [Group<S>; 2] {
        // Adding this leaves the nearest integer in the low bits.
        const ROUNDER: f32 = 12_582_912.0;
        // The minimax fit of 2^f on -0.5..=0.5 that is exact at 0. It is within 2e-7 of it.
        #[expect(clippy::approx_constant)]
        const POLYNOMIAL: [f32; 6] =
            [0.001326473, 0.009671513, 0.055507336, 0.24022242, 0.693147, 1.0];
        let [coarse, fine] = self.factors;
        let simd = values[0].simd;
        let nothing = f32x16::splat(simd, -60.0 / fine);
        let gaps = each!(|at| if PLAIN {
            (values[at] - self.best).max(nothing)
        } else {
            values[at]
                .simd_ge(floor)
                .select(((values[at] - self.best) * coarse).max(nothing), nothing)
        });
        let shifted = each!(|at| gaps[at].mul_add_precise(fine, ROUNDER));
        let fractions = each!(|at| gaps[at].mul_sub_precise(fine, shifted[at] - ROUNDER));
        let mut powers = [f32x16::splat(simd, POLYNOMIAL[0]); GROUP];
        for &coefficient in &POLYNOMIAL[1..] {
            powers = each!(|at| powers[at].mul_add_precise(fractions[at], coefficient));
        }
        [
            each!(|at| gaps[at] * fine),
            each!(|at| (powers[at].to_bits() + (shifted[at].to_bits() << 23)).bitcast()),
        ]
    }

    fn is_plain(&self, floor: f32) -> bool {
        floor == f32::MIN && self.factors[0] == 1.0
    }
}

/// Adds up [`fixed`] of each term, as two halves of 22 bits in 32-bit lanes.
struct Accumulator<S: Simd> {
    high: i32x16<S>,
    low: i32x16<S>,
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
        Self { high: i32x16::splat(simd, 0), low: i32x16::splat(simd, 0), pending: 0, total: 0 }
    }

    #[inline(always)]
    fn add(&mut self, terms: Group<S>) {
        let high = each!(|at| terms[at] + Self::HIGH);
        let rest = each!(|at| f32x16::splat(terms[0].simd, Self::HIGH + Self::LOW) - high[at]);
        let low = each!(|at| terms[at] + rest[at]);
        for at in 0..GROUP {
            self.high += high[at].bitcast::<i32x16<S>>();
            self.low += low[at].bitcast::<i32x16<S>>();
        }
    }

    #[inline(always)]
    fn end_block(&mut self) {
        self.pending += VECTORS as i32;
        if self.pending == Self::MOST_PENDING {
            self.flush();
        }
    }

    #[inline(always)]
    fn flush(&mut self) -> Fixed {
        let high = self.high - (Self::HIGH.to_bits() as i32).wrapping_mul(self.pending);
        let low = self.low - (Self::LOW.to_bits() as i32).wrapping_mul(self.pending);
        let mut sum = 0;
        for lane in 0..LANES {
            sum += (i64::from(high[lane]) << 22) + i64::from(low[lane]);
        }
        *self = Self { total: self.total + i128::from(sum), ..Self::new(high.simd) };
        self.total as Fixed
    }
}

/// Sums each of the `N` results of `terms` over the `open` blocks.
#[inline(always)]
fn sum<S: Simd, const N: usize>(
    simd: S,
    blocks: &Blocks,
    open: impl Iterator<Item = usize>,
    terms: impl Fn(Group<S>) -> [Group<S>; N],
) -> [Fixed; N] {
    let mut sums: [_; N] = std::array::from_fn(
        #[inline(always)]
        |_| Accumulator::new(simd),
    );
    for block in open {
        for &values in blocks.load(simd, block).as_chunks().0 {
            for (sum, term) in sums.iter_mut().zip(terms(values)) {
                sum.add(term);
            }
        }
        for sum in &mut sums {
            sum.end_block();
        }
    }
    let mut totals = [0; N];
    for (total, sum) in totals.iter_mut().zip(&mut sums) {
        *total = sum.flush();
    }
    totals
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
        let open = OpenBlocks::new(simd, maxima, floor);
        if softmax.is_plain(floor) {
            sum(simd, blocks, open, #[inline(always)] |values| [softmax.weigh::<_, true>(values, floor)[1]])
        } else {
            sum(simd, blocks, open, #[inline(always)] |values| [softmax.weigh::<_, false>(values, floor)[1]])
        }
    })[0]
}

/// The same for bare values, padded to whole blocks.
pub fn mass_of(level: SimdLevel, values: &[f32], floor: f32, softmax: Softmax) -> Fixed {
    dispatch!(level, simd => sum(simd, &values.into(), 0..values.len() / BLOCK, #[inline(always)] |values| {
        [softmax.weigh::<_, false>(values, floor)[1]]
    }))[0]
}

/// The same mass, and the sum of -w log2 w over the weights w.
pub fn mass_and_gap(
    level: SimdLevel,
    blocks: &Blocks,
    maxima: &[f32],
    floor: f32,
    softmax: Softmax,
) -> [Fixed; 2] {
    #[inline(always)]
    fn terms<S: Simd>([exponents, weights]: [Group<S>; 2]) -> [Group<S>; 2] {
        [weights, each!(|at| weights[at] * -exponents[at])]
    }
    dispatch!(level, simd => {
        let open = OpenBlocks::new(simd, maxima, floor);
        if softmax.is_plain(floor) {
            sum(simd, blocks, open, #[inline(always)] |values| terms(softmax.weigh::<_, true>(values, floor)))
        } else {
            sum(simd, blocks, open, #[inline(always)] |values| terms(softmax.weigh::<_, false>(values, floor)))
        }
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
    dispatch!(level, simd => sum(simd, blocks, OpenBlocks::new(simd, maxima, floor), #[inline(always)] |values| {
        let zero = f32x16::splat(simd, 0.0);
        let distances = each!(|at| values[at].simd_ge(floor).select((values[at] * unit - center).abs(), zero));
        [distances, each!(|at| distances[at] * distances[at])]
    }))
}

/// Writes the weight of each of `values`, which is padded to whole blocks.
pub fn weights(level: SimdLevel, values: &[f32], softmax: Softmax, out: &mut Vec<f32>) {
    out.resize(values.len(), 0.0);
    dispatch!(level, simd => {
        for (values, out) in values.chunks_exact(GROUP * LANES).zip(out.chunks_exact_mut(GROUP * LANES)) {
            let values = each!(|at| f32x16::from_slice(simd, &values[at * LANES..][..LANES]));
            let [_, weights] = softmax.weigh::<_, false>(values, f32::MIN);
            for (weights, out) in weights.iter().zip(out.chunks_exact_mut(LANES)) {
                weights.store_slice(out);
            }
        }
    })
}
