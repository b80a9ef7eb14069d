//! What a request needs to know of a model.

use std::sync::{Arc, OnceLock};

use crate::error::{Error, Result, ensure};
use crate::grammar::{GrammarTables, PlainEncoder};
use crate::limits::{
    MAX_HISTORY, MAX_PROMPT_WITHOUT_CONTEXT, MAX_VOCABULARY, check_ids, check_size,
};
use crate::sampling::{BreakerTables, Encode};
use crate::shared::Detach;
use crate::text::{Detokenizer, Vocabulary};

/// How a text is to be tokenised.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    /// With the model's start token, if it has one. Special tokens are parsed.
    Prompt,
    /// With no token added.
    Fragment,
    /// With no token added, and with no part of the text taken for a special token.
    Plain,
}

/// A model's tokenizer. Each table is asked for only when a request needs it, so a host may build it then.
///
/// Most hosts can use [`TokenTable`] in place of implementing this trait.
pub trait Tokenizer: Send + Sync {
    /// Turns a text into token ids.
    fn encode(&self, text: &str, encoding: Encoding) -> Result<Vec<u32>>;

    /// How ids turn back into text. With `None`, outputs have no text.
    fn detokenizer(&self) -> Result<Option<Detokenizer>>;

    /// Runs `work` on the bytes of every token with the tables made from them, and on an encoder if there
    /// is one that adds no space before a text. Does nothing if the bytes cannot be had.
    fn with_tables(
        &self,
        work: &mut dyn FnMut(&BreakerTables, Option<Encode>) -> Result<()>,
    ) -> Result<()>;

    /// What each token adds to a text.
    fn spellings(&self) -> Result<Arc<Vocabulary>>;

    /// Each special token with its spelling.
    fn special_tokens(&self) -> Result<Vec<(u32, String)>>;

    /// What stands in for an empty prompt.
    fn start_token(&self) -> Result<Option<u32>>;

    /// The tables for grammars, made from the spellings and the special tokens. Return the same ones each
    /// time, since they cache compiled grammars.
    fn grammar_tables(&self) -> Result<Arc<GrammarTables>>;

    /// An encoder for one request to keep, which its grammars call for the text that they force.
    fn encoder(&self) -> Result<Option<PlainEncoder>>;
}

/// A host's function from a text to token ids, for [`TokenTable::encode`].
pub type EncodeText = Arc<dyn Fn(&str, Encoding) -> Result<Vec<u32>> + Send + Sync>;

/// A tokenizer whose text is its tokens' bytes, joined.
pub struct TokenTable {
    tables: BreakerTables,
    grammar_tables: OnceLock<Arc<GrammarTables>>,
    /// The ids of control tokens, which match no ordinary text in a grammar.
    pub special_tokens: Vec<u32>,
    /// The token that stands in for an empty prompt.
    pub start_token: Option<u32>,
    /// The host's own tokenising. Without it prompts must be ids, and other texts are split into their
    /// longest tokens.
    pub encode: Option<EncodeText>,
}

impl TokenTable {
    /// A tokenizer with no special tokens, start token or encoder. Set those fields before its first use.
    pub fn new(vocabulary: Vocabulary) -> Self {
        let tables = BreakerTables::new(vocabulary.into());
        let (grammar_tables, special_tokens, start_token, encode) = Default::default();
        Self { tables, grammar_tables, special_tokens, start_token, encode }
    }
}

impl Tokenizer for TokenTable {
    fn encode(&self, text: &str, encoding: Encoding) -> Result<Vec<u32>> {
        if let Some(encode) = &self.encode {
            return encode(text, encoding);
        }
        let tokens = (encoding == Encoding::Fragment)
            .then(|| self.tables.vocabulary().longest_tokens(text.as_bytes()));
        tokens.flatten().ok_or_else(|| {
            Error::Invalid(format!(
                "the tokenizer has no encode for {text:.60?}, so give token ids"
            ))
        })
    }

    fn detokenizer(&self) -> Result<Option<Detokenizer>> {
        Ok(Some(Detokenizer::Bytes(self.spellings()?)))
    }

    fn with_tables(
        &self,
        work: &mut dyn FnMut(&BreakerTables, Option<Encode>) -> Result<()>,
    ) -> Result<()> {
        let encode = |text: &str| self.encode(text, Encoding::Fragment);
        work(&self.tables, self.encode.is_some().then_some(&encode))
    }

    fn spellings(&self) -> Result<Arc<Vocabulary>> {
        Ok(self.tables.vocabulary().clone())
    }

    fn special_tokens(&self) -> Result<Vec<(u32, String)>> {
        let spelling =
            |token| String::from_utf8_lossy(self.tables.vocabulary().piece(token)).into();
        Ok(self.special_tokens.iter().map(|&token| (token, spelling(token))).collect())
    }

    fn start_token(&self) -> Result<Option<u32>> {
        Ok(self.start_token)
    }

    fn grammar_tables(&self) -> Result<Arc<GrammarTables>> {
        let (vocabulary, specials) = (self.tables.vocabulary(), &self.special_tokens);
        let new = || GrammarTables::new(vocabulary.clone(), specials.clone()).into();
        Ok(self.grammar_tables.get_or_init(new).clone())
    }

    fn encoder(&self) -> Result<Option<PlainEncoder>> {
        let plain =
            |encode: EncodeText| Box::new(move |text: &str| encode(text, Encoding::Fragment)) as _;
        Ok(self.encode.clone().map(plain))
    }
}

/// What requests need to know of a model. A clone shares the tokenizer.
#[derive(Clone)]
pub struct ModelInfo {
    /// A row has at least this many logits.
    pub vocab_size: usize,
    /// The tokens that end an output, unless a request's settings name their own.
    pub eos_tokens: Vec<u32>,
    /// The most tokens in a sequence, if there is a limit.
    pub context_length: Option<usize>,
    /// The model's tokenizer. Without one, prompts must be ids and outputs have no text.
    pub tokenizer: Option<Arc<dyn Tokenizer>>,
    #[doc(hidden)]
    pub detach: Detach,
}

impl ModelInfo {
    /// A model with no end tokens, context length or tokenizer. Add those with struct update syntax.
    pub fn new(vocab_size: usize) -> Self {
        let (eos_tokens, context_length, tokenizer, detach) = Default::default();
        Self { vocab_size, eos_tokens, context_length, tokenizer, detach }
    }

    /// Fails if a size or an id is out of range.
    pub fn validate(&self) -> Result<()> {
        check_size("vocab_size", self.vocab_size, MAX_VOCABULARY)?;
        ensure!(self.context_length != Some(0), "context_length must be 1 or more, got 0");
        check_ids("eos_tokens", &self.eos_tokens, self.vocab_size)
    }

    /// The most tokens that a sequence may reach.
    pub fn longest_sequence(&self) -> usize {
        self.context_length.unwrap_or(MAX_HISTORY).min(MAX_HISTORY)
    }

    /// The most tokens in a prompt: the context length, or [`MAX_PROMPT_WITHOUT_CONTEXT`] if there is none
    /// below [`MAX_HISTORY`].
    pub fn longest_prompt(&self) -> usize {
        self.context_length
            .filter(|&length| length < MAX_HISTORY)
            .unwrap_or(MAX_PROMPT_WITHOUT_CONTEXT)
    }
}
