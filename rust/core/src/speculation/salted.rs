//! One store of drafts for each cache salt, under one bound on their memory.
//!
//! A salt's store starts empty when the salt is first seen. Past the bound, the least recently used
//! salts are forgotten whole. The unsalted store is always there, and gives way only while it takes more
//! than half of the room.

use std::path::Path;

use hashlink::LinkedHashMap;

use crate::Salt;
use crate::error::{Result, ensure};
use crate::shared::Shared;
use crate::storage::{Kind, Reader, Writer};

/// What the map takes for a salt, beside its store.
const ENTRY_BYTES: usize = 256;

#[doc(hidden)]
pub trait Store: Sized {
    /// An empty store of the same sizes.
    fn empty(&self) -> Self;

    fn bytes(&self) -> usize;

    /// The bound on the stores of all salts together.
    fn max_bytes(&self) -> usize;

    /// Frees some of its memory, and returns whether there was any to free.
    fn forget_oldest(&mut self) -> bool {
        false
    }
}

/// A store of a few learnt numbers, with nothing on the heap.
#[doc(hidden)]
pub trait Statistics: Default {}

impl<T: Statistics> Store for T {
    fn empty(&self) -> Self {
        Self::default()
    }

    fn bytes(&self) -> usize {
        size_of::<Self>()
    }

    /// Room for some thousands of salts.
    fn max_bytes(&self) -> usize {
        4 << 20
    }
}

#[doc(hidden)]
pub trait Saved: Store {
    const KIND: Kind;
    /// The first version of the format that has salts.
    const SALTED_VERSION: u32;

    /// The sizes in which two stores must agree to take each other's place, in words.
    fn describe(&self) -> String;

    /// A copy of all that a file holds, which is quick to make, and good only for `write`.
    fn snapshot(&self) -> Self;

    /// Changes places with a store that is in use.
    fn take_over_from(&mut self, used: &mut Self) {
        std::mem::swap(self, used);
    }

    fn write(&self, writer: &mut Writer);

    fn read(reader: &mut Reader) -> Result<Self>;
}

struct BySalt<T> {
    /// Each with its size when last counted. The least recently used comes first.
    stores: LinkedHashMap<Salt, (Shared<T>, usize)>,
    bytes: usize,
}

/// One store, such as a [`Drafter`](super::Drafter), for each cache salt. The stores share one bound on their
/// memory, past which the least recently used salts are forgotten. A clone shares the stores.
pub struct Salted<T> {
    #[doc(hidden)]
    pub unsalted: Shared<T>,
    salted: Shared<BySalt<T>>,
}

impl<T> Clone for Salted<T> {
    fn clone(&self) -> Self {
        Self { unsalted: self.unsalted.clone(), salted: self.salted.clone() }
    }
}

impl<T: Store + Default> Default for Salted<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T: Store> Salted<T> {
    /// Takes the store for requests with no salt. Each salt gets an empty one of the same sizes when it is
    /// first seen.
    pub fn new(unsalted: T) -> Self {
        let salted = BySalt { stores: LinkedHashMap::new(), bytes: 0 };
        Self { unsalted: Shared::new(unsalted), salted: Shared::new(salted) }
    }

    /// The salt's store. Call `enforce_bound` after adding to it.
    #[doc(hidden)]
    pub fn of(&self, salt: Salt) -> Shared<T> {
        if salt.is_none() {
            return self.unsalted.clone();
        }
        if let Some((store, _)) = self.salted.lock().stores.to_back(&salt) {
            return store.clone();
        }
        let empty = self.unsalted.lock().empty();
        self.insert(salt, empty)
    }

    fn insert(&self, salt: Salt, store: T) -> Shared<T> {
        let entry = (Shared::new(store), 0);
        let store = self.salted.lock().stores.entry(salt).or_insert(entry).0.clone();
        self.enforce_bound(salt);
        store
    }

    /// Counts the salt's store again, and forgets whatever is then past the bound.
    #[doc(hidden)]
    pub fn enforce_bound(&self, salt: Salt) {
        let BySalt { stores, bytes } = &mut *self.salted.lock();
        if stores.is_empty() {
            return;
        }
        if let Some((store, size)) = stores.get_mut(&salt) {
            *bytes -= std::mem::replace(size, store.lock().bytes() + ENTRY_BYTES);
            *bytes += *size;
        }
        let mut unsalted = self.unsalted.lock();
        while *bytes + unsalted.bytes() > unsalted.max_bytes() {
            if unsalted.bytes() > unsalted.max_bytes() / 2 && unsalted.forget_oldest() {
                continue;
            }
            let Some((_, (_, size))) = stores.pop_front() else { break };
            *bytes -= size;
        }
    }

    /// The sum of `count` over the stores of all salts.
    #[doc(hidden)]
    pub fn total(&self, count: impl Fn(&T) -> usize) -> usize {
        let salted = self.salted.lock();
        let stores = salted.stores.values().map(|(store, _)| store).chain([&self.unsalted]);
        stores.map(|store| count(&store.lock())).sum()
    }
}

/// What a file holds. No other thread has this copy, so it can be written at leisure.
pub struct Snapshot<T> {
    unsalted: T,
    salted: Vec<(Salt, T)>,
}

impl<T: Saved> Salted<T> {
    #[doc(hidden)]
    pub fn snapshot(&self) -> Snapshot<T> {
        let copy = |(&salt, (store, _)): (&Salt, &(Shared<T>, _))| (salt, store.lock().snapshot());
        let salted = self.salted.lock().stores.iter().map(copy).collect();
        Snapshot { unsalted: self.unsalted.lock().snapshot(), salted }
    }

    /// Changes places with stores that are in use.
    pub(crate) fn take_over_from(&self, used: &Self) {
        std::mem::swap(&mut *self.salted.lock(), &mut used.salted.lock());
        self.unsalted.lock().take_over_from(&mut used.unsalted.lock());
    }
}

#[doc(hidden)]
impl<T: Saved> From<Snapshot<T>> for Salted<T> {
    fn from(Snapshot { unsalted, salted }: Snapshot<T>) -> Self {
        let stores = Self::new(unsalted);
        salted.into_iter().for_each(|(salt, store)| drop(stores.insert(salt, store)));
        stores
    }
}

impl<T: Saved> Snapshot<T> {
    pub fn describe(&self) -> String {
        self.unsalted.describe()
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut writer = Writer::new(T::KIND);
        self.unsalted.write(&mut writer);
        writer.size(self.salted.len());
        for (salt, store) in &self.salted {
            salt.write(&mut writer);
            store.write(&mut writer);
        }
        writer.finish()
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Reader::parse(T::KIND, bytes, |reader| {
            let (unsalted, mut salted) = (T::read(reader)?, Vec::new());
            let count = if reader.version() < T::SALTED_VERSION { 0 } else { reader.count()? };
            for _ in 0..count {
                let (salt, store) = (Salt::read(reader)?, T::read(reader)?);
                ensure!(store.describe() == unsalted.describe(), "its salts differ in their sizes");
                salted.push((salt, store));
            }
            Ok(Self { unsalted, salted })
        })
    }

    /// Replaces the file whole, or leaves it as it was.
    pub fn save(&self, path: &Path) -> Result<()> {
        crate::write_atomically(path, &self.to_bytes())
    }

    pub fn load(path: &Path) -> Result<Self> {
        T::KIND.load(path, Self::from_bytes)
    }
}
