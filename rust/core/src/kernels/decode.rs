//! From the bytes of a row to blocks of `f32`, and from a block to vectors.

use fearless_simd::{f32x16, prelude::*, u8x32, u16x16, u32x16};
use half::{bf16, f16};

use super::{BLOCK, Format};

/// The bytes of 128 `f32`, at any alignment.
pub(super) type Block = [u8; BLOCK * 4];

/// Room for a block that cannot be read where it lies.
#[repr(align(64))]
pub(super) struct Buffer(pub [f32; BLOCK]);

impl Default for Buffer {
    #[inline(always)]
    fn default() -> Self {
        Self([0.0; BLOCK])
    }
}

impl Buffer {
    /// Writes vector number `index`.
    #[inline(always)]
    pub fn set<S: Simd>(&mut self, index: usize, values: S::f32s) {
        values.store_slice(&mut self.0[index * lanes::<S>()..][..lanes::<S>()]);
    }

    #[inline(always)]
    pub fn block(&self) -> &Block {
        bytemuck::cast_ref(&self.0)
    }
}

/// How many `f32` one of the machine's vectors holds.
#[inline(always)]
pub(super) const fn lanes<S: Simd>() -> usize {
    S::f32s::LEN
}

/// The vector that starts `offset` values into `bytes`.
#[inline(always)]
pub(super) fn vector<S: Simd>(simd: S, bytes: &[u8], offset: usize) -> S::f32s {
    S::u8s::from_slice(simd, &bytes[offset * 4..][..lanes::<S>() * 4]).bitcast()
}

/// The vectors of `bytes`, in order.
#[inline(always)]
pub(super) fn vectors<S: Simd>(simd: S, bytes: &[u8]) -> impl Iterator<Item = S::f32s> {
    bytes.chunks_exact(4 * lanes::<S>()).map(
        #[inline(always)]
        move |bytes| vector(simd, bytes, 0),
    )
}

/// Writes a vector at the start of `out`, and moves that on.
#[inline(always)]
pub(super) fn store_next<S: Simd>(_: S, values: S::f32s, out: &mut &mut [f32]) {
    values.store_slice(out.split_off_mut(..lanes::<S>()).expect("there is room for each"));
}

#[inline(always)]
pub(super) fn splat<S: Simd>(simd: S, value: f32) -> S::f32s {
    S::f32s::splat(simd, value)
}

/// The block at the start of `bytes`. One of `f32` is not copied.
#[inline(always)]
pub(super) fn decode<'a, S: Simd>(
    simd: S,
    bytes: &'a [u8],
    format: Format,
    buffer: &'a mut Buffer,
) -> &'a Block {
    if format.size() != 2 {
        return bytemuck::from_bytes(&bytes[..BLOCK * 4]);
    }
    for (halves, out) in bytes[..BLOCK * 2].chunks_exact(32).zip(buffer.0.as_chunks_mut().0) {
        let values: f32x16<S> = match format {
            Format::BF16 => (widen(simd, halves) << 16).bitcast(),
            _ => decode_f16(simd, halves),
        };
        values.store_array(out);
    }
    buffer.block()
}

/// Asks for the cache lines a little past `bytes`. On AVX-512 that pays only if they are far off.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub(super) fn prefetch_after<S: Simd>(simd: S, bytes: &[u8], is_cold: bool) {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = simd.level().as_avx2()
        && (is_cold || simd.level().as_avx512().is_none())
    {
        let ahead = if is_cold { 4096 } else { 1536 };
        for line in bytes.chunks_exact(64) {
            x86::prefetch(avx2, line.as_ptr().wrapping_add(ahead));
        }
    }
}

/// A short last block, filled with -inf.
#[inline(never)]
pub(super) fn pad(bytes: &[u8], format: Format) -> Block {
    let mut padded: Block = match format {
        Format::F16 => bytemuck::cast([f16::NEG_INFINITY.to_bits(); BLOCK * 2]),
        Format::BF16 => bytemuck::cast([bf16::NEG_INFINITY.to_bits(); BLOCK * 2]),
        Format::F32 | Format::F64 => bytemuck::cast([f32::NEG_INFINITY; BLOCK]),
    };
    padded[..bytes.len()].copy_from_slice(bytes);
    padded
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
        let halves: [u16; 16] = bytemuck::pod_read_unaligned(bytes);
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

/// What x86 does in one instruction and the portable vectors do not offer.
#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use bytemuck::cast;

    fearless_simd::kernel!(
        #[inline(always)]
        pub fn prefetch(avx2: Avx2, address: *const u8) {
            _mm_prefetch::<_MM_HINT_T0>(address.cast())
        }
    );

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
