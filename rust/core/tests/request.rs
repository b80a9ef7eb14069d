//! The cases of `tests/requests/cases.jsonl`, which Python runs too.

#[path = "support/toy.rs"]
mod toy;

use serde_json::{Value as Json, from_value, json};
use tokendraw_core::batch::{Batch, StepLimits};
use tokendraw_core::request::{Dialect, KEYS, Key, Parsed, parse_request};
use tokendraw_core::sampling::Settings;
use tokendraw_core::speculation::Mode;
use tokendraw_core::{Error, Result, Value};

fn parse(case: &Json) -> Result<Parsed> {
    let value = |json: &Json| Value::from_json(json.to_string().as_bytes()).unwrap();
    let dialect = case["dialect"].as_str().unwrap().parse()?;
    parse_request(
        value(&case["body"]),
        dialect,
        toy::model().tokenizer.as_deref(),
        case.get("defaults").map(value),
    )
}

/// Output token `i` is drawn from row `i`, or from the last row.
fn run(parsed: &Parsed, rows: &[Vec<f32>]) -> Json {
    let mut batch = Batch::new(toy::model(), Mode::Auto.into()).unwrap();
    let id = batch.add(parsed.specs().next().unwrap()).unwrap();
    let start = batch.get(id).unwrap().tokens().len();
    let (mut tokens, mut text, mut reason) = (Vec::new(), String::new(), None);
    while !batch.is_empty() {
        let step = batch.propose(StepLimits::default()).unwrap();
        let row = rows[(step.entries[0].position - start).min(rows.len() - 1)].clone();
        let output = batch.verify(&step, &vec![row], 1, None).unwrap().remove(0);
        tokens.extend(output.tokens);
        text += &output.text;
        reason = output.finish_reason.map(|reason| reason.name());
    }
    json!({"tokens": tokens, "text": text, "finish_reason": reason, "unread": parsed.unread})
}

#[test]
fn every_case_gives_its_result() {
    let cases = std::fs::read_to_string("../../tests/requests/cases.jsonl").unwrap();
    for case in cases.lines().map(|line| serde_json::from_str::<Json>(line).unwrap()) {
        let found = match parse(&case) {
            Ok(parsed) => run(&parsed, &from_value::<Vec<_>>(case["rows"].clone()).unwrap()),
            Err(Error::Request { param, .. }) => json!({"param": param}),
            Err(other) => panic!("{}: {other}", case["name"]),
        };
        for key in ["tokens", "text", "finish_reason", "unread", "param"] {
            assert!(
                case.get(key).is_none_or(|wanted| found.get(key) == Some(wanted)),
                "{case} gave {found}"
            );
        }
    }
}

#[test]
fn each_key_has_one_row_and_each_setting_has_a_key() {
    for (place, key) in KEYS.iter().enumerate() {
        assert!(
            KEYS[..place].iter().all(|other| other.name != key.name),
            "{} comes twice",
            key.name
        );
    }
    for field in Settings::FIELDS {
        let key = Key::find(field.name).unwrap_or_else(|| panic!("{} has no key", field.name));
        assert!(key.meaning == field.name && key.is_read_by(Dialect::Tokendraw), "{}", field.name);
    }
}
