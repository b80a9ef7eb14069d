//! Loop detection: whether the output ends in one block of tokens, several times over.

use crate::sampling::settings::Settings;

/// Blocks up to this long are compared with no allocation.
const USUAL_LENGTH: usize = 64;

#[derive(Clone, Copy)]
pub struct Loops {
    repeats: usize,
    shortest: usize,
    longest: usize,
    /// An output of fewer tokens is never a loop.
    least_output: usize,
}

impl Loops {
    pub fn new(settings: &Settings) -> Option<Self> {
        (settings.loop_repeats > 0).then_some(Self {
            repeats: settings.loop_repeats,
            shortest: settings.loop_min_length,
            longest: settings.loop_max_length,
            least_output: if settings.min_tokens_holds_stops { settings.min_tokens } else { 0 },
        })
    }

    /// It keeps no state, so there is none to rewind. This is the Z algorithm, run backwards, so no
    /// token is compared successfully twice.
    pub fn end(&self, output: &[u32]) -> bool {
        let longest = self.longest.min(output.len() / self.repeats);
        if output.len() < self.least_output || longest < self.shortest {
            return false;
        }
        let tail = &output[output.len() - longest * self.repeats..];
        let back = |distance: usize| tail[tail.len() - 1 - distance];
        // For each length of block, how many of the last tokens equal those a block before them.
        let (mut few, mut many) = ([0; USUAL_LENGTH + 1], Vec::new());
        many.resize(if longest > USUAL_LENGTH { longest + 1 } else { 0 }, 0);
        let agreeing: &mut [u32] = if many.is_empty() { &mut few } else { &mut many };
        // The length whose agreement reaches furthest back, and how far.
        let (mut anchor, mut reach) = (0, 0);
        (1..=longest).filter(|&length| back(length) == back(0)).any(|length| {
            let is_known = length < reach;
            let mut count =
                if is_known { (agreeing[length - anchor] as usize).min(reach - length) } else { 0 };
            while length + count < tail.len() && back(count) == back(length + count) {
                count += 1;
            }
            if length + count > reach {
                (anchor, reach) = (length, length + count);
            }
            agreeing[length] = count as u32;
            length >= self.shortest && length + count >= length * self.repeats
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::Loops;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_loop_is_found_as_it_is_defined(
            runs in vec((vec(0..2u32, 1..5), 1..30usize), 1..6),
            (repeats, shortest, more) in (2..5usize, 1..80usize, 0..40usize),
        ) {
            let text: Vec<_> = runs.iter().flat_map(|(run, times)| run.repeat(*times)).collect();
            let (text, longest) = (text.repeat(3), shortest + more);
            let loops = Loops { repeats, shortest, longest, least_output: 0 };
            for output in (0..=text.len()).map(|len| &text[..len]) {
                let is_loop = (shortest..=longest.min(output.len()))
                    .any(|length| output.ends_with(&output[output.len() - length..].repeat(repeats)));
                prop_assert_eq!(loops.end(output), is_loop);
            }
        }
    }
}
