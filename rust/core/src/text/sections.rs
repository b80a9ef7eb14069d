//! Tells the sections of an output apart as its bytes come: thinking, the answer, and tool calls.
//!
//! The output may open with a thinking block. White space after the block is a gap, and belongs to neither
//! side. The answer is then prose, up to the tag at which the calls begin, and those run to the end. Bytes
//! that may be the start of a tag are held until that is known. Every byte is labelled once and in order,
//! however the text was cut, so the mask and the parsed message always agree.

use super::needle::Needle;

pub const WHITE_SPACE: [u8; 4] = *b" \t\n\r";

pub fn is_white_space(bytes: &[u8]) -> bool {
    bytes.iter().all(|byte| WHITE_SPACE.contains(byte))
}

pub fn after_white_space(bytes: &[u8]) -> &[u8] {
    &bytes[bytes.iter().take_while(|byte| WHITE_SPACE.contains(byte)).count()..]
}

/// No tag is empty.
#[derive(Default)]
pub struct Tags {
    pub thinking_start: Option<Needle<u8>>,
    pub thinking_end: Option<Needle<u8>>,
    /// Whether a block may open anywhere, and any number of times.
    pub reopens: bool,
    /// The white space that a gap may hold: all but what the answer's grammar can begin with.
    pub gap: Vec<u8>,
    /// What begins the calls at the start of the answer, and what does so anywhere in it.
    pub call_openers: Vec<Vec<u8>>,
    pub call_tag: Option<Needle<u8>>,
}

impl Tags {
    /// Those that the answer may begin with, each with whether it opens a block.
    pub fn openers(&self, may_think: bool) -> impl Iterator<Item = (&[u8], bool)> + Clone {
        let start = self.thinking_start.iter().filter(move |_| may_think);
        let calls = self.call_openers.iter().map(|opener| (&opener[..], false));
        start.map(|tag| (tag.symbols(), true)).chain(calls)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    Gap {
        may_think: bool,
    },
    /// Before the answer's first word, which may yet turn out to be a tag.
    Opening {
        may_think: bool,
    },
    Thinking,
    Prose,
    Calls,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Section {
    /// A gap, white space before a tag, or a tag that was cut off.
    Filler,
    StartTag,
    Thinking,
    EndTag,
    Content,
    /// With the tag that began them.
    Calls,
}

#[derive(Clone)]
pub struct Scanner {
    pub place: Place,
    pub held: Vec<u8>,
}

/// How much of `text` comes before `tag` or before a start of it at the end, and whether the tag is whole.
fn before_tag(tag: Option<&Needle<u8>>, text: &[u8]) -> (usize, bool) {
    let (Some(tag), mut matched) = (tag, 0) else { return (text.len(), false) };
    match tag.find(&mut matched, text) {
        Some(rest) => (text.len() - rest.len() - tag.symbols().len(), true),
        None => (text.len() - matched, false),
    }
}

impl Scanner {
    pub fn new(place: Place) -> Self {
        Self { place, held: Vec::new() }
    }

    pub fn push(&mut self, tags: &Tags, bytes: &[u8], mut label: impl FnMut(Section, &[u8])) {
        let joined;
        let mut rest = if self.held.is_empty() {
            bytes
        } else {
            joined = [&self.held, bytes].concat();
            &joined
        };
        let length = |tag: &Option<Needle<u8>>| tag.as_ref().map_or(0, |tag| tag.symbols().len());
        while !rest.is_empty() {
            // What comes before a tag, the tag, and the place after it if there is one.
            let (before, tag, next) = match self.place {
                Place::Gap { may_think } => {
                    let gap = rest.iter().take_while(|byte| tags.gap.contains(byte)).count();
                    let next = (gap < rest.len()).then_some(Place::Opening { may_think });
                    ((Section::Filler, gap), None, next)
                }
                Place::Opening { may_think } => {
                    let (word, mut openers) = (after_white_space(rest), tags.openers(may_think));
                    let space = (Section::Filler, rest.len() - word.len());
                    match openers.clone().find(|opener| word.starts_with(opener.0)) {
                        Some((tag, true)) => {
                            (space, Some((Section::StartTag, tag.len())), Some(Place::Thinking))
                        }
                        Some(_) => (space, None, Some(Place::Calls)),
                        None if openers.any(|opener| opener.0.starts_with(word)) => break,
                        None => ((Section::Content, 0), None, Some(Place::Prose)),
                    }
                }
                Place::Thinking => {
                    let (thought, is_whole) = before_tag(tags.thinking_end.as_ref(), rest);
                    let tag = is_whole.then(|| (Section::EndTag, length(&tags.thinking_end)));
                    let next = is_whole.then_some(Place::Gap { may_think: tags.reopens });
                    ((Section::Thinking, thought), tag, next)
                }
                Place::Prose if tags.reopens => {
                    let (prose, is_whole) = before_tag(tags.thinking_start.as_ref(), rest);
                    let tag = is_whole.then(|| (Section::StartTag, length(&tags.thinking_start)));
                    ((Section::Content, prose), tag, is_whole.then_some(Place::Thinking))
                }
                Place::Prose => {
                    let (prose, is_whole) = before_tag(tags.call_tag.as_ref(), rest);
                    ((Section::Content, prose), None, is_whole.then_some(Place::Calls))
                }
                Place::Calls => ((Section::Calls, rest.len()), None, None),
            };
            for (section, length) in [before].into_iter().chain(tag).filter(|part| part.1 > 0) {
                label(section, &rest[..length]);
                rest = &rest[length..];
            }
            let Some(next) = next else { break };
            self.place = next;
        }
        self.held = rest.into();
    }

    /// Labels what is held at the end. In a text that `is_cut_off`, the start of a tag is taken for one.
    pub fn finish(&mut self, is_cut_off: bool) -> (Section, usize) {
        let section = match self.place {
            _ if is_cut_off && !is_white_space(&self.held) => Section::Filler,
            Place::Thinking => Section::Thinking,
            _ => Section::Content,
        };
        (section, std::mem::take(&mut self.held).len())
    }
}
