//! The token map of Lookahead decoding and Ouroboros (Zhao et al. 2024).

use foldhash::HashMap;

use crate::error::{Result, ensure};
use crate::limits::{MAX_DRAFT, MAX_POOL_SIDE, MAX_VOCABULARY, check_ids, check_size};
use crate::speculation::salted::{Saved, Store};
use crate::speculation::tree::{ROOT, Tree};
use crate::storage::{Kind, Reader, Writer};

/// The pools of all salts may take this much, or as much as two full pools if that is more.
const LEAST_ROOM: usize = 1 << 28;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Occupancy {
    pub windows_used: usize,
    pub windows_full: usize,
    pub phrases: usize,
}

/// For each token, a sliding window of the phrases that may follow it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CandidatePool {
    vocab_size: usize,
    window: usize,
    phrase_length: usize,
    /// Phrases end to end, the oldest first. A window is allocated on first use.
    windows: HashMap<u32, Vec<u32>>,
}

fn remove(phrases: &mut Vec<u32>, phrase: &[u32]) {
    let length = phrase.len();
    if let Some(place) =
        phrases.chunks_exact(length).position(|other| other[0] == phrase[0] && other == phrase)
    {
        phrases.drain(place * length..(place + 1) * length);
    }
}

impl CandidatePool {
    pub const DEFAULT_WINDOW: usize = 20;
    pub const DEFAULT_PHRASE_LENGTH: usize = 6;

    pub fn with_default_sizes(vocab_size: usize) -> Result<Self> {
        Self::new(vocab_size, Self::DEFAULT_WINDOW, Self::DEFAULT_PHRASE_LENGTH)
    }

    pub fn new(vocab_size: usize, window: usize, phrase_length: usize) -> Result<Self> {
        check_size("vocab_size", vocab_size, MAX_VOCABULARY)?;
        check_size("window", window, MAX_POOL_SIDE)?;
        check_size("phrase_length", phrase_length, MAX_POOL_SIDE)?;
        Ok(Self { vocab_size, window, phrase_length, windows: HashMap::default() })
    }

    pub fn vocab_size(&self) -> usize {
        self.vocab_size
    }

    pub fn window(&self) -> usize {
        self.window
    }

    pub fn phrase_length(&self) -> usize {
        self.phrase_length
    }

    pub fn occupancy(&self) -> Occupancy {
        let sizes = || self.windows.values().map(|phrases| phrases.len() / self.phrase_length);
        Occupancy {
            windows_used: self.windows.len(),
            windows_full: sizes().filter(|&size| size == self.window).count(),
            phrases: sizes().sum(),
        }
    }

    /// Makes `phrase` the newest under `key`. A full window drops its oldest.
    pub fn insert(&mut self, key: u32, phrase: &[u32]) -> Result<()> {
        self.replace(key, &[], phrase)
    }

    /// Inserts `phrase`, and drops `old` if it is there.
    pub(crate) fn replace(&mut self, key: u32, old: &[u32], phrase: &[u32]) -> Result<()> {
        check_ids("key", &[key], self.vocab_size)?;
        check_ids("phrase", phrase, self.vocab_size)?;
        ensure!(
            phrase.len() == self.phrase_length,
            "phrase must have {} tokens, got {}",
            self.phrase_length,
            phrase.len()
        );
        if let Some(phrases) = self.windows.get_mut(&key).filter(|_| old.len() == phrase.len()) {
            remove(phrases, old);
        }
        self.put(key, phrase);
        Ok(())
    }

    fn put(&mut self, key: u32, phrase: &[u32]) {
        let phrases = self.windows.entry(key).or_default();
        remove(phrases, phrase);
        if phrases.len() == self.window * phrase.len() {
            phrases.drain(..phrase.len());
        }
        phrases.extend(phrase);
    }

    /// The phrases under `key`, the newest first.
    pub fn candidates(&self, key: u32) -> Result<impl Iterator<Item = &[u32]>> {
        check_ids("key", &[key], self.vocab_size)?;
        Ok(self.phrases(key))
    }

    pub(crate) fn phrases(&self, key: u32) -> impl Iterator<Item = &[u32]> + Clone {
        self.windows.get(&key).map_or(&[][..], Vec::as_slice).rchunks_exact(self.phrase_length)
    }

    /// Inserts every token of a text with the phrase that follows it.
    pub fn observe(&mut self, tokens: &[u32]) -> Result<()> {
        check_ids("tokens", tokens, self.vocab_size)?;
        for span in tokens.windows(self.phrase_length + 1) {
            self.put(span[0], &span[1..]);
        }
        Ok(())
    }

    /// Saves the stretches of a rejected draft with which the target agreed.
    ///
    /// `draft` starts at the rejected token, and `target[k]` is the target's best after `draft[k]`.
    pub fn harvest(&mut self, draft: &[u32], target: &[u32]) -> Result<()> {
        check_ids("draft_tokens", draft, self.vocab_size)?;
        check_ids("target_tokens", target, self.vocab_size)?;
        ensure!(
            draft.len() == target.len(),
            "target_tokens must have one entry for each of the {} draft tokens, got {}",
            draft.len(),
            target.len()
        );
        for (drafted, phrase) in
            draft.windows(self.phrase_length).zip(target.windows(self.phrase_length))
        {
            if drafted[1..] == phrase[..phrase.len() - 1] {
                self.put(drafted[0], phrase);
            }
        }
        Ok(())
    }

    /// A draft of at most `max_nodes` that continues `history`, from the pool alone.
    ///
    /// Its trunk takes two thirds of the nodes, or all if `tree` is false, and is made of phrases
    /// that overlap the text as far as possible. Other phrases under the last token branch off.
    pub fn propose(&self, history: &[u32], max_nodes: usize, tree: bool) -> Result<Tree> {
        ensure!(max_nodes <= MAX_DRAFT, "max_nodes must be at most {MAX_DRAFT}, got {max_nodes}");
        let mut text = history[history.len().saturating_sub(self.phrase_length)..].to_vec();
        check_ids("history", &text, self.vocab_size)?;
        let known = text.len();
        let trunk_nodes = if tree { max_nodes - max_nodes / 3 } else { max_nodes };
        while text.len() - known < trunk_nodes
            && let Some((token, _)) = self.continuation(&text)
        {
            text.push(token);
        }
        let mut draft = Tree::default();
        draft.graft(ROOT, &text[known..], max_nodes);
        for phrase in
            history.last().filter(|_| tree).into_iter().flat_map(|&last| self.phrases(last))
        {
            draft.graft(ROOT, &phrase[..phrase.len().min(3)], max_nodes);
        }
        Ok(draft)
    }

    /// The next token of the newest phrase that, with its key, overlaps the end of `text` the most,
    /// and the length of that overlap.
    pub(crate) fn continuation(&self, text: &[u32]) -> Option<(u32, usize)> {
        (1..=self.phrase_length.min(text.len())).rev().find_map(|overlap| {
            let (&key, rest) = text[text.len() - overlap..].split_first()?;
            self.phrases(key)
                .find(|phrase| phrase.starts_with(rest))
                .map(|phrase| (phrase[rest.len()], overlap))
        })
    }

    /// The most that a key and its window take.
    fn window_bytes(&self) -> usize {
        self.window * self.phrase_length * size_of::<u32>() + 2 * size_of::<(u32, Vec<u32>)>()
    }
}

impl Store for CandidatePool {
    fn empty(&self) -> Self {
        Self { windows: HashMap::default(), ..*self }
    }

    fn bytes(&self) -> usize {
        self.windows.len() * self.window_bytes()
    }

    fn max_bytes(&self) -> usize {
        (2 * self.vocab_size).saturating_mul(self.window_bytes()).max(LEAST_ROOM)
    }
}

impl Saved for CandidatePool {
    const KIND: Kind = Kind { name: "candidate pool", tag: *b"tdrawPOL", version: 2 };
    const SALTED_VERSION: u32 = 2;

    fn describe(&self) -> String {
        let Self { vocab_size, window, phrase_length, .. } = self;
        format!(
            "a pool of vocab_size {vocab_size}, window {window} and phrase_length {phrase_length}"
        )
    }

    fn snapshot(&self) -> Self {
        self.clone()
    }

    fn write(&self, writer: &mut Writer) {
        let mut windows: Vec<_> = self.windows.iter().collect();
        windows.sort_unstable_by_key(|(key, _)| **key);
        for size in [self.vocab_size, self.window, self.phrase_length, windows.len()] {
            writer.size(size);
        }
        for (&key, phrases) in windows {
            writer.u32(key);
            writer.list(phrases);
        }
    }

    fn read(reader: &mut Reader) -> Result<Self> {
        let mut pool = Self::new(reader.size()?, reader.size()?, reader.size()?)?;
        for _ in 0..reader.count()? {
            let (key, phrases) = (reader.u32()?, reader.list()?);
            for phrase in phrases.chunks(pool.phrase_length) {
                pool.insert(key, phrase)?;
            }
            ensure!(
                pool.windows.get(&key) == Some(&phrases),
                "the window of token {key} is not well formed"
            );
        }
        Ok(pool)
    }
}
