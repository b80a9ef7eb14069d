//! From token ids to the text that may be shown.

mod banned;
mod callback;
mod decoder;
mod message;
mod needle;
mod patterns;
mod pending;
mod sections;
mod splitter;
mod stream;
mod table;
mod vocabulary;

pub(crate) use banned::{BanMatcher, BannedStrings};
pub use callback::Decode;
#[doc(hidden)]
pub use decoder::Decoder;
pub use decoder::Detokenizer;
pub use message::{Message, ToolCall};
pub(crate) use needle::Needle;
pub(crate) use sections::{
    Place, Scanner, Section, Tags, WHITE_SPACE, after_white_space, is_white_space,
};
pub(crate) use splitter::{Event, Layout, MayStop, Shown, Splitter};
#[doc(hidden)]
pub use stream::{StopStrings, TextStream};
pub use vocabulary::Vocabulary;
