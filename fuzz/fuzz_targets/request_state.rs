//! An exported request, changed anywhere, is refused or runs on. The input is the changes: a place and a byte each.

#![no_main]

mod envelope;

use std::sync::{Arc, LazyLock};

use tokendraw_core::batch::{Batch, StepLimits};
use tokendraw_core::request::{Dialect, parse_request};
use tokendraw_core::speculation::Mode;
use tokendraw_core::text::Vocabulary;
use tokendraw_core::{Error, ModelInfo, TokenTable, Value};

const SIZE: usize = 129;
const BODIES: [&str; 4] = [
    r#"{"mirostat": 2, "banned_strings": ["abc", "zz"], "logprobs": 2, "heal_prompt": true, "stop": "qq"}"#,
    r#"{"grammar": "root ::= [a-e]+ \".\"", "prediction": "abcde", "cache_salt": "a", "dry_multiplier": 1}"#,
    r#"{"tools": [{"name": "f"}], "tool_choice": "required", "tool_format": "mistral", "reasoning_budget": 2}"#,
    r#"{"guided_choice": ["abcdefghij", "abcdefghik"], "adaptive_target": 0.3, "logit_bias": {"97": 2}}"#,
];

static MODEL: LazyLock<ModelInfo> = LazyLock::new(|| {
    let pieces = (0..128).map(|byte| vec![byte]).chain([b"<end>".to_vec()]);
    let mut table = TokenTable::new(Vocabulary::new(pieces).unwrap());
    table.special_tokens = vec![128];
    ModelInfo { eos_tokens: vec![128], tokenizer: Some(Arc::new(table)), ..ModelInfo::new(SIZE) }
});

static STATES: LazyLock<[Vec<u8>; 4]> = LazyLock::new(|| {
    BODIES.map(|body| {
        let body = Value::from_json(
            body.replacen('{', r#"{"prompt": [97, 98], "seed": 1, "max_tokens": 99, "#, 1)
                .as_bytes(),
        );
        let parsed = parse_request(body.unwrap(), Dialect::Tokendraw, None, None).unwrap();
        let mut batch = Batch::new(MODEL.clone(), Mode::Auto.into()).unwrap();
        let id = batch.add(parsed.specs().next().unwrap()).unwrap();
        (0..5).for_each(|_| step(&mut batch, 0));
        batch.export(id).unwrap()
    })
});

fn step(batch: &mut Batch, max_nodes: usize) {
    let step = batch.propose(StepLimits { max_nodes, ..StepLimits::default() }).unwrap();
    let row = (0..SIZE).map(|token| if (97..101).contains(&token) { 9.0 } else { 0.0 }).collect();
    for output in batch.verify(&step, &vec![row; step.rows], 1, None).unwrap() {
        assert!(!matches!(output.error, Some(Error::Bug(_))));
    }
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [which, changes @ ..] = data else { return };
    let state = &STATES[usize::from(*which) % STATES.len()];
    let mut fields = state[12..state.len() - 4].to_vec();
    for &[low, high, byte] in changes.as_chunks().0 {
        // From the end, where the progress is.
        let place = fields.len() - 1 - usize::from(u16::from_le_bytes([low, high])) % fields.len();
        fields[place] = byte;
    }
    let mut batch = Batch::new(MODEL.clone(), Mode::Auto.into()).unwrap();
    assert!(batch.restore(data, None).is_err());
    let Ok(id) = batch.restore(&envelope::sealed(b"tdrawREQ", 1, &fields), None) else { return };
    batch.restore(&batch.export(id).unwrap(), None).unwrap();
    (0..4).for_each(|_| step(&mut batch, 4));
});
