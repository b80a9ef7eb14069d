//! Our own `ln` and `exp`. The platform's differ in the last bit, and a seed's tokens must not.

use std::f64::consts::{LN_2, LOG2_E, SQRT_2};

const MANTISSA_BITS: u32 = 52;
const EXPONENT_BIAS: i64 = 1023;

fn power_of_two(exponent: i64) -> f64 {
    f64::from_bits(((exponent + EXPONENT_BIAS) as u64) << MANTISSA_BITS)
}

/// The natural logarithm, to within a few units in the last place.
pub fn ln(x: f64) -> f64 {
    if x == 0.0 {
        return f64::NEG_INFINITY;
    } else if x < 0.0 {
        return f64::NAN;
    } else if !x.is_finite() {
        return x;
    } else if x < f64::MIN_POSITIVE {
        return ln(x * power_of_two(64)) - 64.0 * LN_2;
    }
    let mut exponent = (x.to_bits() >> MANTISSA_BITS) as i64 - EXPONENT_BIAS;
    let mut mantissa = f64::from_bits(x.to_bits() & ((1 << MANTISSA_BITS) - 1) | 1f64.to_bits());
    if mantissa > SQRT_2 {
        mantissa /= 2.0;
        exponent += 1;
    }
    // ln m = 2 atanh s
    let s = (mantissa - 1.0) / (mantissa + 1.0);
    let square = s * s;
    let series = (0..11).rev().fold(0.0, |sum, term| sum * square + 2.0 / f64::from(2 * term + 1));
    exponent as f64 * LN_2 + s * series
}

// ln 2 in two parts, of which the first has so few bits that its multiples are exact.
const LN_2_HIGH: f64 = 0.693_359_375;
const LN_2_LOW: f64 = -2.121_944_400_546_905_8e-4;
const INVERSE_FACTORIALS: [f64; 14] = {
    let mut terms = [1.0; 14];
    let mut n = 1;
    while n < terms.len() {
        terms[n] = terms[n - 1] / n as f64;
        n += 1;
    }
    terms
};

/// The exponential, to within a few units in the last place.
pub fn exp(x: f64) -> f64 {
    let x = x.clamp(-800.0, 800.0);
    let twos = (x * LOG2_E + 0.5f64.copysign(x)) as i64;
    let rest = x - twos as f64 * LN_2_HIGH - twos as f64 * LN_2_LOW;
    let series = INVERSE_FACTORIALS.iter().rev().fold(0.0, |sum, term| sum * rest + term);
    series * power_of_two(twos / 2) * power_of_two(twos - twos / 2)
}

/// The very bits of [`exp`] for many numbers that are not positive, in loops that vectorise.
#[inline(always)]
pub(crate) fn exp_of_each<const N: usize>(values: &mut [f64; N]) {
    // A power of two is made from the low bits of this sum. It is 2^200 too large, so that it is normal.
    const SHIFT: f64 = ((1i64 << MANTISSA_BITS) + EXPONENT_BIAS + 200) as f64;
    let (mut rests, mut powers) = ([0.0; N], [0.0; N]);
    for index in 0..N {
        let x = if values[index] > -800.0 { values[index] } else { -800.0 };
        let twos = (x * LOG2_E - 0.5).trunc();
        rests[index] = x - twos * LN_2_HIGH - twos * LN_2_LOW;
        powers[index] = f64::from_bits((twos + SHIFT).to_bits() << MANTISSA_BITS);
    }
    let mut series = [INVERSE_FACTORIALS[13]; N];
    // Unrolled, each number's steps would stand together and wait for each other.
    for term in std::hint::black_box(&INVERSE_FACTORIALS[..13]).iter().rev() {
        for index in 0..N {
            series[index] = series[index] * rests[index] + term;
        }
    }
    for index in 0..N {
        values[index] = series[index] * powers[index] * power_of_two(-200);
    }
}

/// `base` to any power, for a base of 0 or more.
pub fn pow(base: f64, exponent: f64) -> f64 {
    if exponent == 0.0 || base == 1.0 {
        1.0
    } else if exponent == 1.0 {
        base
    } else {
        exp(ln(base) * exponent)
    }
}

/// What a number is known to lie between.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Bounds {
    pub low: f64,
    pub high: f64,
}

impl Bounds {
    /// All that is known of a mass that has not been summed.
    pub const ANY: Self = Self { low: 0.0, high: f64::INFINITY };

    pub fn exactly(value: f64) -> Self {
        Self { low: value, high: value }
    }

    pub fn is_exact(self) -> bool {
        self.low == self.high
    }

    pub fn plus(self, other: Self) -> Self {
        Self { low: self.low + other.low, high: self.high + other.high }
    }

    /// Whether the number exceeds `limit`. `None` if the bounds do not tell.
    pub fn exceeds(self, limit: f64) -> Option<bool> {
        (self.low > limit || self.high <= limit).then_some(self.low > limit)
    }

    /// `function` must only rise or only fall.
    pub fn map(self, function: impl Fn(f64) -> f64) -> Self {
        let (first, second) = (function(self.low), function(self.high));
        Self { low: first.min(second), high: first.max(second) }
    }
}

/// Rounds to `f32`. What is too large becomes the largest finite value.
#[inline(always)]
pub(crate) fn saturate(x: f64) -> f32 {
    (x as f32).clamp(f32::MIN, f32::MAX)
}

/// The least finite `f32` that is not below `x`.
#[inline(always)]
pub(crate) fn round_up(x: f64) -> f32 {
    let near = saturate(x);
    if f64::from(near) < x { near.next_up() } else { near }
}

/// Maps floats to integers of the same order, with the two zeros equal.
#[inline(always)]
pub(crate) fn ordinal(x: f32) -> u32 {
    let bits = (x + 0.0).to_bits();
    bits ^ (((bits as i32 >> 31) as u32) | 1 << 31)
}

#[inline(always)]
pub(crate) fn from_ordinal(ordinal: u32) -> f32 {
    f32::from_bits(ordinal ^ (((!ordinal as i32 >> 31) as u32) | 1 << 31))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ln_and_exp_agree_with_the_platform() {
        for step in -70_000..70_000 {
            let x = f64::from(step) * 0.010_001;
            assert!((exp(x) / x.exp() - 1.0).abs() < 1e-15, "exp {x}");
            for y in [x.exp(), 1.0 + x * 1e-9] {
                assert!((ln(y) - y.ln()).abs() <= 1e-15 * y.ln().abs(), "ln {y}");
            }
        }
    }

    #[test]
    fn many_exponentials_have_the_bits_of_one() {
        for step in 0..300_000 {
            let x = f64::from(step) * -0.002_713;
            let inputs = [x, x * 1e-9, -x.abs(), x * 1e300];
            let mut outputs = inputs;
            exp_of_each(&mut outputs);
            assert_eq!(outputs.map(f64::to_bits), inputs.map(|x| exp(x).to_bits()), "{x}");
        }
    }

    #[test]
    fn the_ends_of_the_range_are_right() {
        assert_eq!([exp(0.0), exp(f64::NEG_INFINITY), exp(1e9)], [1.0, 0.0, f64::INFINITY]);
        assert_eq!([ln(1.0), ln(0.0), ln(f64::INFINITY)], [0.0, f64::NEG_INFINITY, f64::INFINITY]);
        assert!((ln(1e-320) - 1e-320f64.ln()).abs() < 1e-12);
        assert_eq!([pow(0.0, 0.0), pow(0.0, 2.0), pow(1.0, f64::INFINITY)], [1.0, 0.0, 1.0]);
    }

    #[test]
    fn ordinals_keep_the_order() {
        let values = [f32::NEG_INFINITY, f32::MIN, -1.0, -1e-45, 0.0, 1e-45, 2.0, f32::MAX];
        assert!(values.map(ordinal).is_sorted_by(|a, b| a < b));
        assert_eq!(values.map(ordinal).map(from_ordinal), values);
        assert_eq!(ordinal(-0.0), ordinal(0.0));
    }
}
