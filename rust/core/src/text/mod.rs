//! From token ids to the text that may be shown.

mod banned;
mod callback;
mod decoder;
mod needle;
mod patterns;
mod pending;
mod stream;
mod table;
mod vocabulary;

pub(crate) use banned::BanMatcher;
pub use banned::BannedStrings;
pub use callback::Decode;
pub use decoder::{Decoder, Detokenizer};
pub(crate) use needle::Needle;
pub use stream::{StopStrings, TextStream};
pub use vocabulary::Vocabulary;
