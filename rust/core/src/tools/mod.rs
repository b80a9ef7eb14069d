//! Tool calls. A [`ToolFormat`] says how a model writes a call. From that and the request's [`Tools`] come
//! both the grammar that holds a call to its schema, and the parser that reads it back as it streams.

mod definitions;
mod format;
mod grammar;
mod json_reader;
mod parameter;
mod parser;
mod pattern;
mod plan;

pub use definitions::{ToolChoice, Tools};
pub use format::{CallLayout, ToolFormat};
pub(crate) use grammar::call_grammar;
pub(crate) use parser::{CallParser, CallPart};
pub(crate) use plan::CallPlan;
