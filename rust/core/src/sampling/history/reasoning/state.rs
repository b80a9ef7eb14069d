//! The budget's state after each token. It depends on the tokens alone, however they came.

use std::sync::Arc;

use super::tags::{ReasoningTags, Tag};
use crate::text::is_white_space;

/// The most tokens past the budget that may go to finishing a character.
const MOST_OVERDRAWN: i64 = 8;

#[derive(Clone, Copy, Default)]
enum Phase {
    #[default]
    Closed,
    /// With this many tokens left. At 0 or less it waits for a character to finish.
    Open(i64),
    /// With this many of the closing tokens said.
    Closing(usize),
    /// In the answer, where no block can open.
    Over,
}

#[derive(Clone, Copy, Default)]
struct State {
    phase: Phase,
    /// How much of the start tag and of the end tag the text ends with.
    matched: [u16; 2],
    /// How many bytes its last character lacks.
    lacking: u8,
    /// How many bytes of a healed prompt are yet to be spelt.
    owed: u32,
}

#[derive(Clone)]
pub struct Reasoning {
    tags: Arc<ReasoningTags>,
    budget: i64,
    /// Whether only the start of the output can open a block.
    is_single: bool,
    now: State,
    /// The state before each token of the output.
    earlier: Vec<State>,
}

fn lacking_after(lacking: u8, byte: u8) -> u8 {
    match byte {
        0x80..0xc0 => lacking.saturating_sub(1),
        0xc2..0xf5 => byte.leading_ones() as u8 - 1,
        _ => 0,
    }
}

impl Reasoning {
    pub fn new(tags: Arc<ReasoningTags>, budget: usize, prompt: &[u32]) -> Self {
        let budget = i64::try_from(budget).unwrap_or(i64::MAX);
        let (now, earlier) = Default::default();
        let mut reasoning = Self { tags, budget, is_single: false, now, earlier };
        reasoning.begin_after(prompt);
        reasoning
    }

    /// Starts afresh, from the part of the prompt that can open a block. The output must be empty.
    pub fn begin_after(&mut self, prompt: &[u32]) {
        self.now = State::default();
        for &token in prompt {
            self.now = self.after(token, || false);
        }
    }

    /// From here on, the first block is the only one. Unless it is open, it `may_open` only at once.
    pub fn allow_one_block(&mut self, may_open: bool) {
        (self.is_single, self.now.matched) = (true, [0; 2]);
        if !(may_open || self.is_open()) {
            self.now.phase = Phase::Over;
        }
    }

    pub fn tags(&self) -> &ReasoningTags {
        &self.tags
    }

    pub fn is_open(&self) -> bool {
        !matches!(self.now.phase, Phase::Closed | Phase::Over)
    }

    /// The tokens that must come next.
    pub fn forced(&self) -> &[u32] {
        if let Phase::Closing(said) = self.now.phase { &self.tags.closing[said..] } else { &[] }
    }

    /// Forces nothing until the output has this many bytes. The output must be empty.
    pub fn wait_for(&mut self, bytes: usize) {
        self.now.owed = bytes.try_into().unwrap_or(u32::MAX);
        if let Phase::Closing(_) = self.now.phase {
            self.now.phase = Phase::Open(0);
        }
    }

    /// If the output `is_looping` with this token, an open block has used up its budget.
    pub fn push(&mut self, token: u32, is_looping: impl FnOnce() -> bool) {
        self.earlier.push(self.now);
        self.now = self.after(token, is_looping);
    }

    /// Goes back to a shorter output.
    pub fn truncate(&mut self, generated: usize) {
        self.now = self.earlier.drain(generated..).next().unwrap_or(self.now);
    }

    fn after(&self, token: u32, is_looping: impl FnOnce() -> bool) -> State {
        let (mut state, bytes) = (self.now, self.tags.bytes(token));
        state.phase = match state.phase {
            phase @ (Phase::Closed | Phase::Over) => phase,
            Phase::Open(left) => Phase::Open(left - 1),
            Phase::Closing(said) if self.tags.closing[said] == token => Phase::Closing(said + 1),
            // A prompt, or tokens from elsewhere, need not say what is forced.
            Phase::Closing(_) => Phase::Open(0),
        };
        for (place, &byte) in bytes.iter().enumerate() {
            state.lacking = lacking_after(state.lacking, byte);
            // A single block was begun from the whole prompt, so the healed token's text is behind it.
            if self.is_single && place < state.owed as usize {
                continue;
            }
            let matched = state.matched[0];
            self.look(&mut state, |tag, matched| {
                matches!(tag, Tag::Text(needle) if needle.find(matched, &[byte]).is_some())
            });
            let may_yet_open =
                state.matched[0] > matched || (matched == 0 && is_white_space(&[byte]));
            if self.is_single && !may_yet_open && matches!(state.phase, Phase::Closed) {
                state.phase = Phase::Over;
            }
        }
        self.look(&mut state, |tag, matched| {
            matches!(tag, Tag::Tokens(needle) if needle.find(matched, &[token]).is_some())
        });
        state.owed = state.owed.saturating_sub(bytes.len().try_into().unwrap_or(u32::MAX));
        state.phase = match state.phase {
            Phase::Closing(said) if said == self.tags.closing.len() => self.after_block(),
            Phase::Open(left) => {
                let left = if left > 0 && is_looping() { 0 } else { left };
                let is_whole = state.lacking == 0 || left <= -MOST_OVERDRAWN;
                let is_due = left <= 0 && is_whole && state.owed == 0;
                if is_due { Phase::Closing(0) } else { Phase::Open(left) }
            }
            phase => phase,
        };
        state
    }

    fn after_block(&self) -> Phase {
        if self.is_single { Phase::Over } else { Phase::Closed }
    }

    /// Shows both tags one symbol, and opens or closes the block if that `completes` one.
    fn look(&self, state: &mut State, completes: impl Fn(&Tag, &mut usize) -> bool) {
        let [starts, ends] = [(&self.tags.start, 0), (&self.tags.end, 1)].map(|(tag, place)| {
            let mut matched = state.matched[place].into();
            let is_complete = completes(tag, &mut matched);
            state.matched[place] = matched as u16;
            is_complete
        });
        match state.phase {
            Phase::Closed if starts => {
                (state.phase, state.matched) = (Phase::Open(self.budget), [0; 2])
            }
            Phase::Closed | Phase::Over => {}
            _ if ends => (state.phase, state.matched) = (self.after_block(), [0; 2]),
            // One within the message would keep the block open for ever.
            Phase::Open(_) if starts => state.phase = Phase::Open(self.budget),
            _ => {}
        }
    }
}
