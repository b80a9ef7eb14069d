//! Watermarks.

use tokendraw_core::limits::{MAX_HISTORY, MAX_WATERMARK_KEY};
use tokendraw_core::sampling::{Detection, Watermark};

use crate::error::{call, td_error, td_status};
use crate::pointers::{free_handle, limited, new_handle, out, shared};

/// The context that `tokendraw detect` and Python assume.
pub const TD_WATERMARK_CONTEXT: usize = 4;
const _: () = assert!(TD_WATERMARK_CONTEXT == Watermark::DEFAULT_CONTEXT);

/// A secret key that marks sampled text, and finds that mark again. Any threads may share one, and
/// it may be freed while requests that were made with it go on. docs/watermark.md has the scheme.
pub struct td_watermark(Watermark);

/// What td_watermark_detect found.
#[repr(C)]
pub struct td_detection {
    /// The chance that text written without the key looks at least this marked. It stops at
    /// DBL_MIN, and its logarithm goes on.
    pub p_value: f64,
    pub log10_p_value: f64,
    /// The tokens whose context had not occurred before. With none, the p-value is 1.
    pub scored_tokens: usize,
}

/// The watermark of a pointer that may be null.
pub(crate) unsafe fn optional(watermark: *const td_watermark) -> Option<Watermark> {
    // SAFETY: the header's contract.
    unsafe { watermark.as_ref() }.map(|watermark| watermark.0.clone())
}

/// `key` has 16 to 1,024 bytes. A token's noise depends on the `context` tokens before it, usually
/// TD_WATERMARK_CONTEXT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn td_watermark_new(
    key: *const u8,
    length: usize,
    context: usize,
    watermark: *mut *mut td_watermark,
    error: *mut td_error,
) -> td_status {
    call!(error, {
        let (key, place) =
            (limited("key", key, length, MAX_WATERMARK_KEY)?, out("watermark", watermark)?);
        place.write(new_handle(td_watermark(Watermark::new(key, context)?)));
        Ok(())
    })
}

/// Takes the key in TOKENDRAW_WATERMARK_KEY, or in the file that TOKENDRAW_WATERMARK_KEY_FILE names.
/// If neither is set, it gives NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn td_watermark_from_env(
    context: usize,
    watermark: *mut *mut td_watermark,
    error: *mut td_error,
) -> td_status {
    call!(error, {
        let (place, found) = (out("watermark", watermark)?, Watermark::from_env(context)?);
        place.write(found.map_or(std::ptr::null_mut(), |found| new_handle(td_watermark(found))));
        Ok(())
    })
}

/// Tests a text's tokens. It needs no model and no prompt.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn td_watermark_detect(
    watermark: *const td_watermark,
    tokens: *const u32,
    count: usize,
    detection: *mut td_detection,
    error: *mut td_error,
) -> td_status {
    call!(error, {
        let (tokens, place) =
            (limited("tokens", tokens, count, MAX_HISTORY)?, out("detection", detection)?);
        let Detection { p_value, log10_p_value, scored_tokens } =
            shared("watermark", watermark)?.0.detect(tokens)?;
        place.write(td_detection { p_value, log10_p_value, scored_tokens });
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn td_watermark_free(watermark: *mut td_watermark) {
    // SAFETY: the header's contract.
    unsafe { free_handle(watermark) }
}
