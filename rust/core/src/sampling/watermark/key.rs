//! The key, and the keyed function.

use std::fmt;
use std::sync::Arc;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use crate::error::{Result, ensure};
use crate::limits::{MAX_WATERMARK_CONTEXT, MAX_WATERMARK_KEY, MIN_WATERMARK_KEY};

/// A secret key that marks sampled text, and finds that mark again. Over keys, the text's distribution is
/// unchanged.
///
/// ```
/// use tokendraw_core::sampling::{Plan, Sampler, Settings, Watermark};
///
/// let watermark = Watermark::new(b"not a secret: use 32 random bytes", Watermark::DEFAULT_CONTEXT)?;
/// let mut sampler = Sampler::new(Plan::new(Settings::default())?, 1, &[], None)?.with_watermark(&watermark);
/// for _ in 0..50 {
///     sampler.sample(&[0.0; 100][..])?;
/// }
/// assert!(watermark.detect(sampler.history())?.p_value < 1e-9);
/// # Ok::<(), tokendraw_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Watermark {
    mac: Arc<Hmac<Sha256>>,
    pub(super) context: usize,
}

impl fmt::Debug for Watermark {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_struct("Watermark").field("context", &self.context).finish_non_exhaustive()
    }
}

pub(super) fn trimmed(text: &str) -> &str {
    text.trim_start_matches('\u{feff}').trim()
}

pub(super) fn check_context(context: usize) -> Result<()> {
    ensure!(
        (1..=MAX_WATERMARK_CONTEXT).contains(&context),
        "a watermark's context must be from 1 to {MAX_WATERMARK_CONTEXT} tokens, got {context}"
    );
    Ok(())
}

impl Watermark {
    /// The usual length of a context. A shorter one survives more edits, and repeats sooner.
    pub const DEFAULT_CONTEXT: usize = 4;

    /// `key` is a secret of 16 to 1,024 bytes. A token's noise depends on the `context` tokens before it.
    pub fn new(key: &[u8], context: usize) -> Result<Self> {
        ensure!(
            (MIN_WATERMARK_KEY..=MAX_WATERMARK_KEY).contains(&key.len()),
            "a watermark's key must have from {MIN_WATERMARK_KEY} to {MAX_WATERMARK_KEY} bytes, got {}",
            key.len()
        );
        check_context(context)?;
        // A file that was read whole would otherwise give another key than `from_file`, in silence.
        let is_padded =
            |text: &str| text != trimmed(text) && !trimmed(text).contains(char::is_control);
        ensure!(
            !str::from_utf8(key).is_ok_and(is_padded),
            "a watermark's key that is text must have no white space or byte order mark around it: strip that"
        );
        Ok(Self { mac: Hmac::new_from_slice(key).expect("HMAC takes any key").into(), context })
    }

    /// How many tokens a token's noise depends on.
    pub fn context(&self) -> usize {
        self.context
    }

    fn keyed(&self, label: &[u8], tokens: &[u32]) -> u64 {
        let mut mac = Hmac::clone(&self.mac).chain_update(label);
        tokens.iter().for_each(|token| mac.update(&token.to_le_bytes()));
        bytemuck::pod_read_unaligned::<u64>(&mac.finalize().into_bytes()[..8]).to_le()
    }

    /// The seed of the noise that follows `context`.
    pub(super) fn seed_after(&self, context: &[u32]) -> u64 {
        self.keyed(b"tokendraw mark 1", context)
    }

    /// A number that tells this watermark from others, gives no key away, and differs with each `seed`.
    pub(crate) fn check_value(&self, seed: u64) -> u64 {
        self.keyed(b"tokendraw same 1", &[self.context as u32, seed as u32, (seed >> 32) as u32])
    }
}
