//! llguidance's parser as a matcher.
//!
//! It is told that its tokenizer is not canonical, so it never tokenises. `forced.rs` does that, where the
//! host's errors and interrupts have a way out.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use llguidance::TokenParser;
use llguidance::api::{GrammarInit, StopReason, TopLevelGrammar};
use llguidance::toktrie::{SimpleVob, TokTrie};

use super::endless::force_bytes_in_time;
use super::matcher::Matcher;
use super::tokens::{Tokens, parser_limits};
use crate::error::{Error, Result};

/// What a symbol of a compiled grammar takes, with its rules.
const BYTES_OF_A_SYMBOL: usize = 512;

#[derive(Clone)]
pub struct Guidance {
    parser: TokenParser,
    has_own_terminals: bool,
    /// The special tokens that the grammar does not name. A terminal with `~` would match them.
    unnamed_specials: Arc<[u32]>,
    /// How many of the last tokens llguidance can take back.
    reversible: usize,
}

fn cause(error: impl Display) -> String {
    format!("{:.1000}", error.to_string().trim_end_matches("\n<non-verbose/>"))
}

fn failure(error: impl Display) -> Error {
    Error::DeadEnd(format!("the grammar failed: {}", cause(error)))
}

/// Some grammars fail an assertion of llguidance's, and that is the grammar's error.
fn unless_it_panics<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|panic| {
        format!("llguidance cannot follow it: {}", cause(Error::panic_message(&*panic)))
    })
}

impl Guidance {
    /// All that can be checked with no vocabulary.
    pub fn check(grammar: TopLevelGrammar) -> Result<(), String> {
        let validate = || GrammarInit::Serialized(grammar).validate(None, parser_limits());
        unless_it_panics(validate)?.into_error().map_or(Ok(()), |error| Err(cause(error)))
    }

    /// `has_own_terminals` is whether the grammar's author may have put one terminal after another.
    pub fn new(
        grammar: TopLevelGrammar,
        tokens: &Tokens,
        has_own_terminals: bool,
    ) -> Result<Result<Self, String>> {
        let factory = tokens.factory()?;
        let start = || {
            let mut parser = factory.create_parser(grammar).map_err(cause)?;
            parser.start_without_prompt();
            // Only a mask arms the lexer's limits. Without them, forcing `a{1000000000}` would never end.
            let biases = parser.bias_computer.clone();
            parser.parser.compute_bias(&*biases, &[]);
            let lexemes = &parser.parser.grammar().lexer_spec().lexemes;
            let is_named = |token| lexemes.iter().any(|lexeme| lexeme.contains_token(token));
            let specials = tokens.specials.iter().copied();
            let unnamed_specials =
                specials.filter(|&token| has_own_terminals && !is_named(token)).collect();
            let mut matcher = Self { parser, has_own_terminals, unnamed_specials, reversible: 0 };
            matcher.force(0)?;
            match matcher.parser.parser.get_error() {
                Some(error) => Err(format!("it is too complex: {}", cause(error.message()))),
                None => Ok(matcher),
            }
        };
        Ok(unless_it_panics(start).flatten())
    }

    /// Moves the parser over the text that must come next, and returns up to `most` of its bytes.
    fn force(&mut self, most: usize) -> Result<Vec<u8>, String> {
        if self.parser.parser.grammar().lexer_spec().no_forcing {
            return Ok(Vec::new());
        }
        if self.has_own_terminals {
            force_bytes_in_time(&mut self.parser)?;
        }
        let forced = self.parser.parser.force_bytes();
        Ok(forced[..most.min(forced.len())].into())
    }

    fn step<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let result = unless_it_panics(|| work(self)).map_err(failure)??;
        self.parser.parser.get_error().map_or(Ok(result), |error| Err(failure(error.message())))
    }
}

impl Matcher for Guidance {
    fn fork(&self) -> Box<dyn Matcher> {
        Box::new(Self {
            parser: self.parser.deep_clone(),
            unnamed_specials: self.unnamed_specials.clone(),
            ..*self
        })
    }

    fn size(&self) -> usize {
        let symbols = self.parser.parser.grammar().lexer_spec().lexemes.len();
        self.parser.parser.lexer_stats().num_bytes + symbols * BYTES_OF_A_SYMBOL
    }

    fn consume(&mut self, token: u32) -> Result<()> {
        // A forced token that the grammar names is kept as its id. If it is an ordinary one, llguidance
        // would take back the length of its text.
        let is_marked = |bytes: &[u8]| bytes.first() == Some(&TokTrie::SPECIAL_TOKEN_MARKER);
        let is_miscounted = is_marked(self.parser.parser.currently_forced_bytes())
            && !is_marked(self.parser.token_env.tok_trie().token(token));
        self.reversible = if is_miscounted { 0 } else { self.reversible + 1 };
        self.step(|this| this.parser.consume_token(token).map(drop).map_err(failure))
    }

    /// A lexeme with `stop=` or `max_tokens=` cannot go back.
    fn roll_back(&mut self, count: usize) -> bool {
        let Some(left) = self.reversible.checked_sub(count) else { return false };
        self.reversible = left;
        // Its last mask is kept by the number of the row, which another text may reach too.
        self.parser.invalidate_bias_cache();
        self.parser.rollback(count).is_ok()
    }

    fn allows(&mut self, tokens: &[u32]) -> Result<bool> {
        let unused_end = self.parser.token_env.eos_token();
        if tokens.iter().any(|&token| token >= unused_end) {
            return Ok(false);
        }
        let valid = self.step(|this| this.parser.validate_tokens_raw(tokens).map_err(failure))?;
        Ok(valid == tokens.len())
    }

    fn is_accepting(&mut self) -> bool {
        self.parser.is_accepting()
    }

    fn mask(&mut self) -> Result<SimpleVob> {
        let mut mask = self.step(|Self { parser, .. }| {
            parser.compute_mask().map_err(|error| match parser.stop_reason() {
                StopReason::NoExtensionBias => failure("no token of the vocabulary can come next"),
                _ => failure(error),
            })
        })?;
        self.unnamed_specials.iter().for_each(|&token| mask.disallow_token(token));
        Ok(mask)
    }

    fn forced_bytes(&mut self, most: usize) -> Result<Vec<u8>> {
        self.step(|this| this.force(most).map_err(failure))
    }

    fn unsettled(&mut self, tokens: &[u32]) -> usize {
        let TokenParser { parser, token_env, .. } = &mut self.parser;
        parser.with_recognizer(|recognizer| token_env.tok_trie().chop_tokens(recognizer, tokens).0)
    }
}
