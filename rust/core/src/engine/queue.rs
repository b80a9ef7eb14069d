//! The requests that wait for a place in an engine's batch. Any thread may add or abort one, also during
//! a pass.
//!
//! They are filed by cache salt, then by the call that submitted them, and then in the order of arrival.
//! Salts take turns, and so do the calls of a salt. No operation visits more entries than there are
//! running requests, however long the queue is.

use std::collections::BTreeMap;
use std::hash::Hash;
use std::sync::{Arc, MutexGuard};

use hashlink::LinkedHashMap;

use super::config::CostSource;
use super::progress::Progress;
use crate::Salt;
use crate::batch::Request;
use crate::error::{Result, ensure};
use crate::shared::Shared;
use crate::speculation::Mode;
use crate::speculation::verify::Rule;

/// Where a request is filed. Calls and ids count up in the order of arrival.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Key {
    pub salt: Salt,
    pub call: u64,
    pub id: u64,
}

/// How a call reads its requests, and what may size their drafts.
#[derive(Clone, Copy, Default)]
pub struct CallOptions {
    /// Whether they are read chunk by chunk, and not just waited for. Only streams count to `max_waiting`.
    pub is_stream: bool,
    /// Whether the caller brings a clock of its own, which sizes drafts where costs are unknown.
    pub has_own_clock: bool,
}

/// What the engine keeps for a request, whether it waits or runs.
pub struct Submitted {
    pub key: Key,
    pub options: CallOptions,
    /// Whether the clock may size its drafts.
    pub is_timed: bool,
    pub progress: Shared<Progress>,
    /// It was in a pass that failed, and runs alone until it has shown that the fault is not its own.
    pub is_suspect: bool,
}

pub struct WaitingRequest {
    pub request: Box<Request>,
    pub submitted: Submitted,
}

type Calls = LinkedHashMap<u64, BTreeMap<u64, WaitingRequest>>;

#[derive(Default)]
pub struct Waiting {
    salts: LinkedHashMap<Salt, Calls>,
    streams: usize,
    next_id: u64,
}

/// Of the entries with the fewest running requests, the one whose turn comes first.
fn least_served<K: Copy + Eq + Hash, V>(
    entries: &LinkedHashMap<K, V>,
    running: impl Fn(K) -> usize,
) -> Option<(K, &V)> {
    let mut least: Option<(usize, (K, &V))> = None;
    for (&key, value) in entries {
        match running(key) {
            0 => return Some((key, value)),
            count if least.is_none_or(|least| count < least.0) => {
                least = Some((count, (key, value)))
            }
            _ => {}
        }
    }
    least.map(|least| least.1)
}

impl Waiting {
    pub fn is_empty(&self) -> bool {
        self.salts.is_empty()
    }

    /// A salt or call that is not in the queue yet joins at the back.
    pub fn push(&mut self, waiting: WaitingRequest) {
        let Submitted { key, options, .. } = waiting.submitted;
        self.streams += usize::from(options.is_stream);
        if !self.salts.contains_key(&key.salt) {
            self.salts.insert(key.salt, Calls::new());
        }
        let calls = &mut self.salts[&key.salt];
        if !calls.contains_key(&key.call) {
            calls.insert(key.call, BTreeMap::new());
        }
        calls[&key.call].insert(key.id, waiting);
    }

    pub fn move_to_front(&mut self, key: Key) {
        self.salts.to_front(&key.salt).and_then(|calls| calls.to_front(&key.call));
    }

    pub fn move_to_back(&mut self, key: Key) {
        self.salts.to_back(&key.salt).and_then(|calls| calls.to_back(&key.call));
    }

    pub fn get(&self, key: Key) -> Option<&WaitingRequest> {
        self.salts.get(&key.salt)?.get(&key.call)?.get(&key.id)
    }

    pub fn remove(&mut self, key: Key) -> Option<WaitingRequest> {
        let calls = self.salts.get_mut(&key.salt)?;
        let requests = calls.get_mut(&key.call)?;
        let waiting = requests.remove(&key.id)?;
        if requests.is_empty() {
            calls.remove(&key.call);
        }
        if calls.is_empty() {
            self.salts.remove(&key.salt);
        }
        self.streams -= usize::from(waiting.submitted.options.is_stream);
        Some(waiting)
    }

    /// The request to start next, given how many requests each salt and each call has running.
    pub fn next(
        &self,
        of_salt: impl Fn(Salt) -> usize,
        of_call: impl Fn(Salt, u64) -> usize,
    ) -> Option<&WaitingRequest> {
        let (salt, calls) = least_served(&self.salts, of_salt)?;
        least_served(calls, |call| of_call(salt, call))?.1.values().next()
    }
}

/// The way into an engine. A clone is the same queue.
#[derive(Clone)]
pub struct Queue {
    pub(super) waiting: Shared<Waiting>,
    max_waiting: usize,
    mode: Mode,
    costs: Arc<CostSource>,
}

impl Queue {
    pub(super) fn new(max_waiting: usize, mode: Mode, costs: CostSource) -> Self {
        Self { waiting: Shared::default(), max_waiting, mode, costs: costs.into() }
    }

    /// Adds all the requests of one call, or none. Each text, at its longest, must fit the backend's
    /// context and cache. A request with no room for a token is finished at once.
    pub fn submit(
        &self,
        requests: Vec<Request>,
        options: CallOptions,
    ) -> Result<Vec<RequestHandle>> {
        ensure!(
            self.mode == Mode::Model
                || requests.iter().all(|request| request.rule() == Rule::Match),
            "the rules \"rejection\" and \"block\" need speculate=\"model\", got {:?}",
            self.mode.name()
        );
        let (count, most) = (requests.len(), self.max_waiting);
        ensure!(QueueFull: !options.is_stream || count <= most, "max_waiting of {most} can never take {count} streams at once");
        let is_timed = self.costs.is_timed(options.has_own_clock);
        // A request that is dropped may call the host, so none is dropped under the lock.
        let (mut finished, mut handles) = (Vec::new(), Vec::with_capacity(requests.len()));
        let mut waiting = self.waiting.lock();
        ensure!(
            QueueFull: !options.is_stream || waiting.streams + requests.len() <= self.max_waiting,
            "the engine is busy: {} streams wait, and max_waiting of {} has no room for {} more",
            waiting.streams,
            self.max_waiting,
            requests.len()
        );
        let call = waiting.next_id;
        for request in requests {
            let key = Key { salt: request.salt(), call, id: waiting.next_id };
            waiting.next_id += 1;
            let progress = Shared::<Progress>::default();
            handles.push(RequestHandle { key, progress: progress.clone(), queue: self.clone() });
            if request.remaining() == 0 {
                progress.lock().finish();
                finished.push(request);
                continue;
            }
            let submitted = Submitted { key, options, is_timed, progress, is_suspect: false };
            waiting.push(WaitingRequest { request: request.into(), submitted });
        }
        Ok(handles)
    }
}

/// A reader's end of one request. Dropping it aborts the request.
pub struct RequestHandle {
    pub(super) key: Key,
    progress: Shared<Progress>,
    queue: Queue,
}

impl RequestHandle {
    /// No other request of its engine has the same.
    pub fn id(&self) -> u64 {
        self.key.id
    }

    pub fn progress(&self) -> MutexGuard<'_, Progress> {
        self.progress.lock()
    }

    /// Ends the request, and drops what was not read. One that is running leaves at the next `prune`.
    pub fn abort(&self) {
        let unread = self.progress.lock().abort();
        let waiting = self.queue.waiting.lock().remove(self.key);
        // Either may call the host as it is dropped, which must not find a lock held.
        drop((unread, waiting));
    }
}

impl Drop for RequestHandle {
    fn drop(&mut self) {
        self.abort();
    }
}
