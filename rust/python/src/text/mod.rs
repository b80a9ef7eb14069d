//! Between token ids and text.

pub mod detokenizer;
pub mod vocabulary;
