//! What a backend's KV cache holds, and for whom. All the engines on that backend share this record.
//!
//! Each of the backend's sequences is a slot, whose tokens are recorded here. A slot outlives its request, so
//! that a later one with the same owner and salt can take it over or copy its prefix. When slots or tokens run
//! out, idle slots are evicted first, and then the least recently used. A slot that is reserved for the step
//! under way is never evicted.

use std::sync::{Arc, Weak};

use crate::Salt;

/// One engine's use of a cache. A prefix is reused only within an owner and a cache salt.
/// The sequences of an owner go when it does.
pub struct CacheOwner {
    pub max_sequences: usize,
    pub reuses_prefix: bool,
}

/// One of the backend's sequences.
#[derive(Default)]
pub struct Slot {
    pub tokens: Vec<u32>,
    cache_owner: Weak<CacheOwner>,
    salt: Salt,
    /// The request that is still using it.
    pub request: Option<u64>,
    last_used: u64,
    /// How long it may get in the step under way. While this is not 0, nothing takes its place.
    pub reserved: usize,
    /// Set across each call that changes it. If the call fails, what it holds is unknown.
    pub is_changing: bool,
}

impl Slot {
    pub fn is_of(&self, cache_owner: &Arc<CacheOwner>) -> bool {
        std::ptr::eq(self.cache_owner.as_ptr(), Arc::as_ptr(cache_owner))
    }

    fn is_vacant(&self) -> bool {
        self.tokens.is_empty() && self.request.is_none()
    }

    /// Whether it takes room in the cache, and can be of use to no one.
    pub fn is_waste(&self) -> bool {
        let is_wanted = self
            .cache_owner
            .upgrade()
            .is_some_and(|cache_owner| self.request.is_some() || cache_owner.reuses_prefix);
        self.is_changing || !(is_wanted || self.is_vacant())
    }

    /// Sequences that no request is using make way first, and then the least recently used.
    fn claim_to_stay(&self) -> (bool, u64) {
        (self.request.is_some(), self.last_used)
    }
}

pub fn shared_length(a: &[u32], b: &[u32]) -> usize {
    const STRIDE: usize = 64;
    let equal =
        a.chunks_exact(STRIDE).zip(b.chunks_exact(STRIDE)).take_while(|(a, b)| a == b).count()
            * STRIDE;
    equal + a[equal..].iter().zip(&b[equal..]).take_while(|(a, b)| a == b).count()
}

/// A new one knows nothing, and has the backend start afresh.
#[derive(Default)]
pub struct KvCache {
    pub(super) slots: Vec<Slot>,
    pub(super) is_known: bool,
    /// For how many more steps its user should not give way to another.
    pub(super) hold_steps: usize,
    uses: u64,
}

impl KvCache {
    /// Whether its users have lately taken each other's room, so that a change of user is dear.
    pub fn is_contested(&self) -> bool {
        self.hold_steps > 0
    }

    pub(super) fn begin_step(&mut self) {
        self.slots.iter_mut().for_each(|slot| slot.reserved = 0);
        self.hold_steps = self.hold_steps.saturating_sub(1);
    }

    pub(super) fn find(&self, cache_owner: &Arc<CacheOwner>, request: u64) -> Option<usize> {
        self.slots.iter().position(|slot| slot.request == Some(request) && slot.is_of(cache_owner))
    }

    /// The owner's slot that holds the most of the start of `ids`, and how much. Of equals, it is one
    /// that is free, and then the shortest.
    pub(super) fn best_prefix(
        &self,
        cache_owner: &Arc<CacheOwner>,
        salt: Salt,
        ids: &[u32],
        sequences: usize,
    ) -> Option<(usize, usize)> {
        let own = self.slots.iter().enumerate().take(sequences).filter(|(_, slot)| {
            cache_owner.reuses_prefix && slot.is_of(cache_owner) && slot.salt == salt
        });
        let found = own.map(|(index, slot)| {
            (shared_length(&slot.tokens, ids), slot.request.is_none(), !slot.tokens.len(), index)
        });
        found.max().filter(|best| best.0 > 0).map(|(shared, .., index)| (index, shared))
    }

    /// A slot for one more of the owner's sequences.
    pub(super) fn allocate_slot(
        &mut self,
        cache_owner: &Arc<CacheOwner>,
        sequences: usize,
    ) -> Option<usize> {
        let is_full =
            self.slots.iter().filter(|slot| slot.is_of(cache_owner) && !slot.is_vacant()).count()
                >= cache_owner.max_sequences;
        if !is_full && let Some(index) = self.slots.iter().take(sequences).position(Slot::is_vacant)
        {
            return Some(index);
        }
        if !is_full && self.slots.len() < sequences {
            self.slots.push(Slot::default());
            return Some(self.slots.len() - 1);
        }
        // Another owner's request may be one that nobody reads, so there is no waiting for it.
        let may_go = |slot: &Slot| {
            slot.reserved == 0
                && if slot.is_of(cache_owner) {
                    slot.request.is_none() && !slot.is_vacant()
                } else {
                    !is_full
                }
        };
        let candidates =
            self.slots.iter().enumerate().take(sequences).filter(|(_, slot)| may_go(slot));
        candidates.min_by_key(|(_, slot)| slot.claim_to_stay()).map(|(index, _)| index)
    }

    /// The next slot to empty, if `more` tokens would not fit. It is never `spared`.
    pub(super) fn to_evict(
        &self,
        more: usize,
        cache_tokens: usize,
        spared: Option<usize>,
    ) -> Option<usize> {
        if self.slots.iter().map(|slot| slot.tokens.len()).sum::<usize>() + more <= cache_tokens {
            return None;
        }
        let may_go = |&(index, slot): &(usize, &Slot)| {
            slot.reserved == 0 && !slot.tokens.is_empty() && Some(index) != spared
        };
        self.slots
            .iter()
            .enumerate()
            .filter(may_go)
            .min_by_key(|(_, slot)| slot.claim_to_stay())
            .map(|(index, _)| index)
    }

    pub(super) fn reserved(&self) -> usize {
        self.slots.iter().map(|slot| slot.reserved).sum()
    }

    pub(super) fn assign(
        &mut self,
        index: usize,
        cache_owner: &Arc<CacheOwner>,
        request: u64,
        salt: Salt,
        reserved: usize,
    ) {
        self.uses += 1;
        let slot = &mut self.slots[index];
        slot.salt = salt;
        (slot.cache_owner, slot.request, slot.last_used, slot.reserved) =
            (Arc::downgrade(cache_owner), Some(request), self.uses, reserved);
    }
}
