//! One sequence to look for, symbol by symbol (Knuth, Morris and Pratt).

/// The state of a search is one number: how much of the needle the text ends with.
#[derive(Debug)]
pub struct Needle<Symbol> {
    symbols: Vec<Symbol>,
    /// For each start of the needle, the longest shorter one that it ends with.
    borders: Vec<usize>,
}

impl<Symbol: Copy + Eq> Needle<Symbol> {
    /// `symbols` must not be empty.
    pub fn new(symbols: &[Symbol]) -> Self {
        let mut needle = Self { symbols: symbols.into(), borders: vec![0, 0] };
        for (matched, &symbol) in symbols.iter().enumerate().skip(1) {
            needle.borders.push(needle.step(needle.borders[matched], symbol));
        }
        needle
    }

    pub fn symbols(&self) -> &[Symbol] {
        &self.symbols
    }

    fn step(&self, mut matched: usize, symbol: Symbol) -> usize {
        while matched > 0 && self.symbols[matched] != symbol {
            matched = self.borders[matched];
        }
        matched + usize::from(self.symbols[matched] == symbol)
    }

    /// Reads `text` up to the end of the first match, and returns the rest. The search then starts afresh.
    pub fn find<'a>(&self, matched: &mut usize, text: &'a [Symbol]) -> Option<&'a [Symbol]> {
        for (place, &symbol) in text.iter().enumerate() {
            *matched = self.step(*matched, symbol);
            if *matched == self.symbols.len() {
                *matched = 0;
                return Some(&text[place + 1..]);
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::Needle;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn it_finds_the_first_match(symbols in vec(0..2u8, 1..7), text in vec(0..2u8, 0..40), cut in 0..40usize) {
            let (needle, mut matched) = (Needle::new(&symbols), 0);
            let (head, tail) = text.split_at(cut.min(text.len()));
            let found = needle.find(&mut matched, head).map(|rest| rest.len() + tail.len());
            let found = found.or_else(|| needle.find(&mut matched, tail).map(<[u8]>::len));
            let start = text.windows(symbols.len()).position(|window| window == symbols);
            prop_assert_eq!(found, start.map(|start| text.len() - start - symbols.len()));
        }
    }
}
