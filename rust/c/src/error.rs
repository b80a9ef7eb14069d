//! Errors and panics, as a code and a message.

use std::ffi::c_char;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Once;

use tokendraw_core::{Error, Result};

/// What a call came to.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum td_status {
    TD_OK = 0,
    /// A null pointer, a wrong size, an id out of range, or parts that do not fit each other.
    TD_INVALID_ARGUMENT = 1,
    /// A body that cannot be read, or a request that does not fit the model. Answer 400.
    TD_BAD_REQUEST = 2,
    /// NaN or +inf in a row, or a row that is all -inf.
    TD_BAD_LOGITS = 3,
    /// A request's own bans or grammar leave no token, or do not allow one that you accepted.
    TD_DEAD_END = 4,
    /// Your `encode` failed, or a thread could not be started.
    TD_HOST_FAILED = 5,
    /// A bug in tokendraw. Free the sampler or the batch that it happened in.
    TD_BUG = 6,
}

/// Why a call failed. Both strings are UTF-8 and end with a NUL, and a longer one is cut.
#[repr(C)]
pub struct td_error {
    pub code: td_status,
    /// The body's key that is at fault, or empty.
    pub key: [c_char; 124],
    pub message: [c_char; 896],
}

fn filled<const SIZE: usize>(text: &str) -> [c_char; SIZE] {
    let mut buffer = [0; SIZE];
    let kept = text[..text.floor_char_boundary(SIZE - 1)].bytes();
    for (slot, byte) in buffer.iter_mut().zip(kept) {
        *slot = if byte == 0 { b' ' } else { byte } as c_char;
    }
    buffer
}

impl From<&Error> for td_error {
    fn from(error: &Error) -> Self {
        let (code, key) = match error {
            Error::Request { param, .. } => (td_status::TD_BAD_REQUEST, param.as_deref()),
            Error::Logits(_) => (td_status::TD_BAD_LOGITS, None),
            Error::DeadEnd(_) => (td_status::TD_DEAD_END, None),
            Error::Callback(_) => (td_status::TD_HOST_FAILED, None),
            Error::Bug(_) => (td_status::TD_BUG, None),
            _ => (td_status::TD_INVALID_ARGUMENT, None),
        };
        Self { code, key: filled(key.unwrap_or("")), message: filled(&error.to_string()) }
    }
}

/// Lays a bad value on the client, who sent the body and the prompt.
pub fn bad_request(error: Error) -> Error {
    match error {
        Error::Invalid(_) | Error::Type(_) => Error::Request { param: None, cause: error.into() },
        other => other,
    }
}

/// Runs the body of a call, so that no panic leaves it.
///
/// # Safety
/// `error` is null or writable.
#[inline]
pub unsafe fn guarded(error: *mut td_error, call: impl FnOnce() -> Result<()>) -> td_status {
    // The libraries have a private copy of Rust's runtime, so this hook is not the host's.
    static SILENCE: Once = Once::new();
    SILENCE.call_once(|| std::panic::set_hook(Box::new(|_| {})));
    let outcome = catch_unwind(AssertUnwindSafe(call));
    let Err(cause) = outcome.unwrap_or_else(|panic| Err(Error::from_panic(&*panic))) else {
        return td_status::TD_OK;
    };
    let report = td_error::from(&cause);
    let code = report.code;
    if !error.is_null() {
        // SAFETY: the caller's promise.
        unsafe { error.write_unaligned(report) };
    }
    code
}

/// The body of an exported function, with its `error` argument.
macro_rules! call {
    ($error:ident, $body:block) => {
        // SAFETY: the host keeps the header's contract, and `pointers` checks what can be checked.
        unsafe { $crate::error::guarded($error, || $body) }
    };
}
pub(crate) use call;

macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(tokendraw_core::Error::Invalid(format!($($message)+)));
        }
    };
}
pub(crate) use require;
