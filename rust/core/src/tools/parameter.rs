//! Arguments that are written one by one, where a string has no quotes.
//!
//! Only its schema can say whether `5` is a number or a string. So a parameter's schema is split into
//! alternatives, and from those come both what may be written and how that is read. A text is read as the
//! first that fits of: a word such as `True` or a member of an enum, an array or object, a number, a string.

use serde_json::{Map, Value as Json, json};

use super::definitions::APPLICATORS;
use crate::error::{Error, Result, ensure};
use crate::grammar::pattern_terminal;

const MOST_ALTERNATIVES: usize = 1 << 12;
const MOST_LEVELS: usize = 32;
const TYPES: [&str; 7] = ["null", "boolean", "integer", "number", "string", "array", "object"];
const ABOUT_STRINGS: [&str; 6] = ["enum", "const", "pattern", "format", "minLength", "maxLength"];
const ABOUT_NUMBERS: [&str; 7] =
    ["enum", "const", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"];
/// What cannot be held of an object whose members are written apart.
const ABOUT_ALL_MEMBERS: [&str; 6] =
    ["enum", "const", "patternProperties", "propertyNames", "minProperties", "maxProperties"];

const DATE: &str = "[0-9]{4}-((0[13578]|1[02])-(0[1-9]|[12][0-9]|3[01])|(0[469]|11)-(0[1-9]|[12][0-9]|30)|02-(0[1-9]|[12][0-9]))";
const TIME: &str =
    r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]{1,9})?(Z|[-+]([01][0-9]|2[0-3]):[0-5][0-9])";
const UUID: &str = "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}";

type Object = Map<String, Json>;

#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub enum Numbers {
    #[default]
    None,
    Integers,
    All,
}

#[derive(Default)]
pub struct Parameter {
    /// Each whole text that stands for one value, with that value's JSON.
    pub words: Vec<(String, String)>,
    /// Lark for the strings that it may be, beside the words.
    pub strings: Vec<String>,
    /// Beside such strings, the texts that are read as numbers.
    pub numbers: Numbers,
    /// The first characters of the arrays and objects that it may be.
    pub brackets: Vec<char>,
    /// The schema of whatever is written as JSON.
    pub json: Option<Json>,
}

/// A function's parameters.
pub struct Parameters {
    /// Each with its key, and whether it is required.
    pub listed: Vec<(String, Parameter, bool)>,
    pub others: Option<Parameter>,
}

impl Parameters {
    pub fn new(root: &Json) -> Result<Self> {
        let mut schema = root;
        for _ in 0..MOST_LEVELS {
            let is_bare = !schema.get("properties").is_some_and(Json::is_object);
            let Some(reference) = schema.get("$ref").filter(|_| is_bare) else { break };
            schema = target(root, reference)?;
        }
        let mut unheld = APPLICATORS.into_iter().chain(ABOUT_ALL_MEMBERS);
        if let Some(keyword) = unheld.find(|keyword| schema.get(keyword).is_some()) {
            return Err(Error::Invalid(format!("at #/{keyword}: this format cannot hold it")));
        }
        let parameter = |schema, path: String| {
            let at = |error| Error::Invalid(format!("at #/{path:.300}: {error}"));
            Parameter::new(schema, root).map_err(at)
        };
        let others = schema.get("additionalProperties").unwrap_or(&Json::Bool(true));
        let required = schema["required"].as_array().map_or(&[][..], Vec::as_slice);
        let properties = schema["properties"].as_object().into_iter().flatten();
        let unlisted = required.iter().filter_map(Json::as_str);
        let unlisted = unlisted.filter(|key| schema["properties"].get(key).is_none());
        let mut listed = Vec::new();
        for (key, inner) in properties
            .map(|(key, inner)| (&key[..], inner))
            .chain(unlisted.map(|key| (key, others)))
        {
            let is_required = required.iter().any(|name| name == key);
            match parameter(inner, format!("properties/{key}"))? {
                Some(parameter) => listed.push((key.into(), parameter, is_required)),
                None => ensure!(
                    !is_required && *others == false,
                    "at #/properties/{key:.300}: it allows no value"
                ),
            }
        }
        Ok(Self { listed, others: parameter(others, "additionalProperties".into())? })
    }
}

impl Parameter {
    /// `None` if the schema allows no value.
    fn new(schema: &Json, root: &Json) -> Result<Option<Self>> {
        let (mut parameter, mut as_json, mut is_all_json) = (Self::default(), Vec::new(), true);
        for alternative in alternatives(schema, root, 0, &mut { MOST_ALTERNATIVES })? {
            let members = alternative.get("const").map(std::slice::from_ref);
            let members =
                members.or(alternative.get("enum").and_then(Json::as_array).map(Vec::as_slice));
            let allows = |value: &Json| members.is_none_or(|members| members.contains(value));
            let has =
                |test: fn(&Json) -> bool| members.is_none_or(|members| members.iter().any(test));
            for kind in types(&alternative) {
                is_all_json &= !["null", "boolean", "string"].contains(&kind);
                match (kind, members) {
                    ("null", _) => parameter.add_words(json!(null), ["null", "None"], allows),
                    ("boolean", _) => {
                        parameter.add_words(json!(true), ["true", "True"], allows);
                        parameter.add_words(json!(false), ["false", "False"], allows);
                    }
                    ("string", Some(members)) => {
                        let texts =
                            members.iter().filter_map(|member| Some((member.as_str()?, member)));
                        let bound = |keyword| alternative.get(keyword).and_then(Json::as_u64);
                        let lengths = bound("minLength").unwrap_or(0)
                            ..=bound("maxLength").unwrap_or(u64::MAX);
                        let texts =
                            texts.filter(|text| lengths.contains(&(text.0.chars().count() as u64)));
                        let words = texts.map(|(text, member)| (text.into(), member.to_string()));
                        parameter.words.splice(0..0, words);
                    }
                    ("string", None) => parameter.strings.push(string_terminal(&alternative)?),
                    ("array", _) if has(Json::is_array) => as_json.push(kind),
                    ("object", _) if has(Json::is_object) => as_json.push(kind),
                    ("integer" | "number", _) if has(Json::is_number) => {
                        as_json.push(kind);
                        let all = if kind == "integer" { Numbers::Integers } else { Numbers::All };
                        let is_free =
                            !ABOUT_NUMBERS.iter().any(|key| alternative.contains_key(*key));
                        if is_free && all > parameter.numbers {
                            parameter.numbers = all;
                        }
                    }
                    _ => {}
                }
            }
        }
        // Beside free text the lexer could not tell where a number ends, so numbers are part of that text.
        as_json.retain(|kind| parameter.strings.is_empty() || ["array", "object"].contains(kind));
        as_json.sort_unstable();
        as_json.dedup();
        let brackets = [("array", '['), ("object", '{')].into_iter();
        parameter.brackets =
            brackets.filter(|kind| as_json.contains(&kind.0)).map(|kind| kind.1).collect();
        parameter.json = (!as_json.is_empty()).then(|| {
            let own =
                if is_all_json { json!([schema]) } else { json!([schema, {"type": as_json}]) };
            standing_alone(json!({"allOf": own}), root)
        });
        let is_empty = parameter.words.is_empty() && parameter.strings.is_empty();
        Ok((!is_empty || parameter.json.is_some()).then_some(parameter))
    }

    /// Templates write some values as JSON does, and some as Python does.
    fn add_words(&mut self, value: Json, texts: [&str; 2], allows: impl Fn(&Json) -> bool) {
        let texts = texts.into_iter().filter(|_| allows(&value));
        self.words.extend(texts.map(|text| (text.into(), value.to_string())));
    }

    pub fn may_be_number(&self) -> bool {
        self.strings.is_empty() || self.numbers != Numbers::None
    }

    pub fn reads_as_number(&self, text: &str) -> bool {
        let is_integer = !text.contains(['.', 'e', 'E']);
        let least = if is_integer { Numbers::Integers } else { Numbers::All };
        self.strings.is_empty()
            || (self.numbers >= least && text.parse::<serde_json::Number>().is_ok())
    }
}

fn types(schema: &Object) -> Vec<&'static str> {
    let is_named = |kind: &str| match schema.get("type") {
        Some(Json::Array(kinds)) => kinds.iter().any(|named| named == kind),
        Some(named) => named == kind,
        None => true,
    };
    TYPES
        .into_iter()
        .filter(|&kind| is_named(kind) || (kind == "integer" && is_named("number")))
        .collect()
}

fn string_terminal(schema: &Object) -> Result<String> {
    let length = |keyword| schema.get(keyword).and_then(Json::as_u64);
    let most = length("maxLength").map_or(String::new(), |most| most.to_string());
    let mut all = vec![format!("/(?s:.{{{},{most}}})/", length("minLength").unwrap_or(0))];
    all.extend(schema.get("pattern").and_then(Json::as_str).map(pattern_terminal).transpose()?);
    all.extend(match schema.get("format").and_then(Json::as_str) {
        Some("date") => Some(format!("/{DATE}/")),
        Some("time") => Some(format!("/{TIME}/")),
        Some("date-time") => Some(format!("/{DATE}T{TIME}/")),
        Some("uuid") => Some(format!("/{UUID}/")),
        _ => None,
    });
    Ok(format!("({})", all.join(" & ")))
}

fn target<'a>(root: &'a Json, reference: &Json) -> Result<&'a Json> {
    let pointer = reference.as_str().and_then(|text| text.strip_prefix('#'));
    pointer.and_then(|pointer| root.pointer(pointer)).ok_or_else(|| {
        Error::Invalid(format!(
            "the $ref {:.200} is no JSON pointer into the schema",
            reference.to_string()
        ))
    })
}

/// Schemas with no applicators, of which a value must fit one. `room` is how many more there may be.
fn alternatives(schema: &Json, root: &Json, level: usize, room: &mut usize) -> Result<Vec<Object>> {
    ensure!(level < MOST_LEVELS && *room > 0, "it has too many alternatives for this format");
    *room -= 1;
    let Json::Object(own) = schema else {
        return Ok(vec![Object::new(); usize::from(*schema != false)]);
    };
    let matters =
        |key: &str| key == "type" || ABOUT_STRINGS.contains(&key) || ABOUT_NUMBERS.contains(&key);
    let bare = own
        .iter()
        .filter(|entry| matters(entry.0))
        .map(|(key, value)| (key.clone(), value.clone()));
    let list = |keyword| own.get(keyword).and_then(Json::as_array);
    // Each has schemas of which a value must fit one.
    let mut demands: Vec<&[Json]> = Vec::new();
    demands
        .extend(own.get("$ref").map(|to| target(root, to)).transpose()?.map(std::slice::from_ref));
    demands.extend(list("allOf").into_iter().flatten().map(std::slice::from_ref));
    demands.extend(["anyOf", "oneOf"].into_iter().filter_map(list).map(Vec::as_slice));
    let mut found = vec![bare.collect()];
    for options in demands {
        let mut merged = Vec::new();
        for option in options {
            for second in alternatives(option, root, level + 1, room)? {
                ensure!(
                    merged.len() < MOST_ALTERNATIVES,
                    "it has too many alternatives for this format"
                );
                found
                    .iter()
                    .try_for_each(|first| both(first, &second).map(|one| merged.push(one)))?;
            }
        }
        found = merged;
    }
    Ok(found)
}

/// Of numbers it only matters whether they are restricted, since llguidance holds those that are.
fn both(first: &Object, second: &Object) -> Result<Object> {
    let (mut merged, mut shared) = (first.clone(), types(first));
    for (keyword, value) in second {
        let clashes =
            merged.insert(keyword.clone(), value.clone()).is_some_and(|old| old != *value);
        ensure!(
            !(clashes && ABOUT_STRINGS.contains(&&keyword[..])),
            "this format cannot hold two of {keyword} at once"
        );
    }
    shared.retain(|kind| types(second).contains(kind));
    merged.insert("type".into(), shared.into());
    Ok(merged)
}

/// A part of `root` as a schema of its own, which takes the root along if it refers to that.
fn standing_alone(mut schema: Json, root: &Json) -> Json {
    fn redirect(json: &mut Json) -> bool {
        match json {
            Json::Object(members) => members.iter_mut().fold(false, |found, (key, value)| {
                match value
                    .as_str()
                    .and_then(|text| text.strip_prefix('#'))
                    .filter(|_| key == "$ref")
                {
                    Some(pointer) => {
                        *value = format!("#/$defs/root{pointer}").into();
                        true
                    }
                    None => redirect(value) | found,
                }
            }),
            Json::Array(items) => {
                items.iter_mut().fold(false, |found, item| redirect(item) | found)
            }
            _ => false,
        }
    }
    if redirect(&mut schema) {
        let mut root = root.clone();
        redirect(&mut root);
        root.as_object_mut().map(|members| members.shift_remove("$id"));
        schema["$defs"] = json!({"root": root});
    }
    schema
}
