//! Decoding by a table of each token's bytes.

use super::pending::Pending;

/// How many bytes at the end are the start of a character.
pub fn cut_length(bytes: &[u8]) -> usize {
    let is_cut = |&len: &usize| {
        let error = str::from_utf8(&bytes[bytes.len() - len..]).err();
        error.is_some_and(|error| error.valid_up_to() == 0 && error.error_len().is_none())
    };
    (1..=bytes.len().min(3)).find(is_cut).unwrap_or(0)
}

/// All the bytes are one stream of UTF-8, with U+FFFD for each stretch that is not valid.
#[derive(Clone)]
pub struct Utf8 {
    /// The start of a character.
    cut: Vec<u8>,
    /// Whether that began in the prompt, whose own text has its U+FFFD if it comes to nothing.
    is_from_prompt: bool,
}

impl Utf8 {
    pub fn after(prompt_end: &[u8]) -> Self {
        let cut = prompt_end[prompt_end.len() - cut_length(prompt_end)..].to_vec();
        Self { is_from_prompt: !cut.is_empty(), cut }
    }

    pub fn is_cut(&self) -> bool {
        !self.cut.is_empty()
    }

    pub fn push(&mut self, bytes: &[u8], pending: &mut Pending) {
        self.cut.extend(bytes);
        let whole = self.cut.len() - cut_length(&self.cut);
        for chunk in self.cut[..whole].utf8_chunks() {
            let is_in_prompt = std::mem::take(&mut self.is_from_prompt) && chunk.valid().is_empty();
            pending.extend(chunk.valid());
            pending.extend_replacements(usize::from(!chunk.invalid().is_empty() && !is_in_prompt));
        }
        self.cut.drain(..whole);
        pending.settle();
    }
}

/// Provisional text is held back and read again for each token, so a run settles after this many bytes.
const MOST_UNSETTLED: usize = 256;

/// SentencePiece's byte fallback, as the tokenizers library decodes it. A run of byte tokens is its
/// text if all of it is valid, and else one U+FFFD for each byte. It is provisional until it ends.
#[derive(Clone, Default)]
pub struct ByteRun {
    cut: Vec<u8>,
    /// How many of its bytes follow the prompt and are not yet settled.
    unsettled: usize,
    is_invalid: bool,
}

impl ByteRun {
    /// Goes on from the run that ends the prompt.
    pub fn after(run: &[u8]) -> Self {
        let (whole, cut) = run.split_at(run.len() - cut_length(run));
        Self { cut: cut.into(), unsettled: 0, is_invalid: str::from_utf8(whole).is_err() }
    }

    pub fn is_cut(&self) -> bool {
        !self.cut.is_empty()
    }

    pub fn push_byte(&mut self, byte: u8, pending: &mut Pending) {
        self.cut.push(byte);
        self.unsettled += 1;
        match str::from_utf8(&self.cut) {
            Ok(character) if !self.is_invalid => {
                pending.extend(character);
                self.cut.clear();
                if self.unsettled >= MOST_UNSETTLED {
                    pending.settle();
                    self.unsettled = 0;
                }
            }
            Err(error) if !self.is_invalid && error.error_len().is_none() => {}
            _ => self.spoil(pending),
        }
    }

    fn spoil(&mut self, pending: &mut Pending) {
        pending.retract();
        pending.extend_replacements(self.unsettled);
        pending.settle();
        *self = Self { is_invalid: true, ..Self::default() };
    }

    /// Any other token ends the run.
    pub fn push_piece(&mut self, piece: &[u8], pending: &mut Pending) {
        if !self.cut.is_empty() {
            self.spoil(pending);
        }
        *self = Self::default();
        pending.extend(&String::from_utf8_lossy(piece));
        pending.settle();
    }
}
