//! Text that has been decoded and not yet shown.

/// Its end may be provisional: a decoder can take that back when it sees the next token.
#[derive(Default)]
pub struct Pending {
    text: String,
    settled: usize,
    /// How many bytes have been searched for stop strings.
    searched: usize,
}

impl Pending {
    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn settled(&self) -> &str {
        &self.text[..self.settled]
    }

    pub fn extend(&mut self, text: &str) {
        self.text.push_str(text);
    }

    pub fn extend_replacements(&mut self, count: usize) {
        self.text.extend(std::iter::repeat_n(char::REPLACEMENT_CHARACTER, count));
    }

    /// Makes all so far final.
    pub fn settle(&mut self) {
        self.settled = self.text.len();
    }

    /// Takes back all that is provisional.
    pub fn retract(&mut self) {
        self.text.truncate(self.settled);
        self.searched = self.searched.min(self.settled);
    }

    /// Where the text starts that is new since the last call.
    pub fn mark_searched(&mut self) -> usize {
        std::mem::replace(&mut self.searched, self.text.len())
    }

    /// Moves the first `len` bytes to `shown`.
    pub fn show(&mut self, len: usize, shown: &mut String) {
        shown.push_str(&self.text[..len]);
        self.text.drain(..len);
        (self.settled, self.searched) =
            (self.settled.saturating_sub(len), self.searched.saturating_sub(len));
    }
}
