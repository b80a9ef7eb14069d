//! Which requests run, and which wait.
//!
//! A free place goes to the cache salt with the fewest running requests, and within it to the call with
//! the fewest. If there is no place, and another salt or call runs at least two more, its youngest
//! request is preempted. So a large call takes the whole batch while it is alone, and a call that comes
//! later never waits for it. When the sequences outgrow the KV cache, the youngest are preempted too. A
//! preempted request waits again, and recomputes whatever the cache has lost by the time it resumes.

use foldhash::HashMap;

use super::queue::{Key, Queue, RequestHandle, Submitted, Waiting, WaitingRequest};
use crate::Salt;
use crate::batch::{Request, Requests};
use crate::speculation::tuning::HEADROOM;

pub struct RunningRequest {
    /// Its id in the batch.
    pub id: u64,
    pub submitted: Submitted,
}

impl RunningRequest {
    pub fn is_finished(&self) -> bool {
        self.submitted.progress.lock().is_finished()
    }
}

/// How many requests each salt, and each of a salt's calls, has running.
#[derive(Default)]
struct Load {
    salts: HashMap<Salt, usize>,
    calls: HashMap<(Salt, u64), usize>,
}

impl Load {
    fn of_salt(&self, salt: Salt) -> usize {
        self.salts.get(&salt).copied().unwrap_or(0)
    }

    fn of_call(&self, salt: Salt, call: u64) -> usize {
        self.calls.get(&(salt, call)).copied().unwrap_or(0)
    }

    fn add(&mut self, Key { salt, call, .. }: Key, change: isize) {
        for count in
            [self.salts.entry(salt).or_default(), self.calls.entry((salt, call)).or_default()]
        {
            *count = count.saturating_add_signed(change);
        }
    }
}

fn with_headroom(request: &Request) -> usize {
    request.tokens().len() + request.remaining().min(HEADROOM)
}

pub struct Scheduler {
    pub batch: Requests,
    pub queue: Queue,
    /// In the order of their admission.
    pub running: Vec<RunningRequest>,
}

impl Scheduler {
    pub fn request(&self, place: usize) -> &Request {
        self.batch.get(self.running[place].id).expect("a running request is in the batch")
    }

    /// Frees the running requests that are finished or were aborted.
    pub fn prune(&mut self) {
        for running in self.running.extract_if(.., |running| running.is_finished()) {
            self.batch.remove(running.id);
        }
    }

    /// Settles who runs in the next pass: at most `most` requests, whose sequences fit `cache_tokens`.
    pub fn admit(&mut self, most: usize, cache_tokens: usize, awaited: Option<&RequestHandle>) {
        let queue = self.queue.waiting.clone();
        let waiting = &mut *queue.lock();
        if let Some(awaited) = awaited {
            self.prefer(waiting, awaited.key);
        }
        let places = 0..self.running.len();
        let mut tokens: usize = places.map(|place| self.request(place).tokens().len()).sum();
        while let last @ 1.. = self.running.len().saturating_sub(1)
            && tokens > cache_tokens
        {
            tokens -= self.request(last).tokens().len();
            let key = self.preempt(waiting, last);
            waiting.move_to_front(key);
        }
        if !waiting.is_empty() {
            self.fill(waiting, most, cache_tokens);
        }
    }

    fn fill(&mut self, waiting: &mut Waiting, most: usize, cache_tokens: usize) {
        let (mut load, mut tokens) = (Load::default(), 0);
        for (place, running) in self.running.iter().enumerate() {
            load.add(running.submitted.key, 1);
            tokens += with_headroom(self.request(place));
        }
        while let Some(next) =
            waiting.next(|salt| load.of_salt(salt), |salt, call| load.of_call(salt, call))
        {
            let (key, needed) = (next.submitted.key, with_headroom(&next.request));
            let count = self.running.len();
            if count == 0 || (count < most && tokens + needed <= cache_tokens) {
                self.start(waiting, key);
                load.add(key, 1);
                tokens += needed;
            } else if let Some(place) = self.to_preempt(&load, key) {
                tokens -= with_headroom(self.request(place));
                load.add(self.preempt(waiting, place), -1);
            } else {
                break;
            }
        }
    }

    /// The running request that should give way to `key`, if the shares would then be more even.
    fn to_preempt(&self, load: &Load, key: Key) -> Option<usize> {
        let share = |key: Key| (load.of_salt(key.salt), load.of_call(key.salt, key.call));
        let (of_salt, of_call) = share(key);
        let keys = self.running.iter().map(|running| running.submitted.key).enumerate();
        let has_more = |&(_, other): &(usize, Key)| match other.salt == key.salt {
            true => share(other).1 >= of_call + 2,
            false => share(other).0 >= of_salt + 2,
        };
        keys.filter(has_more).max_by_key(|&(_, other)| share(other)).map(|(place, _)| place)
    }

    /// With one sequence, a stream whose reader is waiting takes the place of one whose reader is not.
    fn prefer(&mut self, waiting: &mut Waiting, awaited: Key) {
        let is_unread = |RunningRequest { submitted, .. }: &RunningRequest| {
            submitted.options.is_stream && submitted.progress.lock().has_output()
        };
        if waiting.get(awaited).is_some_and(|request| request.submitted.options.is_stream)
            && self.running.iter().all(is_unread)
        {
            if !self.running.is_empty() {
                let key = self.preempt(waiting, 0);
                waiting.move_to_front(key);
            }
            self.start(waiting, awaited);
        }
    }

    fn start(&mut self, waiting: &mut Waiting, key: Key) {
        let Some(WaitingRequest { request, submitted }) = waiting.remove(key) else { return };
        waiting.move_to_back(key);
        self.running.push(RunningRequest { id: self.batch.add(request), submitted });
    }

    fn preempt(&mut self, waiting: &mut Waiting, place: usize) -> Key {
        let RunningRequest { id, submitted } = self.running.remove(place);
        let (key, request) = (submitted.key, self.batch.remove(id));
        let request = request.expect("a running request is in the batch");
        waiting.push(WaitingRequest { request, submitted });
        key
    }
}
