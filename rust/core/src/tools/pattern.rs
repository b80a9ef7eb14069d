//! A stretch of a format's text with blanks for a name and an id. The grammar, the parser and the writer
//! all read this one form.

use crate::grammar::lark_string;

/// Mistral's templates take no other length.
pub const ID_LENGTH: usize = 9;

#[derive(Clone, Debug, PartialEq)]
enum Piece {
    Text(String),
    Name,
    Id,
}

#[derive(Clone, Debug)]
pub struct Pattern(Vec<Piece>);

/// How a text begins, compared with a pattern.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Match {
    No,
    /// The text ends before that is known.
    SoFar,
    /// With this many bytes, and the place of its name among the names.
    Whole(usize, Option<usize>),
}

impl Match {
    pub fn of(literal: &str, text: &str) -> Self {
        match (text.starts_with(literal), literal.starts_with(text)) {
            (true, _) => Self::Whole(literal.len(), None),
            (_, true) => Self::SoFar,
            _ => Self::No,
        }
    }

    /// This match, and then that of what follows it in `text`.
    pub fn then(self, text: &str, next: impl FnOnce(&str) -> Self) -> Self {
        let Self::Whole(length, name) = self else { return self };
        match next(&text[length..]) {
            Self::Whole(more, later) => Self::Whole(length + more, name.or(later)),
            other => other,
        }
    }

    /// The better of two alternatives.
    pub fn or(self, other: Self) -> Self {
        if matches!(self, Self::Whole(..)) || other == Self::No { self } else { other }
    }
}

impl Pattern {
    pub fn new(mut text: &str) -> Self {
        let mut pieces = Vec::new();
        while !text.is_empty() {
            let blanks = [("$name", Piece::Name), ("$id", Piece::Id)].into_iter();
            let found =
                blanks.filter_map(|(word, piece)| Some((text.find(word)?, word.len(), piece)));
            let (place, length, blank) = match found.min_by_key(|blank| blank.0) {
                Some((place, length, piece)) => (place, length, Some(piece)),
                None => (text.len(), 0, None),
            };
            pieces.extend((place > 0).then(|| Piece::Text(text[..place].into())));
            pieces.extend(blank);
            text = &text[place + length..];
        }
        Self(pieces)
    }

    pub fn names(&self) -> usize {
        self.0.iter().filter(|&piece| *piece == Piece::Name).count()
    }

    pub fn texts(&self) -> impl Iterator<Item = &str> {
        self.0
            .iter()
            .filter_map(|piece| if let Piece::Text(text) = piece { Some(&text[..]) } else { None })
    }

    /// What comes before its first blank.
    pub fn first_text(&self) -> &str {
        if let Some(Piece::Text(text)) = self.0.first() { text } else { "" }
    }

    /// Whether some text follows each blank.
    pub fn is_delimited(&self) -> bool {
        let is_text = |place| matches!(self.0.get(place), Some(Piece::Text(_)));
        (0..self.0.len()).all(|place| is_text(place) || is_text(place + 1))
    }

    pub fn write(&self, name: &str, id: &str) -> String {
        let texts = self.0.iter().map(|piece| match piece {
            Piece::Text(text) => text,
            Piece::Name => name,
            Piece::Id => id,
        });
        texts.collect()
    }

    /// Its text with this name, in the stretches between its ids.
    pub fn around_ids(&self, name: &str) -> impl Iterator<Item = String> {
        self.0.split(|piece| *piece == Piece::Id).map(move |part| Self(part.into()).write(name, ""))
    }

    /// A name and the text around it are one string, so the greedy lexer never has to find where it ends.
    pub fn lark(&self, name: &str) -> String {
        let strings: Vec<_> = self.around_ids(name).map(|text| lark_string(&text)).collect();
        strings.join(&format!(" /[a-zA-Z0-9]{{{ID_LENGTH}}}/ "))
    }

    pub fn read(&self, text: &str, names: &[String]) -> Match {
        read(&self.0, text, names)
    }
}

fn read(pieces: &[Piece], text: &str, names: &[String]) -> Match {
    let Some((first, others)) = pieces.split_first() else { return Match::Whole(0, None) };
    let rest = |text: &str| read(others, text, names);
    match first {
        Piece::Text(literal) => Match::of(literal, text).then(text, rest),
        Piece::Id => {
            match text.bytes().take(ID_LENGTH).take_while(u8::is_ascii_alphanumeric).count() {
                ID_LENGTH => Match::Whole(ID_LENGTH, None).then(text, rest),
                length if length == text.len() => Match::SoFar,
                _ => Match::No,
            }
        }
        Piece::Name => names.iter().enumerate().fold(Match::No, |best, (place, name)| {
            let named = match Match::of(name, text) {
                Match::Whole(length, _) => Match::Whole(length, Some(place)),
                other => other,
            };
            best.or(named.then(text, rest))
        }),
    }
}
