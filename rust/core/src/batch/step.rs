//! What a batch asks of one forward pass, and what it makes of the logits.

use crate::Error;
use crate::sampling::Logprobs;
use crate::speculation::Draft;
use crate::speculation::speculator::Recycling;
use crate::text::{Message, Shown};

/// A request that is to take part in a step.
#[derive(Clone, Copy, Debug)]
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
        }
    }
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub id: u64,
    /// The host cuts its cache to `keep` tokens, and feeds the text from there up to `position`.
    pub keep: usize,
    pub position: usize,
    pub draft: Draft,
    /// Where its rows start: that of the last token fed, and one for each node.
    pub first_row: usize,
    pub(super) recycling: Recycling,
    /// How many steps the request had made. Its length cannot tell, since it may go back.
    pub(super) steps: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Step {
    pub entries: Vec<Entry>,
    pub rows: usize,
}

impl Step {
    pub fn nodes(&self) -> usize {
        self.entries.iter().map(|entry| entry.draft.tree.len()).sum()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinishReason {
    Stop,
    Length,
    Repetition,
    Error,
    /// The output has ended, with whole tool calls.
    ToolCalls,
}

impl FinishReason {
    pub fn name(self) -> &'static str {
        ["stop", "length", "repetition", "error", "tool_calls"][self as usize]
    }
}

/// Some of an output's tokens, all from a draft or none, and how much of its text came with them.
#[derive(Clone, Debug, Default)]
pub struct Run {
    pub tokens: usize,
    pub bytes: usize,
    pub is_drafted: bool,
    /// That text by its sections, or `None` if it is all content.
    pub message: Option<Box<Message>>,
}

/// What one step gave one request.
#[derive(Debug, Default)]
pub struct Output {
    pub id: u64,
    /// Its place among the step's entries.
    pub entry: usize,
    /// The draft nodes that were accepted. The host's cache keeps them.
    pub path: Vec<usize>,
    /// The tokens that are now final. Banned strings can make them lag behind the cache.
    pub tokens: Vec<u32>,
    pub logprobs: Vec<Logprobs>,
    /// What may now be shown.
    pub text: String,
    pub runs: Vec<Run>,
    pub finish_reason: Option<FinishReason>,
    pub stop_string: Option<String>,
    pub error: Option<Error>,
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

pub fn accepted_nodes(outputs: &[Output]) -> usize {
    outputs.iter().map(|output| output.path.len()).sum()
}
