//! What this crate needs from a host whose threads take turns under a lock of its own, as Python's do.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// State that requests and threads share.
///
/// It is locked only briefly, and never across a callback or within [`Detach`]. So a thread never waits
/// for it while its holder waits for the host's lock, and no fork can copy it while it is held. Python with no
/// GIL stops all attached threads for a fork, which has the same effect.
///
/// Where locks nest, the order is: the map of salts, the trust in a host's head, a drafter, a draft model's
/// statistics, a pool, and last timings or what sibling requests share. Only one batch has that trust.
#[derive(Default)]
pub struct Shared<T>(Arc<Mutex<T>>);

impl<T> Shared<T> {
    pub fn new(state: T) -> Self {
        Self(Arc::new(Mutex::new(state)))
    }

    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Whether it has another holder.
    pub(crate) fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T> Clone for Shared<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

/// Runs long work with the host's lock released.
#[derive(Clone, Copy)]
pub struct Detach(pub fn(&mut (dyn FnMut() + Send)));

impl Default for Detach {
    fn default() -> Self {
        Self(|work| work())
    }
}

impl Detach {
    /// Taking the lock back can cost milliseconds, so short work keeps it.
    pub(crate) fn run<T: Send>(self, is_long: bool, work: impl FnOnce() -> T + Send) -> T {
        if !is_long {
            return work();
        }
        let (mut work, mut result) = (Some(work), None);
        self.0(&mut || result = work.take().map(|work| work()));
        result.expect("the host ran the work")
    }
}

/// The cell's value, which this thread builds if no other has finished one. It never waits for a build, so
/// a fork in the middle of one leaves the child nothing to wait for.
#[cfg(feature = "grammar")]
pub(crate) fn get_or_race<T>(cell: &std::sync::OnceLock<T>, build: impl FnOnce() -> T) -> &T {
    cell.get().unwrap_or_else(|| {
        let built = build();
        cell.get_or_init(|| built)
    })
}
