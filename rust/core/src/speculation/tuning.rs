//! Every tuned constant of speculation and scheduling, with where its value came from. None can change
//! a token under the rule `match`.
//!
//! "By hand" is a first choice that was kept. "Fake clock" is a value set by hand until the cost curves
//! of `tests/speculation/test_sizing.py` passed. "Replay" is the best of a few values on some 70 recorded
//! texts of SmolLM2, none a benchmark's, timed by the measured curves of both backends with noise.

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
/// While drafts do not pay, only this many nodes a text are grown, unless they promise this many
/// tokens. By hand, to save growing 63 that are then dropped.
pub const PREVIEW_NODES: usize = 3;
pub const PREVIEW_TOKENS: f64 = 1.5;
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
/// A shorter prefill says too little about wide passes. By hand.
pub const SHORTEST_TIMED_PREFILL: usize = 16;

/// Of texts that are awaited together, one is e times as likely to end last for each this many tokens
/// more to go, times the root of the most that any has. Replay.
pub const LAG_SCALE: f64 = 0.5;
/// The share of a pass that a token of the last text is taken to save, since another then lags. Replay.
pub const LAG_WORTH: f64 = 0.5;

// Cost tables

/// Seconds by draft nodes, for a backend that declares no table. By hand: between the measured curves of
/// transformers and llama.cpp on a CPU, so that only likely drafts are tried.
pub const UNKNOWN_COSTS: [(usize, f64); 4] = [(0, 0.02), (1, 0.025), (7, 0.04), (63, 0.18)];
/// A draft model's cost as a share of its target's, unless both declare a table. By hand.
pub const UNKNOWN_DRAFT_MODEL: f64 = 0.15;

// The cost model

/// How many of a width's latest times are kept. By hand: their median survives two outliers.
pub const TIMES_KEPT: usize = 5;
/// After this many steps unmeasured, a width's old times give way to a new one. Fake clock.
pub const STALE_STEPS: u64 = 200;
/// A width that was measured only once counts as unmeasured after this many steps. Replay.
pub const LONE_TIME_STEPS: u64 = 48;
/// A step is taken to cost at most this many plain steps more than its rows would one by one. By hand.
pub const STALL_MARGIN: f64 = 1.0;
/// After this many steps with drafts, a plain one may cost as little as this share of any of them. Replay.
pub const PLAIN_CHECK: (u64, f64) = (3, 0.82);
/// A width measured this often, and within this many steps, shows the machine's drift. By hand.
pub const DRIFT_SAMPLES: usize = 3;
pub const DRIFT_STEPS: u64 = 8;
/// One step moves the slowdown by its ratio to the usual time, within these bounds, to this power.
/// By hand, for a shared machine whose times move by a third.
pub const DRIFT_BOUNDS: (f64, f64) = (0.7, 1.4);
pub const DRIFT_POWER: f64 = 0.3;
/// A measured time may be too high by this share over the square of its samples, and by one part in
/// this many for each step since, up to the last. Fake clock: a dip in the curve is found.
pub const FIRST_UNCERTAINTY: f64 = 0.25;
pub const UNCERTAINTY_STEPS: f64 = 2000.0;
pub const MOST_UNCERTAINTY: f64 = 0.6;
/// Past the widest measured pass, time grows as the rows to a power: this one if nothing is known, and
/// else the measured one plus a margin, within bounds. Fake clock.
pub const UNKNOWN_POWER: f64 = 0.8;
pub const POWER_MARGIN: f64 = 0.2;
pub const POWER_BOUNDS: (f64, f64) = (0.3, 1.0);
/// The upper bound where the power was measured from a single row, which has kernels of its own.
pub const MOST_POWER_FROM_ONE_ROW: f64 = 0.7;
/// An unmeasured width may cost as little as this power of its expected rise. Fake clock.
pub const OPTIMISM: f64 = 0.35;
/// The share of all time that may go to trying widths that seem worse. By hand.
pub const PROBE_SHARE: f64 = 0.01;
/// It grows by the first of these for each unit of possible gain past the second, up to the third.
/// Fake clock: useless drafts cost under 5%, and long good ones are found.
pub const PROBE_BONUS: (f64, f64, f64) = (0.03, 0.7, 0.1);
/// The probe budget at the start, in plain steps. Replay.
pub const FIRST_PROBE_BUDGET: f64 = 0.25;
/// The most that it, and the time that drafts have saved or lost, can be. Fake clock.
pub const MOST_PROBE_BUDGET: f64 = 3.0;
/// A batch's probes count this many times over, at most, since its curve is smoother and it has one for
/// each size. From `benches/batching.py`: at full rate they took a tenth of the time.
pub const BATCH_PROBE_PRICE: usize = 8;
/// A node of chance p counts as p (1 - this (1 - p)). Near break-even little is lost by that, and the
/// best of many noisy estimates is too hopeful. Replay.
pub const CAUTION: f64 = 0.5;
/// A step may take this many plain steps longer than one with a single node, and this many more for each
/// that drafts have just saved, of which this much is kept at each step. Replay.
pub const FIRST_COST_CAP: f64 = 0.6;
pub const COST_CAP_RAISE: f64 = 3.0;
pub const STREAK_MEMORY: f64 = 0.9;
/// A batch's step with at least this many nodes shows what a node costs, and moves the estimate by this
/// share. By hand.
pub const NODE_TIMING: (usize, f64) = (4, 0.3);
/// A width is probed only if it might be this much faster. By hand: less is lost in the noise.
pub const WORTH_A_PROBE: f64 = 1.05;

// Recycling rows

/// Reading a row out of the cache for its likeliest tokens, for each logit. From `scripts/bench`: 64
/// rows of 151,936 take 2.7 ms.
pub const READ_SECONDS: f64 = 3e-10;
/// Rejected nodes' rows are read while that takes at most this share of a step. By hand.
pub const RECYCLING_SHARE: f64 = 0.02;

// A draft model

/// A trial assumes that this share of its tokens is accepted. By hand, for models of one family.
pub const ASSUMED_ACCEPTANCE: f64 = 0.85;
/// That counts as this many tokens for a new request, and this many for a later trial. Fake clock.
pub const FIRST_TRIAL_WEIGHT: f64 = 5.0;
pub const LATER_TRIAL_WEIGHT: f64 = 2.0;
/// Steps between trials of a draft model that does not pay: at first, the factor, and at most. Fake clock.
pub const BACK_OFF: (u32, u32, u32) = (4, 4, 256);
/// A text is taken to have this many tokens to go, and as many more as it has had. By hand.
pub const TOKENS_TO_COME: usize = 96;
/// A trial waits while the draft model's prefill would add more than this share to their time. By hand.
pub const TRIAL_CATCH_UP: f64 = 0.02;
/// This many accepted tokens restore the first back-off, and this many drafts in a row with none end a
/// trial. Fake clock.
pub const CONVINCING_TOKENS: usize = 16;
pub const MOST_MISSES: u32 = 4;
/// Steps with drafts after which one without is due, to compare them with. Fake clock.
pub const STEPS_BEFORE_PLAIN: u64 = 3;
/// The chance at which a chain goes on while nothing has been timed. By hand.
pub const UNTIMED_BREAK_EVEN: f64 = 0.3;
/// How much of an average is kept at each sample: by band, over all bands, and of time. By hand.
pub const BAND_MEMORY: f64 = 0.98;
pub const OVERALL_MEMORY: f64 = 0.95;
pub const TIME_MEMORY: f64 = 0.95;
/// A token of probability p is first taken to be accepted with chance a + b p, as if from this many
/// trials. By hand, for models of one family.
pub const BAND_PRIOR: (f64, f64, f64) = (0.3, 0.65, 4.0);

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
/// The first chance of a pool's token, by how many tokens lead to it, and its weight in trials. By hand.
pub const PHRASE_PRIOR: ([f64; 8], f64) = ([0.08, 0.2, 0.4, 0.55, 0.7, 0.8, 0.88, 0.9], 6.0);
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
