//! The text stream, against decoding all the tokens afresh at each step.

use std::sync::Arc;

use tokendraw_core::Result;
use tokendraw_core::text::{Decode, Decoder, Detokenizer, StopStrings, TextStream, Vocabulary};

use super::Dice;

const ALPHABET: [&str; 5] = ["a", "b", "\u{e9}", "\u{2603}", "\u{1f600}"];

/// Token 0 is "a". With byte fallback, the tokens from `first_byte` on stand for a byte each.
struct Pieces {
    bytes: Vec<Vec<u8>>,
    first_byte: usize,
}

fn word(dice: &mut Dice, longest: usize) -> String {
    (0..=dice.below(longest)).map(|_| dice.pick(&ALPHABET)).collect()
}

/// The text of some bytes, less a last character that is cut.
fn whole(bytes: &[u8]) -> String {
    let text = String::from_utf8_lossy(bytes).into_owned();
    let last = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    let is_cut = str::from_utf8(last).is_err_and(|error| error.error_len().is_none());
    text[..text.len() - 3 * usize::from(is_cut)].into()
}

impl Pieces {
    fn random(dice: &mut Dice, has_fallback: bool) -> Self {
        let mut bytes = vec![b"a".to_vec()];
        for _ in 0..6 {
            let text = word(dice, 3).into_bytes();
            let start = if has_fallback { 0 } else { dice.below(text.len()) };
            let end =
                if has_fallback { text.len() } else { start + 1 + dice.below(text.len() - start) };
            bytes.push(text[start..end].into());
        }
        let first_byte = if has_fallback { bytes.len() } else { usize::MAX };
        bytes.extend(ALPHABET.concat().bytes().chain([0xff]).map(|byte| vec![byte]));
        Self { bytes, first_byte }
    }

    /// Single tokens, and whole characters byte by byte.
    fn tokens(&self, dice: &mut Dice, count: usize) -> Vec<u32> {
        let byte_token =
            |byte| self.bytes.iter().rposition(|piece| *piece == [byte]).unwrap() as u32;
        let some = |_| match dice.one_in(2) {
            true => vec![dice.below(self.bytes.len()) as u32],
            false => dice.pick(&ALPHABET).bytes().map(byte_token).collect(),
        };
        (0..count).flat_map(some).collect()
    }

    fn joined(&self, tokens: &[u32]) -> Vec<u8> {
        tokens.iter().flat_map(|&token| self.bytes[token as usize].clone()).collect()
    }

    fn text(&self, tokens: &[u32]) -> String {
        let is_byte = |token: &u32| *token as usize >= self.first_byte;
        let runs: Vec<_> = tokens.chunk_by(|a, b| is_byte(a) == is_byte(b)).collect();
        let decode = |(place, run): (usize, &&[u32])| {
            let bytes = self.joined(run);
            let error = str::from_utf8(&bytes).err().filter(|_| is_byte(&run[0]));
            let is_bad =
                error.is_some_and(|error| error.error_len().is_some() || place + 1 < runs.len());
            if is_bad { "\u{fffd}".repeat(bytes.len()) } else { whole(&bytes) }
        };
        runs.iter().enumerate().map(decode).collect()
    }
}

impl Decode for Pieces {
    fn decode(&self, tokens: &[u32]) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.joined(tokens)).into())
    }

    fn ends_with_replacement(&self, _: &[u32]) -> Result<bool> {
        Ok(false)
    }

    fn revisable(&self) -> usize {
        self.bytes[1].len() % 3
    }
}

pub fn check_text_stream(dice: &mut Dice) {
    let kind = dice.below(3);
    let pieces = Arc::new(Pieces::random(dice, kind == 1));
    let vocabulary = Arc::new(Vocabulary::new(&pieces.bytes).unwrap());
    let byte_tokens: Vec<_> =
        (pieces.first_byte..pieces.bytes.len()).map(|token| token as u32).collect();
    let detokenizer = match kind {
        0 => Detokenizer::Bytes(vocabulary),
        1 => Detokenizer::byte_fallback(vocabulary, &byte_tokens),
        _ => Detokenizer::Callback(pieces.clone()),
    };
    let stops: Vec<_> = (0..dice.below(4)).map(|_| word(dice, 2) + &word(dice, 4)).collect();
    let counts = [dice.below(12), dice.below(40)];
    let [mut prompt, tokens] = counts.map(|count| pieces.tokens(dice, count));
    // After a prompt that is cut, no text is defined, and the stream need only not fail.
    let is_defined = !dice.one_in(8);
    prompt.extend(is_defined.then_some(0));

    let automaton = Arc::new(StopStrings::new(stops.clone()).unwrap());
    let (mut stream, mut shown) =
        (TextStream::new(Decoder::after(detokenizer, &prompt).unwrap(), automaton), String::new());
    for count in 1..=tokens.len() {
        let stop = stream.push(tokens[count - 1], &mut shown, |_| Ok(true)).unwrap();
        let text = pieces.text(&tokens[..count]);
        let found = stops
            .iter()
            .filter_map(|stop| text.find(stop).map(|start| (start + stop.len(), start, &**stop)));
        let first = found.min();
        assert!(!is_defined || (stop == first.map(|found| found.2) && text.starts_with(&shown)));
        if stop.is_some() {
            return assert!(!is_defined || shown == text[..first.unwrap().1]);
        }
    }
    stream.finish(&mut shown).unwrap();
    // Through a callback, a bad last byte cannot be told from a cut one.
    let trimmed =
        |text: &str| text.trim_end_matches(|last| kind == 2 && last == '\u{fffd}').to_owned();
    assert!(!is_defined || trimmed(&shown) == trimmed(&pieces.text(&tokens)), "{shown:?}");
}
