//! The grammars that a body asks for, under any system's keys.

use super::body::{Body, Entry, blame, refusal};
use super::keys::Dialect;
use crate::error::{Error, Result};
use crate::grammar::{Grammar, GrammarSpec};
use crate::value::Value;

const ANY_OBJECT: &str = r#"{"type": "object"}"#;
const KEYS: [&str; 13] = [
    "response_format.json_schema.schema",
    "response_format.schema",
    "json_schema",
    "guided_json",
    "structured_outputs.json",
    "grammar",
    "guided_grammar",
    "structured_outputs.grammar",
    "regex",
    "guided_regex",
    "structured_outputs.regex",
    "guided_choice",
    "structured_outputs.choice",
];

/// Our own dialect takes one. In the others, the output must fit all.
pub fn read_grammars(body: &mut Body) -> Result<Vec<GrammarSpec>> {
    let (dialect, mut given) = (body.dialect, Vec::new());
    for Entry { key, value, .. } in
        body.entries.extract_if(.., |entry| KEYS.contains(&entry.meaning))
    {
        if dialect == Dialect::Tokendraw || value != "".into() {
            let invalid = |error| refusal(key, format!("is not valid: {error}"));
            given.push((key, grammar(key, value, dialect).map_err(invalid)?));
        }
    }
    let has_schema = given.iter().any(|entry| entry.0.starts_with("response_format"));
    let kind = body.take("response_format.type").map_or("text".into(), |entry| entry.value);
    match kind.as_text() {
        Some("json_schema") if !(body.has_wrapped_schema || has_schema) => {
            return Err(refusal("response_format", "of the type json_schema needs a json_schema"));
        }
        // llama.cpp takes `json_schema` for the schema of that format.
        Some("json_object")
            if dialect == Dialect::LlamaCpp
                && given.iter().any(|entry| entry.0 == "json_schema") => {}
        Some("json_object" | "json_schema") if !has_schema => {
            given.push(("response_format", Grammar::JsonSchema(ANY_OBJECT.into())));
        }
        Some("json_object" | "json_schema") => {}
        Some("text") if !has_schema => {}
        _ => {
            return Err(refusal(
                "response_format.type",
                "must be json_schema, json_object or, alone, text",
            ));
        }
    }
    if body.flag("structured_outputs.json_object")? == Some(true) {
        given.push(("structured_outputs.json_object", Grammar::JsonSchema(ANY_OBJECT.into())));
    }
    if let (Dialect::Tokendraw, [(first, _), (second, _), ..]) = (dialect, &given[..]) {
        return Err(blame(second)(Error::Invalid(format!(
            "a request may have one grammar, got {first} and {second}"
        ))));
    }
    let after = body.read_as("grammar_after", |key, value| value.text(key).map(String::from))?;
    if after.is_some() && given.is_empty() {
        return Err(refusal("grammar_after", "needs a grammar"));
    }
    let spec = |(key, grammar): (&str, _)| GrammarSpec {
        grammar,
        after: after.clone(),
        key: Some(key.into()),
    };
    Ok(given.into_iter().map(spec).collect())
}

fn grammar(key: &str, value: Value, dialect: Dialect) -> Result<Grammar> {
    let text = || value.text("it").map(String::from);
    Ok(match key.rsplit(['.', '_']).next() {
        Some("regex") => Grammar::Regex(text()?),
        Some("choice") => {
            let options = value
                .list("it", usize::MAX)?
                .iter()
                .map(|option| option.text("each option").map(String::from));
            Grammar::Choice(options.collect::<Result<_>>()?)
        }
        Some("grammar") if dialect == Dialect::LlamaCpp => Grammar::LlamaCppGbnf(text()?),
        Some("grammar") if has_root_rule(value.text("it")?) => Grammar::Gbnf(text()?),
        Some("grammar") => Grammar::Lark(text()?),
        _ if value.as_text().is_some() => Grammar::JsonSchema(text()?),
        _ if dialect == Dialect::LlamaCpp && value.is_empty() => {
            Grammar::JsonSchema(ANY_OBJECT.into())
        }
        _ => Grammar::JsonSchema(value.to_json()?),
    })
}

fn has_root_rule(grammar: &str) -> bool {
    let rests = grammar.lines().filter_map(|line| line.trim_start().strip_prefix("root"));
    rests.map(str::trim_start).any(|rest| rest.starts_with("::="))
}
