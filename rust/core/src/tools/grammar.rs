//! The grammar of a request's calls, from their first tag to the end of the output, in Lark.

use std::fmt::Write;

use serde_json::Value as Json;

use super::parameter::{Numbers, Parameter, Parameters};
use super::plan::{CallPlan, Layout, name_in_errors};
use crate::error::{Result, ensure};
use crate::grammar::{CallGrammar, Grammar, lark_string};
use crate::limits::MAX_CALL_GRAMMAR_BYTES;

/// `ANY` is any bytes, as the complement of an empty class. Only in that form does llguidance see at once that
/// nothing lies outside it, without searching every length.
const TERMINALS: &str = r#"
SPACE: /[ \t\r\n]{1,4}/
ANY: ~/[a&&b]/
INTEGER: /-?(0|[1-9][0-9]{0,17})/
NUMBER: INTEGER /(\.[0-9]{1,18})?([eE][-+]?[0-9]{1,2})?/
KEY: /[^\x00-\x1f<>"]{1,128}/
"#;

#[derive(Default)]
struct Writer {
    lark: String,
    schemas: Vec<(String, String)>,
    bytes: usize,
    rules: usize,
}

pub fn call_grammar(plan: &CallPlan) -> Result<Grammar> {
    let (mut writer, mut arguments) = (Writer::default(), Vec::new());
    for (place, (name, schema)) in plan.names.iter().zip(&plan.schemas).enumerate() {
        // Where nothing refers to it, it is still compiled, and so checked.
        let as_json = writer.schema(name, schema)?;
        arguments.push(match (plan.parameters.get(place), plan.shared_texts().parameter_parts()) {
            (Some(parameters), Some(parts)) => writer.parameters(name, parameters, parts)?,
            _ => as_json,
        });
    }
    let mut layouts = Vec::new();
    for Layout { texts, head, tail } in &plan.layouts {
        let calls = plan.names.iter().zip(&arguments);
        let calls = calls.map(|(name, arguments)| format!("{} {arguments}", head.lark(name)));
        let call = format!("({}) {}", calls.collect::<Vec<_>>().join(" | "), tail.lark(""));
        let call = writer.define("rule", &call)?;
        let more = match texts.separator.as_ref().filter(|_| plan.is_parallel) {
            Some(separator) if separator.trim().is_empty() => format!("(SPACE? {call})*"),
            Some(separator) => format!("({} {call})*", lark_string(separator)),
            None => String::new(),
        };
        let [lead_in, opening, closing] =
            [&texts.lead_in, &texts.opening, &texts.closing].map(|text| lark_string(text));
        layouts.push(format!("{lead_in}? {opening} {call} {more} {closing}"));
    }
    let markup = plan.layouts.iter().flat_map(|layout| layout.texts.texts());
    Ok(Grammar::Calls(CallGrammar {
        lark: format!("start: ({}) SPACE?\n{}{TERMINALS}", layouts.join(" | "), writer.lark),
        schemas: writer.schemas,
        markup: markup.flat_map(|text| [text, "\0"]).collect(),
    }))
}

impl Writer {
    fn count(&mut self, text: &str) -> Result<()> {
        self.bytes += text.len();
        ensure!(
            self.bytes <= MAX_CALL_GRAMMAR_BYTES,
            "the grammar of the tools may have {MAX_CALL_GRAMMAR_BYTES} bytes, got more"
        );
        Ok(())
    }

    /// Returns the name of a new rule, or of a terminal if `kind` is in capitals.
    fn define(&mut self, kind: &str, body: &str) -> Result<String> {
        self.rules += 1;
        let name = format!("{kind}{}", self.rules);
        writeln!(self.lark, "{name}: {body}").expect("a string takes any text");
        self.count(body).map(|()| name)
    }

    fn schema(&mut self, function: &str, schema: &Json) -> Result<String> {
        let text = schema.to_string();
        self.count(&text)?;
        self.schemas.push((name_in_errors(function), text));
        Ok(format!("@schema{}", self.schemas.len() - 1))
    }

    fn parameters(
        &mut self,
        function: &str,
        parameters: &Parameters,
        parts: [&str; 3],
    ) -> Result<String> {
        let [before, between, after] = parts;
        let (mut body, mut heads) = ("\"\"".to_owned(), Vec::new());
        for (key, parameter, is_required) in &parameters.listed {
            let head = lark_string(&format!("{before}{key}{between}"));
            let value = self.value(function, parameter, after)?;
            body += &format!(" ({head} {value}){}", if *is_required { "" } else { "?" });
            heads.push(format!(" & ~{head}"));
        }
        if let Some(others) = &parameters.others {
            let [before, between] = [before, between].map(lark_string);
            let key = format!("((KEY {between}) & ~(ANY {between} /(?s:.+)/))");
            let head = self.define("HEAD", &format!("({before} {key}){}", heads.concat()))?;
            body += &format!(" ({head} {})*", self.value(function, others, after)?);
        }
        self.define("rule", &body)
    }

    /// A value and the text that ends it. Free text and that end are one terminal, which stops at the first end.
    fn value(&mut self, function: &str, parameter: &Parameter, after: &str) -> Result<String> {
        let Parameter { words, strings, numbers, brackets, json } = parameter;
        let end = lark_string(after);
        let mut options: Vec<_> =
            words.iter().map(|word| lark_string(&format!("{}{after}", word.0))).collect();
        if let Some(json) = json {
            options.push(format!("{} {end}", self.schema(function, json)?));
        }
        if !strings.is_empty() {
            let number = match numbers {
                Numbers::None => "",
                Numbers::Integers => " | INTEGER",
                Numbers::All => " | NUMBER",
            };
            let mut text = format!("({}{number}) & ~(ANY {end} ANY)", strings.join(" | "));
            // Nor may its last bytes make an end with the first of the true one.
            let overlaps = after.char_indices().skip(1).map(|(place, _)| after.split_at(place));
            for (head, _) in overlaps.filter(|(_, rest)| after.starts_with(rest)) {
                text += &format!(" & ~(ANY {})", lark_string(head));
            }
            text.extend(brackets.iter().map(|bracket| format!(" & ~(\"{bracket}\" ANY)")));
            // With the end inside the intersection, llguidance would search every length for a match.
            let text = format!("({text}) {end}");
            options.push(self.define("TEXT", &text)?);
        }
        self.define("rule", &options.join(" | "))
    }
}
