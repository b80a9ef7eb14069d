//! A row as the kernels see it: blocks of 128 `f32`, with the mask and the overlay applied on load.

use std::ops::Range;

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
    /// The row's whole blocks, if they are `f32` with no mask and no edits.
    plain: &'a [Block],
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
    // Each lane moves its own bit into the sign, so all the vectors of a word share one broadcast.
    let shifts = S::u32s::from_fn(simd, |lane| 31 - ((offset + lane) % 32) as u32);
    (S::u32s::splat(simd, words[offset / 32]) << shifts).bitcast::<S::i32s>().simd_lt(0)
}

impl<'a> From<&'a [f32]> for Blocks<'a> {
    fn from(values: &'a [f32]) -> Self {
        let plain = bytemuck::cast_slice(values).as_chunks().0;
        Self { row: values.into(), allowed: &[], edited: &[], edits: &[], plain }
    }
}

impl<'a> Blocks<'a> {
    #[inline(always)]
    pub fn new(row: Row<'a>, allowed: &'a [u32], overlay: &'a Overlay) -> Self {
        let is_plain = row.format == Format::F32 && allowed.is_empty() && overlay.edited.is_empty();
        let plain = row.bytes[..if is_plain { row.len() * 4 } else { 0 }].as_chunks().0;
        Self { row, allowed, edited: &overlay.edited, edits: &overlay.values, plain }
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
        if let Some(values) = self.plain.get(block) {
            return values;
        }
        let is_plain = self.allowed.is_empty() && self.edited_bits(block) == 0;
        if is_plain && let Some(values) = self.in_place(block) {
            return values;
        }
        self.copy_adjusted(simd, block, buffer);
        buffer.block()
    }

    /// Shows `visit` the blocks whose maximum reaches `floor`, up to `most` of them at a time.
    #[inline(always)]
    pub(super) fn each_open<S: Simd>(
        &self,
        simd: S,
        maxima: &[f32],
        floor: f32,
        most: usize,
        mut visit: impl FnMut(&[u8]),
    ) {
        let (mut open, mut buffer) = (OpenBlocks::new(simd, maxima, floor), Buffer::default());
        while let Some((first, count)) = open.next_run(most) {
            self.visit_run(
                simd,
                first..first + count,
                &mut buffer,
                #[inline(always)]
                |values| visit(values),
            );
        }
    }

    /// The same for these blocks.
    #[inline(always)]
    pub(super) fn each_run<S: Simd>(
        &self,
        simd: S,
        blocks: Range<usize>,
        most: usize,
        mut visit: impl FnMut(&[u8]),
    ) {
        let mut buffer = Buffer::default();
        for first in blocks.clone().step_by(most) {
            self.visit_run(
                simd,
                first..blocks.end.min(first + most),
                &mut buffer,
                #[inline(always)]
                |values| visit(values),
            );
        }
    }

    /// Shows `visit` all of `run` at once if it can be read in place, and else block by block.
    #[inline(always)]
    pub(super) fn visit_run<S: Simd>(
        &self,
        simd: S,
        mut run: Range<usize>,
        buffer: &mut Buffer,
        mut visit: impl FnMut(&[u8]),
    ) {
        while !run.is_empty() {
            let values = match self.plain.get(run.clone()) {
                Some(blocks) => blocks.as_flattened(),
                None => self.load(simd, run.start, buffer),
            };
            run.start += values.len() / (4 * BLOCK);
            visit(values);
        }
    }

    /// The row's own bytes, if they are a whole block of `f32`.
    #[inline(always)]
    fn in_place(&self, block: usize) -> Option<&Block> {
        (self.row.format == Format::F32 && (block + 1) * BLOCK <= self.row.len())
            .then(|| bytemuck::from_bytes(&self.row.bytes[block * BLOCK * 4..][..BLOCK * 4]))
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

    #[inline(always)]
    fn copy_allowed<S: Simd>(&self, simd: S, block: usize, words: &Words, buffer: &mut Buffer) {
        let (banned, width) = (splat(simd, f32::NEG_INFINITY), lanes::<S>());
        if let Some(values) = self.in_place(block) {
            for index in 0..BLOCK / width {
                let values = vector(simd, values, index * width);
                buffer
                    .set::<S>(index, lane_mask(simd, words, index * width).select(values, banned));
            }
            return;
        }
        self.copy_raw(simd, block, buffer);
        for index in 0..BLOCK / width {
            let values = vector(simd, buffer.block(), index * width);
            buffer.set::<S>(index, lane_mask(simd, words, index * width).select(values, banned));
        }
    }

    /// The same with the mask and the edits. It stays out of line, to keep every kernel small.
    #[inline(never)]
    fn copy_adjusted<S: Simd>(&self, simd: S, block: usize, buffer: &mut Buffer) {
        simd.vectorize(
            #[inline(always)]
            || {
                match block_words(self.allowed, block) {
                    Some(words) => self.copy_allowed(simd, block, words, buffer),
                    None => self.copy_raw(simd, block, buffer),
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
pub fn set_bits(mut bits: u128) -> impl Iterator<Item = usize> {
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

    /// The next block, and how many in a row are open from there, up to `most`.
    #[inline(always)]
    pub fn next_run(&mut self, most: usize) -> Option<(usize, usize)> {
        let first = self.next()?;
        let more = ((self.pending >> 1 >> (first % 64)).trailing_ones() as usize).min(most - 1);
        self.pending &= (u64::MAX << more) << 1 << (first % 64);
        Some((first, more + 1))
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
