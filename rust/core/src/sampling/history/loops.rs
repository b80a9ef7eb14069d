//! Loop detection: whether the output ends in one block of tokens, several times over.

use crate::sampling::settings::Settings;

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

    /// It keeps no state, so there is none to rewind. Nearly every length fails at the last token.
    pub fn end(&self, output: &[u32]) -> bool {
        let is_period = |length: usize| {
            let tail = &output[output.len() - length * self.repeats..];
            let earlier = &tail[..tail.len() - length];
            earlier.last() == tail.last() && *earlier == tail[length..]
        };
        output.len() >= self.least_output
            && (self.shortest..=self.longest.min(output.len() / self.repeats)).any(is_period)
    }
}
