//! From token ids to the text that may be shown.

mod callback;
mod pending;
mod stops;
mod stream;
mod table;
mod vocabulary;

pub use callback::Decode;
pub use stops::StopStrings;
pub use stream::{Detokenizer, TextStream};
pub use vocabulary::Vocabulary;
