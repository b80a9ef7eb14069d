//! The contexts that one output has had. Only a new one gets the key's noise, since the same noise twice
//! would make the text repeat itself.

use foldhash::fast::RandomState;
use indexmap::IndexMap;

use super::key::Watermark;

#[derive(Clone)]
pub struct Contexts {
    pub watermark: Watermark,
    /// Each context's seed, with the length of the output when it first ended there. Those lengths rise.
    first_seen: IndexMap<u64, u32, RandomState>,
    len: usize,
}

impl Contexts {
    pub fn new(watermark: Watermark) -> Self {
        Self { watermark, first_seen: IndexMap::default(), len: 0 }
    }

    /// Takes in the tokens of `output` that are new. A context never reaches into the prompt, which a
    /// detector does not have.
    pub fn extend(&mut self, output: &[u32]) {
        let context = self.watermark.context;
        for end in (self.len + 1).max(context)..=output.len() {
            let seed = self.watermark.seed_after(&output[end - context..end]);
            self.first_seen.entry(seed).or_insert(end as u32);
        }
        self.len = output.len();
    }

    pub fn truncate(&mut self, len: usize) {
        self.first_seen.truncate(self.first_seen.partition_point(|_, &end| end as usize <= len));
        self.len = len;
    }

    /// The seed of the next token's noise, if the output ends in a new context.
    pub fn next_seed(&self) -> Option<u64> {
        self.first_seen.last().filter(|last| *last.1 as usize == self.len).map(|last| *last.0)
    }

    /// Each new context's seed, with the place in the output of the token that follows it.
    pub(super) fn iter(&self) -> impl Iterator<Item = (u64, usize)> {
        self.first_seen.iter().map(|(&seed, &end)| (seed, end as usize))
    }
}
