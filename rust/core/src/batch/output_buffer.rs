//! A request's output. Tokens wait here, with their text and their reports, while a banned string
//! may still take them back. A token is named by its position in the history.

use std::collections::VecDeque;

use super::step::{FinishReason, Output, Run};
use crate::error::{Result, ensure};
use crate::limits::MAX_BACKTRACKS;
use crate::sampling::Logprobs;
use crate::text::{BanMatcher, TextStream};

/// A token that has been drawn and not yet given out.
#[derive(Clone)]
pub(super) struct Held {
    pub token: u32,
    pub is_drafted: bool,
    pub logprobs: Option<Logprobs>,
}

#[derive(Clone)]
struct Entry {
    held: Held,
    /// What may be shown with it.
    text: String,
    /// The text as it was before, if there are banned strings.
    before: Option<Box<(Option<TextStream>, BanMatcher)>>,
}

/// What a token leads to.
pub(super) enum Event {
    Stop(String),
    /// A banned string, which begins in the token at this position.
    Banned(usize),
}

#[derive(Clone)]
pub(super) struct OutputBuffer {
    stream: Option<TextStream>,
    matcher: Option<BanMatcher>,
    /// How many more tokens are held than may begin a banned string.
    margin: usize,
    /// The length of the history that is final.
    released: usize,
    entries: VecDeque<Entry>,
    /// Each position, in order, with a token that is banned after the present text up to there.
    bans: Vec<(usize, u32)>,
    /// Since a token was last given out.
    backtracks: usize,
}

impl OutputBuffer {
    pub fn new(
        prompt_len: usize,
        stream: Option<TextStream>,
        matcher: Option<BanMatcher>,
        margin: usize,
    ) -> Self {
        let (entries, bans) = Default::default();
        Self { stream, matcher, margin, released: prompt_len, entries, bans, backtracks: 0 }
    }

    pub fn released(&self) -> usize {
        self.released
    }

    fn len(&self) -> usize {
        self.released + self.entries.len()
    }

    /// The tokens that may not come next.
    pub fn bans(&self) -> impl Iterator<Item = u32> {
        self.bans.iter().rev().take_while(|ban| ban.0 == self.len()).map(|ban| ban.1)
    }

    /// Adds a token that has no text.
    pub fn push_end(&mut self, held: Held) {
        let before = self.matcher.clone().map(|matcher| (self.stream.clone(), matcher).into());
        self.entries.push_back(Entry { held, text: String::new(), before });
    }

    /// A stop string counts only if `may_stop`, which is given the text from its start on.
    pub fn push(
        &mut self,
        held: Held,
        may_stop: impl FnMut(&str) -> Result<bool>,
    ) -> Result<Option<Event>> {
        let (token, position) = (held.token, self.len());
        self.push_end(held);
        if let Some(matcher) = &mut self.matcher
            && let Some(start) = matcher.push(token, position)?
        {
            return Ok(Some(Event::Banned(start)));
        }
        let (Some(stream), Some(entry)) = (&mut self.stream, self.entries.back_mut()) else {
            return Ok(None);
        };
        Ok(stream.push(token, &mut entry.text, may_stop)?.map(|stop| Event::Stop(stop.into())))
    }

    /// Where a banned string begins that only the end of the text completes.
    pub fn ban_at_end(&mut self) -> Result<Option<usize>> {
        let last = self.len() - 1;
        self.matcher.as_mut().map_or(Ok(None), |matcher| matcher.finish(last))
    }

    /// Takes back the token at `position` and all after it, and bans it there. Returns the new length.
    ///
    /// What was given out stands, so the ban falls on the first token after that if need be.
    pub fn backtrack(&mut self, position: usize) -> Result<usize> {
        ensure!(
            DeadEnd: !self.entries.is_empty(),
            "no token is left: banned_strings leave no way on from the text so far, as when one \
             is in what a grammar or the reasoning budget forces"
        );
        self.backtracks += 1;
        ensure!(
            DeadEnd: self.backtracks <= MAX_BACKTRACKS,
            "banned_strings sent the text back {MAX_BACKTRACKS} times in a row, and it found no way on"
        );
        let position = position.max(self.released);
        let first = self.entries.drain(position - self.released..).next();
        let Some(Entry { held, before: Some(before), .. }) = first else {
            unreachable!("a banned string begins in a token that was matched")
        };
        (self.stream, self.matcher) = (before.0, Some(before.1));
        self.bans.truncate(self.bans.partition_point(|ban| ban.0 <= position));
        self.bans.push((position, held.token));
        Ok(position)
    }

    /// Gives out the tokens that can no longer be taken back.
    pub fn release(&mut self, output: &mut Output) {
        let end = self.matcher.as_ref().map_or(self.len(), |matcher| {
            matcher.earliest_start().unwrap_or(self.len()).saturating_sub(self.margin)
        });
        self.release_up_to(end, output);
    }

    /// Gives out all the rest. A text that has a stop string ends where that begins.
    pub fn finish(&mut self, reason: FinishReason, output: &mut Output) -> Result<()> {
        output.finish_reason = Some(reason);
        self.release_up_to(self.len(), output);
        let stream = self.stream.as_mut().filter(|_| output.stop_string.is_none());
        stream.map_or(Ok(()), |stream| stream.finish(&mut output.text))
    }

    fn release_up_to(&mut self, end: usize, output: &mut Output) {
        if end <= self.released {
            return;
        }
        for Entry { held, text, .. } in self.entries.drain(..end - self.released) {
            let Held { token, is_drafted, logprobs } = held;
            output.tokens.push(token);
            output.logprobs.extend(logprobs);
            output.text.push_str(&text);
            match output.runs.last_mut().filter(|run| run.is_drafted == is_drafted) {
                Some(run) => (run.tokens, run.bytes) = (run.tokens + 1, run.bytes + text.len()),
                None => output.runs.push(Run { tokens: 1, bytes: text.len(), is_drafted }),
            }
        }
        self.bans.drain(..self.bans.partition_point(|ban| ban.0 < end));
        (self.released, self.backtracks) = (end, 0);
    }
}
