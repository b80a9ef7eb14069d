//! A small model for tests of requests. `tests/requests/test_cases.py` has the same vocabulary.

use std::sync::Arc;

use tokendraw_core::text::Vocabulary;
use tokendraw_core::{ModelInfo, TokenTable};

const PIECES: [&str; 6] = ["a", "b", "c", " ", "ab", "<end>"];
pub const CONTEXT: usize = 24;

pub fn model() -> ModelInfo {
    let mut table = TokenTable::new(Vocabulary::new(PIECES).unwrap());
    let id =
        |letter: char| PIECES.iter().position(|piece| *piece == letter.to_string()).unwrap() as u32;
    table.encode = Some(Arc::new(move |text, _| Ok(text.chars().map(id).collect())));
    ModelInfo {
        eos_tokens: vec![5],
        context_length: Some(CONTEXT),
        tokenizer: Some(Arc::new(table)),
        ..ModelInfo::new(PIECES.len())
    }
}
