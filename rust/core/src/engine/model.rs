//! One owner's use of a backend for one step. Every call keeps the cache's record in step with it.

use std::cell::RefCell;
use std::sync::Arc;

use super::backend::{Backend, Capabilities, Feed};
use super::cache::{CacheOwner, KvCache, Slot, shared_length};
use crate::Salt;
use crate::error::{Result, ensure};
use crate::speculation::Logits;
use crate::speculation::speculator::{DraftModel, DraftSlot};
use crate::speculation::tree::{ROOT, Tree};
use crate::speculation::tuning::STEPS_AFTER_EVICTION;

/// The time in seconds.
pub type Clock<'a> = &'a dyn Fn() -> Result<f64>;

/// A backend that is ours alone for now. A draft model may share its cache with the target.
#[derive(Clone, Copy)]
pub struct Runtime<'a> {
    pub backend: &'a dyn Backend,
    pub capabilities: Capabilities,
    pub cache: &'a RefCell<KvCache>,
}

impl Runtime<'_> {
    /// Empties every sequence of the backend, whoever it is for.
    pub fn clear(self) -> Result<()> {
        self.cache.take();
        let nobody = Arc::new(CacheOwner { max_sequences: 1, reuses_prefix: false });
        Model::new(self, &nobody, &|| Ok(0.0)).sweep()
    }
}

/// One sequence's part of a pass: some of its tokens, and then a tree.
pub struct Part<'a> {
    pub slot: usize,
    pub tokens: &'a [u32],
    pub tree: &'a Tree,
    /// Counting the tokens and then the tree's nodes.
    pub wanted: Vec<usize>,
}

impl<'a> Part<'a> {
    /// With a row for the last token, and one for each node.
    pub fn to_verify(slot: usize, tokens: &'a [u32], tree: &'a Tree) -> Self {
        Self { slot, tokens, tree, wanted: (tokens.len() - 1..tokens.len() + tree.len()).collect() }
    }
}

pub struct Model<'a> {
    runtime: Runtime<'a>,
    cache_owner: &'a Arc<CacheOwner>,
    clock: Clock<'a>,
    /// The time in the backend's calls so far.
    pub seconds: f64,
    /// The feeds of the pass under way, each with how many of its tokens come before its tree.
    fed: Vec<(Feed, usize)>,
}

impl<'a> Model<'a> {
    pub fn new(runtime: Runtime<'a>, cache_owner: &'a Arc<CacheOwner>, clock: Clock<'a>) -> Self {
        Self { runtime, cache_owner, clock, seconds: 0.0, fed: Vec::new() }
    }

    pub fn capabilities(&self) -> Capabilities {
        self.runtime.capabilities
    }

    fn timed<T>(&mut self, call: impl FnOnce(&dyn Backend) -> Result<T>) -> Result<T> {
        let start = (self.clock)()?;
        let result = call(self.runtime.backend)?;
        self.seconds += (self.clock)()? - start;
        Ok(result)
    }

    /// Makes a call after which the slot should hold `tokens(old)`, or the start of those.
    fn change(
        &mut self,
        index: usize,
        tokens: impl FnOnce(&mut Vec<u32>),
        call: impl FnOnce(&dyn Backend, usize) -> Result<usize>,
    ) -> Result<()> {
        let length = self.with_slot(index, |slot| {
            slot.is_changing = true;
            tokens(&mut slot.tokens);
            slot.tokens.len()
        });
        let reached = self.timed(|backend| call(backend, length))?;
        ensure!(
            reached <= length,
            "the backend was to hold {length} tokens in sequence {index}, and says that it holds {reached}"
        );
        self.with_slot(index, |slot| {
            slot.tokens.truncate(reached);
            slot.is_changing = false;
        });
        Ok(())
    }

    fn with_slot<T>(&self, index: usize, work: impl FnOnce(&mut Slot) -> T) -> T {
        work(&mut self.runtime.cache.borrow_mut().slots[index])
    }

    fn cut(&mut self, index: usize, length: usize) -> Result<()> {
        self.change(
            index,
            |tokens| tokens.truncate(length),
            |backend, length| backend.truncate(index, length),
        )
    }

    fn empty(&mut self, index: usize) -> Result<()> {
        let old = self.with_slot(index, std::mem::take);
        if old.request.is_some() && !old.is_waste() && !old.is_of(self.cache_owner) {
            self.runtime.cache.borrow_mut().hold_steps = STEPS_AFTER_EVICTION;
        }
        self.cut(index, 0)
    }

    fn evict(&mut self, more: usize, spared: Option<usize>) -> Result<()> {
        let (cache, most) = (self.runtime.cache, self.capabilities().cache_tokens);
        while let Some(index) = { cache.borrow().to_evict(more, most, spared) } {
            self.empty(index)?;
        }
        Ok(())
    }

    /// Empties idle sequences now, if `tokens` more would else displace them later. Where a runtime reuses
    /// their cells in the middle of a sequence, the order of its sums changes, and with that its logits.
    pub fn make_room(&mut self, tokens: usize) -> Result<()> {
        let (cache, most) = (self.runtime.cache, self.capabilities().cache_tokens);
        while let Some(index) = { cache.borrow().to_evict(tokens, most, None) }
            && self.with_slot(index, |slot| slot.request.is_none())
        {
            self.empty(index)?;
        }
        Ok(())
    }

    /// Starts a step: empties what a failed call left behind, and what nobody can use.
    pub fn sweep(&mut self) -> Result<()> {
        let cache = self.runtime.cache;
        if !cache.borrow().is_known {
            for sequence in 0..self.capabilities().sequences {
                self.timed(|backend| backend.truncate(sequence, 0))?;
            }
            cache.borrow_mut().is_known = true;
        }
        cache.borrow_mut().begin_step();
        while let Some(index) = { cache.borrow().slots.iter().position(Slot::is_waste) } {
            self.empty(index)?;
        }
        Ok(())
    }

    /// Ends the owner's reservations, and frees the slots of its requests that do not go on.
    pub fn release(&self, goes_on: impl Fn(u64) -> bool) {
        for slot in self
            .runtime
            .cache
            .borrow_mut()
            .slots
            .iter_mut()
            .filter(|slot| slot.is_of(self.cache_owner))
        {
            (slot.request, slot.reserved) = (slot.request.filter(|&request| goes_on(request)), 0);
        }
    }

    /// How many tokens the cache has room for, beside those that are reserved.
    pub fn spare_tokens(&self) -> usize {
        self.capabilities().cache_tokens - self.runtime.cache.borrow().reserved()
    }

    pub fn holds(&self, request: u64) -> bool {
        self.runtime.cache.borrow().find(self.cache_owner, request).is_some()
    }

    /// How much of the start of `ids` could be had without feeding it.
    pub fn cached_length(&self, salt: Salt, ids: &[u32]) -> usize {
        let best = self.runtime.cache.borrow().best_prefix(
            self.cache_owner,
            salt,
            ids,
            self.capabilities().sequences,
        );
        best.map_or(0, |(_, shared)| shared)
    }

    /// Gives `request` a slot with as much of the start of `ids` as the cache has, and room for `reserved`
    /// tokens in all. Returns the slot and its length, or `None` if there is no room.
    ///
    /// If it has a slot already, the first `unchanged` tokens of that are known to be the sequence's.
    pub fn place(
        &mut self,
        request: u64,
        salt: Salt,
        ids: &[u32],
        unchanged: usize,
        reserved: usize,
    ) -> Result<Option<(usize, usize)>> {
        let cache = self.runtime.cache;
        let own = cache.borrow().find(self.cache_owner, request);
        let others =
            cache.borrow().reserved() - own.map_or(0, |index| cache.borrow().slots[index].reserved);
        if others + reserved > self.capabilities().cache_tokens {
            return Ok(None);
        }
        let (index, shared) = match own {
            Some(index) => self.with_slot(index, |slot| {
                let known = unchanged.min(slot.tokens.len()).min(ids.len());
                (index, known + shared_length(&slot.tokens[known..], &ids[known..]))
            }),
            None => match self.find_slot(salt, ids, others)? {
                Some(found) => found,
                None => return Ok(None),
            },
        };
        cache.borrow_mut().assign(index, self.cache_owner, request, salt, reserved);
        if shared < self.with_slot(index, |slot| slot.tokens.len()) {
            self.cut(index, shared)?;
        }
        Ok(Some((index, self.with_slot(index, |slot| slot.tokens.len()))))
    }

    /// A slot for a new sequence, and how much of what it then holds is that sequence's.
    fn find_slot(
        &mut self,
        salt: Salt,
        ids: &[u32],
        reserved: usize,
    ) -> Result<Option<(usize, usize)>> {
        let (cache, Capabilities { sequences, cache_tokens, .. }) =
            (self.runtime.cache, self.capabilities());
        let best = cache.borrow().best_prefix(self.cache_owner, salt, ids, sequences);
        if let Some((source, shared)) = best {
            let (length, is_free) =
                self.with_slot(source, |slot| (slot.tokens.len(), slot.request.is_none()));
            // A sequence that goes on where another ended takes its place, as does one with no room for a copy.
            if is_free && (shared == length || reserved + length + shared > cache_tokens) {
                return Ok(best);
            }
        }
        let Some(index) = cache.borrow_mut().allocate_slot(self.cache_owner, sequences) else {
            return Ok(None);
        };
        if best.is_some_and(|(source, _)| source == index) {
            return Ok(best);
        }
        // The caller may have used the backend directly, so even a vacant slot is emptied.
        self.empty(index)?;
        let Some((source, shared)) = best else { return Ok(Some((index, 0))) };
        self.evict(shared, Some(source))?;
        if cache.borrow().to_evict(shared, cache_tokens, None).is_some() {
            return Ok(Some((index, 0)));
        }
        self.change(
            index,
            |tokens| tokens.extend(&ids[..shared]),
            |backend, length| backend.copy_prefix(source, index, length),
        )?;
        Ok(Some((index, shared)))
    }

    /// Runs one pass. `keep` must follow.
    pub fn forward(&mut self, parts: Vec<Part>) -> Result<Box<dyn Logits>> {
        let last_id = self.capabilities().vocab_size as u32 - 1;
        let (mut feeds, mut leads) =
            (Vec::with_capacity(parts.len()), Vec::with_capacity(parts.len()));
        for Part { slot, tokens, tree, wanted } in parts {
            let lead = tokens.len() as i32;
            let parents =
                (ROOT..lead - 1).chain(tree.parents().iter().map(|parent| parent + lead)).collect();
            feeds.push(Feed {
                sequence: slot,
                tokens: [tokens, tree.tokens()].concat(),
                parents,
                wanted,
            });
            leads.push(tokens.len());
        }
        self.evict(feeds.iter().map(|feed| feed.tokens.len()).sum(), None)?;
        feeds.iter().for_each(|feed| self.with_slot(feed.sequence, |slot| slot.is_changing = true));
        // Ids that only the target has are beyond a draft model, and any other will do.
        let clamp = |feed: &Feed| Feed {
            tokens: feed.tokens.iter().map(|&token| token.min(last_id)).collect(),
            ..feed.clone()
        };
        let is_beyond = feeds.iter().any(|feed| feed.tokens.iter().any(|&token| token > last_id));
        let clamped = is_beyond.then(|| feeds.iter().map(clamp).collect::<Vec<_>>());
        let logits = self.timed(|backend| backend.forward(clamped.as_ref().unwrap_or(&feeds)))?;
        let wanted: usize = feeds.iter().map(|feed| feed.wanted.len()).sum();
        ensure!(
            logits.count() == wanted,
            "the backend must give a row for each of the {wanted} wanted nodes, got {}",
            logits.count()
        );
        self.fed = feeds.into_iter().zip(leads).collect();
        Ok(logits)
    }

    /// Keeps each part's tokens, and a path of its tree.
    pub fn keep(&mut self, paths: &[&[usize]]) -> Result<()> {
        for ((feed, lead), path) in std::mem::take(&mut self.fed).into_iter().zip(paths) {
            let nodes: Vec<_> = (0..lead).chain(path.iter().map(|node| node + lead)).collect();
            let kept = nodes.iter().map(|&node| feed.tokens[node]);
            self.change(
                feed.sequence,
                |tokens| tokens.extend(kept),
                |backend, length| {
                    let reached = backend.keep(feed.sequence, &nodes, length)?;
                    // A long prompt would else be fed for ever.
                    ensure!(
                        reached == length || nodes.len() < feed.tokens.len(),
                        "the backend was to keep every node, and so {length} tokens, and says that it holds {reached}"
                    );
                    Ok(reached)
                },
            )?;
        }
        Ok(())
    }
}

impl DraftModel for Model<'_> {
    fn vocab_size(&self) -> usize {
        self.capabilities().vocab_size
    }

    fn can_branch(&self) -> bool {
        self.capabilities().can_branch
    }

    fn seconds(&self) -> f64 {
        self.seconds
    }

    fn cached_length(&self, salt: Salt, ids: &[u32]) -> usize {
        Model::cached_length(self, salt, ids)
    }

    fn allocate_slot(
        &mut self,
        id: u64,
        salt: Salt,
        ids: &[u32],
        unchanged: usize,
        nodes: usize,
    ) -> Result<Option<DraftSlot>> {
        let Some(room) = self.capabilities().context_length.checked_sub(ids.len()) else {
            return Ok(None);
        };
        let room = room.min(nodes);
        let placed = self.place(id, salt, &ids[..ids.len() - 1], unchanged, ids.len() + room)?;
        Ok(placed.map(|(_, held)| DraftSlot { missing: ids.len() - held, room }))
    }

    fn forward(&mut self, texts: &[(u64, &[u32], &Tree)]) -> Result<Box<dyn Logits>> {
        let cache = self.runtime.cache.borrow();
        let parts = texts.iter().filter_map(|&(id, ids, tree)| {
            let slot = cache.find(self.cache_owner, id)?;
            Some(Part::to_verify(slot, &ids[cache.slots[slot].tokens.len()..], tree))
        });
        let parts = parts.collect();
        drop(cache);
        Model::forward(self, parts)
    }

    fn keep(&mut self, paths: &[&[usize]]) -> Result<()> {
        Model::keep(self, paths)
    }
}
