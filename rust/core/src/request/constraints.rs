//! Starting a grammar or another constraint on one request.

use std::sync::Arc;

use super::body::refusal;
use crate::Salt;
use crate::batch::{Answer, Constraint, Sections};
use crate::error::{Error, Result, ensure};
use crate::grammar::{Grammar, GrammarSpec, Start};
use crate::model::{ModelInfo, Tokenizer};
use crate::text::{Needle, Place, Tags, Vocabulary, is_white_space};

/// What a constraint may need to know of its request.
#[derive(Clone, Copy)]
pub struct ConstraintContext<'a> {
    /// The model that the request runs on.
    pub model: &'a ModelInfo,
    /// The request's end tokens. The constraint's masks must allow these wherever the text may end.
    pub end_tokens: &'a [u32],
    /// The whole prompt, before any healing.
    pub prompt: &'a [u32],
    /// The request's cache salt. A constraint should share cached work only within one salt.
    pub salt: Salt,
    /// The tag that ends the thinking, if the constraint is shown only what follows that.
    pub thinking_end: Option<&'a str>,
}

/// A grammar or another constraint, before it has begun on a request.
pub trait StartConstraint {
    /// Makes the constraint's state for one request, with no output yet.
    fn start(&self, context: &ConstraintContext) -> Result<Box<dyn Constraint>>;

    /// Whether the constraint needs an end token, and so gets the model's even where the settings ignore
    /// them.
    fn must_end(&self) -> bool {
        false
    }

    /// The grammar that this is, if it is one of ours, which an exported request can hold.
    #[doc(hidden)]
    fn grammar(&self) -> Option<&GrammarSpec> {
        None
    }
}

impl ConstraintContext<'_> {
    pub(super) fn tokenizer(&self) -> Result<&dyn Tokenizer> {
        let missing = "there is no tokenizer, so a request cannot have a grammar";
        self.model.tokenizer.as_deref().ok_or_else(|| Error::Invalid(missing.into()))
    }

    /// The grammar is compiled here, unless it has been before. A fault of its own is laid on `key`.
    pub(super) fn start(
        &self,
        grammar: &Grammar,
        key: Option<&str>,
    ) -> Result<Box<dyn Constraint>> {
        let (tokenizer, Self { model, end_tokens, salt, .. }) = (self.tokenizer()?, *self);
        ensure!(!end_tokens.is_empty(), "a grammar needs an end token, and eos_tokens is empty");
        let (vocab_size, detach) = (model.vocab_size, model.detach);
        let start = Start { vocab_size, end_tokens, encode: tokenizer.encoder()?, salt, detach };
        tokenizer.grammar_tables()?.start(grammar, start).map_err(|error| blame_grammar(key, error))
    }
}

pub(super) fn blame_grammar(key: Option<&str>, error: Error) -> Error {
    match (key, error) {
        (Some(key), Error::Invalid(cause)) => refusal(key, format!("is not valid: {cause}")),
        (_, error) => error,
    }
}

/// If these tokens end with `tag` and then white space alone, whether there is any of that. A tag that is
/// itself white space is never found, since every chat's prompt may end so.
pub(super) fn space_after_tag(tokens: &[u32], tag: &[u8], vocabulary: &Vocabulary) -> Option<bool> {
    let pieces = tokens.iter().rev().map(|&token| vocabulary.piece(token));
    let backwards = pieces.flat_map(|piece| piece.iter().rev().copied());
    let is_space = |byte: &u8| is_white_space(&[*byte]);
    // A tag may end with white space of its own, which comes first in the run.
    let own_space = tag.iter().rev().copied().position(|byte| !is_space(&byte))?;
    let more = backwards.clone().take_while(is_space).count().checked_sub(own_space)?;
    backwards.skip(more).take(tag.len()).eq(tag.iter().rev().copied()).then_some(more > 0)
}

impl GrammarSpec {
    /// Fails for any fault that shows without a tokenizer. A request checks its grammars anyway.
    pub fn check(&self) -> Result<()> {
        let checked = self.check_trigger().and_then(|()| self.grammar.check());
        checked.map_err(|error| blame_grammar(self.key.as_deref(), error))
    }
}

impl StartConstraint for GrammarSpec {
    fn start(&self, context: &ConstraintContext) -> Result<Box<dyn Constraint>> {
        self.check_trigger().map_err(|error| blame_grammar(self.key.as_deref(), error))?;
        let grammar = context.start(&self.grammar, self.key.as_deref())?;
        let is_behind =
            |trigger: &&str| context.thinking_end.is_some_and(|tag| tag.trim() == trigger.trim());
        let Some(trigger) = self.after.as_deref().filter(|trigger| !is_behind(trigger)) else {
            return Ok(grammar);
        };
        let vocabulary = context.tokenizer()?.spellings()?;
        let start = match space_after_tag(context.prompt, trigger.as_bytes(), &vocabulary) {
            Some(true) => return Ok(grammar),
            Some(false) => Place::Gap { may_think: false },
            None => Place::Thinking,
        };
        let answer = Answer::constrained(grammar, &vocabulary)?;
        let thinking_end = Some(Needle::new(trigger.as_bytes()));
        let tags = Arc::new(Tags { thinking_end, gap: answer.gap(), ..Tags::default() });
        let tokens = (vocabulary, context.model.vocab_size);
        Ok(Box::new(Sections::new((tags, start), tokens, answer, None, None)))
    }

    fn must_end(&self) -> bool {
        true
    }

    fn grammar(&self) -> Option<&GrammarSpec> {
        Some(self)
    }
}
