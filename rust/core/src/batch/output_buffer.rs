//! A request's output. Tokens wait here, with their text and their reports, while a banned string
//! may still take them back. A token is named by its position in the history.

use std::collections::VecDeque;

use super::step::{FinishReason, Output, Run};
use crate::error::{Result, ensure};
use crate::limits::MAX_BACKTRACKS;
use crate::sampling::Logprobs;
use crate::storage::{self, Writer};
use crate::text::{BanMatcher, Event, MayStop, Shown, Splitter, TextStream};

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
    shown: Shown,
    /// The reader as it was before, if there are banned strings.
    before: Option<Box<Reader>>,
}

/// From tokens to text, and the strings in it.
#[derive(Clone)]
#[expect(clippy::large_enum_variant, reason = "the large one is the usual one")]
pub(super) enum Reader {
    /// With no stream, the text is empty.
    Plain {
        stream: Option<TextStream>,
        bans: Option<BanMatcher>,
    },
    Split(Box<Splitter>),
}

impl Reader {
    fn push(
        &mut self,
        token: u32,
        position: usize,
        shown: &mut Shown,
        may_stop: MayStop,
    ) -> Result<Option<Event>> {
        let (stream, bans) = match self {
            Self::Split(splitter) => return splitter.push(token, position, shown, may_stop),
            Self::Plain { stream, bans } => (stream, bans),
        };
        if let Some(bans) = bans
            && let Some(start) = bans.push(token, position)?
        {
            return Ok(Some(Event::Banned(start)));
        }
        let Some(stream) = stream else { return Ok(None) };
        Ok(stream.push(token, &mut shown.text, may_stop)?.map(|stop| Event::Stop(stop.into())))
    }
}

#[derive(Clone)]
pub(super) struct OutputBuffer {
    reader: Reader,
    has_bans: bool,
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
    pub fn new(prompt_len: usize, reader: Reader, has_bans: bool, margin: usize) -> Self {
        let (entries, bans) = Default::default();
        Self { reader, has_bans, margin, released: prompt_len, entries, bans, backtracks: 0 }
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
        let before = self.has_bans.then(|| self.reader.clone().into());
        self.entries.push_back(Entry { held, shown: Shown::default(), before });
    }

    pub fn push(&mut self, held: Held, may_stop: MayStop) -> Result<Option<Event>> {
        let (token, position, last) = (held.token, self.len(), self.entries.len());
        self.push_end(held);
        self.reader.push(token, position, &mut self.entries[last].shown, may_stop)
    }

    /// What cannot be told from the tokens alone.
    pub fn write(&self, writer: &mut Writer) {
        writer.size(self.entries.len());
        for Entry { held, .. } in &self.entries {
            writer.u32(held.is_drafted.into());
            writer.optional(held.logprobs.as_ref(), Logprobs::write);
        }
        writer.size(self.bans.len());
        self.bans.iter().flat_map(|ban| [ban.0 as u32, ban.1]).for_each(|word| writer.u32(word));
        writer.size(self.backtracks);
    }

    /// Has an empty buffer read the `output` of a request that has not ended, and so met no stop string.
    pub fn read(&mut self, state: &mut storage::Reader, output: &[u32]) -> Result<()> {
        let (held, never) = (state.count()?, &mut |_: &str| Ok(false));
        ensure!(held <= output.len(), "it holds back {held} of {} tokens", output.len());
        let ((released, held), mut shown) =
            (output.split_at(output.len() - held), Shown::default());
        let mut is_clean = true;
        for &token in released {
            is_clean &= self.reader.push(token, self.released, &mut shown, never)?.is_none();
            self.released += 1;
            shown.text.clear();
        }
        for &token in held {
            let (is_drafted, logprobs) = (state.u32()? > 0, state.optional(Logprobs::read)?);
            is_clean &= self.push(Held { token, is_drafted, logprobs }, never)?.is_none();
        }
        ensure!(is_clean, "its text has one of its banned strings");
        for _ in 0..state.count()? {
            let (position, least) =
                (state.u32()? as usize, self.bans.last().map_or(self.released, |ban| ban.0));
            ensure!(
                (least..=self.len()).contains(&position),
                "it has a ban outside its held tokens"
            );
            self.bans.push((position, state.u32()?));
        }
        self.backtracks = state.size()?.min(MAX_BACKTRACKS);
        ensure!(
            self.has_bans || (held.is_empty() && self.bans.is_empty()),
            "it holds tokens back for no banned strings"
        );
        Ok(())
    }

    /// Reads what only the end of the text settles, and adds that to `rest`. `end` is the position after the
    /// last token that has text.
    pub fn read_end(
        &mut self,
        end: usize,
        reason: FinishReason,
        rest: &mut Shown,
        may_stop: MayStop,
    ) -> Result<Option<Event>> {
        let last = self.len() - 1;
        match &mut self.reader {
            Reader::Split(splitter) => {
                splitter.finish(end, reason != FinishReason::Stop, rest, may_stop)
            }
            Reader::Plain { stream, bans } => {
                stream.as_mut().map_or(Ok(()), |stream| stream.finish(&mut rest.text))?;
                Ok(bans.as_mut().map_or(Ok(None), |bans| bans.finish(last))?.map(Event::Banned))
            }
        }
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
        self.reader = *before;
        self.bans.truncate(self.bans.partition_point(|ban| ban.0 <= position));
        self.bans.push((position, held.token));
        Ok(position)
    }

    /// Gives out the tokens that can no longer be taken back.
    pub fn release(&mut self, output: &mut Output) {
        let earliest = match &self.reader {
            _ if !self.has_bans => return self.release_up_to(self.len(), output),
            Reader::Split(splitter) => splitter.earliest_start(),
            Reader::Plain { bans, .. } => bans.as_ref().and_then(BanMatcher::earliest_start),
        };
        self.release_up_to(earliest.unwrap_or(self.len()).saturating_sub(self.margin), output);
    }

    /// Gives out all the tokens, and then the `rest` of the text.
    pub fn finish(&mut self, reason: FinishReason, rest: Shown, output: &mut Output) {
        let has_called = matches!(&self.reader, Reader::Split(splitter) if splitter.has_called());
        let ends_with_calls = has_called && reason == FinishReason::Stop;
        output.finish_reason = Some(if ends_with_calls { FinishReason::ToolCalls } else { reason });
        self.release_up_to(self.len(), output);
        output.show(rest);
    }

    fn release_up_to(&mut self, end: usize, output: &mut Output) {
        if end <= self.released {
            return;
        }
        for Entry { held, shown, .. } in self.entries.drain(..end - self.released) {
            let Held { token, is_drafted, logprobs } = held;
            output.tokens.push(token);
            output.logprobs.extend(logprobs);
            match output.runs.last_mut().filter(|run| run.is_drafted == is_drafted) {
                Some(run) => run.tokens += 1,
                None => output.runs.push(Run { tokens: 1, is_drafted, ..Run::default() }),
            }
            output.show(shown);
        }
        self.bans.drain(..self.bans.partition_point(|ban| ban.0 < end));
        (self.released, self.backtracks) = (end, 0);
    }
}
