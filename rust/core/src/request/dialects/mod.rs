//! Each system's defaults, ranges and rules, by which a body's sampling keys become [`Settings`].
//!
//! [`Settings`]: crate::sampling::Settings

mod common;
mod llamacpp;
mod openai;
mod read;
mod transformers;

pub(super) use read::read_settings;
