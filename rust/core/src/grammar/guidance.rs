//! llguidance's parser as a matcher.
//!
//! It is told that its tokenizer is not canonical, so it never tokenises. `forced.rs` does that, where the
//! host's errors and interrupts have a way out.

use std::fmt::Display;

use llguidance::TokenParser;
use llguidance::api::{GrammarInit, StopReason, TopLevelGrammar};
use llguidance::toktrie::SimpleVob;

use super::matcher::Matcher;
use super::tokens::{Tokens, parser_limits};
use crate::error::{Error, Result};

/// What a symbol of a compiled grammar takes, with its rules.
const BYTES_OF_A_SYMBOL: usize = 512;

#[derive(Clone)]
pub struct Guidance(TokenParser);

fn cause(error: impl Display) -> String {
    format!("{:.1000}", error.to_string().trim_end_matches("\n<non-verbose/>"))
}

fn failure(error: impl Display) -> Error {
    Error::DeadEnd(format!("the grammar failed: {}", cause(error)))
}

impl Guidance {
    /// All that can be checked with no vocabulary.
    pub fn check(grammar: TopLevelGrammar) -> Result<(), String> {
        let checked = GrammarInit::Serialized(grammar).validate(None, parser_limits());
        checked.into_error().map_or(Ok(()), |error| Err(cause(error)))
    }

    pub fn new(grammar: TopLevelGrammar, tokens: &Tokens) -> Result<Result<Self, String>> {
        let start = |mut parser: TokenParser| {
            parser.start_without_prompt();
            // Only a mask arms the lexer's limits. Without them, forcing `a{1000000000}` would never end.
            let biases = parser.bias_computer.clone();
            parser.parser.compute_bias(&*biases, &[]);
            parser.force_bytes();
            match parser.parser.get_error() {
                Some(error) => Err(format!("it is too complex: {}", cause(error.message()))),
                None => Ok(Self(parser)),
            }
        };
        Ok(tokens.factory()?.create_parser(grammar).map_err(cause).and_then(start))
    }

    fn check_limits(&self) -> Result<()> {
        self.0.parser.get_error().map_or(Ok(()), |error| Err(failure(error.message())))
    }
}

impl Matcher for Guidance {
    fn fork(&self) -> Box<dyn Matcher> {
        Box::new(Self(self.0.deep_clone()))
    }

    fn size(&self) -> usize {
        let symbols = self.0.parser.grammar().lexer_spec().lexemes.len();
        self.0.parser.lexer_stats().num_bytes + symbols * BYTES_OF_A_SYMBOL
    }

    fn consume(&mut self, token: u32) -> Result<()> {
        self.0.consume_token(token).map(drop).map_err(failure)
    }

    /// A lexeme with `stop=` or `max_tokens=` cannot go back.
    fn roll_back(&mut self, count: usize) -> bool {
        // Its last mask is kept by the number of the row, which another text may reach too.
        self.0.invalidate_bias_cache();
        self.0.rollback(count).is_ok()
    }

    fn allows(&mut self, tokens: &[u32]) -> Result<bool> {
        let unused_end = self.0.token_env.eos_token();
        if tokens.iter().any(|&token| token >= unused_end) {
            return Ok(false);
        }
        let valid = self.0.validate_tokens_raw(tokens).map_err(failure)?;
        self.check_limits().map(|()| valid == tokens.len())
    }

    fn is_accepting(&mut self) -> bool {
        self.0.is_accepting()
    }

    fn mask(&mut self) -> Result<SimpleVob> {
        self.0.compute_mask().map_err(|error| match self.0.stop_reason() {
            StopReason::NoExtensionBias => failure("no token of the vocabulary can come next"),
            _ => failure(error),
        })
    }

    fn forced_bytes(&mut self, most: usize) -> Result<Vec<u8>> {
        if self.0.parser.grammar().lexer_spec().no_forcing {
            return Ok(Vec::new());
        }
        let forced = self.0.parser.force_bytes();
        let forced = forced[..most.min(forced.len())].into();
        self.check_limits().map(|()| forced)
    }

    fn unsettled(&mut self, tokens: &[u32]) -> usize {
        let TokenParser { parser, token_env, .. } = &mut self.0;
        parser.with_recognizer(|recognizer| token_env.tok_trie().chop_tokens(recognizer, tokens).0)
    }
}
