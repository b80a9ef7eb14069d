//! How text breakers become token sequences, in one pass over the vocabulary.

use std::cell::LazyCell;
use std::ops::Range;

use indexmap::IndexSet;

use super::prefixes::prefixes;
use super::table::{Breakers, Head, Tail};
use crate::error::{Result, ensure};
use crate::limits::{MAX_REMAINDERS, check_ids};
use crate::sampling::fields::Breaker;
use crate::text::Vocabulary;

/// Tokenises a text, adding no special tokens.
pub type Encode<'a> = &'a (dyn Fn(&str) -> Result<Vec<u32>> + Sync);

/// A number of bytes that some token ends with, and the breakers that start so and go on.
type Split = (usize, Range<usize>);

impl Breakers {
    /// A token that contains a text is a whole breaker. One that ends with the start of it is
    /// followed by the tokens of the remainder: from `encode`, or else the longest that fit.
    pub fn new(
        vocabulary: &Vocabulary,
        breakers: &[Breaker],
        encode: Option<Encode>,
    ) -> Result<Self> {
        let mut texts: Vec<_> = breakers.iter().filter_map(Breaker::bytes).collect();
        texts.sort_unstable();
        texts.dedup();
        let mut is_used = [false; 256];
        texts.iter().copied().flatten().for_each(|&byte| is_used[usize::from(byte)] = true);

        let mut table = Self::default();
        let splits = table.add_heads(vocabulary, &texts, &is_used);
        let remainders = |(length, breakers): Split| {
            breakers
                .map(|breaker| (breaker, texts[breaker]))
                .map(move |(breaker, text)| (breaker as u32, &text[length..]))
        };
        let bytes: usize =
            splits.iter().cloned().flat_map(remainders).map(|(_, rest)| rest.len()).sum();
        ensure!(
            bytes <= MAX_REMAINDERS,
            "dry_breakers may leave {MAX_REMAINDERS} bytes to tokenise after the tokens that start \
             them, got {bytes}: use fewer or shorter ones"
        );

        let pieces = LazyCell::new(|| sorted_pieces(vocabulary, &is_used));
        for split in splits {
            let mut tails = Vec::new();
            for (breaker, rest) in remainders(split) {
                let tokens = match (encode, std::str::from_utf8(rest)) {
                    (Some(encode), Ok(text)) => encode(text)?,
                    _ => longest_pieces(&pieces, rest).unwrap_or_default(),
                };
                check_ids("the result of encode", &tokens, vocabulary.size())?;
                if !tokens.is_empty() {
                    tails.push(Tail { tokens: tokens.into(), breaker });
                }
            }
            table.add_group(tails);
        }
        Ok(table.with_sequences(breakers.iter().filter_map(Breaker::tokens)))
    }

    /// Returns the splits in the order of their groups, which the caller must add.
    fn add_heads(
        &mut self,
        vocabulary: &Vocabulary,
        texts: &[&[u8]],
        is_used: &[bool; 256],
    ) -> Vec<Split> {
        let mut splits = IndexSet::<Split, foldhash::fast::RandomState>::default();
        let mut head = Head::default();
        for (token, bytes) in vocabulary.tokens() {
            head.groups.clear();
            head.contained.clear();
            for start in (0..bytes.len()).filter(|&start| is_used[usize::from(bytes[start])]) {
                for prefix in prefixes(texts, |text| text, &bytes[start..]) {
                    head.contained.extend(prefix.equal.map(|breaker| breaker as u32));
                    if start + prefix.length == bytes.len() && !prefix.longer.is_empty() {
                        let (group, _) = splits.insert_full((prefix.length, prefix.longer));
                        head.groups.push(group as u32);
                    }
                }
            }
            head.is_whole = !head.contained.is_empty();
            // Keeping only those that matter lets more tokens share a head.
            head.contained.retain(|&breaker| {
                let holds = |&group: &u32| splits[group as usize].1.contains(&(breaker as usize));
                head.groups.iter().any(holds)
            });
            head.contained.sort_unstable();
            head.contained.dedup();
            if head.is_whole || !head.groups.is_empty() {
                self.set_head(token, &head);
            }
        }
        splits.into_iter().collect()
    }
}

/// The tokens that could be a part of a breaker, by their bytes and then their ids.
fn sorted_pieces<'a>(vocabulary: &'a Vocabulary, is_used: &[bool; 256]) -> Vec<(&'a [u8], u32)> {
    let mut pieces: Vec<_> = vocabulary
        .tokens()
        .filter(|(_, bytes)| bytes.iter().all(|&byte| is_used[usize::from(byte)]))
        .map(|(token, bytes)| (bytes, token))
        .collect();
    pieces.sort_unstable();
    pieces
}

/// `None` if taking the longest piece each time cannot spell the bytes.
fn longest_pieces(pieces: &[(&[u8], u32)], mut rest: &[u8]) -> Option<Vec<u32>> {
    let mut tokens = Vec::new();
    while !rest.is_empty() {
        let fitting = prefixes(pieces, |piece| piece.0, rest);
        let longest = fitting.filter(|prefix| !prefix.equal.is_empty()).last()?;
        tokens.push(pieces[longest.equal.start].1);
        rest = &rest[longest.length..];
    }
    Some(tokens)
}
