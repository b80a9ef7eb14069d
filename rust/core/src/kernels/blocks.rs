//! A row as the kernels see it: blocks of 128 `f32`, with the mask and the overlay applied on load.

use fearless_simd::prelude::*;

use super::decode::{Block, Buffer, decode, lanes, pad, splat, vector};
use super::{BLOCK, Format, Row};

/// One bit for each token of a block.
pub(super) type Words = [u32; BLOCK / 32];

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
    pub(super) allowed: &'a [u32],
    edited: &'a [u32],
    edits: &'a [f32],
}

#[inline(always)]
fn bit(words: &[u32], index: usize) -> Option<bool> {
    words.get(index / 32).map(|word| word >> (index % 32) & 1 == 1)
}

#[inline(always)]
pub(super) fn block_words(words: &[u32], block: usize) -> Option<&Words> {
    words.as_chunks().0.get(block)
}

/// The bits for the vector that starts `offset` tokens into a block.
#[inline(always)]
pub(super) fn lane_mask<S: Simd>(simd: S, words: &Words, offset: usize) -> S::mask32s {
    S::mask32s::from_bitmask(simd, u64::from(words[offset / 32] >> (offset % 32)))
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

    /// One block, in place if the row's own bytes will do.
    #[inline(always)]
    pub(super) fn load<'b, S: Simd>(
        &'b self,
        simd: S,
        block: usize,
        buffer: &'b mut Buffer,
    ) -> &'b Block {
        let is_plain = self.row.format == Format::F32
            && self.allowed.is_empty()
            && self.edited_bits(block) == 0;
        if is_plain && (block + 1) * BLOCK <= self.row.len() {
            return bytemuck::from_bytes(&self.row.bytes[block * BLOCK * 4..][..BLOCK * 4]);
        }
        self.copy_adjusted(simd, block, buffer);
        buffer.block()
    }

    #[inline(always)]
    fn edited_bits(&self, block: usize) -> u128 {
        let words = block_words(self.edited, block).unwrap_or(&[0; 4]);
        words.iter().rev().fold(0, |bits, &word| bits << 32 | u128::from(word))
    }

    /// Copies the row's own values. A short last block is filled with -inf.
    #[inline(always)]
    fn copy_raw<S: Simd>(&self, simd: S, block: usize, buffer: &mut Buffer) {
        let (format, size) = (self.row.format, self.row.format.size());
        let mut bytes = &self.row.bytes[block * BLOCK * size..self.row.len() * size];
        let padded;
        if bytes.len() < BLOCK * size {
            padded = pad(bytes, format);
            bytes = &padded;
        }
        if format == Format::F32 {
            buffer.0 = bytemuck::pod_read_unaligned(&bytes[..BLOCK * 4]);
        } else {
            decode(simd, bytes, format, buffer);
        }
    }

    /// The same with the mask and the edits. It stays out of line, to keep every kernel small.
    #[inline(never)]
    fn copy_adjusted<S: Simd>(&self, simd: S, block: usize, buffer: &mut Buffer) {
        simd.vectorize(
            #[inline(always)]
            || {
                self.copy_raw(simd, block, buffer);
                if let Some(words) = block_words(self.allowed, block) {
                    let banned = splat(simd, f32::NEG_INFINITY);
                    for index in 0..BLOCK / lanes::<S>() {
                        let offset = index * lanes::<S>();
                        let values = vector(simd, buffer.block(), offset);
                        buffer
                            .set::<S>(index, lane_mask(simd, words, offset).select(values, banned));
                    }
                }
                for offset in set_bits(self.edited_bits(block)) {
                    buffer.0[offset] = self.edits[block * BLOCK + offset];
                }
            },
        )
    }
}

/// The places of the bits that are set, from the lowest.
#[inline(always)]
pub(super) fn set_bits(mut bits: u128) -> impl Iterator<Item = usize> {
    std::iter::from_fn(
        #[inline(always)]
        move || {
            let place = (bits != 0).then(|| bits.trailing_zeros() as usize);
            bits &= bits.wrapping_sub(1);
            place
        },
    )
}

/// One bit for each of the first 64 values of `bytes`, set where it reaches `floor`.
#[inline(always)]
pub(super) fn reaching<S: Simd>(simd: S, bytes: &[u8], floor: f32) -> u64 {
    let mut bits = 0;
    for index in 0..64 / lanes::<S>() {
        let offset = index * lanes::<S>();
        bits |= vector(simd, &bytes[..256], offset).simd_ge(floor).to_bitmask() << offset;
    }
    bits
}

/// Yields, in order, the blocks whose maximum reaches a floor.
pub(super) struct OpenBlocks<'a, S: Simd> {
    simd: S,
    maxima: &'a [[f32; 64]],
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
            self.pending = reaching(self.simd, bytemuck::cast_slice(group), self.floor);
            self.next_group += 1;
        }
        let offset = self.pending.trailing_zeros() as usize;
        self.pending &= self.pending - 1;
        Some((self.next_group - 1) * 64 + offset)
    }
}
