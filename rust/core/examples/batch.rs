//! From JSON bodies to streamed text, with no Python: `cargo run --example batch`.
//!
//! The model here is a toy that recites a rhyme. A real host runs one forward pass for the whole step.

use std::collections::HashMap;
use std::sync::Arc;

use tokendraw_core::batch::{Batch, StepLimits};
use tokendraw_core::request::{Dialect, parse_request};
use tokendraw_core::speculation::Mode;
use tokendraw_core::text::Vocabulary;
use tokendraw_core::{ModelInfo, Result, TokenTable, Value};

const RHYME: &[u8] = b"row, row, row your boat, gently down the stream.";
const EOS: u32 = 256;
const BODIES: [&str; 2] = [
    r#"{"prompt": "row, ", "temperature": 0, "max_tokens": 64}"#,
    r#"{"prompt": "row, row", "seed": 1, "top_p": 0.9, "stop": " down", "n": 2, "max_tokens": 64}"#,
];

/// A token for each byte, and one that ends a text.
fn model_info() -> Result<ModelInfo> {
    let mut table =
        TokenTable::new(Vocabulary::new((0..=255).map(|byte| vec![byte]).chain([vec![]]))?);
    table.encode = Some(Arc::new(|text, _| Ok(text.bytes().map(u32::from).collect())));
    Ok(ModelInfo { eos_tokens: vec![EOS], tokenizer: Some(Arc::new(table)), ..ModelInfo::new(257) })
}

fn logits_at(position: usize) -> Vec<f32> {
    let next = RHYME.get(position).map_or(EOS, |&byte| byte.into());
    (0..=EOS).map(|token| if token == next { 12.0 } else { 0.0 }).collect()
}

fn main() -> Result<()> {
    let mut batch = Batch::new(model_info()?, Mode::Auto.into())?;
    for body in BODIES {
        let tokenizer = batch.model().tokenizer.as_deref();
        let parsed =
            parse_request(Value::from_json(body.as_bytes())?, Dialect::OpenAi, tokenizer, None)?;
        assert!(parsed.unread.is_empty(), "a server would refuse {:?}", parsed.unread);
        parsed.specs().try_for_each(|spec| batch.add(spec).map(drop))?;
    }

    // Each request's tokens stand for its KV cache.
    let mut caches = HashMap::<u64, Vec<u32>>::new();
    while !batch.is_empty() {
        let step = batch.propose(StepLimits { max_nodes: 8, ..StepLimits::default() })?;
        let mut rows = Vec::new();
        for entry in &step.entries {
            let cache = caches.entry(entry.id).or_default();
            cache.truncate(entry.keep);
            cache.extend(batch.feed(entry));
            // One row for the last token fed, and one for each token of the draft, which is a chain.
            rows.extend((0..=entry.draft.tree.len()).map(|depth| logits_at(cache.len() + depth)));
        }
        for output in batch.verify(&step, &rows, 1, None)? {
            let drafted = step.entries[output.entry].draft.tree.tokens();
            caches
                .entry(output.id)
                .or_default()
                .extend(output.path.iter().map(|&node| drafted[node]));
            println!("request {}: {:?}", output.id, output.text);
            if let Some(reason) = output.finish_reason {
                println!("request {} ends: {}", output.id, reason.name());
                caches.remove(&output.id);
            }
        }
    }
    Ok(())
}
