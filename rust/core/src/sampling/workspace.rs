//! Memory in proportion to the vocabulary. It belongs to a thread, so that samplers stay small.

use std::cell::RefCell;

use super::candidates::buffers::Buffers;
use super::history::Repeats;

#[derive(Default)]
pub struct Workspace {
    pub candidates: Buffers,
    /// For the head of those candidates.
    pub head: Buffers,
    pub repeats: Repeats,
}

thread_local!(static WORKSPACE: RefCell<Workspace> = RefCell::default());

impl Workspace {
    #[inline]
    pub fn with<T>(work: impl FnOnce(&mut Self) -> T) -> T {
        WORKSPACE.with_borrow_mut(work)
    }
}
