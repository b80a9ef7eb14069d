//! Quick sums in floating point, with bounds on how far they are from the exact ones in `sums.rs`.
//!
//! Their last bits depend on where each token lies, so only their bounds may decide a cut. They are
//! the same on every instruction set.

use std::hint::black_box;

use fearless_simd::prelude::*;

use super::blocks::OpenBlocks;
use super::decode::{Buffer, lanes, splat, vector};
use super::level::dispatch;
use super::{Blocks, SimdLevel, Softmax};
use crate::math::Bounds;

/// How far, relatively, a sum of weights can be from the exact one, with u = 2^-24:
///
/// - our weight and the best token's, by which we divide: 2e-7 each, as a test finds for every `f32`;
/// - 33 additions in `f32`, and three more roundings in a term of the gap: 36 u;
/// - the exact sum's own polynomial: 3e-7, by the same test;
/// - its rounding of logit - best, by u of a log weight that is at most 42 if it counts at all.
///
/// That is 5.4e-6. The rest covers a caller's own arithmetic in `f64`.
pub const TOLERANCE: f64 = 6e-6;
/// The exact sum also rounds each term by up to half of this.
const STEP: f64 = 1.0 / (1u64 << 44) as f64;
/// Terms are added in this many lanes on every instruction set, for a run of blocks, then in pairs,
/// and then in `f64`.
const LANES: usize = 16;
const RUN: usize = 4;

/// A multiple of 2^f on -0.5..=0.5. Its first coefficient is 1, which saves a multiplication.
#[derive(Clone, Copy)]
struct Polynomial {
    coefficients: &'static [f32],
    tolerance: f64,
}

const FINE: Polynomial = Polynomial {
    coefficients: &[7.2877355, 41.808647, 180.93753, 522.08673, 753.2122],
    tolerance: TOLERANCE,
};
/// Where a second sum leaves no time for the fine one. Its two weights are off by 1.51e-4 together.
const COARSE: Polynomial =
    Polynomial { coefficients: &[4.397386, 12.565525, 18.12394], tolerance: 1.51e-4 + TOLERANCE };

impl Polynomial {
    #[inline(always)]
    fn at<S: Simd>(self, _: S, fraction: S::f32s) -> S::f32s {
        let mut power = fraction + self.coefficients[0];
        for &coefficient in &self.coefficients[1..] {
            power = power.mul_add_precise(fraction, coefficient);
        }
        power
    }
}

/// A quick sum of `terms` terms.
#[derive(Clone, Copy, Debug)]
pub struct Estimate {
    pub value: f64,
    tolerance: f64,
    terms: usize,
}

impl Estimate {
    /// What the exact sum of the same terms lies between.
    pub fn bounds(self) -> Bounds {
        bound_sum(self.value, self.tolerance, self.terms)
    }
}

/// Bounds on the exact sum of `terms` terms, from a `value` that is within `tolerance` of their
/// sum before each is rounded to fixed point.
pub fn bound_sum(value: f64, tolerance: f64, terms: usize) -> Bounds {
    let slack = value * tolerance + terms as f64 * STEP;
    Bounds { low: (value - slack).max(0.0), high: value + slack }
}

/// Weighs a logit as it stands, with no subtraction of the best: a multiple of 2^(logit * rate).
#[derive(Clone, Copy)]
struct Scale {
    rate: f32,
    /// Adding it leaves the exponent of a weight in the low bits, and the best token's is 0.
    rounder: f32,
    /// A logit that weighs 2^-100 of the best. It stands in for all that are lower or out.
    lowest: f32,
}

impl Scale {
    /// `None` where the logits or the temperature are too extreme for this way of weighing.
    fn new(softmax: Softmax) -> Option<Self> {
        let (best, rate) = (softmax.best, softmax.plain_rate()?);
        let shift = (f64::from(best) * f64::from(rate)).round_ties_even();
        (shift.abs() < 1e6).then(|| Self {
            rate,
            rounder: (12_582_912.0 + 127.0 - shift) as f32,
            lowest: best - 100.0 / rate,
        })
    }

    /// The two factors of a weight.
    #[inline(always)]
    fn weigh<S: Simd>(self, simd: S, polynomial: Polynomial, logits: S::f32s) -> [S::f32s; 2] {
        let shifted = logits.mul_add_precise(self.rate, self.rounder);
        let fraction = logits.mul_sub_precise(self.rate, shifted - self.rounder);
        [polynomial.at(simd, fraction), (shifted.to_bits() << 23).bitcast()]
    }
}

/// Adds up `N` kinds of terms. `add(logits, sums)` returns the sums with those logits' terms.
#[inline(always)]
fn sum<S: Simd, const N: usize>(
    simd: S,
    blocks: &Blocks,
    maxima: &[f32],
    floor: f32,
    add: impl Fn(S::f32s, [S::f32s; N]) -> [S::f32s; N],
) -> [f64; N] {
    let (mut buffer, mut totals) = (Buffer::default(), [[0.0; LANES / 2]; N]);
    let mut open = OpenBlocks::new(simd, maxima, floor);
    while let Some((first, count)) = open.next_run(RUN) {
        let mut sums = [[splat(simd, 0.0); N]; 4];
        blocks.visit_run(
            simd,
            first..first + count,
            &mut buffer,
            #[inline(always)]
            |values| {
                // Hiding the length keeps the loop from being unrolled, which crowds out its constants.
                for values in black_box(values).as_chunks::<{ 4 * LANES }>().0 {
                    for (index, sums) in sums[..LANES / lanes::<S>()].iter_mut().enumerate() {
                        *sums = add(vector(simd, values, index * lanes::<S>()), *sums);
                    }
                }
            },
        );
        for (kind, totals) in totals.iter_mut().enumerate() {
            let mut spread = [0.0; LANES];
            for (sums, out) in sums.iter().zip(spread.chunks_exact_mut(lanes::<S>())) {
                sums[kind].store_slice(out);
            }
            for (lane, total) in totals.iter_mut().enumerate() {
                *total += f64::from(spread[lane] + spread[lane + LANES / 2]);
            }
        }
    }
    totals.map(|totals| totals.iter().sum())
}

/// The same for terms that are multiples of a weight. `add` is given the weight's two factors too.
#[inline(always)]
fn sum_weights<S: Simd, const N: usize>(
    simd: S,
    blocks: &Blocks,
    maxima: &[f32],
    floor: f32,
    (softmax, polynomial): (Softmax, Polynomial),
    add: impl Fn(S::f32s, [S::f32s; 2], [S::f32s; N]) -> [S::f32s; N],
) -> Option<[Estimate; N]> {
    let scale = Scale::new(softmax)?;
    let lowest = splat(simd, scale.lowest);
    let sums = if floor <= scale.lowest {
        sum(
            simd,
            blocks,
            maxima,
            scale.lowest,
            #[inline(always)]
            |logits, sums| {
                let logits = logits.max(lowest);
                add(logits, scale.weigh(simd, polynomial, logits), sums)
            },
        )
    } else {
        sum(
            simd,
            blocks,
            maxima,
            floor,
            #[inline(always)]
            |logits, sums| {
                let logits = logits.simd_ge(floor).select(logits, lowest);
                add(logits, scale.weigh(simd, polynomial, logits), sums)
            },
        )
    };
    let [power, whole] = scale.weigh(simd, polynomial, splat(simd, softmax.best));
    let unit = f64::from(power[0] * whole[0]);
    Some(sums.map(|sum| Estimate {
        value: sum / unit,
        tolerance: polynomial.tolerance,
        terms: blocks.row.len(),
    }))
}

/// Stands for [`mass`](super::mass).
pub fn mass(
    level: SimdLevel,
    blocks: &Blocks,
    maxima: &[f32],
    floor: f32,
    softmax: Softmax,
) -> Option<Estimate> {
    let sums = dispatch!(level, simd => sum_weights(
        simd, blocks, maxima, floor, (softmax, FINE),
        #[inline(always)] |_, [power, whole], [mass]| [power.mul_add_precise(whole, mass)],
    ));
    sums.map(|[mass]| mass)
}

/// Stands for [`mass_and_head`](super::mass_and_head).
pub fn mass_and_head(
    level: SimdLevel,
    blocks: &Blocks,
    maxima: &[f32],
    floor: f32,
    softmax: Softmax,
    least: f32,
) -> Option<[Estimate; 2]> {
    dispatch!(level, simd => sum_weights(
        simd, blocks, maxima, floor, (softmax, COARSE),
        #[inline(always)] |logits, [power, whole], [mass, head]| {
            let in_head = logits.simd_ge(least).select(whole, splat(simd, 0.0));
            [power.mul_add_precise(whole, mass), power.mul_add_precise(in_head, head)]
        },
    ))
}

/// Stands for [`mass_and_gap`](super::mass_and_gap).
pub fn mass_and_gap(
    level: SimdLevel,
    blocks: &Blocks,
    maxima: &[f32],
    floor: f32,
    softmax: Softmax,
) -> Option<[Estimate; 2]> {
    // At a low rate a gap is huge, and at a high one tiny, so its products might leave `f32`.
    softmax.plain_rate().filter(|rate| (1e-6..1e6).contains(rate))?;
    let [mass, gap] = dispatch!(level, simd => sum_weights(
        simd, blocks, maxima, floor, (softmax, COARSE),
        #[inline(always)] |logits, [power, whole], [mass, gap]| {
            let gaps = (splat(simd, softmax.best) - logits) * whole;
            [power.mul_add_precise(whole, mass), power.mul_add_precise(gaps, gap)]
        },
    ))?;
    Some([mass, Estimate { value: gap.value * softmax.rate(), ..gap }])
}

/// How many logits reach `floor`, and the sums of their d and d², where d = logit - `center`.
///
/// A term is rounded twice and added 33 times, so a sum is within 35 * 2^-24 of that of the
/// terms' sizes, unless it overflows.
pub fn moments(
    level: SimdLevel,
    blocks: &Blocks,
    maxima: &[f32],
    floor: f32,
    center: f32,
) -> [f64; 3] {
    dispatch!(level, simd => sum(
        simd, blocks, maxima, floor,
        #[inline(always)] |logits, [count, first, second]| {
            let (is_in, zero) = (logits.simd_ge(floor), splat(simd, 0.0));
            let distance = is_in.select(logits - center, zero);
            [
                count + is_in.select(splat(simd, 1.0), zero),
                first + distance,
                distance.mul_add_precise(distance, second),
            ]
        },
    ))
}

#[cfg(test)]
mod tests {
    use std::f64::consts::LN_2;

    use super::super::softmax::powers_of_two;
    use super::*;
    use crate::kernels::{self, to_float};
    use crate::sampling::noise::uniform;

    /// The least and the most of `power(f)` / 2^f, over every `f32` from 2^-27 to 0.5 in size.
    /// For any smaller one, each polynomial gives its constant term.
    #[inline(always)]
    fn ratios<S: Simd>(simd: S, power: impl Fn(S::f32s) -> S::f32s) -> [f64; 2] {
        let (mut least, mut most) = ([f64::MAX; LANES], [0.0; LANES]);
        let (first, last) = ((0.5f32 / (1 << 26) as f32).to_bits(), 0.5f32.to_bits());
        for sign in [0, 1 << 31] {
            for start in (first..=last).step_by(LANES) {
                let (mut inputs, mut outputs) = ([0.0; LANES], [0.0; LANES]);
                for (lane, input) in (0u32..).zip(&mut inputs) {
                    *input = f32::from_bits(sign | start.wrapping_add(lane).min(last));
                }
                for (inputs, out) in
                    inputs.chunks_exact(lanes::<S>()).zip(outputs.chunks_exact_mut(lanes::<S>()))
                {
                    power(S::f32s::from_slice(simd, inputs)).store_slice(out);
                }
                for lane in 0..LANES {
                    // Eight terms of the series for 2^-f are within 2e-10 of it.
                    let (x, mut inverse) = (-LN_2 * f64::from(inputs[lane]), 1.0);
                    for term in [8.0, 7.0, 6.0, 5.0, 4.0, 3.0, 2.0, 1.0] {
                        inverse = 1.0 + inverse * (x * (1.0 / term));
                    }
                    let ratio = f64::from(outputs[lane]) * inverse;
                    least[lane] = if ratio < least[lane] { ratio } else { least[lane] };
                    most[lane] = if ratio > most[lane] { ratio } else { most[lane] };
                }
            }
        }
        [least.into_iter().fold(f64::MAX, f64::min), most.into_iter().fold(0.0, f64::max)]
    }

    #[test]
    fn each_polynomial_keeps_its_error_for_every_float() {
        let level = SimdLevel::available()[0];
        // The fraction itself is rounded by up to 2^-26, which takes 2e-8 of each allowance.
        let [least, most] =
            dispatch!(level, simd => ratios(simd, #[inline(always)] |f| FINE.at(simd, f)));
        assert!(most / least - 1.0 < 2.0 * 1.8e-7, "{}", most / least - 1.0);
        let [least, most] =
            dispatch!(level, simd => ratios(simd, #[inline(always)] |f| COARSE.at(simd, f)));
        assert!(most / least - 1.0 < 1.51e-4, "{}", most / least - 1.0);
        let [least, most] = dispatch!(level, simd => ratios(
            simd, #[inline(always)] |f| powers_of_two(simd, [splat(simd, 0.0).to_bits()], [f])[0],
        ));
        assert!(1.0 - least < 2.8e-7 && most - 1.0 < 2.8e-7, "{least} {most}");
    }

    #[test]
    fn the_bounds_hold_the_exact_sums_on_every_instruction_set() {
        let mut estimated = 0;
        for seed in 0..3000 {
            let pick = |index, choices: &[f64]| {
                choices[(uniform(seed, index, 1) * choices.len() as f64) as usize]
            };
            let (spread, offset) =
                (pick(0, &[0.0, 1e-30, 0.3, 2.0, 9.0, 1e37]), pick(1, &[0.0, -7.0, 30.0, 2e5]));
            let logit = |id| match uniform(seed, id, 2) {
                hole if hole < 0.1 && id > 0 => f32::NEG_INFINITY,
                _ => (offset - spread * uniform(seed, id, 0).ln()) as f32,
            };
            let values: Vec<_> = (0..128 * pick(2, &[1.0, 3.0, 40.0]) as u64).map(logit).collect();
            let (blocks, mut maxima, mut found) = (values[..].into(), Vec::new(), Vec::new());
            for level in SimdLevel::available() {
                let best = kernels::block_maxima(level, &blocks, &mut maxima).unwrap().best;
                let softmax = Softmax::new(best, pick(3, &[1.0, 1.0, 0.02, 1.7, 1e4, 1e-25, 1e40]));
                let floor = if seed % 2 == 0 { f32::MIN } else { values[0] };
                let least = values[1].max(floor);
                let gap = mass_and_gap(level, &blocks, &maxima, floor, softmax);
                let head = mass_and_head(level, &blocks, &maxima, floor, softmax, least);
                let exact = kernels::mass_and_gap(level, &blocks, &maxima, floor, softmax);
                let exact_head =
                    kernels::mass_and_head(level, &blocks, &maxima, floor, softmax, least);
                assert_eq!(
                    exact_head,
                    [exact[0], kernels::mass(level, &blocks, &maxima, least, softmax)]
                );
                let pairs = [
                    (mass(level, &blocks, &maxima, floor, softmax), exact[0]),
                    (gap.map(|sums| sums[0]), exact[0]),
                    (gap.map(|sums| sums[1]), exact[1]),
                    (head.map(|sums| sums[1]), exact_head[1]),
                ];
                for (estimate, exact) in pairs {
                    let Some(Bounds { low, high }) = estimate.map(Estimate::bounds) else {
                        continue;
                    };
                    assert!((low..=high).contains(&to_float(exact)), "seed {seed}");
                    estimated += 1;
                }
                found.push(pairs.map(|pair| pair.0.map(|estimate| estimate.value)));
            }
            assert!(found.iter().all(|other| *other == found[0]), "seed {seed}");
        }
        assert!(estimated > 5000 * SimdLevel::available().len(), "{estimated}");
    }
}
