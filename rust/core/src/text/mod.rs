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

pub(crate) use banned::BanMatcher;
pub use banned::BannedStrings;
pub use callback::Decode;
pub use decoder::{Decoder, Detokenizer};
pub use message::{Message, ToolCall};
pub(crate) use needle::Needle;
pub(crate) use sections::{
    Place, Scanner, Section, Tags, WHITE_SPACE, after_white_space, is_white_space,
};
pub(crate) use splitter::{Event, Layout, MayStop, Shown, Splitter};
pub use stream::{StopStrings, TextStream};
pub use vocabulary::Vocabulary;
