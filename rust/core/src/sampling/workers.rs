//! Running many samplers at once, all or nothing.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};

use rayon::{ThreadPool, ThreadPoolBuilder};

use super::candidates::input::Input;
use super::reports::logprobs::LogprobRequest;
use super::sampler::{Drawn, Sampler};
use crate::device::DeviceRows;
use crate::{Error, Result};

/// What a bad row does to its batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnError {
    /// The call fails, and no sampler changes.
    Raise,
    /// The bad row gives `None`, and the others go on. A wrong shape still fails the call.
    Skip,
}

/// The calling thread and some helpers from one pool for the whole process.
#[derive(Clone, Copy)]
pub struct Workers {
    pool: Option<&'static Pool>,
    helpers: usize,
}

impl Workers {
    /// Up to `threads` in all, and no more than the machine has cores. If the system refuses
    /// threads, the caller does the work alone.
    pub fn new(threads: usize) -> Self {
        let pool = (threads > 1).then(shared_pool).flatten();
        Self {
            pool,
            helpers: pool.map_or(0, |pool| pool.threads.current_num_threads().min(threads - 1)),
        }
    }

    /// Runs `job` on each item, in any order. Only helpers that are idle take part, so a small call
    /// never waits for another thread's large one.
    #[doc(hidden)]
    pub fn for_each<T: Send>(self, items: &mut [T], job: impl Fn(&mut T) + Sync) {
        let wanted = self.helpers.min(items.len().saturating_sub(1));
        let Some(pool) = self.pool.filter(|_| wanted > 0) else {
            return items.iter_mut().for_each(job);
        };
        let queue = Mutex::new(items.iter_mut());
        let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
        let work = &|| std::iter::from_fn(next).for_each(&job);
        pool.threads.in_place_scope(|scope| {
            for claim in (0..wanted).map_while(|_| pool.claim()) {
                scope.spawn(move |_| {
                    let _held_until_done = claim;
                    work();
                });
            }
            work();
        });
    }

    /// The same for jobs that read rows of `device`. One that returns [`Error::Deferred`] must have
    /// changed nothing: it runs again after a transfer, which all such jobs share.
    #[doc(hidden)]
    pub fn map<I: Send, T: Send>(
        self,
        device: Option<&DeviceRows>,
        items: impl Iterator<Item = I>,
        job: impl Fn(&mut I) -> Result<T> + Sync,
    ) -> Result<Vec<Result<T>>> {
        let mut jobs: Vec<_> = items.map(|item| (item, Err(Error::Deferred))).collect();
        let is_deferred = |result: &Result<T>| matches!(result, Err(Error::Deferred));
        let run = |(item, result): &mut (I, Result<T>)| *result = job(item);
        match device {
            Some(device) => device.in_rounds(|| {
                let mut left: Vec<_> = jobs.iter_mut().filter(|job| is_deferred(&job.1)).collect();
                self.for_each(&mut left, |job| run(job));
                !left.iter().any(|job| is_deferred(&job.1))
            })?,
            None => self.for_each(&mut jobs, run),
        }
        Ok(jobs.into_iter().map(|job| job.1).collect())
    }

    /// Runs `job` on each sampler with its item. A job that fails must leave its sampler as it was.
    #[doc(hidden)]
    pub fn run<I: Send, T: Send>(
        self,
        samplers: &mut [&mut Sampler],
        device: Option<&DeviceRows>,
        items: Vec<I>,
        on_error: OnError,
        job: impl Fn(&mut Sampler, &mut I) -> Result<T> + Sync,
    ) -> Result<Vec<Option<T>>> {
        crate::error::ensure!(
            Shape: items.len() == samplers.len(),
            "a batch needs one row for each of its {} samplers, got {}",
            samplers.len(),
            items.len()
        );
        let lengths: Vec<_> = samplers.iter().map(|sampler| sampler.history().len()).collect();
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let rows = samplers.iter_mut().zip(items);
            settle(self.map(device, rows, |(sampler, item)| job(sampler, item))?, on_error)
        }));
        if !matches!(outcome, Ok(Ok(_))) {
            samplers.iter_mut().zip(lengths).for_each(|(sampler, len)| sampler.restore(len));
        }
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }

    /// Draws and commits one token for each sampler, with log-probabilities where they are requested.
    pub fn sample(
        self,
        samplers: &mut [&mut Sampler],
        rows: Vec<(Input, Option<LogprobRequest>)>,
        on_error: OnError,
    ) -> Result<Vec<Option<Drawn>>> {
        let device = rows.first().and_then(|row| row.0.row.device());
        self.run(samplers, device, rows, on_error, |sampler, &mut (input, request)| {
            sampler.advance(input, None, request)
        })
    }
}

/// The values of a batch's rows, or the error that fails it.
fn settle<T>(mut results: Vec<Result<T>>, on_error: OnError) -> Result<Vec<Option<T>>> {
    // The host's own error, such as an interrupt, is never a row to skip.
    if let Some(row) = results.iter().position(|result| matches!(result, Err(Error::Callback(_)))) {
        return results.swap_remove(row).map(|_| Vec::new());
    }
    let (values, failure) = Error::partition(results.into_iter().map(|result| match result {
        Err(error) if on_error == OnError::Skip && !matches!(error, Error::Shape(_)) => Ok(None),
        result => result.map(Some),
    }));
    failure.map_or_else(|| Ok(values.into_iter().flatten().collect()), Err)
}

struct Pool {
    threads: ThreadPool,
    idle: AtomicUsize,
}

/// One of the pool's threads, for as long as this lives.
struct Claim(&'static AtomicUsize);

impl Pool {
    fn claim(&'static self) -> Option<Claim> {
        let take_one = |idle: usize| idle.checked_sub(1);
        self.idle.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take_one).ok()?;
        Some(Claim(&self.idle))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}

fn shared_pool() -> Option<&'static Pool> {
    static POOL: Mutex<Option<(u32, &'static Pool)>> = Mutex::new(None);
    let mut known = POOL.lock().unwrap_or_else(PoisonError::into_inner);
    // A forked child has the pool but not its threads. Dropping it there could wait forever.
    let process = std::process::id();
    if known.is_none_or(|(owner, _)| owner != process) {
        let helpers =
            std::thread::available_parallelism().map_or(1, |cores| (cores.get() - 1).max(1));
        let builder = ThreadPoolBuilder::new()
            .num_threads(helpers)
            .thread_name(|index| format!("tokendraw-{index}"));
        let pool = Pool { threads: builder.build().ok()?, idle: helpers.into() };
        *known = Some((process, Box::leak(Box::new(pool))));
    }
    known.map(|(_, pool)| pool)
}
