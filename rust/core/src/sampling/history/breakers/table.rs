//! The token sequences that end a DRY match, with the tails that many share stored once.

use foldhash::HashMap;
use indexmap::IndexSet;

use crate::error::{Result, ensure};
use crate::sampling::fields::Breaker;
use crate::storage::{Reader, Writer};

/// What follows the first token of a sequence. It is never empty.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Tail {
    pub tokens: Box<[u32]>,
    /// The number of the text breaker that it completes.
    pub breaker: u32,
}

impl Tail {
    const OF_NO_TEXT: u32 = u32::MAX;
}

/// What a token starts. Thousands of tokens may have the same.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Head {
    /// Whether the token is a breaker on its own.
    pub is_whole: bool,
    /// The groups of tails that may follow it.
    pub groups: Vec<u32>,
    /// Text breakers that lie within the token. Their tails do not count after it.
    pub contained: Vec<u32>,
}

/// Every token sequence that ends a DRY match. [`BreakerTables`](super::BreakerTables) builds and caches
/// these.
#[derive(Debug, Default)]
pub struct Breakers {
    /// Each token that starts a sequence, with its place in `heads`.
    starts: HashMap<u32, u32>,
    heads: IndexSet<Head, foldhash::fast::RandomState>,
    /// Each is sorted.
    pub(super) groups: Vec<Vec<Tail>>,
    /// No sequence is longer.
    pub(super) longest: usize,
}

impl Breakers {
    pub(crate) fn without_vocabulary(breakers: &[Breaker]) -> Result<Self> {
        ensure!(
            breakers.iter().all(|breaker| breaker.tokens().is_some()),
            "DRY with text breakers needs a vocabulary: give a Batch or a model a tokenizer, give a \
             Sampler vocabulary=Vocabulary.from_tokenizer(tokenizer), or give dry_breakers as lists of ids, or as [] for none"
        );
        Ok(Self::default().with_sequences(breakers.iter().filter_map(Breaker::tokens)))
    }

    pub(super) fn with_sequences<'a>(mut self, sequences: impl Iterator<Item = &'a [u32]>) -> Self {
        let mut split: Vec<_> = sequences.filter_map(<[u32]>::split_first).collect();
        split.sort_unstable();
        for alike in split.chunk_by(|a, b| a.0 == b.0) {
            let token = *alike[0].0;
            let mut head = self.head(token).cloned().unwrap_or_default();
            head.is_whole |= alike[0].1.is_empty();
            let tails = alike.iter().filter(|(_, tail)| !tail.is_empty());
            let tails: Vec<_> = tails
                .map(|&(_, tail)| Tail { tokens: tail.into(), breaker: Tail::OF_NO_TEXT })
                .collect();
            if !tails.is_empty() {
                head.groups.push(self.add_group(tails));
            }
            self.set_head(token, &head);
        }
        self
    }

    /// Returns the group's number. They count from 0.
    pub(super) fn add_group(&mut self, mut tails: Vec<Tail>) -> u32 {
        tails.sort_unstable();
        self.longest =
            tails.iter().map(|tail| 1 + tail.tokens.len()).fold(self.longest, usize::max);
        self.groups.push(tails);
        self.groups.len() as u32 - 1
    }

    pub(super) fn set_head(&mut self, token: u32, head: &Head) {
        let known = self.heads.get_index_of(head);
        let place = known.unwrap_or_else(|| self.heads.insert_full(head.clone()).0);
        self.starts.insert(token, place as u32);
        self.longest = self.longest.max(1);
    }

    pub(super) fn head(&self, token: u32) -> Option<&Head> {
        self.starts.get(&token).map(|&place| &self.heads[place as usize])
    }

    /// Whether `token` is a breaker on its own.
    #[doc(hidden)]
    pub fn is_whole(&self, token: u32) -> bool {
        self.head(token).is_some_and(|head| head.is_whole)
    }

    /// The memory that it takes, less the allocator's own.
    #[doc(hidden)]
    pub fn bytes(&self) -> usize {
        let heads = self.heads.iter().map(|head| head.groups.len() + head.contained.len());
        let tails = || self.groups.iter().flatten();
        let numbers: usize = heads.chain(tails().map(|tail| tail.tokens.len())).sum();
        numbers * size_of::<u32>()
            + self.starts.capacity() * (size_of::<(u32, u32)>() + 2)
            + self.heads.capacity() * size_of::<(Head, u64, usize)>()
            + self.groups.capacity() * size_of::<Vec<Tail>>()
            + tails().count() * size_of::<Tail>()
    }

    pub(crate) fn write(&self, writer: &mut Writer) {
        writer.size(self.groups.len());
        for tails in &self.groups {
            writer.size(tails.len());
            for tail in tails {
                writer.u32(tail.breaker);
                writer.list(&tail.tokens);
            }
        }
        let mut starts: Vec<_> = self.starts.iter().map(|(&token, &head)| (head, token)).collect();
        starts.sort_unstable();
        let by_head = || starts.chunk_by(|a, b| a.0 == b.0);
        writer.size(by_head().count());
        for alike in by_head() {
            let head = &self.heads[alike[0].0 as usize];
            writer.u32(head.is_whole.into());
            writer.list(&head.groups);
            writer.list(&head.contained);
            writer.list(&alike.iter().map(|start| start.1).collect::<Vec<_>>());
        }
    }

    pub(crate) fn read(reader: &mut Reader) -> Result<Self> {
        let mut table = Self::default();
        if reader.version() == 1 {
            let sequences =
                (0..reader.count()?).map(|_| reader.list()).collect::<Result<Vec<_>>>()?;
            return Ok(table.with_sequences(sequences.iter().map(Vec::as_slice)));
        }
        for _ in 0..reader.count()? {
            let tails = (0..reader.count()?)
                .map(|_| Ok(Tail { breaker: reader.u32()?, tokens: reader.list()?.into() }))
                .collect::<Result<Vec<_>>>()?;
            ensure!(
                tails.iter().all(|tail| !tail.tokens.is_empty()),
                "a breaker has an empty tail"
            );
            table.add_group(tails);
        }
        for _ in 0..reader.count()? {
            let head = Head {
                is_whole: reader.u32()? != 0,
                groups: reader.list()?,
                contained: reader.list()?,
            };
            ensure!(
                head.groups.iter().all(|&group| (group as usize) < table.groups.len()),
                "a breaker names tails that it lacks"
            );
            let place = table.heads.insert_full(head).0 as u32;
            table.starts.extend(reader.list()?.into_iter().map(|token| (token, place)));
            table.longest = table.longest.max(1);
        }
        Ok(table)
    }
}
