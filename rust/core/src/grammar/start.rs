//! What a grammar needs of one request.

use crate::Salt;
use crate::error::Result;
use crate::shared::Detach;

/// Tokenises a text with no token added. Any thread may call it.
pub type PlainEncoder = Box<dyn Fn(&str) -> Result<Vec<u32>> + Send>;

#[cfg_attr(not(feature = "grammar"), expect(dead_code))]
pub struct Start<'a> {
    pub vocab_size: usize,
    /// Allowed wherever the text may end.
    pub end_tokens: &'a [u32],
    /// For forced text. With none, that is split into its longest tokens.
    pub encode: Option<PlainEncoder>,
    /// A compiled grammar is reused only within a salt, or its speed would tell who else has used it.
    pub salt: Salt,
    pub detach: Detach,
}
