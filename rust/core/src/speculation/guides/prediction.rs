//! Following a predicted output through insertions, deletions and changes.
//!
//! This is the forward algorithm of a small hidden Markov model. The output is either copying from one of a few
//! places in the prediction, or astray. A copy breaks off now and then. A text that is astray resumes at any
//! place that holds its next token: most likely where it broke off, or as far on as it has since come. Far
//! jumps are found by the last four tokens.

use std::sync::Arc;

use super::trust::{Guess, Trust};
use crate::error::{Result, ensure};
use crate::limits::{MAX_PREDICTION, check_ids};

/// The chance at each token that a copy breaks off, and that a text which is astray resumes one.
const BREAK_CHANCE: f32 = 0.02;
const RESUME_CHANCE: f32 = 0.3;
/// The share of resumed copies that follow a pure insertion, and the share that follow a pure replacement.
const EXACT_SHARE: f32 = 0.3;
/// Half of the other jumps are shorter than this, and this share of them goes back.
const USUAL_JUMP: f32 = 8.0;
const BACKWARD_SHARE: f32 = 0.15;
/// How many places are followed at once, and how many occurrences on each side of the break are tried.
const COPIES: usize = 4;
const NEAREST: usize = 6;
const LONG_CONTEXT: usize = 4;

/// Keys with the places just after them, sorted.
struct Index(Vec<(u32, u32)>);

impl Index {
    fn new(keys: impl Iterator<Item = u32>, first_end: usize) -> Self {
        let mut entries: Vec<_> = keys.zip(first_end as u32..).collect();
        entries.sort_unstable();
        Self(entries)
    }

    fn find(&self, key: u32) -> &[(u32, u32)] {
        let rest = &self.0[self.0.partition_point(|entry| entry.0 < key)..];
        &rest[..rest.partition_point(|entry| entry.0 == key)]
    }
}

fn nearest(found: &[(u32, u32)], place: u32) -> impl Iterator<Item = u32> {
    let middle = found.partition_point(|entry| entry.1 <= place);
    found[middle.saturating_sub(NEAREST)..].iter().take(2 * NEAREST).map(|entry| entry.1)
}

fn context_key(tokens: &[u32]) -> u32 {
    tokens.iter().fold(0, |key, token| (key.rotate_left(13) ^ token).wrapping_mul(0x9e37_79b9))
}

pub(super) struct Script {
    tokens: Vec<u32>,
    by_token: Index,
    by_context: Index,
}

/// Where the output may be in the script. The chances add up to 1.
#[derive(Clone, Copy)]
pub(super) struct Alignment {
    /// Each is the place of the next token, with its chance. The likeliest is first.
    copies: [(u32, f32); COPIES],
    astray: f32,
    /// Where the last copy broke off, and how many tokens ago.
    break_place: u32,
    since_break: u32,
    last_tokens: [u32; LONG_CONTEXT],
}

impl Alignment {
    /// An answer may well have some words before what was predicted.
    const START: Self = {
        let mut copies = [(0, 0.0); COPIES];
        copies[0].1 = 0.5;
        Self { copies, astray: 0.5, break_place: 0, since_break: 0, last_tokens: [u32::MAX; _] }
    };

    /// The chance that a copy which resumes now does so at `place`.
    fn resumes_at(&self, place: u32) -> f32 {
        let exact = [self.break_place, self.break_place + self.since_break];
        let side = if place < self.break_place { BACKWARD_SHARE } else { 1.0 - BACKWARD_SHARE };
        let jump = USUAL_JUMP / (place.abs_diff(self.break_place) as f32 + USUAL_JUMP).powi(2);
        let hits = exact.iter().filter(|&&other| other == place).count();
        EXACT_SHARE * hits as f32 + (1.0 - 2.0 * EXACT_SHARE) * side * jump
    }

    pub fn after(mut self, script: &Script, token: u32) -> Self {
        let (likeliest, copying) = (self.copies[0], 1.0 - self.astray);
        if BREAK_CHANCE * likeliest.1 > self.astray {
            (self.break_place, self.since_break) = (likeliest.0, 0);
        }
        self.last_tokens.rotate_left(1);
        self.last_tokens[LONG_CONTEXT - 1] = token;
        let goes_on = |copy: &&(u32, f32)| script.tokens.get(copy.0 as usize) == Some(&token);
        let kept = self.copies.iter().filter(goes_on).filter(|copy| copy.1 > 0.0);
        let mut copies: Vec<_> =
            kept.map(|copy| (copy.0 + 1, copy.1 * (1.0 - BREAK_CHANCE))).collect();

        let astray = self.astray + BREAK_CHANCE * copying;
        let (resuming, occurrences) = (astray * RESUME_CHANCE, script.by_token.find(token));
        // The same places as a copy that goes on would only count it twice.
        for end in nearest(occurrences, self.break_place) {
            if copies.iter().all(|copy| copy.0 != end) {
                copies.push((end, resuming * self.resumes_at(end - 1)));
            }
        }
        let in_context = script.by_context.find(context_key(&self.last_tokens));
        for end in nearest(in_context, self.break_place) {
            let least = resuming * EXACT_SHARE / in_context.len() as f32;
            match copies.iter_mut().find(|copy| copy.0 == end) {
                Some(copy) => copy.1 = copy.1.max(least),
                None => copies.push((end, least)),
            }
        }
        copies.sort_by(|a, b| b.1.total_cmp(&a.1));
        copies.resize(COPIES, (0, 0.0));

        // New text has the script's tokens about as often as the script does.
        let frequency = (occurrences.len() + 1) as f32 / (script.tokens.len() + 256) as f32;
        let astray = (astray * (1.0 - RESUME_CHANCE) * frequency).max(f32::MIN_POSITIVE);
        let total = astray + copies.iter().map(|copy| copy.1).sum::<f32>();
        let copies = std::array::from_fn(|place| (copies[place].0, copies[place].1 / total));
        Self { copies, astray: astray / total, since_break: self.since_break + 1, ..self }
    }

    /// The likeliest first.
    pub fn guesses(&self, script: &Script) -> Vec<Guess> {
        let resumed = [self.break_place, self.break_place + self.since_break]
            .map(|place| (place, self.astray * RESUME_CHANCE * EXACT_SHARE));
        let mut claims: Vec<(u32, f32)> = Vec::new();
        for (place, chance) in self.copies.into_iter().chain(resumed).filter(|copy| copy.1 > 0.01) {
            let Some(&token) = script.tokens.get(place as usize) else { continue };
            match claims.iter_mut().find(|claim| claim.0 == token) {
                Some(claim) => claim.1 += chance,
                None => claims.push((token, chance)),
            }
        }
        claims.sort_by(|a, b| b.1.total_cmp(&a.1));
        let guess = |(token, chance): (u32, f32)| Guess {
            token,
            depth: 0,
            claim: Some(chance * (1.0 - BREAK_CHANCE)),
            path_claim: None,
        };
        claims.into_iter().map(guess).collect()
    }
}

/// What one request's output is expected to be, and how well it has kept to that. A clone shares the tokens.
#[derive(Clone)]
pub struct Prediction {
    pub(super) script: Arc<Script>,
    pub(super) alignment: Alignment,
    pub(super) trust: Trust,
    /// How many of the output's tokens it has seen.
    seen: usize,
}

impl Prediction {
    pub fn new(tokens: Vec<u32>, vocab_size: usize) -> Result<Self> {
        let length = tokens.len();
        ensure!(
            length <= MAX_PREDICTION,
            "prediction may hold {MAX_PREDICTION} tokens, got {length}"
        );
        check_ids("prediction", &tokens, vocab_size)?;
        let by_token = Index::new(tokens.iter().copied(), 1);
        let by_context = Index::new(tokens.windows(LONG_CONTEXT).map(context_key), LONG_CONTEXT);
        let script = Script { tokens, by_token, by_context }.into();
        Ok(Self { script, alignment: Alignment::START, trust: Trust::default(), seen: 0 })
    }

    pub fn tokens(&self) -> &[u32] {
        &self.script.tokens
    }

    /// Whether the output is most likely copying it.
    pub fn is_followed(&self) -> bool {
        let (place, chance) = self.alignment.copies[0];
        chance >= 0.5 && (place as usize) < self.script.tokens.len()
    }

    pub(super) fn push(&mut self, token: u32) {
        (self.alignment, self.seen) = (self.alignment.after(&self.script, token), self.seen + 1);
    }

    /// Reads what it has not seen of the output. Of one that has gone back, it reads the end again.
    pub fn catch_up(&mut self, output: &[u32]) {
        if self.seen > output.len() {
            self.seen = output.len().saturating_sub(2 * LONG_CONTEXT);
        }
        output[self.seen..].iter().for_each(|&token| self.push(token));
    }
}
