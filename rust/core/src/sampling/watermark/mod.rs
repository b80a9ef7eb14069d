//! Aaronson's Gumbel watermark: a token's noise comes from a secret key and the tokens before it.
//!
//! Marked text is a stored format, and every bit here is a promise: see `docs/watermark.md`.

pub mod contexts;
pub mod detect;
pub mod key;
mod key_source;
