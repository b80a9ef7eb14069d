//! What the two engines have in common.

use llguidance::toktrie::SimpleVob;

use crate::error::Result;

/// Follows one text through a grammar. It knows nothing of end tokens.
pub trait Matcher: Send + Sync {
    /// A copy that shares nothing that can change, so that one request cannot slow or fail another.
    fn fork(&self) -> Box<dyn Matcher>;

    /// About how many bytes it takes.
    fn size(&self) -> usize;

    /// After an error, only `roll_back` may be called.
    fn consume(&mut self, token: u32) -> Result<()>;

    /// Takes back the last `count` tokens. If it cannot, it is of no more use.
    fn roll_back(&mut self, count: usize) -> bool;

    /// Whether these tokens may come next.
    fn allows(&mut self, tokens: &[u32]) -> Result<bool>;

    fn is_accepting(&mut self) -> bool;

    fn mask(&mut self) -> Result<SimpleVob>;

    /// The text that must come next, up to `most` bytes. A token that the grammar names is written as
    /// 0xFF and its id in brackets.
    fn forced_bytes(&mut self, most: usize) -> Result<Vec<u8>>;

    /// How many of the forced text's last `tokens` could be part of a longer token that the grammar allows.
    fn unsettled(&mut self, tokens: &[u32]) -> usize;
}
