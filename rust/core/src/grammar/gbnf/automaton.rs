//! Follows every way through a network at once, as a deterministic automaton that is built as it is used.
//!
//! A way is an item: a node, and the frame that says where its rule returns to. A frame is the set of all
//! items that called the rule at one place in the text, so ways that differ only further out share their
//! work, and an ambiguous grammar does not double at each level. Frames are interned, and a call that ends
//! its rule reuses the caller's, so a loop comes back to the very same items. A state is a set of items that
//! wait for a byte or a token. States are interned too, and each transition is computed once.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashSet;
use foldhash::fast::RandomState;
use indexmap::IndexSet;
use sha2::{Digest as _, Sha256};

use super::network::{Network, Node, NodeId, RETURN};
use crate::error::{Result, ensure};
use crate::grammar::mask_cache::Digest;

/// The most items that one question may visit, which takes about a tenth of a second.
const MOST_WORK: usize = 1 << 22;
/// Past this many bytes the states are dropped, and built again as they are needed.
const STATE_BYTES: usize = 8 << 20;
/// Frames cannot be dropped, so past this many bytes the text fails.
const FRAME_BYTES: usize = 32 << 20;
/// What an interned set takes beside its items.
const BYTES_OF_A_SET: usize = 48;

/// A node and a frame.
pub type Item = (NodeId, u32);
/// Sorted. It stays valid when the states are dropped.
pub type Items = Arc<[Item]>;
pub type State = u32;

pub const DEAD: State = 0;
const UNKNOWN: State = u32::MAX;
/// The root's frame, which is empty, and the item of a complete text.
const OUTERMOST: u32 = 0;
const COMPLETE: Item = (RETURN, OUTERMOST);

#[derive(Clone)]
pub struct Automaton {
    pub network: Arc<Network>,
    classes: usize,
    frames: IndexSet<Items, RandomState>,
    frame_bytes: usize,
    /// Those of the first frames. A frame names only earlier ones.
    frame_digests: Vec<Digest>,
    states: IndexSet<Items, RandomState>,
    state_bytes: usize,
    /// For each state, one for each class of bytes.
    transitions: Vec<State>,
    work: usize,
}

impl Automaton {
    pub fn new(network: Network) -> Self {
        let mut automaton = Self {
            classes: network.byte_classes[255] as usize + 1,
            network: network.into(),
            frames: IndexSet::from_iter([Items::default()]),
            frame_bytes: 0,
            frame_digests: Vec::new(),
            states: IndexSet::default(),
            state_bytes: 0,
            transitions: Vec::new(),
            work: 0,
        };
        automaton.state(&Items::default());
        automaton
    }

    pub fn size(&self) -> usize {
        self.frame_bytes + self.state_bytes + size_of_val(&self.network.nodes[..])
    }

    /// Begins a question. Returns whether the states were dropped, and their numbers with them.
    pub fn begin(&mut self) -> bool {
        let is_full = self.state_bytes > STATE_BYTES;
        if is_full {
            self.states.truncate(1);
            self.transitions.truncate(self.classes);
            self.state_bytes = 0;
        }
        self.work = 0;
        is_full
    }

    fn is_exhausted(&self) -> bool {
        self.work > MOST_WORK || self.frame_bytes > FRAME_BYTES
    }

    /// Ends a question, whose answer is of no use if this fails.
    pub fn end(&self) -> Result<()> {
        ensure!(
            DeadEnd: !self.is_exhausted(),
            "the grammar failed: it has too many ways to read this text"
        );
        Ok(())
    }

    pub fn start(&mut self) -> State {
        self.after(vec![(self.network.root, OUTERMOST)])
    }

    pub fn items(&self, state: State) -> &Items {
        &self.states[state as usize]
    }

    pub fn state(&mut self, items: &Items) -> State {
        let (state, is_new) = self.states.insert_full(items.clone());
        if is_new {
            self.transitions.resize(self.transitions.len() + self.classes, UNKNOWN);
            self.state_bytes += size_of_val(&items[..]) + 4 * self.classes + BYTES_OF_A_SET;
            self.work += self.classes / 8;
        }
        state as State
    }

    /// Frames are numbered in the order in which a text meets them, so this goes by what they hold.
    pub fn digest(&mut self, state: State) -> Digest {
        while let Some(frame) = self.frames.get_index(self.frame_digests.len()) {
            self.frame_digests.push(self.digest_of(frame));
            self.frame_bytes += size_of::<Digest>();
        }
        self.digest_of(self.items(state))
    }

    fn digest_of(&self, items: &[Item]) -> Digest {
        let named = |&(node, frame): &Item| (node, &self.frame_digests[frame as usize]);
        let (mut items, mut hasher) = (items.iter().map(named).collect::<Vec<_>>(), Sha256::new());
        items.sort_unstable();
        for (node, frame) in items {
            hasher.update(node.to_le_bytes());
            hasher.update(frame);
        }
        hasher.finalize().into()
    }

    pub fn is_complete(items: &Items) -> bool {
        items.first() == Some(&COMPLETE)
    }

    #[inline]
    pub fn step(&mut self, state: State, byte: u8) -> State {
        let slot =
            state as usize * self.classes + self.network.byte_classes[byte as usize] as usize;
        match self.transitions[slot] {
            UNKNOWN => self.first_step(state, byte, slot),
            known => known,
        }
    }

    #[cold]
    fn first_step(&mut self, state: State, byte: u8, slot: usize) -> State {
        if self.is_exhausted() {
            return DEAD;
        }
        let moved = |&(node, frame): &Item| match self.network.nodes[node as usize] {
            Node::Bytes { low, high, next } if (low..=high).contains(&byte) => Some((next, frame)),
            _ => None,
        };
        let moved = self.items(state).iter().filter_map(moved).collect();
        self.work += self.items(state).len() / 16;
        let next = self.after(moved);
        if !self.is_exhausted() {
            self.transitions[slot] = next;
        }
        next
    }

    /// The state of all that `waiting` leads to without reading anything.
    pub fn after(&mut self, mut waiting: Vec<Item>) -> State {
        let (network, mut seen, mut ready) = (self.network.clone(), HashSet::default(), Vec::new());
        // Calls are put off until nothing else is left, so that a rule's callers meet in one frame.
        let mut callers = BTreeMap::<NodeId, Vec<Item>>::new();
        while !waiting.is_empty() {
            while let Some(item @ (node, frame)) = waiting.pop() {
                self.work += 1;
                match &network.nodes[node as usize] {
                    _ if self.is_exhausted() => return DEAD,
                    _ if !seen.insert(item) => {}
                    Node::Fork(options) => {
                        waiting.extend(options.iter().map(|&node| (node, frame)))
                    }
                    Node::Call { callee, next: RETURN } => waiting.push((*callee, frame)),
                    Node::Call { callee, next } => {
                        callers.entry(*callee).or_default().push((*next, frame))
                    }
                    Node::Return if frame != OUTERMOST => {
                        waiting.extend(&*self.frames[frame as usize])
                    }
                    _ => ready.push(item),
                }
            }
            for (callee, mut returns) in std::mem::take(&mut callers) {
                returns.sort_unstable();
                let bytes = size_of_val(&returns[..]) + BYTES_OF_A_SET;
                let (frame, is_new) = self.frames.insert_full(returns.into());
                self.frame_bytes += bytes * usize::from(is_new);
                waiting.push((callee, frame as u32));
            }
        }
        if ready.is_empty() {
            return DEAD;
        }
        ready.sort_unstable();
        self.state(&ready.into())
    }
}
