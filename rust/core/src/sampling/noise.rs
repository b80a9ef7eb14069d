//! Randomness as a function of the seed, the position and the token id.
//!
//! Every bit here is a promise to users: see `docs/randomness.md`.

use std::f64::consts::LN_2;

use crate::kernels::{BLOCK, SimdLevel, each_at_most, set_bits};
use crate::math::ln;

/// The uses of randomness, each independent of the others.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Blocks = 0,
    Tokens = 1,
    Fork = 2,
    User = 3,
    Xtc = 4,
    Accept = 5,
    Resample = 6,
    BlockRule = 7,
    Outputs = 8,
    Unmarked = 9,
}

/// Output number `counter` of SplitMix64 started at `key`.
#[inline(always)]
fn hash(key: u64, counter: u64) -> u64 {
    let mut z = key.wrapping_add(counter.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}

pub(crate) fn key(seed: u64, purpose: Purpose, position: u64) -> u64 {
    hash(hash(hash(0, seed), purpose as u64), position)
}

/// The top 52 bits as a number strictly between 0 and 1.
#[inline(always)]
fn unit(bits: u64) -> f64 {
    ((bits >> 12) as i64 as f64 + 0.5) / (1u64 << 52) as f64
}

pub(crate) fn keyed_bits(seed: u64, purpose: Purpose, position: u64, index: u64) -> u64 {
    hash(key(seed, purpose, position), index)
}

pub(crate) fn keyed_uniform(seed: u64, purpose: Purpose, position: u64, index: u64) -> f64 {
    unit(keyed_bits(seed, purpose, position, index))
}

/// A keyed random number in (0, 1), independent of all that a sampler uses itself.
pub fn uniform(seed: u64, position: u64, stream: u64) -> f64 {
    keyed_uniform(seed, Purpose::User, position, stream)
}

pub fn random_seed() -> crate::Result<u64> {
    getrandom::u64()
        .map_err(|error| crate::Error::Callback(format!("the OS gave no seed: {error}").into()))
}

/// The seed of output number `index` of a call that has one seed. The first output keeps it.
pub fn output_seed(seed: u64, index: u64) -> u64 {
    if index == 0 { seed } else { key(seed, Purpose::Outputs, index) }
}

/// At least -ln x and at most 0.06 more, from the bits alone: log2(1 + m) is never below m.
#[inline(always)]
fn minus_ln_at_most(x: f32) -> f32 {
    (1f32.to_bits() as i32 - x.to_bits() as i32) as f32 * (LN_2 as f32 / (1 << 23) as f32)
}

/// An independent Exp(1) value for each token at one position.
///
/// A block draws the least of its 128 values and which token holds it; the others add an Exp(1) of
/// their own. One hash therefore bounds a whole block.
#[derive(Clone, Copy)]
pub struct Noise {
    blocks: u64,
    tokens: u64,
}

impl Noise {
    pub fn new(seed: u64, position: u64) -> Self {
        Self {
            blocks: key(seed, Purpose::Blocks, position),
            tokens: key(seed, Purpose::Tokens, position),
        }
    }

    /// Tells this noise from any other.
    pub(crate) fn key(&self) -> u64 {
        self.blocks
    }

    /// The uniforms of the token's block and of the token, the second 0 for the block's holder.
    #[inline(always)]
    fn uniforms(&self, token: u32) -> (f64, f64) {
        let (block, offset) = (u64::from(token) / BLOCK as u64, u64::from(token) % BLOCK as u64);
        let bits = hash(self.blocks, block);
        let own = unit(hash(self.tokens, token.into()));
        (unit(bits), if bits % BLOCK as u64 == offset { 0.0 } else { own })
    }

    /// The token's value, E.
    pub fn exponential(&self, token: u32) -> f64 {
        let (shared, own) = self.uniforms(token);
        -ln(1.0 - shared) / BLOCK as f64 - ln(1.0 - own)
    }

    /// A bound on -ln E, up to `f32` rounding. It holds because -ln(1 - u) is at least u.
    #[inline(always)]
    pub(crate) fn token_bound(&self, token: u32) -> f32 {
        let (shared, own) = self.uniforms(token);
        minus_ln_at_most((shared / BLOCK as f64 + own) as f32)
    }

    /// The ids below `len`, ascending, whose E may be `most` or less. E is at least the sum of their
    /// two uniforms, so a block that cannot be is passed over for one hash.
    pub(crate) fn luckier_than(
        self,
        level: SimdLevel,
        most: f64,
        len: usize,
    ) -> impl Iterator<Item = u32> {
        const BITS: f64 = (1u128 << 64) as f64;
        let (most_shared, mut blocks) = ((most * BLOCK as f64 * BITS) as u64 | 0xfff, Vec::new());
        let (count, shared) = (len.div_ceil(BLOCK) as u64, move |block| hash(self.blocks, block));
        each_at_most(level, count, most_shared, shared, |block| blocks.push(block));
        let lucky = blocks.into_iter().flat_map(move |block| {
            let (first, bits) = (block * BLOCK as u64, shared(block));
            let most_own = ((most - unit(bits) / BLOCK as f64) * BITS) as u64 | 0xfff;
            let (own, mut offsets) =
                (|offset| hash(self.tokens, first + offset), 1 << (bits % BLOCK as u64));
            each_at_most(level, BLOCK as u64, most_own, own, |offset| offsets |= 1 << offset);
            set_bits(offsets).map(move |offset| first as u32 + offset as u32)
        });
        lucky.take_while(move |&token| (token as usize) < len)
    }

    /// The same bound for every token of a block.
    #[inline(always)]
    pub(crate) fn block_bound(&self, block: usize) -> f32 {
        let top = (hash(self.blocks, block as u64) >> 33) as i32;
        minus_ln_at_most(top as f32 / ((1u64 << 31) * BLOCK as u64) as f32)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hash_is_splitmix64() {
        assert_eq!([hash(0, 0), hash(0, 1)], [0xe220_a839_7b1d_cdaf, 0x6e78_9e6a_a1b9_65f4]);
    }

    #[test]
    fn no_lucky_token_is_missed() {
        for position in 0..300 {
            let (noise, len) = (Noise::new(3, position), 1000);
            // A token's own value is the hardest limit for it to meet.
            let least = (0..len).map(|token| noise.exponential(token)).fold(9.0, f64::min);
            let levels = SimdLevel::available();
            let level = levels[position as usize % levels.len()];
            for most in [least, noise.exponential(5), 0.004, 0.3, 50.0] {
                let found: Vec<_> = noise.luckier_than(level, most, len as usize).collect();
                let lucky = (0..len).filter(|&token| noise.exponential(token) <= most);
                assert!(lucky.clone().all(|token| found.binary_search(&token).is_ok()));
                assert!(
                    most > 0.004
                        || found.iter().all(|&token| noise.exponential(token) < 2.0 * most)
                );
            }
        }
    }

    #[test]
    fn the_bounds_hold() {
        for position in 0..200 {
            let noise = Noise::new(7, position);
            for token in 0..4096 {
                let gumbel = -ln(noise.exponential(token)) as f32 - 1e-5;
                assert!(gumbel <= noise.token_bound(token));
                assert!(gumbel <= noise.block_bound(token as usize / BLOCK));
            }
        }
    }
}
