//! A grammar as its author gave it.

use crate::error::{Result, ensure};
use crate::limits::MAX_TAG;

/// The language that an output must be in.
///
/// Where a grammar forces some text, only the tokenizer's own tokens for it are allowed, and a special
/// token matches no text.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Grammar {
    /// JSON that fits this schema, with one space after each comma and colon.
    JsonSchema(String),
    /// A pattern in the syntax of the regex crate, which must match the whole output.
    Regex(String),
    /// One of these texts.
    Choice(Vec<String>),
    /// The rule `start`, in llguidance's dialect of Lark.
    Lark(String),
    /// The rule `root`, in llama.cpp's GBNF.
    Gbnf(String),
    /// GBNF with exactly llama.cpp's masks: any tokens may spell a text, special ones too.
    LlamaCppGbnf(String),
    /// Tool calls, as a request's tools give them.
    Calls(CallGrammar),
}

/// The grammar of a request's tool calls, which only this crate makes. Any tokens may spell its text.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CallGrammar {
    /// It refers to schema number `n` as `@schemaN`.
    pub(crate) lark: String,
    /// Each has what errors call it, and its JSON.
    pub(crate) schemas: Vec<(String, String)>,
    /// The format's own text. A special token whose spelling is in it matches that spelling.
    pub(crate) markup: String,
}

/// A grammar, and where it starts.
#[derive(Clone, Debug, PartialEq)]
pub struct GrammarSpec {
    /// The language that the output must be in.
    pub grammar: Grammar,
    /// The output is free until it holds this text.
    pub after: Option<String>,
    /// The body's key that gave it, for errors.
    pub key: Option<String>,
}

impl From<Grammar> for GrammarSpec {
    fn from(grammar: Grammar) -> Self {
        Self { grammar, after: None, key: None }
    }
}

impl GrammarSpec {
    /// Fails for a trigger that is empty or too long.
    #[doc(hidden)]
    pub fn check_trigger(&self) -> Result<()> {
        let size = self.after.as_ref().map_or(1, String::len);
        ensure!(
            (1..=MAX_TAG).contains(&size),
            "after must have from 1 to {MAX_TAG} bytes, got {size}"
        );
        Ok(())
    }
}

/// A text as a string of Lark's.
pub fn lark_string(text: &str) -> String {
    serde_json::Value::from(text).to_string().replace('\x7f', "\\u007f")
}
