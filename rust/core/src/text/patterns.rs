//! Strings to look for in a text that grows (Aho and Corasick).
//!
//! The strings form a trie, with a node for each distinct start of one. A search stands at the
//! longest such start that the text ends with. Each node links to the longest whole string that it
//! ends with, and lists no others, so time and memory are linear however the strings overlap. The
//! aho-corasick crate lists them all in every state, which takes gigabytes for "a", "aa" and so on.

use std::collections::VecDeque;
use std::ops::Range;

use crate::error::{Result, ensure};
use crate::limits::MAX_PATTERN_BYTES;

const ROOT: u32 = 0;

#[derive(Default)]
struct Node {
    children: Range<u32>,
    /// How many bytes lead here.
    depth: u32,
    /// The deepest other node whose bytes this one's end with.
    fallback: u32,
    /// The node of the longest whole string that this one's bytes end with, or else the root.
    longest: u32,
}

pub(super) struct Patterns {
    /// Breadth first, and children in the order of their bytes.
    nodes: Vec<Node>,
    /// The byte that leads to each node.
    bytes: Vec<u8>,
}

/// The node whose bytes the searched text begins with. All before them has been dropped.
#[derive(Clone, Copy, Default)]
pub(super) struct Search(u32);

/// `name` is that of the option, and `most` the most bytes in one string.
pub(super) fn check_lengths(name: &str, texts: &[String], most: usize) -> Result<()> {
    ensure!(!texts.iter().any(String::is_empty), "{name} must not hold an empty string");
    let longest = texts.iter().map(String::len).max().unwrap_or(0);
    ensure!(longest <= most, "a string in {name} may have {most} bytes, got {longest}");
    let total: usize = texts.iter().map(String::len).sum();
    ensure!(
        total <= MAX_PATTERN_BYTES,
        "{name} may hold {MAX_PATTERN_BYTES} bytes in all, got {total}"
    );
    Ok(())
}

impl Default for Patterns {
    fn default() -> Self {
        Self { nodes: vec![Node::default()], bytes: vec![0] }
    }
}

impl Patterns {
    /// The `texts` must have passed `check_lengths`.
    pub fn new(mut texts: Vec<String>) -> Self {
        texts.sort_unstable();
        texts.dedup();
        let mut trie = Self::default();
        let mut waiting = VecDeque::from([(ROOT, &texts[..])]);
        while let Some((parent, longer)) = waiting.pop_front() {
            let (depth, first) = (trie.depth(parent), trie.nodes.len() as u32);
            for alike in longer.chunk_by(|a, b| a.as_bytes()[depth] == b.as_bytes()[depth]) {
                let (child, byte) = (trie.nodes.len() as u32, alike[0].as_bytes()[depth]);
                let is_whole = alike[0].len() == depth + 1;
                let fallback =
                    if parent == ROOT { ROOT } else { trie.step(trie.node(parent).fallback, byte) };
                let longest = if is_whole { child } else { trie.node(fallback).longest };
                trie.nodes.push(Node {
                    children: 0..0,
                    depth: depth as u32 + 1,
                    fallback,
                    longest,
                });
                trie.bytes.push(byte);
                waiting.push_back((child, &alike[usize::from(is_whole)..]));
            }
            trie.nodes[parent as usize].children = first..trie.nodes.len() as u32;
        }
        trie
    }

    pub fn is_empty(&self) -> bool {
        self.nodes.len() == 1
    }

    fn node(&self, node: u32) -> &Node {
        &self.nodes[node as usize]
    }

    fn depth(&self, node: u32) -> usize {
        self.node(node).depth as usize
    }

    fn step(&self, mut node: u32, byte: u8) -> u32 {
        loop {
            let Node { children, fallback, .. } = self.node(node);
            match self.bytes[children.start as usize..children.end as usize].binary_search(&byte) {
                Ok(place) => return children.start + place as u32,
                Err(_) if node == ROOT => return ROOT,
                Err(_) => node = *fallback,
            }
        }
    }

    /// Each length of `text` that `search` has yet to read, with the node there.
    fn walk(&self, search: Search, text: &str) -> impl Iterator<Item = (usize, u32)> {
        let read = self.depth(search.0);
        text.as_bytes()[read..].iter().zip(read + 1..).scan(search.0, |node, (&byte, end)| {
            *node = self.step(*node, byte);
            Some((end, *node))
        })
    }

    /// For each byte of `text` past the first `searched`, the strings that end with it, longest first.
    pub fn find(
        &self,
        search: Search,
        text: &str,
        searched: usize,
    ) -> impl Iterator<Item = impl Iterator<Item = Range<usize>>> {
        let longest = |node| Some(self.node(node).longest).filter(|&whole| whole != ROOT);
        self.walk(search, text).filter(move |&(end, _)| end > searched).map(move |(end, node)| {
            std::iter::successors(longest(node), move |&whole| longest(self.node(whole).fallback))
                .map(move |whole| end - self.depth(whole)..end)
        })
    }

    /// Reads the part of the text that cannot change. Returns how much of it no string can begin in,
    /// whatever follows, which the caller must drop.
    pub fn settle(&self, search: &mut Search, settled: &str) -> usize {
        search.0 = self.walk(*search, settled).last().map_or(search.0, |(_, node)| node);
        settled.len() - self.depth(search.0)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::{Patterns, Search};

    fn word(lengths: std::ops::Range<usize>) -> impl Strategy<Value = String> {
        vec(prop::sample::select(&['a', 'a', 'b', '\u{e9}'][..]), lengths)
            .prop_map(String::from_iter)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn it_finds_every_match_and_holds_no_more_than_it_must(
            strings in vec(word(1..6), 0..12),
            pieces in vec(word(0..4), 0..30),
        ) {
            let (patterns, mut search) = (Patterns::new(strings.clone()), Search::default());
            let (mut text, mut dropped) = (String::new(), 0);
            for piece in pieces {
                let searched = text.len();
                text.push_str(&piece);
                let found = patterns.find(search, &text[dropped..], searched - dropped).flatten();
                let found: Vec<_> = found.map(|at| at.start + dropped..at.end + dropped).collect();
                let all = (searched + 1..=text.len()).flat_map(|end| (0..end).map(move |at| at..end));
                let is_one = |part: &str| strings.iter().any(|string| string == part);
                let all: Vec<_> = all.filter(|at| text.get(at.clone()).is_some_and(is_one)).collect();
                prop_assert_eq!(found, all);

                dropped += patterns.settle(&mut search, &text[dropped..]);
                let may_grow = |rest: &str| strings.iter().any(|string| string.starts_with(rest));
                let first = (0..text.len()).find(|&at| text.get(at..).is_some_and(may_grow));
                prop_assert_eq!(dropped, first.unwrap_or(text.len()));
            }
        }
    }
}
