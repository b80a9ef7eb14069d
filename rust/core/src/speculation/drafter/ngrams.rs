//! Counts of what followed each context of a text, in bounded memory.

use std::sync::Arc;

use foldhash::HashMap;

use super::contexts::{Contexts, Key, ORDERS, Pattern};
use super::successors::{ManySuccessors, Successors, Tally};

/// How many entries fit a hash map of at most `bytes`, which holds 7 in each 8 of 2^n buckets.
pub fn capacity_within<Entry>(bytes: usize) -> usize {
    (1 << (bytes / (size_of::<Entry>() + 1)).max(8).ilog2()) / 8 * 7
}

pub fn map_bytes<K, V>(map: &HashMap<K, V>) -> usize {
    map.capacity().div_ceil(7) * 8 * (size_of::<(K, V)>() + 1)
}

type Counts = HashMap<Key, Successors>;

/// The orders that also get a wide tally.
pub const SHORT_ORDERS: usize = 2;
/// There is room for one wide tally to this many narrow ones.
const NARROW_TO_WIDE: usize = 16;
/// A larger table would take too long to grow under the lock.
const MOST_WIDE: usize = 7 << 15;

/// Counts that are moving to a larger table. The old one can be read meanwhile.
pub struct Enlargement {
    old: Arc<Counts>,
    capacity: usize,
}

impl Enlargement {
    pub fn run(self) -> Counts {
        let mut counts = Counts::with_capacity_and_hasher(self.capacity, Default::default());
        counts.extend(self.old.iter());
        counts
    }
}

/// Two generations of counts. When the newer is full, the older is forgotten.
#[derive(Clone)]
pub struct Ngrams {
    generations: [Arc<Counts>; 2],
    capacity: usize,
    /// For patterns, and once more for the short orders. When one is full it takes no new contexts.
    wide: [HashMap<Key, ManySuccessors>; 2],
    patterns: &'static [Pattern],
}

impl Ngrams {
    /// The two generations, and the copy that the newer makes as it grows, stay within `bytes`.
    pub fn new(bytes: usize, patterns: &'static [Pattern]) -> Self {
        /// A narrow entry and its part of a wide one. Saved drafters were filled by this size, and so
        /// would lose text if it grew.
        type Entry = [u8; 40];
        const {
            let wide = (size_of::<(Key, ManySuccessors)>() + 1).div_ceil(NARROW_TO_WIDE);
            assert!(size_of::<(Key, Successors)>() + wide <= size_of::<Entry>());
        }
        let capacity = capacity_within::<Entry>(bytes / 5 * 2);
        Self { generations: Default::default(), capacity, wide: Default::default(), patterns }
    }

    pub fn bytes(&self) -> usize {
        let wide: usize = self.wide.iter().map(map_bytes).sum();
        wide + self.generations.iter().map(|counts| map_bytes(counts)).sum::<usize>()
    }

    pub fn patterns(&self) -> &'static [Pattern] {
        self.patterns
    }

    pub fn is_full(&self) -> bool {
        self.generations[0].len() + ORDERS.len() > self.capacity
    }

    pub fn age(&mut self) {
        self.generations.swap(0, 1);
        Arc::make_mut(&mut self.generations[0]).clear();
        self.wide.swap(0, 1);
        self.wide[0].clear();
    }

    /// Like `age`, and gives the older generation's memory back.
    pub fn free_older(&mut self) {
        self.generations = [Arc::default(), std::mem::take(&mut self.generations[0])];
        self.wide = [HashMap::default(), std::mem::take(&mut self.wide[0])];
    }

    /// The work to do first, if counting `tokens` more would make a large table grow.
    pub fn enlargement(&self, tokens: usize) -> Option<Enlargement> {
        const LARGE: usize = 1 << 15;
        let newer = &self.generations[0];
        let capacity = (newer.len() + tokens * ORDERS.len()).min(self.capacity);
        (newer.len() > LARGE && capacity > newer.capacity())
            .then(|| Enlargement { old: newer.clone(), capacity })
    }

    /// Nothing may have been counted since the enlargement began.
    pub fn adopt(&mut self, enlarged: Counts) {
        self.generations[0] = enlarged.into();
    }

    /// The caller ages a full table first.
    pub fn count(&mut self, contexts: &Contexts, token: u32) {
        let (counts, suffixes) = (Arc::make_mut(&mut self.generations[0]), contexts.suffixes());
        let (mut after_last, mut is_foreseen) = (None, false);
        for (level, &key) in suffixes.iter().enumerate() {
            let tally = counts.entry(key).or_default();
            if level == 1 && tally.total > 0 {
                after_last = Some(*tally);
            }
            is_foreseen |= tally.count(token) && level == SHORT_ORDERS;
        }
        let (wide, room) = (&mut self.wide[0], (self.capacity / NARROW_TO_WIDE).min(MOST_WIDE));
        let mut count_wide = |key| match wide.get_mut(&key) {
            Some(tally) => tally.count(token),
            None => wide.len() < room && wide.entry(key).or_default().count(token),
        };
        // A short context is asked for what the longer ones miss, and so counts only that.
        for &key in suffixes.iter().take(SHORT_ORDERS).rev() {
            is_foreseen = is_foreseen || count_wide(key);
        }
        for &pattern in self.patterns {
            contexts
                .pattern(pattern, after_last.as_ref().map(|tally| tally as _))
                .map(&mut count_wide);
        }
    }

    /// For each order that has been seen, what followed it: in the newer generation if it is there.
    pub fn find(&self, contexts: &Contexts) -> [Option<&Tally>; ORDERS.len()] {
        let mut found = [None; ORDERS.len()];
        for (slot, key) in found.iter_mut().zip(contexts.suffixes()) {
            let Some(tally) = self.generations.iter().find_map(|counts| counts.get(key)) else {
                break;
            };
            *slot = Some(tally as _);
        }
        found
    }

    /// The wide tally of a pattern or a short order.
    pub fn find_wide(&self, key: Key) -> Option<&Tally> {
        self.wide.iter().find_map(|counts| counts.get(&key)).map(|tally| tally as _)
    }
}
