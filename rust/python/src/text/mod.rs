//! Between token ids and text.

pub mod vocabulary;
