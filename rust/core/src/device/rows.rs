//! The rows of one call, with all that has been fetched of them.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use super::fetched::{Fetched, FollowUp};
use super::query::{Findings, Query, Summary};
use crate::error::{Error, Result, ensure};
use crate::kernels::Row;

pub trait Device: Send + Sync {
    /// An answer for each query and each follow-up, all in one transfer.
    fn summarize(
        &self,
        queries: &[Query],
        follow_ups: &[FollowUp],
    ) -> Result<(Vec<Summary>, Vec<Findings>)>;

    /// These whole rows, in one transfer.
    fn copy(&self, rows: &[usize]) -> Result<Vec<Box<dyn CopiedRow>>>;
}

pub trait CopiedRow: Send + Sync {
    fn row(&self) -> Result<Row<'_>>;
}

/// It serves one call, since the host may fill its tensor again afterwards.
pub struct DeviceRows {
    device: Box<dyn Device>,
    width: usize,
    copies: Vec<OnceLock<Box<dyn CopiedRow>>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    rows: Vec<RowState>,
    follow_ups: Vec<FollowUp>,
    /// Whether a row that lacks something waits for the next `fetch`, in place of a transfer of its own.
    is_deferring: bool,
}

#[derive(Default)]
struct RowState {
    fetched: Vec<Arc<Fetched>>,
    wanted: Vec<Query>,
    is_wanted_whole: bool,
}

impl DeviceRows {
    pub fn new(device: Box<dyn Device>, rows: usize, width: usize) -> Self {
        let state =
            State { rows: (0..rows).map(|_| RowState::default()).collect(), ..State::default() };
        let copies = (0..rows).map(|_| OnceLock::new()).collect();
        Self { device, width, copies, state: state.into() }
    }

    pub fn count(&self) -> usize {
        self.copies.len()
    }

    pub fn width(&self) -> usize {
        self.width
    }

    pub fn row(&self, index: usize) -> AnyRow<'_> {
        AnyRow::Device(DeviceRow { rows: self, index, len: self.width })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Repeats `round` until it says that it is done. In a round, whatever a row lacks is an
    /// [`Error::Deferred`], and before the next it is all fetched at once.
    pub(crate) fn in_rounds(&self, mut round: impl FnMut() -> bool) -> Result<()> {
        self.state().is_deferring = true;
        let mut result = Ok(());
        while result.is_ok() && !round() {
            result = self.fetch();
        }
        self.state().is_deferring = false;
        result
    }

    fn wait(&self) -> Result<()> {
        let is_deferring = self.state().is_deferring;
        if is_deferring { Err(Error::Deferred) } else { self.fetch() }
    }

    /// The device is called with no lock held.
    fn fetch(&self) -> Result<()> {
        let (queries, whole) = self.take_wanted();
        let follow_ups = std::mem::take(&mut self.state().follow_ups);
        let asked = queries.len() + follow_ups.len();
        ensure!(Bug: asked + whole.len() > 0, "a row waits, and has asked for nothing");
        if asked > 0 {
            let (summaries, findings) = self.device.summarize(&queries, &follow_ups)?;
            ensure!(Bug: summaries.len() + findings.len() == asked, "a query has no answer");
            let new = queries
                .into_iter()
                .zip(summaries)
                .map(|(query, summary)| Fetched::new(query, summary));
            let added = follow_ups
                .into_iter()
                .zip(findings)
                .map(|(asked, found)| Fetched::after(asked, found));
            let rows = &mut self.state().rows;
            for fetched in new.chain(added) {
                let fetched = fetched?;
                rows[fetched.query.row].fetched.push(fetched.into());
            }
        }
        if !whole.is_empty() {
            for (&row, copy) in whole.iter().zip(self.device.copy(&whole)?) {
                self.copies[row].get_or_init(|| copy);
            }
        }
        Ok(())
    }

    /// The rows of a draft follow its first, and will be asked much the same if they are reached or
    /// recycled. So each row that is still untouched gets the first queries of the row before it.
    fn take_wanted(&self) -> (Vec<Query>, Vec<usize>) {
        let (mut queries, mut whole, mut leading) = (Vec::<Query>::new(), Vec::new(), 0..0);
        for (row, state) in self.state().rows.iter_mut().enumerate() {
            let is_new = state.fetched.is_empty() && self.copies[row].get().is_none();
            if is_new && state.wanted.is_empty() && !state.is_wanted_whole {
                for place in leading.clone() {
                    // A list of all that one mask allows says nothing of another row.
                    if queries[place].top > 0 {
                        queries.push(Query { row, mask: None, ..queries[place].clone() });
                    }
                }
                continue;
            }
            let first = queries.len();
            queries.append(&mut state.wanted);
            leading = first..if is_new { queries.len() } else { first };
            whole.extend(std::mem::take(&mut state.is_wanted_whole).then_some(row));
        }
        (queries, whole)
    }
}

/// One of them.
#[derive(Clone, Copy)]
pub struct DeviceRow<'a> {
    rows: &'a DeviceRows,
    index: usize,
    len: usize,
}

impl fmt::Debug for DeviceRow<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "row {} of a device", self.index)
    }
}

impl<'a> DeviceRow<'a> {
    /// Has `query` go with the next transfer, unless another tells as much.
    pub(crate) fn announce(self, query: &Query) {
        let state = &mut self.rows.state().rows[self.index];
        let asked = state.fetched.iter().map(|fetched| &fetched.query).chain(&state.wanted);
        if query.noise_key.is_some() || !asked.into_iter().any(|other| other.covers(query)) {
            state.wanted.push(Query { row: self.index, ..query.clone() });
        }
    }

    /// The answer to `first`, or the latest one that was fetched under `noise_key`.
    pub(crate) fn summary(self, first: &Query, noise_key: u64) -> Result<Arc<Fetched>> {
        loop {
            let state = self.rows.state();
            let serves = |fetched: &&Arc<Fetched>| match fetched.query.noise_key {
                Some(other) => other == noise_key && fetched.query.fits(first),
                None => fetched.query.covers(first),
            };
            let found = state.rows[self.index].fetched.iter().filter(serves);
            if let Some(fetched) = found.max_by_key(|fetched| fetched.query.noise_key.is_some()) {
                return Ok(fetched.clone());
            }
            drop(state);
            self.announce(first);
            self.rows.wait()?;
        }
    }

    pub(crate) fn ask_again(self, query: Query, noise_key: u64) -> Result<()> {
        self.announce(&Query { noise_key: Some(noise_key), ..query });
        self.rows.wait()
    }

    pub(crate) fn follow_up(self, follow_up: FollowUp) -> Result<()> {
        self.rows.state().follow_ups.push(follow_up);
        self.rows.wait()
    }

    fn copy(self) -> Option<Result<Row<'a>>> {
        self.rows.copies[self.index].get().map(|copy| Ok(copy.row()?.truncated(self.len)))
    }
}

/// A row of logits, as the samplers take it. Make one from a [`Row`] or a `&[f32]`.
#[derive(Clone, Copy, Debug)]
pub enum AnyRow<'a> {
    /// A row in the CPU's memory.
    Host(Row<'a>),
    #[doc(hidden)]
    Device(DeviceRow<'a>),
}

impl<'a> From<Row<'a>> for AnyRow<'a> {
    fn from(row: Row<'a>) -> Self {
        Self::Host(row)
    }
}

impl<'a> From<&'a [f32]> for AnyRow<'a> {
    fn from(logits: &'a [f32]) -> Self {
        Self::Host(logits.into())
    }
}

impl<'a> AnyRow<'a> {
    /// The number of logits.
    pub fn len(&self) -> usize {
        match self {
            Self::Host(row) => row.len(),
            Self::Device(row) => row.len,
        }
    }

    /// Whether the row has no logits.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The first `len` values, or all if there are fewer.
    pub fn truncated(self, len: usize) -> Self {
        match self {
            Self::Host(row) => Self::Host(row.truncated(len)),
            Self::Device(row) => Self::Device(DeviceRow { len: row.len.min(len), ..row }),
        }
    }

    /// The rows that it is one of, if those are on a device.
    #[doc(hidden)]
    pub fn device(self) -> Option<&'a DeviceRows> {
        match self {
            Self::Host(_) => None,
            Self::Device(row) => Some(row.rows),
        }
    }

    /// The row, if only a summary of it can be read with no transfer of the whole.
    #[inline]
    pub(crate) fn remote(self) -> Option<DeviceRow<'a>> {
        match self {
            Self::Device(row) if row.copy().is_none() => Some(row),
            _ => None,
        }
    }

    /// The whole row, which is copied from a device the first time.
    #[doc(hidden)]
    #[inline]
    pub fn whole(self) -> Result<Row<'a>> {
        let row = match self {
            Self::Host(row) => return Ok(row),
            Self::Device(row) => row,
        };
        if let Some(copy) = row.copy() {
            return copy;
        }
        row.rows.state().rows[row.index].is_wanted_whole = true;
        row.rows.wait()?;
        row.copy().unwrap_or_else(|| Err(Error::Bug("a device did not copy a row".into())))
    }
}
