//! Incremental suffix matching, for DRY and for no-repeat n-grams.

const NONE: u32 = u32::MAX;

/// An earlier place whose `length` tokens before it equal the end of the history.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Match {
    pub place: u32,
    pub length: u32,
}

/// The live matches of a history's end within a window, kept up to date token by token.
///
/// Places are chained by a hash of the tokens just before them, so a step visits only those that
/// share the history's last two tokens.
#[derive(Clone)]
pub struct Matches {
    /// How many tokens the chains are keyed by. Shorter matches are not tracked.
    gram: usize,
    window: usize,
    /// Tokens before this place are not seen.
    first: usize,
    /// The latest place in each bucket, and for each place the one before it.
    heads: Vec<u32>,
    earlier: Vec<u32>,
    /// Latest place first.
    live: Vec<Match>,
    spare: Vec<Match>,
}

impl Matches {
    pub fn new(least_length: usize, window: usize, first: usize) -> Self {
        let (earlier, live, spare) = Default::default();
        Self {
            gram: least_length.min(2),
            window,
            first,
            heads: vec![NONE; 64],
            earlier,
            live,
            spare,
        }
    }

    pub fn live(&self) -> &[Match] {
        &self.live
    }

    /// Where the window starts in a history of `len` tokens.
    pub fn start(&self, len: usize) -> usize {
        len.saturating_sub(self.window).max(self.first).min(len)
    }

    fn bucket(&self, tokens: &[u32], place: usize) -> usize {
        let context = &tokens[place.saturating_sub(self.gram)..place];
        let key = context.iter().fold(0, |key, &token| key << 32 | u64::from(token));
        (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - self.heads.len().ilog2())) as usize
    }

    /// Chains the places of `tokens` that are new.
    fn index(&mut self, tokens: &[u32]) {
        if tokens.len() > self.heads.len() {
            self.heads = vec![NONE; tokens.len().next_power_of_two()];
            self.earlier.clear();
        }
        for place in self.earlier.len()..tokens.len() {
            let bucket = self.bucket(tokens, place);
            self.earlier.push(std::mem::replace(&mut self.heads[bucket], place as u32));
        }
    }

    /// The places in the window that follow the history's last `gram` tokens, latest first.
    fn places<'a>(&'a self, tokens: &'a [u32]) -> impl Iterator<Item = usize> + 'a {
        let end = tokens.len();
        let lowest = self.start(end) + self.gram;
        let known = |place: u32| (place != NONE).then_some(place as usize);
        std::iter::successors(known(self.heads[self.bucket(tokens, end)]), move |&place| {
            known(self.earlier[place])
        })
        .take_while(move |&place| place >= lowest)
        .filter(move |&place| {
            (1..=self.gram).all(|back| tokens[place - back] == tokens[end - back])
        })
    }

    /// Follows the history, which has grown by `added` tokens.
    pub fn extend(&mut self, tokens: &[u32], added: usize) {
        self.index(tokens);
        if added == 1 { self.step(tokens) } else { self.rebuild(tokens) }
    }

    /// Follows the history, which is about to be cut to `len` tokens.
    pub fn truncate(&mut self, tokens: &[u32], len: usize) {
        for place in (len..tokens.len()).rev() {
            let bucket = self.bucket(tokens, place);
            self.heads[bucket] = self.earlier[place];
        }
        self.earlier.truncate(len);
        self.rebuild(&tokens[..len]);
    }

    /// A match is one longer than the match that ended a place before it, or else it is new.
    fn step(&mut self, tokens: &[u32]) {
        let mut next = std::mem::take(&mut self.spare);
        next.clear();
        let start = self.start(tokens.len());
        let mut old = self.live.iter().peekable();
        for place in self.places(tokens) {
            while old.next_if(|old| old.place as usize >= place).is_some() {}
            let length = match old.peek() {
                Some(old)
                    if old.place as usize + 1 == place
                        && tokens.last() == Some(&tokens[place - 1]) =>
                {
                    old.length as usize + 1
                }
                _ => self.gram,
            };
            next.push(Match { place: place as u32, length: length.min(place - start) as u32 });
        }
        self.spare = std::mem::replace(&mut self.live, next);
    }

    /// Measures every match afresh. This is the Z algorithm, run backwards over the matching places
    /// alone, so no token is compared successfully twice.
    fn rebuild(&mut self, tokens: &[u32]) {
        let mut live = std::mem::take(&mut self.live);
        live.clear();
        let (start, end) = (self.start(tokens.len()), tokens.len());
        // The match that reaches furthest back covers `reach..anchor`.
        let (mut anchor, mut reach, mut mirror) = (end, end, 0);
        for place in self.places(tokens) {
            let mut length = self.gram;
            if place > reach + self.gram {
                let twin = end - (anchor - place);
                while live[mirror].place as usize > twin {
                    mirror += 1;
                }
                length = (live[mirror].length as usize).min(place - reach);
            }
            while place - length > start && tokens[place - length - 1] == tokens[end - length - 1] {
                length += 1;
            }
            if place - length < reach {
                (anchor, reach, mirror) = (place, place - length, 0);
            }
            live.push(Match { place: place as u32, length: length as u32 });
        }
        self.live = live;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn by_definition(matches: &Matches, tokens: &[u32]) -> Vec<Match> {
        let start = matches.start(tokens.len());
        let measure = |place: usize| {
            let pairs = tokens[start..place].iter().rev().zip(tokens.iter().rev());
            Match { place: place as u32, length: pairs.take_while(|(a, b)| a == b).count() as u32 }
        };
        (start..tokens.len())
            .rev()
            .map(measure)
            .filter(|found| found.length as usize >= matches.gram)
            .collect()
    }

    /// Every match that is kept must be a true one, and each next token must have its longest.
    fn check(matches: &Matches, tokens: &[u32]) {
        let longest = |found: &[Match]| {
            let mut lengths = [None; 8];
            for found in found {
                let length = &mut lengths[tokens[found.place as usize] as usize];
                *length = Some(found.length).max(*length);
            }
            lengths
        };
        let all = by_definition(matches, tokens);
        let mut rest = all.iter();
        assert!(matches.live().iter().all(|kept| rest.any(|other| other == kept)));
        assert_eq!(longest(matches.live()), longest(&all));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn matches_follow_every_change(
            (least, window, first, alphabet) in (0..4usize, 1..200usize, 0..6usize, 1..4u32),
            changes in prop::collection::vec((prop::collection::vec(0..6u32, 1..4), 0..12usize), 1..150),
        ) {
            let mut matches = Matches::new(least, window, first);
            let mut tokens = Vec::new();
            for (added, undo) in changes {
                tokens.extend(added.iter().map(|token| token % alphabet));
                matches.extend(&tokens, added.len());
                check(&matches, &tokens);
                if undo < 3 {
                    let len = tokens.len().saturating_sub(undo);
                    matches.truncate(&tokens, len);
                    tokens.truncate(len);
                    check(&matches, &tokens);
                }
            }
        }
    }
}
