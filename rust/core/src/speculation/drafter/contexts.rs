//! The contexts under which a token is counted, each as a hash. A collision only spoils a guess.

use super::successors::Tally;
use crate::speculation::tuning::RARE_COUNT;

/// The lengths of context that are counted.
pub const ORDERS: [usize; 8] = [0, 1, 2, 3, 4, 6, 10, 20];
pub const LONGEST: usize = ORDERS[ORDERS.len() - 1];

/// The contexts that are no suffix of the text. They speak where a suffix has just been broken.
#[derive(Clone, Copy)]
pub enum Pattern {
    /// The token before the last, which takes a copy up again after one changed token.
    Gap,
    /// The three tokens before the last two, which do so after two.
    WideGap,
    /// How often the last token has been seen, if that is seldom. Rare tokens are followed alike.
    Rare,
    /// The last token and what followed it last time, as in a numbered list.
    Sequel,
}

pub type Key = u32;

fn mix(hash: u64, token: u32) -> u64 {
    (hash.rotate_left(29) ^ u64::from(token)).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

fn key(hash: u64) -> Key {
    (hash >> 32) as Key
}

/// The contexts that end one text.
#[derive(Clone, Copy)]
pub struct Contexts<'a> {
    text: &'a [u32],
    keys: [Key; ORDERS.len()],
    known: usize,
}

impl<'a> Contexts<'a> {
    pub fn of(text: &'a [u32]) -> Self {
        let mut contexts = Self { text, keys: [0; ORDERS.len()], known: 1 };
        let mut hash = 0x2545_f491_4f6c_dd1d_u64;
        for (&token, length) in text.iter().rev().zip(1..=LONGEST) {
            hash = mix(hash, token);
            if length == ORDERS[contexts.known] {
                contexts.keys[contexts.known] = key(hash);
                contexts.known += 1;
            }
        }
        contexts
    }

    /// One for each order that the text is long enough for, the shortest first.
    pub fn suffixes(&self) -> &[Key] {
        &self.keys[..self.known]
    }

    /// `after_last` is what is known to have followed the last token.
    pub fn pattern(&self, pattern: Pattern, after_last: Option<&Tally>) -> Option<Key> {
        let of = |words: &[u32]| {
            key(words.iter().fold(0x6a09_e667_f3bc_c908 + pattern as u64, |hash, &word| {
                mix(mix(hash, 0), word)
            }))
        };
        match (pattern, self.text) {
            (Pattern::Gap, &[.., before, _]) => Some(of(&[before])),
            (Pattern::WideGap, &[.., first, second, third, _, _]) => {
                Some(of(&[first, second, third]))
            }
            (Pattern::Rare, [_, ..]) => {
                let seen = after_last.map_or(0, |tally| tally.total);
                (seen < RARE_COUNT).then(|| of(&[(seen + 1).ilog2() / 2]))
            }
            (Pattern::Sequel, &[.., last]) => Some(of(&[last, after_last?.latest()])),
            _ => None,
        }
    }
}
