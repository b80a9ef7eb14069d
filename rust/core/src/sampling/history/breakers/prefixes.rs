//! A sorted list, walked as a trie.

use std::ops::Range;

/// The entries that start with the first `length` symbols of a text.
pub struct Prefix {
    pub length: usize,
    /// Those that end there.
    pub equal: Range<usize>,
    /// Those that go on.
    pub longer: Range<usize>,
}

/// Those of the entries `left` that have `symbol` at `place`. All of them must agree before there.
pub fn narrow<Entry, Symbol: Ord>(
    sorted: &[Entry],
    spelling: impl Fn(&Entry) -> &[Symbol],
    left: Range<usize>,
    place: usize,
    symbol: &Symbol,
) -> Prefix {
    // Most steps leave an end of the range where it is, which takes no search to see.
    let split = |range: Range<usize>, is_before: &dyn Fn(&[Symbol]) -> bool| {
        let is_before = |entry: &Entry| is_before(spelling(entry));
        match &sorted[range.clone()] {
            [first, ..] if !is_before(first) => range.start,
            [.., last] if is_before(last) => range.end,
            entries => range.start + entries.partition_point(is_before),
        }
    };
    let start = split(left.clone(), &|symbols| symbols.get(place) < Some(symbol));
    let end = split(start..left.end, &|symbols| symbols[place] == *symbol);
    let ended = split(start..end, &|symbols| symbols.len() == place + 1);
    Prefix { length: place + 1, equal: start..ended, longer: ended..end }
}

/// One `Prefix` for each start of `text`, the shortest first, until no entry of `sorted` fits.
pub fn prefixes<'a, Entry, Symbol: Ord>(
    sorted: &'a [Entry],
    spelling: impl Fn(&Entry) -> &[Symbol] + 'a,
    text: &'a [Symbol],
) -> impl Iterator<Item = Prefix> + 'a {
    let mut left = 0..sorted.len();
    text.iter().enumerate().map_while(move |(place, symbol)| {
        let prefix = narrow(sorted, &spelling, left.clone(), place, symbol);
        left = prefix.longer.clone();
        (prefix.equal.start < left.end).then_some(prefix)
    })
}
