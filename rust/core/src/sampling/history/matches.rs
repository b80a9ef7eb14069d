//! Incremental suffix matching, for DRY and for no-repeat n-grams.

use std::ops::Range;

const NONE: u32 = u32::MAX;

/// An earlier place whose `length` tokens before it equal the end of the history.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Match {
    pub place: u32,
    pub length: u32,
}

/// With more matches than this, it pays to look for a loop among them.
const MANY: usize = 32;

/// Growing the table chains every place again, which would stall one step of a long history.
const MOST_BUCKETS: usize = 1 << 19;

/// A stretch of the history in which each token equals the one a period before it.
#[derive(Clone, Copy)]
struct Loop {
    start: usize,
    end: usize,
    period: usize,
}

/// The live matches of a history's end within a window, kept up to date token by token.
///
/// Places are chained by a hash of the tokens just before them, so a step visits only those that
/// share the history's last two tokens.
///
/// Where the history ends in a loop, only the matches in its first and last turns are kept. One in
/// between cannot reach past the loop's start, or the loop would start earlier. So the match a period
/// later is as long, and the same token follows both.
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
    /// The latest long loop. It is kept when it ends, since a rewind may lead back into it.
    last_loop: Option<Loop>,
}

impl Matches {
    pub fn new(least_length: usize, window: usize, first: usize) -> Self {
        let (earlier, live, spare) = Default::default();
        Self {
            gram: least_length.clamp(1, 2),
            window,
            first,
            heads: vec![NONE; 64],
            earlier,
            live,
            spare,
            last_loop: None,
        }
    }

    /// For each token that would extend a match, they hold the longest.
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
        let buckets = tokens.len().min(MOST_BUCKETS);
        if buckets > self.heads.len() {
            self.heads = vec![NONE; buckets.next_power_of_two()];
            self.earlier.clear();
        }
        for place in self.earlier.len()..tokens.len() {
            let bucket = self.bucket(tokens, place);
            self.earlier.push(std::mem::replace(&mut self.heads[bucket], place as u32));
        }
    }

    /// The loop in which a history of `len` tokens ends, as far as it is in the window, and the places
    /// in it whose matches are not kept.
    fn open_loop(&self, len: usize) -> Option<(Loop, Range<usize>)> {
        let found = self.last_loop.filter(|found| found.end == len)?;
        let start = found.start.max(self.start(len));
        Some((Loop { start, ..found }, start + found.period + self.gram..len - found.period))
    }

    /// The places in the window that follow the history's last `gram` tokens, latest first.
    fn places<'a>(&'a self, tokens: &'a [u32]) -> impl Iterator<Item = usize> + 'a {
        let end = tokens.len();
        let lowest = self.start(end) + self.gram;
        let (period, skipped) =
            self.open_loop(end).map_or((1, 0..0), |(found, skipped)| (found.period, skipped));
        let mut next = self.heads[self.bucket(tokens, end)];
        std::iter::from_fn(move || {
            while next != NONE && next as usize >= lowest {
                let mut place = next as usize;
                let is_match =
                    (1..=self.gram).all(|back| tokens[place - back] == tokens[end - back]);
                let is_skipped = skipped.contains(&place);
                if is_match && is_skipped {
                    place = skipped.start + (place - skipped.start) % period;
                }
                next = self.earlier[place];
                if is_match && !is_skipped {
                    return Some(place);
                }
            }
            None
        })
    }

    /// Follows the history, which has grown by `added` tokens.
    pub fn extend(&mut self, tokens: &[u32], added: usize) {
        self.index(tokens);
        let (end, mut is_broken) = (tokens.len(), false);
        if let Some(found) = self.last_loop.as_mut().filter(|found| found.end == end - added) {
            while found.end < end && tokens[found.end] == tokens[found.end - found.period] {
                found.end += 1;
            }
            is_broken = found.end < end;
        }
        if added == 1 && !is_broken {
            self.step(tokens)
        } else {
            self.rebuild(tokens)
        }
        self.find_loop(tokens);
    }

    /// Takes up a loop of four turns or more, if it is much longer than the one in use.
    fn find_loop(&mut self, tokens: &[u32]) {
        let end = tokens.len();
        if self.live.len() <= MANY {
            return;
        }
        let loops = self.live.iter().map(|found| {
            let place = found.place as usize;
            Loop { start: place - found.length as usize, end, period: end - place }
        });
        let known = self.open_loop(end).map_or(0, |(found, _)| end - found.start);
        let longest = loops.filter(|found| end - found.start >= (4 * found.period).max(2 * known));
        if let Some(found) = longest.min_by_key(|found| (found.start, found.period)) {
            self.last_loop = Some(found);
            self.rebuild(tokens);
        }
    }

    /// Follows the history, which is about to be cut to `len` tokens.
    pub fn truncate(&mut self, tokens: &[u32], len: usize) {
        for place in (len..tokens.len()).rev() {
            let bucket = self.bucket(tokens, place);
            self.heads[bucket] = self.earlier[place];
        }
        self.earlier.truncate(len);
        let shortened = self.last_loop.map(|found| Loop { end: found.end.min(len), ..found });
        self.last_loop = shortened.filter(|found| found.end >= found.start + 2 * found.period);
        self.rebuild(&tokens[..len]);
        self.find_loop(&tokens[..len]);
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
        let open_loop = self.open_loop(end);
        // The match that reaches furthest back covers `reach..anchor`.
        let (mut anchor, mut reach, mut mirror) = (end, end, 0);
        for place in self.places(tokens) {
            let mut length = self.gram;
            if place > reach + self.gram {
                let twin = end - (anchor - place);
                let known = match &open_loop {
                    Some((found, skipped)) if skipped.contains(&twin) => {
                        let last_turn = skipped.end
                            + (twin + found.period - skipped.end % found.period) % found.period;
                        let later = live.partition_point(|other| other.place as usize > last_turn);
                        (live[later].length as usize).min(twin - found.start)
                    }
                    _ => {
                        while live[mirror].place as usize > twin {
                            mirror += 1;
                        }
                        live[mirror].length as usize
                    }
                };
                length = known.min(place - reach);
            }
            if let Some((found, _)) = open_loop.as_ref().filter(|open| open.0.period == end - place)
            {
                length = length.max(place.saturating_sub(found.start));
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
    use crate::sampling::noise::uniform;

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

    /// Loops within loops, which break off, resume and are rewound into.
    #[test]
    fn a_loop_keeps_few_matches_and_loses_none_that_count() {
        let mut skipped = 0;
        for seed in 0..150 {
            let mut rolls = 0..;
            let mut roll =
                |bound: usize| (uniform(seed, rolls.next().unwrap(), 0) * bound as f64) as usize;
            let mut matches = Matches::new(1 + roll(2), [usize::MAX, 90, 300][roll(3)], roll(9));
            let mut tokens: Vec<u32> = (0..6).map(|_| roll(3) as u32).collect();
            matches.extend(&tokens, 6);
            for _ in 0..8 {
                let longest = [2, 6, tokens.len()][roll(3)];
                let period = 1 + roll(longest).min(tokens.len() - 1);
                for _ in 0..roll(120) {
                    let added = if roll(20) == 0 { 1 + roll(60) } else { 1 };
                    for _ in 0..added {
                        let looped = tokens[tokens.len().saturating_sub(period)];
                        tokens.push(if roll(150) == 0 { roll(4) as u32 } else { looped });
                    }
                    matches.extend(&tokens, added);
                    check(&matches, &tokens);
                    if roll(15) == 0 {
                        let most = [4, 50][roll(2)];
                        let len = tokens.len().saturating_sub(roll(most)).max(6);
                        matches.truncate(&tokens, len);
                        tokens.truncate(len);
                        check(&matches, &tokens);
                    }
                    skipped += usize::from(matches.open_loop(tokens.len()).is_some());
                }
                tokens.push(roll(4) as u32);
                matches.extend(&tokens, 1);
            }
        }
        assert!(skipped > 5000, "{skipped}");

        let (mut matches, tokens) = (Matches::new(2, usize::MAX, 0), [1, 2, 3].repeat(10_000));
        matches.extend(&tokens, tokens.len());
        assert!(matches.live().len() <= 3);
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
