//! What a request's reader gets, on whichever thread it is.

use std::collections::VecDeque;
use std::task::Waker;

use crate::Error;
use crate::batch::{Counts, FinishReason, Output, Run};
use crate::sampling::Logprobs;
use crate::text::Message;

/// Some new tokens, all from a draft or none, and the text that can now be shown.
#[derive(Debug, Default)]
pub struct Chunk {
    pub tokens: Vec<u32>,
    pub text: String,
    pub is_drafted: bool,
    pub logprobs: Vec<Logprobs>,
    pub finish_reason: Option<FinishReason>,
    /// The text by its sections, or `None` if it is all content.
    pub message: Option<Box<Message>>,
}

/// The work behind one text. A pass counts in full for each request that took part in it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stats {
    pub steps: usize,
    /// Its steps leave out the passes that fed only a part of the prompt.
    pub counts: Counts,
    /// The tokens of the prompt that were not fed for this request.
    pub cached_tokens: usize,
    pub seconds: f64,
    pub backend_seconds: f64,
    pub draft_model_seconds: f64,
}

#[derive(Default)]
pub struct Progress {
    pub chunks: VecDeque<Chunk>,
    pub stats: Stats,
    /// It follows the chunks.
    pub error: Option<Error>,
    /// Why it stopped using its draft model, if it did.
    pub reason: Option<String>,
    is_finished: bool,
    waker: Option<Waker>,
}

impl Progress {
    /// Whether no more will come, since the text has ended or its reader has aborted it.
    pub fn is_finished(&self) -> bool {
        self.is_finished
    }

    /// Whether there is a chunk to read, or there will be no more.
    pub fn has_output(&self) -> bool {
        self.is_finished || !self.chunks.is_empty()
    }

    /// Has `waker` woken once, as soon as there is output. It must not use this request as it wakes.
    pub fn wake_on_output(&mut self, waker: Waker) {
        self.waker = Some(waker);
        self.notify();
    }

    fn notify(&mut self) {
        let has_output = self.has_output();
        self.waker.take_if(|_| has_output).into_iter().for_each(Waker::wake);
    }

    pub(super) fn finish(&mut self) {
        self.is_finished = true;
        self.notify();
    }

    /// Returns the error that was not read, if there is one.
    pub(super) fn abort(&mut self) -> Option<Error> {
        self.finish();
        self.chunks = VecDeque::new();
        self.error.take()
    }

    pub(super) fn fail(&mut self, error: Error) {
        self.error = Some(error);
        self.finish();
    }

    pub(super) fn deliver(&mut self, output: Output) {
        let Output { counts, tokens, logprobs, text, mut runs, finish_reason, error, .. } = output;
        if let Some(error) = error {
            return self.fail(error);
        }
        self.stats.counts = counts;
        if let Some(Run { is_drafted, message, .. }) = runs.pop() {
            let mut rest = Chunk { tokens, text, logprobs, finish_reason, is_drafted, message };
            self.chunks.extend(runs.into_iter().map(|run| Chunk {
                tokens: rest.tokens.drain(..run.tokens).collect(),
                text: rest.text.drain(..run.bytes).collect(),
                is_drafted: run.is_drafted,
                logprobs: rest.logprobs.drain(..run.tokens.min(rest.logprobs.len())).collect(),
                finish_reason: None,
                message: run.message,
            }));
            self.chunks.push_back(rest);
        }
        self.is_finished |= finish_reason.is_some();
        self.notify();
    }
}
