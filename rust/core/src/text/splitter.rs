//! The text of a request that may think or call tools.
//!
//! Decoded text is labelled by section, and the calls by their parts. Banned strings are then looked for in
//! what the model chose to write, which leaves out every tag and what a schema dictates. Stop strings are
//! looked for in the content alone. A token is named by its position in the history.

use std::collections::VecDeque;
use std::sync::Arc;

use super::banned::{BanWindow, BannedStrings};
use super::decoder::Decoder;
use super::message::Message;
use super::patterns::Search;
use super::sections::{Place, Scanner, Section, Tags};
use super::stream::StopStrings;
use crate::Result;
use crate::tools::{CallParser, CallPart};

/// What a token leads to.
pub enum Event {
    Stop(String),
    /// A banned string, which begins in the token at this position.
    Banned(usize),
}

/// What may now be shown.
#[derive(Clone, Default)]
pub struct Shown {
    pub text: String,
    /// `None` where the content is the whole text.
    pub message: Option<Box<Message>>,
}

/// Is given the text from a stop string's start on, and says whether the text may end there.
pub type MayStop<'a> = &'a mut dyn FnMut(&str) -> Result<bool>;

/// How a request's output is laid out.
pub struct Layout {
    pub tags: Arc<Tags>,
    pub start: Place,
    pub calls: Option<CallParser>,
    /// Without it the sections only keep stop strings and bans away from the thinking.
    pub has_message: bool,
}

enum Label {
    Section(Section),
    Call(CallPart),
}

#[derive(Clone)]
pub struct Splitter {
    tags: Arc<Tags>,
    scanner: Scanner,
    calls: Option<CallParser>,
    has_message: bool,
    decoder: Decoder,
    stops: Arc<StopStrings>,
    stop_search: Search,
    bans: BanWindow,
    /// Settled text that has not been shown. The first `waiting` bytes are content that may begin a stop
    /// string, and the rest has no label yet.
    text: String,
    waiting: usize,
    /// For each byte with no label, settled or not, the token in which it came.
    origins: VecDeque<u32>,
    /// The token that began a character which is still cut.
    cut_at: Option<u32>,
    /// White space that is shown only if more of its section follows.
    space: String,
    has_thought: bool,
    /// The first token that may yet count as thinking.
    uncounted: usize,
    complete_calls: usize,
}

impl Splitter {
    pub fn new(
        layout: Layout,
        decoder: Decoder,
        stops: Arc<StopStrings>,
        banned: Arc<BannedStrings>,
        prompt_len: usize,
    ) -> Self {
        let (stop_search, text, waiting, origins, cut_at, space, has_thought) = Default::default();
        Self {
            tags: layout.tags,
            scanner: Scanner::new(layout.start),
            calls: layout.calls,
            has_message: layout.has_message,
            bans: BanWindow::new(banned),
            uncounted: prompt_len,
            complete_calls: 0,
            decoder,
            stops,
            stop_search,
            text,
            waiting,
            origins,
            cut_at,
            space,
            has_thought,
        }
    }

    pub fn has_called(&self) -> bool {
        self.complete_calls > 0
    }

    /// The first token in which a banned string may yet begin.
    pub fn earliest_start(&self) -> Option<usize> {
        let first = self.bans.first_origin().or(self.origins.front().copied()).or(self.cut_at);
        first.map(|position| position as usize)
    }

    pub fn push(
        &mut self,
        token: u32,
        position: usize,
        shown: &mut Shown,
        may_stop: MayStop,
    ) -> Result<Option<Event>> {
        self.decoder.push(token)?;
        let labels = self.label_settled(position as u32);
        self.read(labels, shown, may_stop)
    }

    /// Reads all that was held back. `end` is the position after the last token that has text.
    pub fn finish(
        &mut self,
        end: usize,
        is_cut_off: bool,
        shown: &mut Shown,
        may_stop: MayStop,
    ) -> Result<Option<Event>> {
        self.decoder.finish()?;
        self.decoder.pending.settle();
        let mut labels = self.label_settled(end.saturating_sub(1) as u32);
        let (section, length) = self.scanner.finish(is_cut_off);
        labels.extend((length > 0).then_some((Label::Section(section), length)));
        if let Some(calls) = &mut self.calls {
            calls.finish(&mut |part, length| labels.push((Label::Call(part), length)));
        }
        let event = self.read(labels, shown, may_stop)?;
        if self.scanner.place == Place::Thinking {
            self.count_thinking(end, shown);
        } else if event.is_none() {
            self.show_content(self.waiting, shown);
            self.end_content(shown);
        }
        Ok(event)
    }

    fn label_settled(&mut self, position: u32) -> Vec<(Label, usize)> {
        let Self { scanner, calls, decoder, text, origins, .. } = self;
        let unlabelled = text.len() - self.waiting + decoder.pending.text().len();
        if unlabelled > origins.len() {
            origins.extend(self.cut_at.take());
        }
        origins.resize(unlabelled, position);
        self.cut_at = decoder.is_cut().then(|| self.cut_at.unwrap_or(position));

        let (old, mut labels) = (text.len(), Vec::new());
        decoder.pending.show(decoder.pending.settled().len(), text);
        scanner.push(&self.tags, &text.as_bytes()[old..], |section, bytes| match calls {
            Some(calls) if section == Section::Calls => {
                let mut add = |part, length| labels.push((Label::Call(part), length));
                calls.push(&String::from_utf8_lossy(bytes), &mut add)
            }
            _ => labels.push((Label::Section(section), bytes.len())),
        });
        labels
    }

    fn read(
        &mut self,
        labels: Vec<(Label, usize)>,
        shown: &mut Shown,
        may_stop: MayStop,
    ) -> Result<Option<Event>> {
        if self.has_message {
            shown.message.get_or_insert_default();
        }
        for (label, length) in labels {
            let is_free = matches!(
                label,
                Label::Section(Section::Thinking | Section::Content)
                    | Label::Call(CallPart::Arguments { is_free: true, .. })
            );
            let text = &self.text[self.waiting..][..length];
            if !is_free {
                self.bans.clear();
            } else if let Some(start) = self.bans.push(text, |byte| self.origins[byte]) {
                return Ok(Some(Event::Banned(start)));
            }
            let mut origins = self.origins.drain(..length).map(|position| position as usize);
            let first = origins.next().unwrap_or_default();
            let last = origins.next_back().unwrap_or(first);
            drop(origins);
            if let Label::Section(Section::Content) = label {
                if let Some(stop) = self.read_content(length, shown, may_stop)? {
                    return Ok(Some(Event::Stop(stop)));
                }
            } else {
                self.show_content(self.waiting, shown);
                self.stop_search = Search::default();
                let text: String = self.text.drain(..length).collect();
                shown.text += &text;
                self.note(label, &text, first..last + 1, shown);
            }
        }
        Ok(None)
    }

    fn read_content(
        &mut self,
        length: usize,
        shown: &mut Shown,
        may_stop: MayStop,
    ) -> Result<Option<String>> {
        self.waiting += length;
        let (content, provisional) = (&self.text[..self.waiting], self.decoder.pending.text());
        let may_stop = |start| may_stop(&[&self.text[start..], provisional].concat());
        if let Some(stop) =
            self.stops.find(self.stop_search, content, self.waiting - length, may_stop)?
        {
            let string = content[stop.clone()].into();
            self.show_content(stop.start, shown);
            self.end_content(shown);
            return Ok(Some(string));
        }
        let clear = self.stops.settle(&mut self.stop_search, content);
        self.show_content(clear, shown);
        Ok(None)
    }

    fn show_content(&mut self, length: usize, shown: &mut Shown) {
        let text = &self.text[..length];
        shown.text += text;
        match (&mut shown.message, &self.tags.call_tag) {
            (Some(message), Some(_)) => {
                add_but_last_space(&mut message.content, &mut self.space, text)
            }
            (Some(message), None) => message.content += text,
            (None, _) => {}
        }
        self.text.drain(..length);
        self.waiting -= length;
    }

    /// No call follows, so the last white space was no separator.
    fn end_content(&mut self, shown: &mut Shown) {
        shown.message.iter_mut().for_each(|message| message.content.extend(self.space.drain(..)));
    }

    fn count_thinking(&mut self, end: usize, shown: &mut Shown) {
        let count = end.saturating_sub(self.uncounted);
        shown.message.iter_mut().for_each(|message| message.reasoning_tokens += count);
        self.uncounted += count;
    }

    /// Adds anything but content to the message. It came in these `tokens`.
    fn note(
        &mut self,
        label: Label,
        text: &str,
        tokens: std::ops::Range<usize>,
        shown: &mut Shown,
    ) {
        let (Some(message), index) = (&mut shown.message, self.complete_calls) else { return };
        match label {
            Label::Section(Section::StartTag) => self.uncounted = tokens.end,
            Label::Section(Section::Thinking) => {
                let text = if self.has_thought { text } else { text.trim_start() };
                self.has_thought |= !text.is_empty();
                add_but_last_space(&mut message.reasoning, &mut self.space, text);
                self.count_thinking(tokens.end, shown);
            }
            Label::Section(Section::EndTag) => {
                self.space.clear();
                self.count_thinking(tokens.start, shown);
            }
            Label::Section(_) => {}
            Label::Call(part) => {
                self.space.clear();
                match part {
                    CallPart::Markup => {}
                    CallPart::Head { id, name } => {
                        let call = message.call(index);
                        (call.id, call.name) = (id, name);
                    }
                    CallPart::Arguments { json, .. } => message.call(index).arguments += &json,
                    CallPart::End => {
                        message.call(index).is_complete = true;
                        self.complete_calls += 1;
                    }
                }
            }
        }
    }
}

/// Adds `text` to `section`, but for the white space at its end, which waits in `space`.
fn add_but_last_space(section: &mut String, space: &mut String, text: &str) {
    let words = text.trim_end();
    if !words.is_empty() {
        section.extend(space.drain(..));
        *section += words;
    }
    *space += &text[words.len()..];
}
