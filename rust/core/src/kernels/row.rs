//! Borrowed logits and masks, as hosts hold them.

use half::{bf16, f16};

use crate::error::{Result, ensure};
use crate::limits::{MAX_VOCABULARY, check_size};
use crate::math::saturate;

/// Tokens in a block. It is part of the noise function, so it can never change.
pub const BLOCK: usize = 128;

/// How one logit is stored, in the machine's byte order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// IEEE half precision.
    F16,
    /// bfloat16, the upper half of an `f32`.
    BF16,
    /// IEEE single precision.
    F32,
    /// IEEE double precision, rounded to `f32` when read. A finite value stays finite.
    F64,
}

impl Format {
    /// Bytes in one value.
    #[inline(always)]
    pub fn size(self) -> usize {
        match self {
            Self::F16 | Self::BF16 => 2,
            Self::F32 => 4,
            Self::F64 => 8,
        }
    }
}

/// One borrowed row of logits, at any alignment and stride. No call writes to a row.
#[derive(Clone, Copy, Debug)]
pub struct Row<'a> {
    pub(super) bytes: &'a [u8],
    pub(super) format: Format,
    /// Whether it is unlikely to be in the core's own cache.
    pub(super) is_cold: bool,
    first: usize,
    stride: isize,
    len: usize,
}

impl<'a> From<&'a [f32]> for Row<'a> {
    fn from(values: &'a [f32]) -> Self {
        Self::contiguous(bytemuck::cast_slice(values), Format::F32)
    }
}

impl<'a> Row<'a> {
    /// The values that lie end to end in `bytes`.
    pub fn contiguous(bytes: &'a [u8], format: Format) -> Self {
        let size = format.size();
        let len = bytes.len() / size;
        Self { bytes, format, is_cold: false, first: 0, stride: size as isize, len }
    }

    /// `len` values that lie `stride` bytes apart. With a negative stride the first is at the end.
    pub fn strided(bytes: &'a [u8], format: Format, stride: isize, len: usize) -> Result<Self> {
        check_size("the length of a row of logits", len, MAX_VOCABULARY)?;
        let span = stride.unsigned_abs().saturating_mul(len - 1);
        ensure!(
            span.saturating_add(format.size()) <= bytes.len(),
            "{len} logits {stride} bytes apart do not fit in {} bytes",
            bytes.len()
        );
        let first = if stride < 0 { span } else { 0 };
        Ok(Self { bytes, format, is_cold: false, first, stride, len })
    }

    /// Says that the row is one of `rows` that a pass wrote together. It changes only the speed:
    /// the rows of a large pass are out of the cache, and are read in a way that suits memory.
    pub fn one_of(self, rows: usize) -> Self {
        const CACHE_BYTES: usize = 4 << 20;
        Self { is_cold: self.bytes.len().saturating_mul(rows) > CACHE_BYTES, ..self }
    }

    /// The number of logits.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the row has no logits.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The first `len` values, or all if there are fewer.
    pub fn truncated(self, len: usize) -> Self {
        Self { len: self.len.min(len), ..self }
    }

    /// Copies the logits out as `f32`.
    pub fn to_vec(&self) -> Vec<f32> {
        (0..self.len).map(|index| self.get(index)).collect()
    }

    /// Whether the kernels can read this row in place.
    pub(crate) fn is_packed(&self) -> bool {
        self.format != Format::F64 && self.stride == self.format.size() as isize
    }

    /// The index of the first NaN or +inf.
    pub(crate) fn first_unusable(&self) -> Option<usize> {
        (0..self.len).find(|&index| self.get(index).is_nan() || self.get(index) == f32::INFINITY)
    }

    /// Whether any logit is above -inf.
    pub(crate) fn has_tokens(&self) -> bool {
        (0..self.len).any(|index| self.get(index) > f32::NEG_INFINITY)
    }

    #[inline(always)]
    fn read<const SIZE: usize>(&self, index: usize) -> [u8; SIZE] {
        let start = self.first.wrapping_add_signed(index as isize * self.stride);
        bytemuck::pod_read_unaligned::<[u8; SIZE]>(&self.bytes[start..start + SIZE])
    }

    #[inline(always)]
    pub(crate) fn get(&self, index: usize) -> f32 {
        match self.format {
            Format::F32 => f32::from_ne_bytes(self.read(index)),
            Format::F16 => f16::from_ne_bytes(self.read(index)).to_f32(),
            Format::BF16 => bf16::from_ne_bytes(self.read(index)).to_f32(),
            Format::F64 => {
                let value = f64::from_ne_bytes(self.read(index));
                if value.is_finite() { saturate(value) } else { value as f32 }
            }
        }
    }
}

/// The tokens that may be drawn. Ids past its end are banned.
#[derive(Clone, Copy, Debug)]
pub enum Mask<'a> {
    /// Token t is bit t % 32 of word t / 32.
    Bits(&'a [u32]),
    /// One byte for each token; any but 0 allows it.
    Bools(&'a [u8]),
}

impl Mask<'_> {
    pub(crate) fn allows(&self, token: u32) -> bool {
        let token = token as usize;
        match self {
            Self::Bits(words) => {
                words.get(token / 32).is_some_and(|word| word >> (token % 32) & 1 == 1)
            }
            Self::Bools(bytes) => bytes.get(token).is_some_and(|&byte| byte != 0),
        }
    }

    /// Refuses words that are a 0 or 1 for each token, in a row of `width` logits of which `len` count.
    /// Such a mask may stop short of the row's padding.
    pub(crate) fn check_is_bits(&self, len: usize, width: usize) -> Result<()> {
        self.refuse_flags(|words| words.len() > width.div_ceil(32) && 2 * words.len() >= len)
    }

    /// The same where the vocabulary's size is not known, and so no length is too long. A true bitmask
    /// is all 0s and 1s only if each id that it allows is a multiple of 32, as a few may be by chance.
    pub(crate) fn check_is_bits_among(&self, ids: &[u32]) -> Result<()> {
        const PAST_CHANCE: usize = 8;
        self.refuse_flags(|words| {
            let len = ids.iter().max().map_or(0, |&highest| highest as usize + 1);
            let ones = words.iter().filter(|&&word| word == 1).count();
            let fits_exactly = [len, ids.len()].contains(&words.len());
            words.len() > len.div_ceil(32) && fits_exactly && ones > 1
                || words.len() >= len && ones >= PAST_CHANCE
        })
    }

    fn refuse_flags(&self, is_one_each: impl Fn(&[u32]) -> bool) -> Result<()> {
        if let Self::Bits(words) = self {
            ensure!(
                Shape: !(words.iter().all(|&word| word <= 1) && is_one_each(words)),
                "an int32 mask must have a bit for each token, got {} entries that are all 0 or 1: \
                 convert it to bool",
                words.len()
            );
        }
        Ok(())
    }

    /// Writes exactly the bits for the blocks of a row of `len` tokens.
    pub(crate) fn pack(&self, len: usize, packed: &mut Vec<u32>) {
        let word_count = len.next_multiple_of(BLOCK) / 32;
        packed.clear();
        match self {
            Self::Bits(words) => packed.extend(&words[..words.len().min(word_count)]),
            Self::Bools(bytes) => {
                let (whole, rest) = bytes[..bytes.len().min(len)].as_chunks::<32>();
                let mut last = [0; 32];
                last[..rest.len()].copy_from_slice(rest);
                packed.extend(whole.iter().map(pack_word));
                packed.push(pack_word(&last));
            }
        }
        packed.resize(word_count, 0);
    }
}

#[inline(always)]
fn pack_word(bytes: &[u8; 32]) -> u32 {
    use fearless_simd::{Level, dispatch, prelude::*, u8x32};
    // The baseline needs no run-time check, so this inlines.
    dispatch!(Level::baseline(), simd => !u8x32::from_slice(simd, bytes).simd_eq(0).to_bitmask() as u32)
}
