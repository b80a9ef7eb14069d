//! The constraint of an output with sections: free thinking, and then an answer or tool calls, each under
//! its own constraint. A grammar that starts after a trigger is the same thing, with the trigger as the end
//! of the thinking.
//!
//! Inside the answer or the calls, tokens go straight to that constraint. Before that a mask has two parts.
//! Most tokens touch no tag, and one base mask decides them all. The few that go on with a tag, or run past
//! one, are each tried on a copy of the scanner. Where a constraint begins in the middle of a token, it is
//! shown other tokens for the rest, and so need know nothing of this.

use std::sync::Arc;

use foldhash::HashMap;

use super::constraint::{Constraint, MaskBuffer};
use crate::error::{Error, Result};
use crate::text::{
    Place, Scanner, Section, Tags, Vocabulary, WHITE_SPACE, after_white_space, is_white_space,
};

/// Where the answer is constrained, no more white space may come before it once there is this much.
const MOST_SPACE: usize = 8;
/// Tokens are searched for only this much of each text that opens the calls, since many begin alike.
const OPENER_START: usize = 8;

/// What may follow the thinking, beside tool calls.
pub enum Answer {
    Free,
    /// With its first mask, and the bytes with which that lets it begin.
    Constrained {
        constraint: Box<dyn Constraint>,
        mask: Option<MaskBuffer>,
        bytes: Vec<u8>,
    },
    /// A tool must be called.
    Absent,
}

impl Answer {
    pub fn constrained(
        mut constraint: Box<dyn Constraint>,
        vocabulary: &Vocabulary,
    ) -> Result<Self> {
        let (mask, mut is_first) = (constraint.mask(&[])?, [false; 256]);
        if let Some(mask) = mask.as_ref().map(MaskBuffer::mask) {
            let allowed = (0..vocabulary.size() as u32).filter(|&token| mask.allows(token));
            let firsts = allowed.filter_map(|token| vocabulary.piece(token).first());
            firsts.for_each(|&byte| is_first[byte as usize] = true);
        }
        let bytes = (0..=255).filter(|&byte| is_first[byte as usize]).collect();
        Ok(Self::Constrained { constraint, mask, bytes })
    }

    /// The white space that cannot be the answer's own.
    pub fn gap(&self) -> Vec<u8> {
        let own = if let Self::Constrained { bytes, .. } = self { &bytes[..] } else { &[] };
        WHITE_SPACE.into_iter().filter(|byte| !own.contains(byte)).collect()
    }

    pub fn is_free(&self) -> bool {
        matches!(self, Self::Free)
    }

    fn can_begin_with(&mut self, tokens: &[u32]) -> Result<bool> {
        match (self, tokens) {
            (Self::Free | Self::Constrained { mask: None, .. }, _) | (_, []) => Ok(true),
            (Self::Constrained { mask: Some(mask), .. }, &[token]) if mask.mask().allows(token) => {
                Ok(true)
            }
            (Self::Constrained { constraint, .. }, _) => constraint.can_begin_with(tokens),
            (Self::Absent, _) => Ok(false),
        }
    }
}

/// Where a text stands.
#[derive(Clone)]
struct Walk {
    scanner: Scanner,
    /// The last tokens, as far back as the scanner holds bytes.
    waiting: Vec<u32>,
    /// The bytes of white space before the answer.
    space: usize,
    /// The tokens that the answer's or the calls' constraint has yet to accept.
    inner: Vec<u32>,
}

pub struct Sections {
    tags: Arc<Tags>,
    vocabulary: Arc<Vocabulary>,
    vocab_size: usize,
    answer: Answer,
    /// With none, a token that would begin the calls is banned.
    calls: Option<Box<dyn Constraint>>,
    /// The tokens that are banned in the thinking, if the text may not end there.
    banned_ends: Option<Vec<u32>>,
    /// The tokens that may hold a whole tag.
    holding: Vec<u32>,
    start: Place,
    accepted: Walk,
    /// Where nothing is held: by the place, and whether more white space may come.
    masks: HashMap<(Place, bool), Option<MaskBuffer>>,
}

impl Walk {
    fn new(place: Place) -> Self {
        Self { scanner: Scanner::new(place), waiting: Vec::new(), space: 0, inner: Vec::new() }
    }

    fn is_before_answer(&self) -> bool {
        matches!(self.scanner.place, Place::Gap { .. } | Place::Opening { .. })
    }
}

impl Sections {
    pub fn new(
        (tags, start): (Arc<Tags>, Place),
        (vocabulary, vocab_size): (Arc<Vocabulary>, usize),
        answer: Answer,
        calls: Option<Box<dyn Constraint>>,
        banned_ends: Option<Vec<u32>>,
    ) -> Self {
        // Sorted now, so that no step has to.
        vocabulary.sorted();
        let mut sought: Vec<_> =
            tags.call_openers.iter().map(|text| &text[..text.len().min(OPENER_START)]).collect();
        sought.extend(tags.thinking_end.iter().map(|tag| tag.symbols()));
        sought.sort_unstable();
        sought.dedup();
        let holding = sought.into_iter().flat_map(|text| vocabulary.containing(text)).collect();
        let (accepted, masks) = (Walk::new(start), HashMap::default());
        Self {
            tags,
            vocabulary,
            vocab_size,
            answer,
            calls,
            banned_ends,
            holding,
            start,
            accepted,
            masks,
        }
    }

    /// The constraint that a text at this place is inside.
    fn inside(&mut self, place: Place) -> Option<&mut Box<dyn Constraint>> {
        match (place, &mut self.answer) {
            (Place::Calls, _) => self.calls.as_mut(),
            (Place::Prose, Answer::Constrained { constraint, .. }) => Some(constraint),
            _ => None,
        }
    }

    /// Tokens for the last `length` bytes of `tokens`: the same ones, but for one that is cut.
    fn last_bytes(&self, tokens: &[u32], mut length: usize) -> Option<Vec<u32>> {
        for (place, &token) in tokens.iter().enumerate().rev() {
            let piece = self.vocabulary.piece(token);
            if length == piece.len() {
                return Some(tokens[place..].into());
            } else if length < piece.len() {
                // Tens of thousands of words come after a space, so each gets only one look.
                let stand_in = match &piece[piece.len() - length..] {
                    [] => Vec::new(),
                    rest @ [first, ..] if first.is_ascii_alphanumeric() || !first.is_ascii() => {
                        vec![*self.vocabulary.spelling(rest).last()?]
                    }
                    rest => self.vocabulary.longest_tokens(rest)?,
                };
                return Some([&stand_in, &tokens[place + 1..]].concat());
            }
            length -= piece.len();
        }
        Some(Vec::new())
    }

    /// Returns how many bytes entered a constraint from outside, or `None` if no tokens can stand for them.
    fn push(&self, walk: &mut Walk, token: u32) -> Option<usize> {
        let (piece, is_free) = (self.vocabulary.piece(token), self.answer.is_free());
        if walk.scanner.place == Place::Calls || (walk.scanner.place == Place::Prose && !is_free) {
            walk.inner.push(token);
            return Some(0);
        }
        let mut entered = 0;
        walk.scanner.push(&self.tags, piece, |section, bytes| {
            let is_inside = section == Section::Calls || (section == Section::Content && !is_free);
            entered += if is_inside { bytes.len() } else { 0 };
        });
        let held = walk.scanner.held.len();
        walk.waiting.extend((entered + held > 0 && !piece.is_empty()).then_some(token));
        if entered > 0 {
            walk.inner = self.last_bytes(&walk.waiting, entered)?;
        }
        walk.waiting.drain(..walk.waiting.len().saturating_sub(held));
        let is_space = walk.is_before_answer() && is_white_space(piece);
        walk.space = if is_space { walk.space + piece.len() } else { 0 };
        Some(entered)
    }

    fn walk(&self, ahead: &[u32]) -> Result<Walk> {
        let mut walk = self.accepted.clone();
        for &token in ahead {
            let refusal = || format!("the grammar failed: it does not allow token {token} here");
            self.push(&mut walk, token).ok_or_else(|| Error::DeadEnd(refusal()))?;
        }
        Ok(walk)
    }

    /// The answer's constraint with the bytes that are held as its tokens, if they can be its start.
    fn held_as_answer(&mut self, walk: &Walk) -> Result<Option<(&mut dyn Constraint, Vec<u32>)>> {
        let Some(tokens) = self.last_bytes(&walk.waiting, walk.scanner.held.len()) else {
            return Ok(None);
        };
        let can_begin = self.answer.can_begin_with(&tokens)?;
        Ok(self
            .inside(Place::Prose)
            .filter(|_| can_begin)
            .map(|answer| (&mut **answer as _, tokens)))
    }

    fn base_mask(&mut self, walk: &Walk) -> Result<Option<MaskBuffer>> {
        if let (Place::Thinking, Some(ends)) = (walk.scanner.place, &self.banned_ends) {
            let mut mask = MaskBuffer::filled(self.vocab_size, true);
            ends.iter().for_each(|&token| mask.set(token, false));
            return Ok(Some(mask));
        }
        if self.answer.is_free() || !walk.is_before_answer() {
            return Ok(None);
        }
        match self.held_as_answer(walk)? {
            Some((answer, tokens)) => answer.mask(&tokens),
            None => Ok(Some(MaskBuffer::filled(self.vocab_size, false))),
        }
    }

    /// The tokens that the base mask may be wrong about, and some others.
    fn candidates(&self, walk: &Walk) -> Vec<u32> {
        let (tags, held) = (&self.tags, &walk.scanner.held[..]);
        let mut tokens = self.holding.clone();
        let ends = tags.thinking_end.iter().map(|tag| tag.symbols());
        for tag in ends.chain(tags.openers(false).map(|opener| opener.0)) {
            let starts = held.len().saturating_sub(tag.len() - 1)..held.len();
            let rests = starts.filter_map(|start| tag.strip_prefix(&held[start..]));
            tokens.extend(rests.flat_map(|rest| self.vocabulary.starting_with(rest)));
        }
        if let (Place::Gap { may_think } | Place::Opening { may_think }, false) =
            (walk.scanner.place, self.answer.is_free())
        {
            let word = after_white_space(held);
            let rests = tags.openers(may_think).filter_map(|opener| opener.0.strip_prefix(word));
            let mut next_bytes: Vec<_> = rests.filter_map(|rest| rest.first().copied()).collect();
            next_bytes.sort_unstable();
            next_bytes.dedup();
            tokens
                .extend(next_bytes.iter().flat_map(|&byte| self.vocabulary.starting_with(&[byte])));
            if let Answer::Constrained { bytes, .. } = &self.answer {
                next_bytes.extend(bytes.iter().filter(|_| held.is_empty()));
            }
            if word.is_empty() {
                self.add_spaced(&mut Vec::new(), &next_bytes, &mut tokens);
            }
        }
        tokens.retain(|&token| (token as usize) < self.vocab_size);
        tokens
    }

    /// Adds the tokens of more white space than `space`, alone or before one of `next_bytes`.
    fn add_spaced(&self, space: &mut Vec<u8>, next_bytes: &[u8], tokens: &mut Vec<u32>) {
        for byte in WHITE_SPACE {
            space.push(byte);
            if space.len() <= MOST_SPACE && !self.vocabulary.starting_with(space).is_empty() {
                tokens.extend(self.vocabulary.spelling(space));
                for &next in next_bytes {
                    tokens.extend(self.vocabulary.starting_with(&[space, &[next][..]].concat()));
                }
                self.add_spaced(space, next_bytes, tokens);
            }
            space.pop();
        }
    }

    /// Whether a token may come next, unless the base mask knows that.
    fn verdict(&mut self, before: &Walk, token: u32) -> Result<Option<bool>> {
        let (mut walk, piece) = (before.clone(), self.vocabulary.piece(token));
        let is_based_on_answer = before.is_before_answer() && !self.answer.is_free();
        let has_room = before.space < MOST_SPACE || !is_white_space(piece);
        let undecided = before.scanner.held.len() + piece.len();
        let Some(entered) = self.push(&mut walk, token) else { return Ok(Some(false)) };
        Ok(match (walk.scanner.place, &mut self.calls) {
            (Place::Calls, Some(calls)) => Some(calls.can_begin_with(&walk.inner)?),
            (Place::Calls, None) => Some(false),
            _ if entered == 0 => (is_based_on_answer && has_room).then_some(true),
            _ if is_based_on_answer && entered == undecided => None,
            _ => Some(self.answer.can_begin_with(&walk.inner)?),
        })
    }

    fn mask_outside(&mut self, walk: &Walk) -> Result<Option<MaskBuffer>> {
        let key =
            walk.scanner.held.is_empty().then_some((walk.scanner.place, walk.space < MOST_SPACE));
        if let Some(known) = key.and_then(|key| self.masks.get(&key)) {
            return Ok(known.clone());
        }
        let mut mask = self.base_mask(walk)?;
        for token in self.candidates(walk) {
            match (self.verdict(walk, token)?, &mut mask) {
                (Some(is_allowed), Some(mask)) => mask.set(token, is_allowed),
                (Some(false), None) => {
                    mask.insert(MaskBuffer::filled(self.vocab_size, true)).set(token, false)
                }
                _ => {}
            }
        }
        self.masks.extend(key.map(|key| (key, mask.clone())));
        Ok(mask)
    }
}

impl Constraint for Sections {
    fn mask(&mut self, ahead: &[u32]) -> Result<Option<MaskBuffer>> {
        let walk = self.walk(ahead)?;
        match self.inside(walk.scanner.place) {
            Some(constraint) => constraint.mask(&walk.inner),
            None => self.mask_outside(&walk),
        }
    }

    fn forced(&mut self, ahead: &[u32]) -> Result<Vec<u32>> {
        let walk = self.walk(ahead)?;
        // Only white space could come first.
        let place = match walk.scanner.place {
            Place::Gap { may_think: false } if matches!(self.answer, Answer::Absent) => {
                Place::Calls
            }
            place => place,
        };
        self.inside(place).map_or(Ok(Vec::new()), |constraint| constraint.forced(&walk.inner))
    }

    fn accept(&mut self, tokens: &[u32]) -> Result<()> {
        self.accepted = self.walk(tokens)?;
        let (place, inner) =
            (self.accepted.scanner.place, std::mem::take(&mut self.accepted.inner));
        self.inside(place).map_or(Ok(()), |constraint| constraint.accept(&inner))
    }

    fn restart(&mut self) -> Result<()> {
        self.accepted = Walk::new(self.start);
        for place in [Place::Prose, Place::Calls] {
            self.inside(place).map_or(Ok(()), |constraint| constraint.restart())?;
        }
        Ok(())
    }

    fn may_end_before(&mut self, ahead: &[u32], tail: &str) -> Result<bool> {
        let walk = self.walk(ahead)?;
        match walk.scanner.place {
            Place::Thinking => Ok(self.banned_ends.is_none()),
            // A stop string is looked for in the prose alone, so this one came before the calls.
            Place::Calls if !tail.is_empty() => Ok(true),
            _ if walk.is_before_answer() && !self.answer.is_free() => {
                let answer = self.held_as_answer(&walk)?;
                answer.map_or(Ok(false), |(answer, tokens)| answer.may_end_before(&tokens, tail))
            }
            place => {
                self.inside(place).map_or(Ok(true), |inner| inner.may_end_before(&walk.inner, tail))
            }
        }
    }

    fn calls_host_after_draw(&self) -> bool {
        matches!(&self.answer, Answer::Constrained { constraint, .. } if constraint.calls_host_after_draw())
    }
}
