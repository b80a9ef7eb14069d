//! The choice of a dialect's reader.

use super::{common, llamacpp, openai, transformers};
use crate::error::Result;
use crate::model::Tokenizer;
use crate::request::body::Body;
use crate::request::keys::Dialect;
use crate::sampling::Settings;

/// Takes the body's sampling keys. The settings are not yet checked as a whole.
pub fn read_settings(body: &mut Body, tokenizer: Option<&dyn Tokenizer>) -> Result<Settings> {
    common::translate(body)?;
    let mut settings = match body.dialect {
        Dialect::LlamaCpp => llamacpp::read(body, tokenizer)?,
        Dialect::Transformers => transformers::read(body)?,
        Dialect::OpenAi | Dialect::Vllm | Dialect::Tokendraw => openai::read(body)?,
    };
    common::finish(body, &mut settings, tokenizer)?;
    Ok(settings)
}
