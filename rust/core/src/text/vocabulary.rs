use std::sync::OnceLock;

use crate::Result;
use crate::limits::{MAX_VOCABULARY, check_size};

/// The bytes of every token.
#[derive(Debug)]
pub struct Vocabulary {
    bytes: Vec<u8>,
    ends: Vec<usize>,
    /// The ids, by their bytes.
    sorted: OnceLock<Vec<u32>>,
    checksum: OnceLock<u32>,
}

impl Vocabulary {
    /// Takes each token's bytes, in the order of ids. Fails for no tokens, or more than [`MAX_VOCABULARY`].
    pub fn new<T: AsRef<[u8]>>(tokens: impl IntoIterator<Item = T>) -> Result<Self> {
        let (mut bytes, mut ends) = (Vec::new(), Vec::new());
        for token in tokens {
            bytes.extend(token.as_ref());
            ends.push(bytes.len());
            check_size("the size of a vocabulary", ends.len(), MAX_VOCABULARY)?;
        }
        check_size("the size of a vocabulary", ends.len(), MAX_VOCABULARY)?;
        Ok(Self { bytes, ends, sorted: OnceLock::new(), checksum: OnceLock::new() })
    }

    /// The number of tokens.
    pub fn size(&self) -> usize {
        self.ends.len()
    }

    /// What a token adds to a text, which may be part of a character. `None` for an id past the end.
    pub fn token_bytes(&self, token: u32) -> Option<&[u8]> {
        let end = *self.ends.get(token as usize)?;
        Some(&self.bytes[token.checked_sub(1).map_or(0, |before| self.ends[before as usize])..end])
    }

    /// The first id that both have and spell differently. An empty token is padding, and fits any.
    pub fn first_difference(&self, other: &Self) -> Option<u32> {
        let differ =
            |ours: &[u8], theirs: &[u8]| ours != theirs && !ours.is_empty() && !theirs.is_empty();
        self.tokens()
            .zip(other.tokens())
            .find(|(ours, theirs)| differ(ours.1, theirs.1))
            .map(|(ours, _)| ours.0)
    }

    /// An id past the table is padding, and has no bytes.
    pub(crate) fn piece(&self, token: u32) -> &[u8] {
        self.token_bytes(token).unwrap_or_default()
    }

    /// A CRC-32 of each token that has bytes: its id and its length, as 32 bits each, and then its bytes.
    pub(crate) fn checksum(&self) -> u32 {
        *self.checksum.get_or_init(|| {
            let mut all = Vec::new();
            for (token, bytes) in self.tokens().filter(|entry| !entry.1.is_empty()) {
                all.extend([token, bytes.len() as u32].map(u32::to_le_bytes).as_flattened());
                all.extend(bytes);
            }
            crc32fast::hash(&all)
        })
    }

    pub(crate) fn sorted(&self) -> &[u32] {
        self.sorted.get_or_init(|| {
            let mut tokens: Vec<_> = (0..self.size() as u32).collect();
            tokens.sort_by_key(|&token| self.piece(token));
            tokens
        })
    }

    pub(crate) fn starting_with(&self, start: &[u8]) -> &[u32] {
        let sorted = self.sorted();
        let rest = &sorted[sorted.partition_point(|&token| self.piece(token) < start)..];
        &rest[..rest.partition_point(|&token| self.piece(token).starts_with(start))]
    }

    /// The tokens that have just these bytes, by id. A byte token comes before a piece that equals it.
    pub(crate) fn spelling(&self, bytes: &[u8]) -> &[u32] {
        let longer = self.starting_with(bytes);
        &longer[..longer.partition_point(|&token| self.piece(token).len() == bytes.len())]
    }

    /// The tokens whose bytes hold `text`, which must not be empty.
    pub(crate) fn containing(&self, text: &[u8]) -> Vec<u32> {
        let (finder, mut from, mut tokens) = (memchr::memmem::Finder::new(text), 0, Vec::new());
        while let Some(start) = finder.find(&self.bytes[from..]).map(|place| from + place) {
            let token = self.ends.partition_point(|&end| end <= start);
            tokens.extend((start + text.len() <= self.ends[token]).then_some(token as u32));
            from = self.ends[token];
        }
        tokens
    }

    /// Spells a text by taking the longest token each time, if that leads to its end.
    pub(crate) fn longest_tokens(&self, mut rest: &[u8]) -> Option<Vec<u32>> {
        let mut tokens = Vec::new();
        while !rest.is_empty() {
            let starts = (1..=rest.len()).map(|len| &rest[..len]);
            let starts = starts.take_while(|start| !self.starting_with(start).is_empty());
            let &token = starts.filter_map(|start| self.spelling(start).last()).last()?;
            tokens.push(token);
            rest = &rest[self.piece(token).len()..];
        }
        Some(tokens)
    }

    /// Every id with its bytes, ascending.
    pub fn tokens(&self) -> impl Iterator<Item = (u32, &[u8])> {
        (0..).map_while(|token| Some((token, self.token_bytes(token)?)))
    }
}
