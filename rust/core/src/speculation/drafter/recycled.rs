//! The target's own likeliest tokens, kept from rows that it has already computed.

use foldhash::HashMap;

use super::ngrams::{capacity_within, map_bytes};
use super::successors::Successors;
use crate::AnyRow;
use crate::error::{Result, ensure};
use crate::sampling::top_tokens;
use crate::storage::{Reader, Writer};

/// Rows are filed under their last 1, 2 and 3 tokens.
pub const DEPTH: usize = 3;
const UNUSED: u32 = u32::MAX;

/// A context, the last token first.
type Key = [u32; DEPTH];

fn keys(text: &[u32]) -> impl Iterator<Item = Key> {
    text.iter().rev().take(DEPTH).enumerate().scan([UNUSED; DEPTH], |key, (place, &token)| {
        key[place] = token;
        Some(*key)
    })
}

/// A row's likeliest tokens, each with its share of the mass.
pub struct Shares(Vec<(u32, f32)>);

impl Shares {
    pub fn of(row: AnyRow, vocab_size: usize) -> Result<Self> {
        // Twice as many as are kept stand in for the whole row's mass.
        let top = top_tokens(row, vocab_size, 2 * Successors::SLOTS)?;
        let total: f64 = top.iter().map(|entry| entry.1.exp()).sum();
        let share = |&(token, gap): &(u32, f64)| (token, (gap.exp() / total) as f32);
        Ok(Self(top.iter().take(Successors::SLOTS).map(share).collect()))
    }
}

/// Two generations, of which the older is forgotten when the newer is full.
#[derive(Clone)]
pub struct Recycled {
    generations: [HashMap<Key, Successors>; 2],
    capacity: usize,
}

impl Recycled {
    pub fn new(bytes: usize) -> Self {
        Self {
            generations: Default::default(),
            capacity: capacity_within::<(Key, Successors)>(bytes / 5 * 2),
        }
    }

    pub fn bytes(&self) -> usize {
        self.generations.iter().map(map_bytes).sum()
    }

    pub fn free_older(&mut self) {
        self.generations = [HashMap::default(), std::mem::take(&mut self.generations[0])];
    }

    fn get(&self, key: &Key) -> Option<&Successors> {
        self.generations.iter().find_map(|rows| rows.get(key))
    }

    fn put(&mut self, key: Key, row: Successors) {
        if self.generations[0].len() == self.capacity {
            self.generations.swap(0, 1);
            self.generations[0].clear();
        }
        self.generations[0].insert(key, row);
    }

    /// What is known after the last 1, 2 and 3 tokens of `text`, each in the first table that has it.
    pub fn find<'a>(tables: [&'a Self; 3], text: &[u32]) -> impl Iterator<Item = &'a Successors> {
        keys(text).map_while(move |key| tables.iter().find_map(|table| table.get(&key)))
    }

    /// Blends the target's `shares` after `text` into what was known, by `weight`. The result also goes
    /// to `siblings`, where there are any.
    pub fn record(
        &mut self,
        mut siblings: Option<&mut Self>,
        shared: &Self,
        text: &[u32],
        Shares(shares): &Shares,
        weight: f32,
    ) {
        for key in keys(text) {
            let tables = [siblings.as_deref(), Some(self), Some(shared)];
            let old = tables.into_iter().find_map(|table| table?.get(&key));
            let weight = if old.is_some() { weight } else { 1.0 };
            let mut blend: Vec<_> =
                shares.iter().map(|&(token, share)| (token, share * weight)).collect();
            for (token, share) in old.into_iter().flat_map(Successors::iter) {
                let share = share as f32 / Successors::FULL as f32 * (1.0 - weight);
                match blend.iter_mut().find(|entry| entry.0 == token) {
                    Some(entry) => entry.1 += share,
                    None => blend.push((token, share)),
                }
            }
            blend.sort_by(|a, b| b.1.total_cmp(&a.1));
            let row = Successors::from_shares(blend.into_iter());
            siblings.iter_mut().for_each(|siblings| siblings.put(key, row));
            self.put(key, row);
        }
    }

    /// The entries of one generation, in an order that does not depend on the map's hasher.
    fn sorted(&self, generation: usize) -> Vec<(&Key, &Successors)> {
        let mut entries: Vec<_> = self.generations[generation].iter().collect();
        entries.sort_unstable_by_key(|entry| entry.0);
        entries
    }

    pub fn len(&self) -> usize {
        self.generations.iter().map(HashMap::len).sum()
    }

    pub fn oldest_first(&self) -> Vec<(&Key, &Successors)> {
        [self.sorted(1), self.sorted(0)].concat()
    }

    pub fn absorb(&mut self, rows: &[(&Key, &Successors)]) {
        rows.iter().for_each(|&(&key, &row)| self.put(key, row));
    }

    pub fn write(&self, writer: &mut Writer) {
        for generation in 0..2 {
            let words = |(key, row): (&Key, &Successors)| {
                key.iter().chain(&row.slots).copied().collect::<Vec<_>>()
            };
            writer.list(&self.sorted(generation).into_iter().flat_map(words).collect::<Vec<_>>());
        }
    }

    pub fn read(&mut self, reader: &mut Reader, vocab_size: usize) -> Result<()> {
        for rows in &mut self.generations {
            let words = reader.list()?;
            let (entries, rest) = words.as_chunks::<{ DEPTH + Successors::SLOTS }>();
            ensure!(
                rest.is_empty() && entries.len() <= self.capacity,
                "its recycled rows do not fit its size"
            );
            for entry in entries {
                let slots: [u32; Successors::SLOTS] =
                    std::array::from_fn(|place| entry[DEPTH + place]);
                let fits = |&slot: &u32| {
                    slot == 0
                        || (((slot >> 8) as usize) < vocab_size && slot & Successors::FULL > 0)
                };
                ensure!(
                    slots.iter().all(fits),
                    "a recycled row holds a token outside the vocabulary"
                );
                rows.insert(
                    std::array::from_fn(|place| entry[place]),
                    Successors { slots, total: Successors::FULL },
                );
            }
        }
        Ok(())
    }
}
