//! Running many samplers at once, all or nothing.

use std::sync::{Mutex, PoisonError};

use rayon::{ThreadPool, ThreadPoolBuilder};

use super::candidates::input::Input;
use super::reports::logprobs::LogprobRequest;
use super::sampler::{Drawn, Sampler};
use crate::{Error, Result};

/// What a bad row does to its batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnError {
    /// The call fails, and no sampler changes.
    Raise,
    /// That row gives `None`, and the others go on.
    Skip,
}

/// The calling thread and some helpers from one pool for the whole process.
#[derive(Clone, Copy)]
pub struct Workers {
    pool: Option<&'static ThreadPool>,
    helpers: usize,
}

impl Workers {
    /// Up to `threads` in all, and no more than the machine has cores. If the system refuses
    /// threads, the caller does the work alone.
    pub fn new(threads: usize) -> Self {
        let pool = (threads > 1).then(shared_pool).flatten();
        Self { pool, helpers: pool.map_or(0, |pool| pool.current_num_threads().min(threads - 1)) }
    }

    /// Runs `job` on every item.
    pub fn for_each<T: Send>(self, items: &mut [T], job: impl Fn(&mut T) + Sync) {
        let helpers = self.helpers.min(items.len().saturating_sub(1));
        let queue = Mutex::new(items.iter_mut());
        let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
        let work = || std::iter::from_fn(next).for_each(&job);
        match self.pool {
            Some(pool) => pool.in_place_scope(|scope| {
                (0..helpers).for_each(|_| scope.spawn(|_| work()));
                work();
            }),
            None => work(),
        }
    }

    /// Runs `job` on each sampler with its item. A job that fails must leave its sampler as it was.
    pub fn run<I: Send, T: Send>(
        self,
        samplers: &mut [&mut Sampler],
        items: Vec<I>,
        on_error: OnError,
        job: impl Fn(&mut Sampler, I) -> Result<T> + Sync,
    ) -> Result<Vec<Option<T>>> {
        crate::error::ensure!(
            items.len() == samplers.len(),
            "a batch needs one row for each of its {} samplers, got {}",
            samplers.len(),
            items.len()
        );
        let lengths: Vec<_> = samplers.iter().map(|sampler| sampler.history().len()).collect();
        let mut results: Vec<Option<Result<T>>> = lengths.iter().map(|_| None).collect();
        let queue = Mutex::new(samplers.iter_mut().zip(items).zip(&mut results));
        let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
        let work = || {
            while let Some(((sampler, item), result)) = next() {
                *result = Some(job(sampler, item));
            }
        };
        match self.pool {
            Some(pool) => pool.in_place_scope(|scope| {
                (0..self.helpers.min(lengths.len().saturating_sub(1)))
                    .for_each(|_| scope.spawn(|_| work()));
                work();
            }),
            None => work(),
        }
        drop(queue);

        // The host's own error, such as an interrupt, is never a row to skip.
        let interrupted =
            results.iter().position(|result| matches!(result, Some(Err(Error::Callback(_)))));
        let interruption = interrupted.and_then(|row| results[row].take()?.err());
        let (values, failure) = Error::partition(results.into_iter().flatten());
        match interruption.or(failure.filter(|_| on_error == OnError::Raise)) {
            Some(error) => {
                samplers.iter_mut().zip(lengths).for_each(|(sampler, len)| sampler.restore(len));
                Err(error)
            }
            None => Ok(values),
        }
    }

    /// Draws and commits one token for each sampler, with log-probabilities where they are requested.
    pub fn sample(
        self,
        samplers: &mut [&mut Sampler],
        rows: Vec<(Input, Option<LogprobRequest>)>,
        on_error: OnError,
    ) -> Result<Vec<Option<Drawn>>> {
        self.run(samplers, rows, on_error, |sampler, (input, request)| {
            sampler.advance(input, None, request)
        })
    }
}

fn shared_pool() -> Option<&'static ThreadPool> {
    static POOL: Mutex<Option<(u32, &'static ThreadPool)>> = Mutex::new(None);
    let mut known = POOL.lock().unwrap_or_else(PoisonError::into_inner);
    // A forked child has the pool but not its threads. Dropping it there could wait forever.
    let process = std::process::id();
    if known.is_none_or(|(owner, _)| owner != process) {
        let helpers =
            std::thread::available_parallelism().map_or(1, |cores| (cores.get() - 1).max(1));
        let builder = ThreadPoolBuilder::new()
            .num_threads(helpers)
            .thread_name(|index| format!("tokendraw-{index}"));
        *known = Some((process, Box::leak(Box::new(builder.build().ok()?))));
    }
    known.map(|(_, pool)| pool)
}
