//! A row as the kernels see it: blocks of 128 `f32`, with the mask and the overlay applied on load.

use fearless_simd::{f32x16, mask32x16, prelude::*, u8x32, u8x64, u16x16, u32x16};
use half::{bf16, f16};

use super::{Format, Row};

/// Tokens in a block. It is part of the noise function, so it can never change.
pub const BLOCK: usize = 128;
pub(super) const LANES: usize = 16;
pub(super) const VECTORS: usize = BLOCK / LANES;
const WORDS: usize = BLOCK / 32;

pub(super) type Block<S> = [f32x16<S>; VECTORS];

/// Values that stand in for a few of a row's own.
#[derive(Default)]
pub struct Overlay {
    /// One bit for each index, set where `values` applies. Empty when there are no edits.
    edited: Vec<u32>,
    values: Vec<f32>,
}

impl Overlay {
    pub fn clear(&mut self) {
        self.edited.clear();
    }

    /// Makes room for edits to a row of `len` values.
    pub fn prepare(&mut self, len: usize) {
        let padded = len.next_multiple_of(BLOCK);
        self.edited.resize(padded / 32, 0);
        if self.values.len() < padded {
            self.values.resize(padded, 0.0);
        }
    }

    #[inline(always)]
    pub fn set(&mut self, index: usize, value: f32) {
        self.edited[index / 32] |= 1 << (index % 32);
        self.values[index] = value;
    }
}

/// A packed row with its mask and overlay.
#[derive(Clone, Copy)]
pub struct Blocks<'a> {
    pub(super) row: Row<'a>,
    /// Empty when all tokens are allowed.
    allowed: &'a [u32],
    edited: &'a [u32],
    edits: &'a [f32],
}

#[inline(always)]
fn bit(words: &[u32], index: usize) -> Option<bool> {
    words.get(index / 32).map(|word| word >> (index % 32) & 1 == 1)
}

#[inline(always)]
fn block_words(words: &[u32], block: usize) -> Option<&[u32; WORDS]> {
    words.as_chunks().0.get(block)
}

#[inline(always)]
fn lane_mask<S: Simd>(simd: S, words: &[u32; WORDS], vector: usize) -> mask32x16<S> {
    mask32x16::from_bitmask(simd, u64::from((words[vector / 2] >> (vector % 2 * LANES)) as u16))
}

impl<'a> From<&'a [f32]> for Blocks<'a> {
    fn from(values: &'a [f32]) -> Self {
        Self { row: values.into(), allowed: &[], edited: &[], edits: &[] }
    }
}

impl<'a> Blocks<'a> {
    #[inline(always)]
    pub fn new(row: Row<'a>, allowed: &'a [u32], overlay: &'a Overlay) -> Self {
        Self { row, allowed, edited: &overlay.edited, edits: &overlay.values }
    }

    #[inline(always)]
    pub fn get(&self, index: usize) -> f32 {
        if bit(self.edited, index) == Some(true) {
            self.edits[index]
        } else if bit(self.allowed, index) == Some(false) {
            f32::NEG_INFINITY
        } else {
            self.row.get(index)
        }
    }

    #[inline(always)]
    pub(super) fn load<S: Simd>(&self, simd: S, block: usize) -> Block<S> {
        self.adjust(simd, block, self.load_raw(simd, block))
    }

    /// The row's own values. A short last block is filled with -inf.
    #[inline(always)]
    pub(super) fn load_raw<S: Simd>(&self, simd: S, block: usize) -> Block<S> {
        let size = self.row.format.size();
        let padded;
        let bytes = if (block + 1) * BLOCK <= self.row.len() {
            &self.row.bytes[block * BLOCK * size..]
        } else {
            padded =
                pad(&self.row.bytes[block * BLOCK * size..self.row.len() * size], self.row.format);
            &padded[..]
        };
        decode(simd, bytes, self.row.format)
    }

    #[inline(always)]
    pub(super) fn is_plain(&self) -> bool {
        self.allowed.is_empty() && self.edited.is_empty()
    }

    #[inline(always)]
    pub(super) fn adjust<S: Simd>(&self, simd: S, block: usize, mut values: Block<S>) -> Block<S> {
        if let Some(words) = block_words(self.allowed, block) {
            let banned = f32x16::splat(simd, f32::NEG_INFINITY);
            for (vector, value) in values.iter_mut().enumerate() {
                *value = lane_mask(simd, words, vector).select(*value, banned);
            }
        }
        if let Some(words) = block_words(self.edited, block).filter(|words| **words != [0; WORDS]) {
            let edits = &self.edits[block * BLOCK..][..BLOCK];
            for (vector, value) in values.iter_mut().enumerate() {
                let edit = f32x16::from_slice(simd, &edits[vector * LANES..][..LANES]);
                *value = lane_mask(simd, words, vector).select(edit, *value);
            }
        }
        values
    }
}

#[inline(never)]
fn pad(bytes: &[u8], format: Format) -> [u8; BLOCK * 4] {
    let mut padded: [u8; BLOCK * 4] = match format {
        Format::F16 => bytemuck::cast([f16::NEG_INFINITY.to_bits(); BLOCK * 2]),
        Format::BF16 => bytemuck::cast([bf16::NEG_INFINITY.to_bits(); BLOCK * 2]),
        Format::F32 | Format::F64 => bytemuck::cast([f32::NEG_INFINITY; BLOCK]),
    };
    padded[..bytes.len()].copy_from_slice(bytes);
    padded
}

#[inline(always)]
pub(super) fn decode<S: Simd>(simd: S, bytes: &[u8], format: Format) -> Block<S> {
    let mut values = [f32x16::splat(simd, 0.0); VECTORS];
    match format {
        Format::F32 | Format::F64 => {
            let bytes = &bytes[..BLOCK * 4];
            for (vector, value) in values.iter_mut().enumerate() {
                *value = u8x64::from_slice(simd, &bytes[vector * 64..][..64]).bitcast();
            }
        }
        Format::BF16 => {
            let bytes = &bytes[..BLOCK * 2];
            for (vector, value) in values.iter_mut().enumerate() {
                *value = (widen(simd, &bytes[vector * 32..][..32]) << 16).bitcast();
            }
        }
        Format::F16 => {
            let bytes = &bytes[..BLOCK * 2];
            for (vector, value) in values.iter_mut().enumerate() {
                *value = decode_f16(simd, &bytes[vector * 32..][..32]);
            }
        }
    }
    values
}

#[inline(always)]
fn widen<S: Simd>(simd: S, bytes: &[u8]) -> u32x16<S> {
    let halves: u16x16<S> = u8x32::from_slice(simd, bytes).bitcast();
    #[cfg(target_arch = "x86_64")]
    if let Some(avx512) = simd.level().as_avx512() {
        let wide = x86::widen(avx512, halves.to_array());
        return u32x16::load_array(simd, wide);
    }
    let (low, high) = simd.widen_u16x16(halves);
    simd.combine_u32x8(low, high)
}

#[inline(always)]
fn decode_f16<S: Simd>(simd: S, bytes: &[u8]) -> f32x16<S> {
    #[cfg(target_arch = "x86_64")]
    {
        let halves: [u16; LANES] = bytemuck::pod_read_unaligned(bytes);
        if let Some(avx512) = simd.level().as_avx512() {
            return f32x16::load_array(simd, x86::decode_f16_avx512(avx512, halves));
        } else if let Some(avx2) = simd.level().as_avx2() {
            return f32x16::load_array(simd, x86::decode_f16_avx2(avx2, halves));
        }
    }
    const REBIAS: u32 = (127 - 15) << 23;
    let bits = widen(simd, bytes);
    let magnitude = bits & 0x7fff;
    let normal = (magnitude << 13) + REBIAS;
    let subnormal = (magnitude.to_float::<f32x16<S>>() * (1.0 / 16_777_216.0)).to_bits();
    let finite = magnitude.simd_lt(0x0400).select(subnormal, normal);
    let unsigned = magnitude.simd_lt(0x7c00).select(finite, normal + REBIAS);
    (unsigned | ((bits & 0x8000) << 16)).bitcast()
}

/// Conversions that x86 does in one instruction and the portable vectors do not offer.
#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use bytemuck::cast;

    fearless_simd::kernel!(
        #[inline(always)]
        pub fn widen(avx512: Avx512, halves: [u16; 16]) -> [u32; 16] {
            cast(_mm512_cvtepu16_epi32(cast(halves)))
        }
    );

    fearless_simd::kernel!(
        #[inline(always)]
        pub fn decode_f16_avx512(avx512: Avx512, halves: [u16; 16]) -> [f32; 16] {
            cast(_mm512_cvtph_ps(cast(halves)))
        }
    );

    fearless_simd::kernel!(
        #[inline(always)]
        pub fn decode_f16_avx2(avx2: Avx2, halves: [u16; 16]) -> [f32; 16] {
            let [low, high]: [__m128i; 2] = cast(halves);
            cast([_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)])
        }
    );
}

/// Yields, in order, the blocks whose maximum reaches a floor.
pub(super) struct OpenBlocks<'a, S: Simd> {
    simd: S,
    maxima: &'a [[f32; 4 * LANES]],
    floor: f32,
    next_group: usize,
    pending: u64,
}

impl<'a, S: Simd> OpenBlocks<'a, S> {
    /// `maxima` is padded to whole blocks.
    #[inline(always)]
    pub fn new(simd: S, maxima: &'a [f32], floor: f32) -> Self {
        Self { simd, maxima: maxima.as_chunks().0, floor, next_group: 0, pending: 0 }
    }
}

impl<S: Simd> Iterator for OpenBlocks<'_, S> {
    type Item = usize;

    #[inline(always)]
    fn next(&mut self) -> Option<usize> {
        while self.pending == 0 {
            let group = self.maxima.get(self.next_group)?;
            for (vector, lanes) in group.as_chunks().0.iter().enumerate() {
                let open = f32x16::load_array_ref(self.simd, lanes).simd_ge(self.floor);
                self.pending |= open.to_bitmask() << (vector * LANES);
            }
            self.next_group += 1;
        }
        let offset = self.pending.trailing_zeros() as usize;
        self.pending &= self.pending - 1;
        Some((self.next_group - 1) * 4 * LANES + offset)
    }
}
