//! A vocabulary as the matchers read it. Its larger tables are built when one is first needed.

use std::sync::{Arc, OnceLock};

use llguidance::ParserFactory;
use llguidance::api::ParserLimits;
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};

use super::mask_cache::MaskCache;
use crate::error::{Error, Result};
use crate::shared::get_or_race;
use crate::text::Vocabulary;

/// The trie cannot hold much longer tokens, and no real vocabulary has one. A grammar never allows them.
const LONGEST_TOKEN: usize = 1000;
/// The most characters in a token of [`PlainText`].
pub const LONGEST_PLAIN: usize = 16;

/// Whether a character is one that strings and free text usually may hold.
pub fn is_plain(character: char) -> bool {
    !(character.is_ascii_control() || matches!(character, '"' | '\\' | '<'))
}

/// The short tokens of plain characters, which are most of a vocabulary. A state that takes any such text
/// allows them all at once.
pub struct PlainText {
    pub mask: SimpleVob,
    pub others: TokTrie,
}

pub fn parser_limits() -> ParserLimits {
    ParserLimits {
        // Room for the widest schema that our own limits let by, so that none fails in mid-text.
        max_items_in_row: 1 << 16,
        step_max_items: 1 << 19,
        // They would repeat the user's text and grammar.
        verbose_errors: false,
        ..ParserLimits::default()
    }
}

pub struct Tokens {
    pub vocabulary: Arc<Vocabulary>,
    /// Sorted.
    pub specials: Vec<u32>,
    pub masks: MaskCache,
    environment: TokEnv,
    factory: OnceLock<Result<ParserFactory, String>>,
    plain_text: OnceLock<PlainText>,
}

impl Tokens {
    pub fn new(vocabulary: Arc<Vocabulary>, specials: Vec<u32>) -> Self {
        let marked =
            |(token, piece): (u32, &[u8])| match (piece.len(), specials.binary_search(&token)) {
                (0 | LONGEST_TOKEN.., _) => Vec::new(),
                (_, Ok(_)) => [&[TokTrie::SPECIAL_TOKEN_MARKER], piece].concat(),
                (_, Err(_)) => piece.into(),
            };
        // llguidance gets an end token that no model has. So one table serves whatever a request ends at.
        let pieces: Vec<_> = vocabulary.tokens().map(marked).chain([Vec::new()]).collect();
        let info = TokRxInfo::new(pieces.len() as u32, vocabulary.size() as u32);
        let environment = Arc::new(ApproximateTokEnv::new(TokTrie::from(&info, &pieces)));
        let (masks, factory, plain_text) = Default::default();
        Self { vocabulary, specials, masks, environment, factory, plain_text }
    }

    pub fn trie(&self) -> &TokTrie {
        self.environment.tok_trie()
    }

    pub fn is_special(&self, token: u32) -> bool {
        self.specials.binary_search(&token).is_ok()
    }

    /// The token that has just these bytes, special or not.
    pub fn named(&self, name: &str) -> Option<u32> {
        self.trie().get_special_token(name).or(self.trie().token_id_at_bytes(name.as_bytes()))
    }

    /// A text in its longest ordinary tokens, unless the vocabulary lacks one of its bytes.
    pub fn spell(&self, text: &[u8]) -> Option<Vec<u32>> {
        Some(self.trie().greedy_tokenize(text)).filter(|tokens| self.is_spelling(tokens, text))
    }

    pub fn is_spelling(&self, tokens: &[u32], text: &[u8]) -> bool {
        tokens.iter().flat_map(|&token| self.vocabulary.piece(token)).eq(text)
    }

    pub fn factory(&self) -> Result<&ParserFactory> {
        let build = || {
            let mut factory =
                ParserFactory::new_simple(&self.environment).map_err(|error| error.to_string())?;
            *factory.quiet().limits_mut() = parser_limits();
            Ok(factory)
        };
        get_or_race(&self.factory, build).as_ref().map_err(|error| Error::Bug(error.clone()))
    }

    pub fn plain_text(&self) -> &PlainText {
        get_or_race(&self.plain_text, || {
            let mut mask = self.trie().alloc_token_set();
            for token in 0..self.vocabulary.size() as u32 {
                let text = str::from_utf8(self.trie().token(token)).unwrap_or_default();
                let is_short = (1..=LONGEST_PLAIN).contains(&text.chars().count());
                mask.set(token as usize, is_short && text.chars().all(is_plain));
            }
            PlainText { others: self.trie().filter(&mask.negated()), mask }
        })
    }
}
