//! Any body is parsed or refused by name, and what is parsed can be built or refused.

#![no_main]

use std::sync::Arc;

use tokendraw_core::request::{Callbacks, Dialect, KEYS, parse_request};
use tokendraw_core::text::Vocabulary;
use tokendraw_core::{Error, ModelInfo, TokenTable, Value};

/// Each line is a byte that picks a key, and then its value as JSON. Random text would seldom spell a key.
fn body(lines: &[u8]) -> Value {
    let entry = |line: &[u8]| {
        let (&key, json) = line.split_first()?;
        Some((KEYS[usize::from(key) % KEYS.len()].name.into(), Value::from_json(json).ok()?))
    };
    let entries = || lines.split(|&byte| byte == b'\n').filter_map(entry).collect();
    Value::from_json(lines).unwrap_or_else(|_| Value::Object(entries()))
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&choice, rest)) = data.split_first() else { return };
    let mut table = TokenTable::new(Vocabulary::new((0..=255).map(|byte| [byte])).unwrap());
    table.encode = Some(Arc::new(|text, _| Ok(text.bytes().map(u32::from).collect())));
    let model =
        ModelInfo { eos_tokens: vec![0], tokenizer: Some(Arc::new(table)), ..ModelInfo::new(256) };
    let dialect = Dialect::ALL[usize::from(choice) % Dialect::ALL.len()];
    match parse_request(body(rest), dialect, model.tokenizer.as_deref(), None) {
        Ok(parsed) => {
            parsed.specs().take(2).for_each(|spec| _ = spec.build(&model, Callbacks::default()))
        }
        Err(error) => assert!(matches!(error, Error::Request { .. }), "{error:?}"),
    }
});
