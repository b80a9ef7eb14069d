//! Counts of what followed each context of a text, in bounded memory.

use std::sync::Arc;

use foldhash::HashMap;

use super::successors::Successors;

/// The lengths of context that are counted.
pub const ORDERS: [usize; 8] = [0, 1, 2, 3, 4, 6, 10, 20];
pub const LONGEST: usize = ORDERS[ORDERS.len() - 1];

/// A hash of each context that ends a text, the shortest first. A collision only spoils a guess.
#[derive(Clone, Copy)]
pub struct Contexts {
    keys: [u64; ORDERS.len()],
    known: usize,
}

impl Contexts {
    pub fn of(text: &[u32]) -> Self {
        let mut contexts = Self { keys: [0; ORDERS.len()], known: 1 };
        let mut hash = 0x2545_f491_4f6c_dd1d_u64;
        for (&token, length) in text.iter().rev().zip(1..=LONGEST) {
            hash = (hash.rotate_left(29) ^ u64::from(token)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            if length == ORDERS[contexts.known] {
                contexts.keys[contexts.known] = hash;
                contexts.known += 1;
            }
        }
        contexts
    }

    fn keys(&self) -> &[u64] {
        &self.keys[..self.known]
    }
}

/// How many entries fit a hash map of at most `bytes`, which holds 7 in each 8 of 2^n buckets.
pub fn capacity_within<Entry>(bytes: usize) -> usize {
    (1 << (bytes / (size_of::<Entry>() + 1)).max(8).ilog2()) / 8 * 7
}

pub fn map_bytes<K, V>(map: &HashMap<K, V>) -> usize {
    map.capacity().div_ceil(7) * 8 * (size_of::<(K, V)>() + 1)
}

type Counts = HashMap<u64, Successors>;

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
}

impl Ngrams {
    /// The two generations, and the copy that the newer makes as it grows, stay within `bytes`.
    pub fn new(bytes: usize) -> Self {
        Self {
            generations: Default::default(),
            capacity: capacity_within::<(u64, Successors)>(bytes / 5 * 2),
        }
    }

    pub fn bytes(&self) -> usize {
        self.generations.iter().map(|counts| map_bytes(counts)).sum()
    }

    pub fn is_full(&self) -> bool {
        self.generations[0].len() + ORDERS.len() > self.capacity
    }

    pub fn age(&mut self) {
        self.generations.swap(0, 1);
        Arc::make_mut(&mut self.generations[0]).clear();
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
        let counts = Arc::make_mut(&mut self.generations[0]);
        for &key in contexts.keys() {
            counts.entry(key).or_default().count(token);
        }
    }

    /// For each order that has been seen, what followed it: in the newer generation if it is there.
    pub fn find<'a>(&'a self, contexts: &'a Contexts) -> impl Iterator<Item = &'a Successors> {
        contexts
            .keys()
            .iter()
            .map_while(|key| self.generations.iter().find_map(|counts| counts.get(key)))
    }
}
