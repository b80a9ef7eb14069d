//! Text that has been decoded and not yet shown.

/// Its end may be provisional: a decoder can take that back when it sees the next token.
#[derive(Clone, Default)]
pub struct Pending {
    text: String,
    settled: usize,
    /// How many bytes have been searched for stop strings.
    searched: usize,
    /// How many characters are yet to be left out, and how many were when it last settled.
    hidden: usize,
    hidden_settled: usize,
}

impl Pending {
    /// It leaves out the first `count` characters.
    pub fn hiding(count: usize) -> Self {
        Self { hidden: count, hidden_settled: count, ..Self::default() }
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn settled(&self) -> &str {
        &self.text[..self.settled]
    }

    pub fn extend(&mut self, text: &str) {
        let mut rest = text.chars();
        while self.hidden > 0 && rest.next().is_some() {
            self.hidden -= 1;
        }
        self.text.push_str(rest.as_str());
    }

    pub fn extend_replacements(&mut self, count: usize) {
        (0..count).for_each(|_| self.extend("\u{fffd}"));
    }

    /// Makes all so far final.
    pub fn settle(&mut self) {
        (self.settled, self.hidden_settled) = (self.text.len(), self.hidden);
    }

    /// Takes back all that is provisional.
    pub fn retract(&mut self) {
        self.text.truncate(self.settled);
        self.hidden = self.hidden_settled;
        self.searched = self.searched.min(self.settled);
    }

    /// Where the text starts that is new since the last call.
    pub fn mark_searched(&mut self) -> usize {
        std::mem::replace(&mut self.searched, self.text.len())
    }

    /// Moves the first `len` bytes to `shown`.
    pub fn show(&mut self, len: usize, shown: &mut String) {
        shown.push_str(&self.text[..len]);
        self.discard(len);
    }

    pub fn discard(&mut self, len: usize) {
        self.text.drain(..len);
        (self.settled, self.searched) =
            (self.settled.saturating_sub(len), self.searched.saturating_sub(len));
    }
}
