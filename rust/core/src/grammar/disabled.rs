//! What stands in for the grammars in a build without them.

use std::sync::Arc;

use super::source::Grammar;
use super::start::Start;
use crate::batch::Constraint;
use crate::error::{Error, Result};
use crate::text::Vocabulary;

fn refusal<T>() -> Result<T> {
    Err(Error::Invalid("grammars and tools need tokendraw-core's feature \"grammar\"".into()))
}

/// A stand-in that refuses every grammar, since this build lacks the feature `grammar`.
pub struct GrammarTables;

impl GrammarTables {
    /// Ignores its arguments in this build.
    pub fn new(_: Arc<Vocabulary>, _special_tokens: Vec<u32>) -> Self {
        Self
    }

    pub(crate) fn start(&self, _: &Grammar, _: Start) -> Result<Box<dyn Constraint>> {
        refusal()
    }
}

impl Grammar {
    /// Always fails, since this build lacks the feature `grammar`.
    pub fn check(&self) -> Result<()> {
        refusal()
    }
}

pub fn pattern_terminal(_: &str) -> Result<String> {
    refusal()
}
