//! How a grammar takes part in a step.

use crate::Mask;
use crate::error::{Result, ensure};

/// An owned [`Mask`]: the tokens that may be drawn.
#[derive(Clone)]
pub enum MaskBuffer {
    /// Token t is bit t % 32 of word t / 32.
    Bits(Vec<u32>),
    /// One byte for each token; any but 0 allows it.
    Bools(Vec<u8>),
}

impl MaskBuffer {
    pub(crate) fn filled(vocab_size: usize, is_allowed: bool) -> Self {
        Self::Bits(vec![if is_allowed { u32::MAX } else { 0 }; vocab_size.div_ceil(32)])
    }

    /// Borrows the buffer as a mask.
    pub fn mask(&self) -> Mask<'_> {
        match self {
            Self::Bits(words) => Mask::Bits(words),
            Self::Bools(bytes) => Mask::Bools(bytes),
        }
    }

    /// A token past its end stays banned.
    pub(crate) fn set(&mut self, token: u32, is_allowed: bool) {
        let (token, bit) = (token as usize, token % 32);
        match self {
            Self::Bits(words) if token / 32 < words.len() => {
                words[token / 32] = words[token / 32] & !(1 << bit) | u32::from(is_allowed) << bit
            }
            Self::Bools(bytes) if token < bytes.len() => bytes[token] = is_allowed.into(),
            _ => {}
        }
    }

    /// The tokens that both masks allow.
    pub(crate) fn of_both(first: Mask, second: Mask, vocab_size: usize) -> Result<Self> {
        let pairs = packed(first, vocab_size)?.into_iter().zip(packed(second, vocab_size)?);
        Ok(Self::Bits(pairs.map(|(first, second)| first & second).collect()))
    }

    /// The first token that it allows, if it allows none but some of `sorted`.
    pub(crate) fn first_if_only(&self, sorted: &[u32], vocab_size: usize) -> Option<u32> {
        let mut allowed = (0..vocab_size as u32).filter(|&token| self.mask().allows(token));
        let is_listed = |token: &u32| sorted.binary_search(token).is_ok();
        allowed.next().filter(|first| is_listed(first) && allowed.all(|token| is_listed(&token)))
    }
}

pub(crate) fn packed(mask: Mask, vocab_size: usize) -> Result<Vec<u32>> {
    if let Mask::Bools(bytes) = mask {
        ensure!(
            Shape: bytes.len() >= vocab_size,
            "a bool mask must have one entry for each of the {vocab_size} tokens, got {}",
            bytes.len()
        );
    }
    let mut words = Vec::new();
    mask.pack(vocab_size, &mut words);
    Ok(words)
}

/// Where one text stands in a grammar. Tokens `ahead` of the text may yet be taken back.
pub trait Constraint: Send {
    /// What may follow the text and then `ahead`. `None` allows all.
    fn mask(&mut self, ahead: &[u32]) -> Result<Option<MaskBuffer>>;

    /// Tokens that are sure to follow the text and then `ahead`, if any are known.
    fn forced(&mut self, ahead: &[u32]) -> Result<Vec<u32>>;

    /// Adds tokens to the text. Only [`restart`](Self::restart) takes them back.
    fn accept(&mut self, tokens: &[u32]) -> Result<()>;

    /// Goes back to the empty text, whatever state an interrupt has left it in.
    fn restart(&mut self) -> Result<()>;

    /// Whether the text and then `ahead` is complete, once `tail` is taken off its end.
    fn may_end_before(&mut self, _ahead: &[u32], _tail: &str) -> Result<bool> {
        Ok(true)
    }

    /// Whether a text may begin with these tokens, even if the masks would have others spell the same. The
    /// question comes before anything is accepted, and `false` is always a valid answer.
    fn can_begin_with(&mut self, _tokens: &[u32]) -> Result<bool> {
        Ok(false)
    }

    /// Whether `accept` or `may_end_before` runs the host's code, and so can be interrupted.
    fn calls_host_after_draw(&self) -> bool {
        true
    }
}

/// Any number of constraints, which must all allow a token.
pub(crate) struct AllOf {
    pub constraints: Vec<Box<dyn Constraint>>,
    pub vocab_size: usize,
}

impl Constraint for AllOf {
    fn mask(&mut self, ahead: &[u32]) -> Result<Option<MaskBuffer>> {
        let mut shared: Option<MaskBuffer> = None;
        for constraint in &mut self.constraints {
            let mask = constraint.mask(ahead)?;
            if let Some(mask) = &mask {
                mask.mask().check_is_bits(self.vocab_size, self.vocab_size)?;
            }
            shared = match (shared, mask) {
                (Some(first), Some(second)) => {
                    Some(MaskBuffer::of_both(first.mask(), second.mask(), self.vocab_size)?)
                }
                (first, second) => first.or(second),
            };
        }
        Ok(shared)
    }

    fn forced(&mut self, ahead: &[u32]) -> Result<Vec<u32>> {
        let mut longest = Vec::new();
        for constraint in &mut self.constraints {
            longest = std::cmp::max_by_key(constraint.forced(ahead)?, longest, Vec::len);
        }
        Ok(longest)
    }

    fn accept(&mut self, tokens: &[u32]) -> Result<()> {
        self.constraints.iter_mut().try_for_each(|constraint| constraint.accept(tokens))
    }

    fn restart(&mut self) -> Result<()> {
        self.constraints.iter_mut().try_for_each(|constraint| constraint.restart())
    }

    fn may_end_before(&mut self, ahead: &[u32], tail: &str) -> Result<bool> {
        for constraint in &mut self.constraints {
            if !constraint.may_end_before(ahead, tail)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn can_begin_with(&mut self, tokens: &[u32]) -> Result<bool> {
        let mut all = self.constraints.iter_mut();
        all.try_fold(true, |so_far, constraint| Ok(so_far && constraint.can_begin_with(tokens)?))
    }

    fn calls_host_after_draw(&self) -> bool {
        self.constraints.iter().any(|constraint| constraint.calls_host_after_draw())
    }
}
