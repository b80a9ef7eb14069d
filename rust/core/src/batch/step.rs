//! What a batch asks of one forward pass, and what it makes of the logits.

use std::sync::Arc;

use crate::error::{Error, Result, ensure};
use crate::sampling::Logprobs;
use crate::speculation::guides::HostDraft;
use crate::speculation::speculator::Recycling;
use crate::speculation::{Draft, Source};
use crate::storage::{Reader, Writer};
use crate::text::{Message, Shown};

/// A request that is to take part in a step.
#[derive(Clone, Debug)]
pub struct ScheduledRequest {
    pub id: u64,
    /// The most draft nodes that it may get, unless it has a fixed width, and the most in any case.
    pub max_draft_tokens: usize,
    pub capacity: usize,
    pub may_branch: bool,
    /// What its tokens are worth beside the others', which is 1 unless it matters more or less.
    pub priority: f64,
    /// Index of an earlier request in this step with identical tokens, whose logits are reused. It has no draft.
    pub shares_logits_with: Option<usize>,
    pub host_draft: Option<Arc<HostDraft>>,
}

impl ScheduledRequest {
    pub fn new(id: u64, max_nodes: usize, may_branch: bool) -> Self {
        Self {
            id,
            max_draft_tokens: max_nodes,
            capacity: max_nodes,
            may_branch,
            priority: 1.0,
            shares_logits_with: None,
            host_draft: None,
        }
    }
}

/// One request's part of a forward pass.
#[derive(Clone, Debug)]
pub struct Entry {
    /// The request's id.
    pub id: u64,
    /// How many tokens of the request's KV cache stay. The host cuts the cache to this length first.
    pub keep: usize,
    /// The length of the request's sequence. The host feeds the tokens from `keep` up to here, which
    /// [`Batch::feed`](super::Batch::feed) gives.
    pub position: usize,
    /// The guesses to run after those tokens. The draft may be empty.
    pub draft: Draft,
    /// Where the entry's rows of logits start: one for the last token fed, and then one for each node.
    pub first_row: usize,
    pub(super) recycling: Recycling,
    pub(super) host_draft: Option<Arc<HostDraft>>,
    /// How many steps the request had made. Its length cannot tell, since it may go back.
    pub(super) steps: usize,
}

/// What one forward pass must run, from [`Batch::propose`](super::Batch::propose).
#[derive(Clone, Debug, Default)]
pub struct Step {
    /// One entry for each request, in the order of their rows.
    pub entries: Vec<Entry>,
    /// How many rows of logits the pass must give in all.
    pub rows: usize,
}

impl Step {
    /// The number of draft nodes in all the entries.
    pub fn nodes(&self) -> usize {
        self.entries.iter().map(|entry| entry.draft.tree.len()).sum()
    }
}

/// Why an output ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinishReason {
    /// An end token or a stop string came, or the grammar could only end.
    Stop,
    /// The output reached `max_tokens`, or filled the model's context.
    Length,
    /// The output ran into a loop, as the setting `loop_repeats` defines one.
    Repetition,
    /// The request failed, and [`Output::error`] says why.
    Error,
    /// The output has ended, with whole tool calls.
    ToolCalls,
}

impl FinishReason {
    /// The name for a response's `finish_reason`, such as `"stop"` or `"tool_calls"`.
    pub fn name(self) -> &'static str {
        ["stop", "length", "repetition", "error", "tool_calls"][self as usize]
    }
}

/// Some of an output's tokens, all from a draft or none, and how much of its text came with them.
#[derive(Clone, Debug, Default)]
pub struct Run {
    /// The number of tokens in the run.
    pub tokens: usize,
    /// The length of the run's part of [`Output::text`].
    pub bytes: usize,
    /// Whether the tokens were accepted from a draft.
    pub is_drafted: bool,
    /// The run's text by its sections, or `None` if it is all content.
    pub message: Option<Box<Message>>,
}

/// The work behind one request's output so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// The steps that have been verified.
    pub steps: usize,
    /// The tokens that have been given out.
    pub tokens: usize,
    /// Those of `tokens` that were between the thinking block's tags.
    pub reasoning_tokens: usize,
    /// Draft nodes by their [`Source`], in the order of [`Source::NAMES`].
    pub drafted: [usize; Source::NAMES.len()],
    /// Those of `drafted` that were accepted.
    pub accepted: [usize; Source::NAMES.len()],
}

impl Counts {
    pub(super) fn add_step(&mut self, draft: &Draft, output: &Output) {
        let thinking = output.runs.iter().filter_map(|run| run.message.as_ref());
        self.reasoning_tokens += thinking.map(|message| message.reasoning_tokens).sum::<usize>();
        (self.steps, self.tokens) = (self.steps + 1, self.tokens + output.tokens.len());
        draft.sources.iter().for_each(|&source| self.drafted[source as usize] += 1);
        output.path.iter().for_each(|&node| self.accepted[draft.sources[node] as usize] += 1);
    }

    pub(super) fn write(&self, writer: &mut Writer) {
        let totals = [self.steps, self.reasoning_tokens, self.drafted.len()];
        totals
            .iter()
            .chain(&self.drafted)
            .chain(&self.accepted)
            .for_each(|&count| writer.size(count));
    }

    pub(super) fn read(reader: &mut Reader, tokens: usize) -> Result<Self> {
        let mut count = || {
            let count = reader.size()?;
            ensure!(count < usize::MAX / 2, "it has a count of {count}");
            Ok(count)
        };
        let (steps, reasoning_tokens, sources) = (count()?, count()?, count()?);
        let mut counts = Self { steps, tokens, reasoning_tokens, ..Self::default() };
        ensure!(sources <= counts.drafted.len(), "it has {sources} sources of drafts");
        for own in counts.drafted[..sources].iter_mut().chain(&mut counts.accepted[..sources]) {
            *own = count()?;
        }
        Ok(counts)
    }
}

/// What one step gave one request.
#[derive(Debug, Default)]
pub struct Output {
    /// The request's id.
    pub id: u64,
    /// The index of the request's entry in [`Step::entries`].
    pub entry: usize,
    /// The draft nodes that were accepted. The host's cache keeps them.
    pub path: Vec<usize>,
    /// The tokens that are now final. Banned strings can make them lag behind the cache.
    pub tokens: Vec<u32>,
    /// A report for each of `tokens`, if the request asked for logprobs.
    pub logprobs: Vec<Logprobs>,
    /// The new text that may be shown. Text waits while it may be part of a character or of a stop string.
    pub text: String,
    /// `tokens` and `text`, divided by whether they came from a draft.
    pub runs: Vec<Run>,
    /// Why the request ended, or `None` while it goes on.
    pub finish_reason: Option<FinishReason>,
    /// The stop string that ended the request, if one did.
    pub stop_string: Option<String>,
    /// The error that ended the request, if one did.
    pub error: Option<Error>,
    /// Whether the request's output carries a watermark. A greedy one's does not.
    pub is_watermarked: bool,
    /// The request's totals, with this step.
    pub counts: Counts,
}

impl Output {
    /// The new text by its sections. For a request with no reasoning and no tools, all of it is content.
    pub fn message(&self) -> Message {
        let (mut message, mut rest) = (Message::default(), &self.text[..]);
        for run in &self.runs {
            match &run.message {
                Some(piece) => message.append(piece),
                None => message.content += &rest[..run.bytes],
            }
            rest = &rest[run.bytes..];
        }
        message
    }

    /// Adds text to the last run.
    pub(super) fn show(&mut self, Shown { text, message }: Shown) {
        if self.runs.is_empty() {
            self.runs.push(Run::default());
        }
        let last = self.runs.len() - 1;
        let run = &mut self.runs[last];
        run.bytes += text.len();
        self.text += &text;
        match (&mut run.message, message) {
            (Some(whole), Some(piece)) => whole.append(&piece),
            (whole @ None, piece) => *whole = piece,
            _ => {}
        }
    }

    pub(super) fn failed(error: Error) -> Self {
        Self { finish_reason: Some(FinishReason::Error), error: Some(error), ..Self::default() }
    }
}
