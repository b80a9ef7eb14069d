//! From token ids to text.

mod vocabulary;

pub use vocabulary::Vocabulary;
