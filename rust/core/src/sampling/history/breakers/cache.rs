//! The tables that a vocabulary has built, in bounded memory.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::spelling::Encode;
use super::table::Breakers;
use crate::Result;
use crate::sampling::fields::Breaker;
use crate::text::Vocabulary;

#[derive(Debug)]
struct Entry {
    breakers: Vec<Breaker>,
    table: Arc<Breakers>,
    bytes: usize,
}

/// Builds DRY's [`Breakers`] for one vocabulary, and caches the latest. Make one for a model and share it.
#[derive(Debug)]
pub struct BreakerTables {
    vocabulary: Arc<Vocabulary>,
    entries: Mutex<VecDeque<Entry>>,
}

impl BreakerTables {
    /// Requests choose their own breakers, so the cache needs bounds.
    const TABLES_KEPT: usize = 32;
    #[doc(hidden)]
    pub const BYTES_KEPT: usize = 1 << 24;

    /// An empty cache for this vocabulary.
    pub fn new(vocabulary: Arc<Vocabulary>) -> Self {
        Self { vocabulary, entries: Mutex::default() }
    }

    /// The vocabulary that the tables are built from.
    pub fn vocabulary(&self) -> &Arc<Vocabulary> {
        &self.vocabulary
    }

    fn entries(&self) -> MutexGuard<'_, VecDeque<Entry>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The table for `breakers`. Without `encode`, texts are split into their longest tokens.
    pub fn get(&self, breakers: &[Breaker], encode: Option<Encode>) -> Result<Arc<Breakers>> {
        self.get_or_build(breakers, |vocabulary| Breakers::new(vocabulary, breakers, encode))
    }

    /// The same, for a host that has its own way to run long work. No lock is held during `build`.
    #[doc(hidden)]
    pub fn get_or_build(
        &self,
        breakers: &[Breaker],
        build: impl FnOnce(&Vocabulary) -> Result<Breakers>,
    ) -> Result<Arc<Breakers>> {
        if let Some(entry) = self.entries().iter().find(|entry| entry.breakers == breakers) {
            return Ok(entry.table.clone());
        }
        let table = Arc::new(build(&self.vocabulary)?);
        let contents = breakers.iter().map(|breaker| match breaker {
            Breaker::Text(text) => text.len(),
            Breaker::Tokens(tokens) => size_of_val(&tokens[..]),
        });
        let bytes = table.bytes() + size_of_val(breakers) + contents.sum::<usize>();
        if bytes <= Self::BYTES_KEPT {
            let mut entries = self.entries();
            entries.push_front(Entry { breakers: breakers.into(), table: table.clone(), bytes });
            entries.truncate(Self::TABLES_KEPT);
            while entries.iter().map(|entry| entry.bytes).sum::<usize>() > Self::BYTES_KEPT {
                entries.pop_back();
            }
        }
        Ok(table)
    }
}
