//! Whatever a model would like to write, in each format, its whole calls have a known name and valid JSON.

#![no_main]

use std::sync::{Arc, LazyLock};

use serde::de::IgnoredAny;
use tokendraw_core::batch::{Batch, FinishReason, StepLimits};
use tokendraw_core::request::{Dialect, parse_request};
use tokendraw_core::speculation::Mode;
use tokendraw_core::text::{Message, Vocabulary};
use tokendraw_core::tools::ToolFormat;
use tokendraw_core::{ModelInfo, TokenTable, Value};

const PIECES: [&str; 14] = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "[TOOL_CALLS]",
    "[ARGS]",
    "{\"name\": \"",
    "\n</parameter>\n",
    "\n</",
    "\"}}\n<",
    ">\n{",
    "\u{e9}",
    "None",
    "<end>",
];
const SIZE: usize = 128 + PIECES.len();
const TOOLS: &str = r#"[{"name": "f"}, {"name": "fg", "parameters": {"properties": {"a": {"type": "string"},
    "ab": {"type": ["integer", "string", "null"]}, "b": {}, "c": {"type": "boolean"}}}}]"#;

static MODEL: LazyLock<ModelInfo> = LazyLock::new(|| {
    let pieces = (0..128).map(|byte| vec![byte]).chain(PIECES.map(Vec::from));
    let (mut table, end) = (TokenTable::new(Vocabulary::new(pieces).unwrap()), SIZE as u32 - 1);
    table.special_tokens = vec![132, 133, end];
    ModelInfo { eos_tokens: vec![end], tokenizer: Some(Arc::new(table)), ..ModelInfo::new(SIZE) }
});

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [format, options, wishes @ ..] = data else { return };
    let body = format!(
        r#"{{"prompt": [0], "temperature": 0, "max_tokens": 200, "tools": {TOOLS}, "tool_format": "{}",
            "tool_choice": "{}", "stop": "ab"}}"#,
        ToolFormat::NAMES[usize::from(format % 4)],
        ["auto", "required"][usize::from(options & 1)],
    );
    let body = Value::from_json(body.as_bytes()).unwrap();
    let mut spec =
        parse_request(body, Dialect::OpenAi, None, None).unwrap().specs().next().unwrap();
    spec.options.reasoning = options & 2 > 0;
    let mut batch = Batch::new(MODEL.clone(), Mode::Off.into()).unwrap();
    batch.add(spec).unwrap();
    let (mut message, mut reason, mut wishes) = (Message::default(), None, wishes.iter());
    while reason.is_none() {
        // Its wish, or else the next token after that one that the grammar allows.
        let wish = wishes.next().map_or(SIZE - 1, |&wish| usize::from(wish) % SIZE);
        let row = (0..SIZE).map(|token| -(((token + SIZE - wish) % SIZE) as f32)).collect();
        let step = batch.propose(StepLimits::default()).unwrap();
        let output = batch.verify(&step, &vec![row], 1, None).unwrap().remove(0);
        assert!(output.error.is_none(), "{:?}", output.error);
        message.append(&output.message());
        reason = output.finish_reason;
    }
    for call in &message.tool_calls {
        assert!(call.is_complete || reason == Some(FinishReason::Length), "{call:?}");
        if call.is_complete {
            let is_json = serde_json::from_str::<IgnoredAny>(&call.arguments).is_ok();
            assert!(["f", "fg"].contains(&&call.name[..]) && is_json, "{call:?}");
        }
    }
});
