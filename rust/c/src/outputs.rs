//! What a step gives each request.

use tokendraw_core::batch::{Counts, FinishReason, Output};
use tokendraw_core::sampling::Logprobs;
use tokendraw_core::speculation::Source;
use tokendraw_core::text::ToolCall;

use crate::error::td_error;
use crate::logits::{td_token_logprob, top_of};
use crate::pointers::{Lent, td_text};

/// Why an output has ended.
#[repr(C)]
pub enum td_finish_reason {
    /// It goes on.
    TD_FINISH_NONE = 0,
    /// An end token or a stop string.
    TD_FINISH_STOP = 1,
    /// `max_tokens`, or a full context.
    TD_FINISH_LENGTH = 2,
    /// Loop detection.
    TD_FINISH_REPETITION = 3,
    TD_FINISH_ERROR = 4,
    /// It ended with whole tool calls.
    TD_FINISH_TOOL_CALLS = 5,
}

impl From<Option<FinishReason>> for td_finish_reason {
    fn from(reason: Option<FinishReason>) -> Self {
        match reason {
            None => Self::TD_FINISH_NONE,
            Some(FinishReason::Stop) => Self::TD_FINISH_STOP,
            Some(FinishReason::Length) => Self::TD_FINISH_LENGTH,
            Some(FinishReason::Repetition) => Self::TD_FINISH_REPETITION,
            Some(FinishReason::Error) => Self::TD_FINISH_ERROR,
            Some(FinishReason::ToolCalls) => Self::TD_FINISH_TOOL_CALLS,
        }
    }
}

/// What is new of one tool call.
#[repr(C)]
pub struct td_tool_call {
    /// Its place among the output's calls.
    pub index: usize,
    /// Both come whole in a call's first piece, and are empty in the others.
    pub id: td_text,
    pub name: td_text,
    /// The pieces add up to JSON, unless the output is cut off.
    pub arguments: td_text,
    /// Whether this is the last piece of a whole call.
    pub complete: bool,
}

/// A token's logprob, and the likeliest tokens at its place.
#[repr(C)]
pub struct td_logprobs {
    pub logprob: f64,
    pub top: *const td_token_logprob,
    pub top_count: usize,
}

/// The draft tokens that one source has given a request.
#[repr(C)]
pub struct td_draft_count {
    /// "request", "recycled", "grammar", "host" or "prediction".
    pub source: td_text,
    pub drafted: usize,
    pub accepted: usize,
}

/// What one step gave one request.
#[repr(C)]
pub struct td_output {
    pub id: u64,
    /// Its place among the step's entries.
    pub entry: usize,
    /// The indices of the draft tokens that were accepted. Keep those in its KV cache, and drop
    /// the rest. In a chain they are the first `path_length`.
    pub path: *const usize,
    pub path_length: usize,
    /// The tokens that are now final, an end token included.
    pub tokens: *const u32,
    pub token_count: usize,
    /// One for each of `tokens`, or NULL if the body asked for none.
    pub logprobs: *const td_logprobs,
    /// The text that may now be shown, with its tags.
    pub text: td_text,
    /// The same text by its sections, without their tags.
    pub reasoning: td_text,
    pub content: td_text,
    pub tool_calls: *const td_tool_call,
    pub tool_call_count: usize,
    /// How many of `tokens` were thinking.
    pub reasoning_tokens: usize,
    /// Once it is not TD_FINISH_NONE, the request has left the batch.
    pub finish_reason: td_finish_reason,
    /// The stop string that ended it, or empty.
    pub stop_string: td_text,
    /// With TD_FINISH_ERROR, why. Otherwise NULL.
    pub error: *const td_error,
    /// Its steps so far. Once it has finished, `draft_counts` has its totals by source.
    pub steps: usize,
    pub draft_counts: *const td_draft_count,
    pub source_count: usize,
    /// Whether its output carries a watermark. A greedy request's does not.
    pub watermarked: bool,
}

/// An output for each request of a step that was not cancelled since.
#[repr(C)]
pub struct td_outputs {
    pub items: *const *const td_output,
    pub count: usize,
}

fn lend_output(output: Output, lent: &mut Lent) -> td_output {
    let message = output.message();
    let call = |call: &ToolCall| td_tool_call {
        index: call.index,
        id: lent.text(&call.id),
        name: lent.text(&call.name),
        arguments: lent.text(&call.arguments),
        complete: call.is_complete,
    };
    let calls = message.tool_calls.iter().map(call).collect();
    let report = |report: &Logprobs| td_logprobs {
        logprob: report.logprob,
        top: lent.list(top_of(report).collect()),
        top_count: report.top_tokens.len(),
    };
    let reports = output.logprobs.iter().map(report).collect();
    let Counts { steps, drafted, accepted, .. } = output.counts;
    let used =
        (0..drafted.len()).filter(|&source| output.finish_reason.is_some() && drafted[source] > 0);
    let count = |source: usize| td_draft_count {
        source: lent.text(Source::NAMES[source]),
        drafted: drafted[source],
        accepted: accepted[source],
    };
    let counts: Vec<_> = used.map(count).collect();
    td_output {
        steps,
        source_count: counts.len(),
        draft_counts: lent.list(counts),
        id: output.id,
        watermarked: output.is_watermarked,
        entry: output.entry,
        path_length: output.path.len(),
        path: lent.list(output.path),
        token_count: output.tokens.len(),
        tokens: lent.list(output.tokens),
        logprobs: lent.list(reports),
        text: lent.text(&output.text),
        reasoning: lent.text(&message.reasoning),
        content: lent.text(&message.content),
        tool_calls: lent.list(calls),
        tool_call_count: message.tool_calls.len(),
        reasoning_tokens: message.reasoning_tokens,
        finish_reason: output.finish_reason.into(),
        stop_string: lent.text(output.stop_string.as_deref().unwrap_or("")),
        error: lent.list(output.error.iter().map(td_error::from).collect()),
    }
}

pub fn lend_outputs(outputs: Vec<Output>, lent: &mut Lent) -> *const td_outputs {
    let count = outputs.len();
    let items = outputs.into_iter().map(|output| lend_output(output, lent)).collect();
    let items = lent.pointers(items);
    lent.list(vec![td_outputs { items, count }])
}
