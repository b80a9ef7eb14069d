//! A tokenizer's tables for grammars, and the grammars that were compiled for it.

use std::sync::{Arc, OnceLock};

use hashlink::LinkedHashMap;

use super::compile::{Compiled, on_deep_stack};
use super::source::Grammar;
use super::start::Start;
use super::state::GrammarState;
use super::tokens::Tokens;
use crate::Salt;
use crate::batch::Constraint;
use crate::error::Result;
use crate::limits::{MAX_CACHED_GRAMMAR_BYTES, MAX_CACHED_GRAMMARS};
use crate::shared::{Shared, get_or_race};
use crate::text::Vocabulary;

/// The least recently used comes first.
type Cache = LinkedHashMap<(Salt, Grammar), Arc<Compiled>>;

/// A tokenizer's tables for grammars, with a cache of the grammars that were compiled for it.
///
/// Make one for a tokenizer and share it. Nothing is built until a request has a grammar.
pub struct GrammarTables {
    vocabulary: Arc<Vocabulary>,
    special_tokens: Vec<u32>,
    tokens: OnceLock<Arc<Tokens>>,
    cache: Shared<Cache>,
}

impl GrammarTables {
    /// A special token's bytes in the `vocabulary` are its spelling.
    pub fn new(vocabulary: Arc<Vocabulary>, mut special_tokens: Vec<u32>) -> Self {
        special_tokens.sort_unstable();
        Self { vocabulary, special_tokens, tokens: OnceLock::new(), cache: Shared::default() }
    }

    fn tokens(&self) -> &Arc<Tokens> {
        let build = || Tokens::new(self.vocabulary.clone(), self.special_tokens.clone()).into();
        get_or_race(&self.tokens, build)
    }

    pub(crate) fn start(&self, grammar: &Grammar, start: Start) -> Result<Box<dyn Constraint>> {
        let key = (start.salt, grammar.clone());
        let known = self.cache.lock().to_back(&key).cloned();
        let compiled = match known {
            Some(compiled) => compiled,
            None => {
                let compile = || on_deep_stack(|| Compiled::new(grammar, self.tokens()));
                let compiled = Arc::new(start.detach.run(true, compile)?);
                self.keep(key, compiled.clone());
                compiled
            }
        };
        Ok(Box::new(GrammarState::new(compiled, self.tokens().clone(), start)))
    }

    fn keep(&self, key: (Salt, Grammar), compiled: Arc<Compiled>) {
        let mut cache = self.cache.lock();
        cache.insert(key, compiled);
        let mut bytes: usize = cache.values().map(|compiled| compiled.size).sum();
        while cache.len() > MAX_CACHED_GRAMMARS || bytes > MAX_CACHED_GRAMMAR_BYTES {
            bytes -= cache.pop_front().map_or(bytes, |oldest| oldest.1.size);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_is_bounded_and_keeps_salts_apart() {
        let tables = GrammarTables::new(Vocabulary::new(["a", "b"]).unwrap().into(), Vec::new());
        let start = |count: usize, salt| {
            let detach = Default::default();
            let start = Start { vocab_size: 2, end_tokens: &[1], encode: None, salt, detach };
            tables.start(&Grammar::Regex(format!("a{{{count}}}")), start).unwrap();
            tables.cache.lock().len()
        };
        let (none, own) = (Salt::default(), Salt::new(b"own").unwrap());
        assert_eq!([start(1, none), start(1, none), start(1, own)], [1, 1, 2]);
        let most = (2..2 * MAX_CACHED_GRAMMARS).map(|count| start(count, none)).max();
        assert_eq!(most, Some(MAX_CACHED_GRAMMARS));
    }
}
