//! Between token ids and text.

pub mod detokenizer;
pub mod tokenizer;
pub mod vocabulary;
