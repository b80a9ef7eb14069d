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

/// One `Prefix` for each start of `text`, the shortest first, until no entry of `sorted` fits.
pub fn prefixes<'a, Entry, Symbol: Ord>(
    sorted: &'a [Entry],
    spelling: impl Fn(&Entry) -> &[Symbol] + 'a,
    text: &'a [Symbol],
) -> impl Iterator<Item = Prefix> + 'a {
    let mut left = 0..sorted.len();
    text.iter().enumerate().map_while(move |(place, symbol)| {
        let (entries, first) = (&sorted[left.clone()], left.start);
        let start = entries.partition_point(|entry| spelling(entry).get(place) < Some(symbol));
        let entries = &entries[start..];
        let entries =
            &entries[..entries.partition_point(|entry| spelling(entry)[place] == *symbol)];
        let ended = entries.partition_point(|entry| spelling(entry).len() == place + 1);
        let equal = first + start..first + start + ended;
        left = equal.end..equal.start + entries.len();
        (!entries.is_empty()).then(|| Prefix { length: place + 1, equal, longer: left.clone() })
    })
}
