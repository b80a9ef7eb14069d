//! What the reasoning budget needs of a vocabulary: how to find its tags, and how to spell its end.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::error::{Error, Result, ensure};
use crate::limits::{MAX_VOCABULARY, check_ids};
use crate::sampling::fields::Phrase;
use crate::sampling::history::breakers::Encode;
use crate::sampling::settings::Settings;
use crate::storage::{Reader, Writer};
use crate::text::{Needle, Vocabulary};

/// A text is found in the tokens' bytes, and so in any tokenisation.
pub(super) enum Tag {
    Text(Needle<u8>),
    Tokens(Needle<u32>),
}

impl Tag {
    fn new(phrase: &Phrase) -> Self {
        match phrase {
            Phrase::Text(text) => Self::Text(Needle::new(text.as_bytes())),
            Phrase::Tokens(tokens) => Self::Tokens(Needle::new(tokens)),
        }
    }

    /// Whether a token with these bytes could be a part of it.
    fn overlaps(&self, bytes: &[u8]) -> bool {
        let Self::Text(needle) = self else { return false };
        let text = needle.symbols();
        let goes_on = |start: usize| text[start..].iter().zip(bytes).all(|(ours, its)| ours == its);
        bytes.contains(&text[0]) || (1..text.len()).any(goes_on)
    }
}

enum Pieces {
    All(Arc<Vocabulary>),
    /// Those of a saved sampler: only the tokens that touch a tag or cut a character.
    Some(BTreeMap<u32, Vec<u8>>),
}

/// A reasoning budget's tags and message in one vocabulary, for
/// [`Sampler::with_tags`](crate::sampling::Sampler::with_tags).
pub struct ReasoningTags {
    pub(super) start: Tag,
    pub(super) end: Tag,
    /// The message and then the end tag.
    pub(super) closing: Vec<u32>,
    pieces: Pieces,
}

impl ReasoningTags {
    /// Texts need a `vocabulary`. They are tokenised by `encode`, or else into the longest tokens.
    pub fn new(
        settings: &Settings,
        vocabulary: Option<Arc<Vocabulary>>,
        encode: Option<Encode>,
    ) -> Result<Self> {
        let [start, message, end] = settings.reasoning_phrases();
        let needed = |name: &str| {
            vocabulary.as_deref().ok_or_else(|| {
                Error::Invalid(format!(
                    "{name} is a text, which needs a vocabulary or a tokenizer: pass one, or give \
                     token ids"
                ))
            })
        };
        let spelt = |(name, phrase): (&str, &Phrase)| match phrase {
            Phrase::Tokens(tokens) => Ok(tokens.clone()),
            Phrase::Text(text) if text.is_empty() => Ok(Vec::new()),
            Phrase::Text(text) => {
                // A tag may be a special token, which `encode` need not give.
                let tokens = match (needed(name)?.longest_tokens(text.as_bytes()), encode) {
                    (Some(tokens), _) if tokens.len() == 1 => Some(tokens),
                    (_, Some(encode)) => Some(encode(text)?).filter(|tokens| !tokens.is_empty()),
                    (longest, None) => longest,
                };
                tokens.ok_or_else(|| Error::Invalid(format!("the vocabulary cannot spell {name}")))
            }
        };
        if let (name, Phrase::Text(_)) = start {
            needed(name)?;
        }
        let closing = [spelt(message)?, spelt(end)?].concat();
        Self::of(settings, closing, vocabulary.map_or(Pieces::Some(BTreeMap::new()), Pieces::All))
    }

    fn of(settings: &Settings, closing: Vec<u32>, pieces: Pieces) -> Result<Self> {
        let vocab_size = settings.vocab_size.unwrap_or(MAX_VOCABULARY);
        check_ids("reasoning_message and reasoning_end", &closing, vocab_size)?;
        ensure!(!closing.is_empty(), "reasoning_end must not be empty");
        let [start, end] = [&settings.reasoning_start, &settings.reasoning_end].map(Tag::new);
        Ok(Self { start, end, closing, pieces })
    }

    /// A token with no bytes that matter stands for one that no text holds, and so breaks a tag.
    pub(super) fn bytes(&self, token: u32) -> &[u8] {
        let bytes = match &self.pieces {
            Pieces::All(vocabulary) => vocabulary.piece(token),
            Pieces::Some(pieces) => pieces.get(&token).map_or(&[][..], Vec::as_slice),
        };
        if bytes.is_empty() { &[0xff] } else { bytes }
    }

    pub(crate) fn write(&self, writer: &mut Writer) {
        let matters = |&(_, bytes): &(u32, &[u8])| {
            let is_in_tag = self.start.overlaps(bytes) || self.end.overlaps(bytes);
            !bytes.is_empty() && (is_in_tag || str::from_utf8(bytes).is_err())
        };
        let pieces: Vec<_> = match &self.pieces {
            Pieces::All(vocabulary) => vocabulary.tokens().filter(matters).collect(),
            Pieces::Some(pieces) => {
                pieces.iter().map(|(&token, bytes)| (token, &**bytes)).collect()
            }
        };
        writer.list(&self.closing);
        writer.size(pieces.len());
        for (token, bytes) in pieces {
            writer.u32(token);
            writer.list(&bytes.iter().map(|&byte| byte.into()).collect::<Vec<_>>());
        }
    }

    pub(crate) fn read(settings: &Settings, reader: &mut Reader) -> Result<Self> {
        let (closing, mut pieces) = (reader.list()?, BTreeMap::new());
        for _ in 0..reader.count()? {
            let (token, bytes) = (reader.u32()?, reader.list()?);
            check_ids("a token's bytes", &bytes, 256)?;
            pieces.insert(token, bytes.into_iter().map(|byte| byte as u8).collect());
        }
        Self::of(settings, closing, Pieces::Some(pieces))
    }
}
