//! DRY's breakers as token sequences, and how texts become them.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};

use foldhash::HashMap;

use crate::error::{Result, ensure};
use crate::limits::check_ids;
use crate::sampling::settings::Breaker;
use crate::text::Vocabulary;

/// Tokenises a text, adding no special tokens.
pub type Encode<'a> = &'a dyn Fn(&str) -> Result<Vec<u32>>;

/// Every token sequence that ends a DRY match.
#[derive(Debug, Default)]
pub struct Breakers {
    /// By first token, the rest of each sequence, the longest first.
    tails: HashMap<u32, Vec<Vec<u32>>>,
    longest: usize,
}

impl Breakers {
    pub(crate) fn new(sequences: impl IntoIterator<Item = Vec<u32>>) -> Self {
        let mut table = Self::default();
        for sequence in sequences {
            if let Some((&head, tail)) = sequence.split_first() {
                table.tails.entry(head).or_default().push(tail.into());
                table.longest = table.longest.max(sequence.len());
            }
        }
        for tails in table.tails.values_mut() {
            tails.sort_by(|a, b| (b.len(), b).cmp(&(a.len(), a)));
            tails.dedup();
        }
        table
    }

    pub(crate) fn without_vocabulary(breakers: &[Breaker]) -> Result<Self> {
        let mut sequences = Vec::new();
        for breaker in breakers {
            ensure!(
                matches!(breaker, Breaker::Tokens(_)),
                "DRY with text breakers needs a vocabulary: pass vocabulary=Vocabulary.from_tokenizer(tokenizer), \
                 or give dry_breakers as lists of ids, or as [] for none"
            );
            if let Breaker::Tokens(tokens) = breaker {
                sequences.push(tokens.clone());
            }
        }
        Ok(Self::new(sequences))
    }

    pub(crate) fn sequences(&self) -> Vec<Vec<u32>> {
        let joined = |(head, tails): (&u32, &Vec<Vec<u32>>)| {
            tails.iter().map(|tail| [&[*head], &tail[..]].concat()).collect::<Vec<_>>()
        };
        let mut sequences: Vec<_> = self.tails.iter().flat_map(joined).collect();
        sequences.sort();
        sequences
    }

    pub(crate) fn is_whole(&self, token: u32) -> bool {
        self.tails.get(&token).and_then(|tails| tails.last()).is_some_and(Vec::is_empty)
    }

    /// How many tokens of `window` follow its latest complete breaker, counting up to `most`.
    pub(crate) fn tokens_since(&self, window: &[u32], most: usize) -> usize {
        if self.tails.is_empty() {
            return most;
        }
        let mut starts = (window.len().saturating_sub(most + self.longest)..window.len()).rev();
        let since = starts.find_map(|start| {
            let rest = &window[start + 1..];
            let tail =
                self.tails.get(&window[start])?.iter().find(|tail| rest.starts_with(tail))?;
            Some(rest.len() - tail.len())
        });
        since.unwrap_or(most).min(most)
    }
}

/// Builds the tables for one vocabulary, and remembers the latest.
#[derive(Debug)]
pub struct BreakerTables {
    vocabulary: Arc<Vocabulary>,
    tables: Mutex<VecDeque<(Vec<Breaker>, Arc<Breakers>)>>,
}

impl BreakerTables {
    /// Requests choose their own breakers, so the cache needs a bound.
    const TABLES_KEPT: usize = 32;

    pub fn new(vocabulary: Arc<Vocabulary>) -> Self {
        Self { vocabulary, tables: Mutex::default() }
    }

    /// The table for `breakers`. Without `encode`, texts are split into their longest tokens.
    pub fn get(&self, breakers: &[Breaker], encode: Option<Encode>) -> Result<Arc<Breakers>> {
        let tables = || self.tables.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, table)) = tables().iter().find(|(key, _)| key == breakers) {
            return Ok(table.clone());
        }
        // No lock is held here, because `encode` may do anything.
        let mut sequences = Vec::new();
        for breaker in breakers {
            match breaker {
                Breaker::Tokens(tokens) => sequences.push(tokens.clone()),
                Breaker::Text(text) => self.spell(text.as_bytes(), encode, &mut sequences)?,
            }
        }
        let table = Arc::new(Breakers::new(sequences));
        let mut tables = tables();
        tables.push_front((breakers.into(), table.clone()));
        tables.truncate(Self::TABLES_KEPT);
        Ok(table)
    }

    /// Adds each way in which a token starts `text`, followed by the tokens of the remainder.
    fn spell(
        &self,
        text: &[u8],
        encode: Option<Encode>,
        sequences: &mut Vec<Vec<u32>>,
    ) -> Result<()> {
        let finder = memchr::memmem::Finder::new(text);
        let mut tails = HashMap::default();
        for (token, bytes) in self.vocabulary.tokens() {
            if finder.find(bytes).is_some() {
                sequences.push(vec![token]);
                continue;
            }
            for split in (1..text.len().min(bytes.len() + 1))
                .filter(|&split| bytes.ends_with(&text[..split]))
            {
                if let std::collections::hash_map::Entry::Vacant(entry) = tails.entry(split) {
                    entry.insert(self.tokenise(&text[split..], encode)?);
                }
                sequences.extend(tails[&split].iter().map(|tail| [&[token], &tail[..]].concat()));
            }
        }
        Ok(())
    }

    /// `None` if the vocabulary cannot spell the bytes.
    fn tokenise(&self, mut rest: &[u8], encode: Option<Encode>) -> Result<Option<Vec<u32>>> {
        if let (Some(encode), Ok(text)) = (encode, std::str::from_utf8(rest)) {
            let tokens = encode(text)?;
            check_ids("the result of encode", &tokens, self.vocabulary.size())?;
            return Ok((!tokens.is_empty()).then_some(tokens));
        }
        let mut tokens = Vec::new();
        while !rest.is_empty() {
            let fitting = self
                .vocabulary
                .tokens()
                .filter(|(_, bytes)| !bytes.is_empty() && rest.starts_with(bytes));
            let Some((token, bytes)) = fitting.min_by_key(|(_, bytes)| rest.len() - bytes.len())
            else {
                return Ok(None);
            };
            tokens.push(token);
            rest = &rest[bytes.len()..];
        }
        Ok(Some(tokens))
    }
}
