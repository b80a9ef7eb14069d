//! Every tuned constant of speculation and scheduling, with where its value came from. None can change
//! a token under the rule `match`.
//!
//! "By hand" is a first choice that was kept. Figures are from `benches/sizing/simulate.py`: what the row that
//! is named loses when the constant is changed.

use super::parts::Parts;

// Widths

/// The numbers of draft nodes that are tried. With one text, each is one short of a round number of
/// rows, where matrix kernels are quickest.
pub const WIDTHS: [usize; 20] =
    [0, 1, 2, 3, 5, 7, 11, 15, 23, 31, 47, 63, 95, 127, 191, 255, 383, 511, 767, 1023];
/// The most nodes for one text. By hand: with its own row, that makes 64.
pub const WIDEST_DRAFT: usize = 63;
/// The most nodes in an engine's pass. By hand: four texts at their widest.
pub const WIDEST_PASS: usize = 255;
/// The nodes of a pass that drafts from the pool alone. By hand: 16 rows for one text.
pub const POOL_WIDTH: usize = 15;
/// A node with less chance is never worth a row. By hand.
pub const WORTHLESS_CHANCE: f32 = 3e-4;

/// The drafter and the pool read this many of a prompt's last tokens. From `benches/limits.py`: more
/// would hold a step for too long.
pub const INDEXED_PROMPT: usize = 1 << 16;

// Passes

/// The most prompt tokens in one pass of an engine. It is llama.cpp's default micro-batch.
pub const PREFILL_CHUNK: usize = 512;
/// A request starts once the cache has room for this many of its new tokens. It is the default
/// `max_tokens`, so that a usual request is never paused.
pub const HEADROOM: usize = 256;
/// An engine that had to evict another's text keeps the backend for this many steps, so that they do not
/// feed their texts again at every step. By hand.
pub const STEPS_AFTER_EVICTION: usize = 64;
/// A longer prefill takes no tree, whose attention mask would cover all of it. By hand.
pub const LONGEST_PREFILL_WITH_TREE: usize = 64;
/// A pass that feeds no text more than this is timed as a decoding step. By hand.
pub const LONGEST_DECODE_FEED: usize = 4;
/// The same for the draft model's time for a token, whose feed is the target's last step. By hand.
pub const LONGEST_DRAFT_FEED: usize = 8;
// Cost tables

/// Seconds by draft nodes, for a backend that declares no table. By hand: between the measured curves of
/// transformers and llama.cpp on a CPU, so that only likely drafts are tried.
pub const UNKNOWN_COSTS: [(usize, f64); 4] = [(0, 0.02), (1, 0.025), (7, 0.04), (63, 0.18)];
/// A draft model's cost as a share of its target's, unless both declare a table. By hand.
pub const UNKNOWN_DRAFT_MODEL: f64 = 0.15;

// Choosing a width

/// A node of chance p counts as p (1 - this (1 - p)), since the best of many noisy estimates is too hopeful. At
/// 0, the worst answer of "table" falls from 0.93 to 0.89, though the mean gains 1.5%.
pub const CAUTION: f64 = 0.5;
/// Of texts that are awaited together, one is e times as likely to end last for each this many tokens
/// more to go, times the root of the most that any has. At 5, "table, 8 at once" loses 4% on torch.
pub const LAG_SCALE: f64 = 0.5;
/// The share of a pass that a token of the last text is taken to save, since another then lags. With no
/// favour for laggards, that cell loses 6%.
pub const LAG_WORTH: f64 = 0.5;

// Measured costs

/// How many of a width's latest times are kept. At 1, "clock" loses 9%.
pub const TIMES_KEPT: usize = 5;
/// The steps for which a width's times hold, doubled for each that it has had, up to six. If they never
/// expire, "clock" loses 2%.
pub const SHELF_LIFE: u64 = 60;
/// How far one step moves the slowdown. At 0, the worst answer of "clock" falls from 0.88 to 0.65.
pub const DRIFT_RATE: f64 = 0.3;
/// An untried width is hoped to cost as its rows to this power, at most. At 1 nothing is ever tried, and at 0.3
/// the worst answer of "clock" falls to 0.58.
pub const HOPEFUL_POWER: f64 = 0.6;

// A draft model

/// How much of its record is kept at each token. At 0.9, "table, draft 0.1, model" loses 6%.
pub const MEMORY: f64 = 0.99;
/// The record begins with this share of hits, in this many trials. With a share of 0.3, or with no weight, that
/// row loses under 1%.
pub const FIRST_RECORD: (f64, f64) = (0.85, 5.0);
/// Each step that it rests adds this many right tokens that cost nothing. At 0, that row loses 5%.
pub const RECOVERY: f64 = 0.01;
/// The chance at which a chain goes on while nothing has been timed. If it never does, that row loses 1%.
pub const UNTIMED_BREAK_EVEN: f64 = 0.3;
/// Its prefill must be repaid within this many tokens, and as many more as the text has had. With no limit,
/// "table, draft 0.4, auto" loses 2%.
pub const TOKENS_TO_COME: usize = 96;

// Recycling rows

/// Reading a row out of the cache for its likeliest tokens, for each logit. From `scripts/bench`: 64
/// rows of 151,936 take 2.7 ms.
pub const READ_SECONDS: f64 = 3e-10;
/// Rejected nodes' rows are read while that takes at most this share of a step. By hand.
pub const RECYCLING_SHARE: f64 = 0.02;

// Ouroboros

/// The parts that "auto" uses: those without which `benches/ouroboros.py` is slower.
pub const AUTO_PARTS: Parts = Parts {
    phrases: false,
    jacobi: false,
    branches: 3,
    harvest: false,
    refine: true,
    runners_up: 0,
};
/// The first chance of a pool's token, by how many tokens lead to it. By hand.
pub const PHRASE_PRIOR: [f64; 8] = [0.08, 0.2, 0.4, 0.55, 0.7, 0.8, 0.88, 0.9];
/// The first branch follows the pool while it keeps this much of the chain's chance. By hand.
pub const TRUNK_SHARE: f64 = 0.15;
/// How many phrases a pass of the draft model verifies. By hand, as many as the default branches.
pub const DRAFT_PHRASES: usize = 3;
/// The Jacobi window has at most this many columns, and may slow a pass by this share. By hand.
pub const JACOBI_COLUMNS: usize = 2;
pub const JACOBI_SLOWDOWN: f64 = 0.1;
/// With a fixed width, one node in this many is left for the branches. By hand.
pub const BRANCH_PART: usize = 3;

// The drafter. These are by hand, or the best of a few on other text than the logs of `benches/replay.py`:
// code, manuals, news, edits and a small model's answers.

/// AdaGrad's step size in the calibrator.
pub const LEARNING_RATE: f32 = 0.12;
/// How much of a request's novelty is kept at each token, and how far one token moves it.
pub const NOVELTY_MEMORY: f32 = 0.97;
pub const NOVELTY_RATE: f32 = 0.25;
/// The count that the back-off rule leaves for a new token: as a multiple of a recycled row's by its
/// context, with no context, with this request's longer contexts, and otherwise.
pub const RECYCLED_ESCAPE_COUNT: [f32; 3] = [4.0, 2.5, 1.5];
pub const EMPTY_CONTEXT_ESCAPE_COUNT: f32 = 40.0;
pub const REQUEST_ESCAPE_COUNT: f32 = 1.5;
pub const OTHER_ESCAPE_COUNT: f32 = 3.0;
/// The same for a pattern. Other text.
pub const PATTERN_ESCAPE_COUNT: f32 = 12.0;
/// A token that was seen fewer times than this is rare. Other text.
pub const RARE_COUNT: u32 = 63;
/// Patterns are not asked where a context of this level, which is 4 tokens, matches. Other text.
pub const LONG_MATCH: usize = 4;
/// Below this chance, a node's children are looked up only once the draft has come down to this share
/// of it. Other text: it saves a third of the look-ups.
pub const LATE_CHILDREN: (f32, f32) = (0.1, 0.45);
/// Evidence is passed over if it would give a node less than this chance, and its token less than this.
/// Other text.
pub const NEGLIGIBLE_EVIDENCE: (f32, f32) = (6e-4, 0.01);
/// The share of a new row in what is known after its context.
pub const RECYCLING_WEIGHT: f32 = 0.5;
