//! A JSON schema on its way to llguidance, which refuses any keyword that it cannot hold. Those that
//! restrict nothing are dropped first, and some others are put in terms that it knows.

use foldhash::HashSet;
use serde::Deserialize;
use serde_json::{Map, Value as Json, json};

use super::numbers::{inexact_integer, narrow_bounds};
use super::pattern::for_llguidance;
use super::sizes::{Containers, PatternSizes, at_most, json_extent, resolve};
use crate::error::{Error, Result};
use crate::limits::{MAX_GRAMMAR_CHARACTERS, MAX_SCHEMA_DEPTH};

/// Any other format is a note, as JSON Schema has it.
const HELD_FORMATS: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];
/// The keywords whose value is a schema or a list of them, and those that have one for each name.
const APPLICATORS: [&str; 7] =
    ["items", "additionalItems", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"];
const SCHEMA_MAPS: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];
const NOTES: [&str; 12] = [
    "title",
    "description",
    "default",
    "examples",
    "$comment",
    "deprecated",
    "readOnly",
    "writeOnly",
    "contentSchema",
    "contentMediaType",
    "contentEncoding",
    "$vocabulary",
];
/// The other keywords of any draft, but for those that begin with `$`, and llguidance's own.
const RULES: &str = "type const enum format pattern minLength maxLength multipleOf minimum maximum \
    exclusiveMinimum exclusiveMaximum minItems maxItems uniqueItems contains minContains maxContains \
    unevaluatedItems required minProperties maxProperties propertyNames unevaluatedProperties \
    dependencies dependentRequired dependentSchemas not if then else id x-guidance";
/// Each draft's version, and the only address under which llguidance knows it.
const DRAFTS: [(&str, &str); 5] = [
    ("draft-04", "http://json-schema.org/draft-04/schema#"),
    ("draft-06", "http://json-schema.org/draft-06/schema#"),
    ("draft-07", "http://json-schema.org/draft-07/schema#"),
    ("2019-09", "https://json-schema.org/draft/2019-09/schema"),
    ("2020-12", "https://json-schema.org/draft/2020-12/schema"),
];

type Object = Map<String, Json>;

pub struct Schema {
    pub json: Json,
    /// Following each reference.
    pub depth: usize,
    /// Whether it sets llguidance's options itself.
    pub has_own_options: bool,
}

impl Schema {
    pub fn read(text: &str, sizes: &mut PatternSizes) -> Result<Self> {
        at_most("a schema may hold {} characters", text.chars().count(), MAX_GRAMMAR_CHARACTERS)?;
        at_most("a schema may be {} levels deep", json_extent(text).1, MAX_SCHEMA_DEPTH)?;
        let mut reader = serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}'));
        reader.disable_recursion_limit();
        let given = Json::deserialize(&mut reader).and_then(|json| reader.end().map(|()| json));
        let given = given
            .map_err(|error| Error::Invalid(format!("the schema is not valid JSON: {error}")))?;
        let mut json = if given == true { json!({}) } else { given.clone() };
        let (mut room, pointed_at) =
            (MAX_GRAMMAR_CHARACTERS, Containers::of(&given).pointer_steps());
        let mut outcome = Ok(());
        each_schema(&mut json, &mut "#".into(), &mut |schema, path| {
            drop_unknown(schema, &pointed_at);
            simplify(schema, &given, &mut room);
            if outcome.is_ok() {
                outcome = mend(schema).map_err(|(keyword, cause)| {
                    Error::Invalid(format!(
                        "the schema cannot be used: at {path:.300}/{keyword}: {cause}"
                    ))
                });
            }
        });
        outcome?;
        let containers = Containers::of(&json);
        containers.check_counts(sizes)?;
        let depth = containers.depth();
        at_most("a schema may be {} levels deep, following each $ref", depth, MAX_SCHEMA_DEPTH)?;
        Ok(Self { has_own_options: json.get("x-guidance").is_some(), json, depth })
    }

    /// Sets those of llguidance's options that the schema does not set itself.
    pub fn with_options(mut self, mut options: Json) -> Self {
        if let Some(schema) = self.json.as_object_mut() {
            schema.get("x-guidance").inspect(|own| llguidance::json_merge(&mut options, own));
            schema.insert("x-guidance".into(), options);
        }
        self
    }

    /// llguidance's error, with the path of the first keyword that it may be about.
    pub fn explain(&self, cause: &str) -> String {
        let mut found = None;
        each_schema(&mut self.json.clone(), &mut "#".into(), &mut |schema, path| {
            let is_blamed = |(keyword, value): &(&String, &Json)| match &keyword[..] {
                "pattern" | "$ref" => value.as_str().is_some_and(|text| match &keyword[..] {
                    "pattern" => cause.contains("regex") && regex_syntax::parse(text).is_err(),
                    _ => text.len() > 1 && cause.contains(text.trim_start_matches('#')),
                }),
                "oneOf" => cause.starts_with("oneOf"),
                "minProperties" | "maxProperties" => cause.starts_with("min/maxProperties"),
                _ => cause.starts_with("Unimplemented") && cause.contains(&format!("{keyword:?}")),
            };
            if found.is_none() {
                found = schema.iter().find(is_blamed).map(|entry| format!("{path}/{}", entry.0));
            }
        });
        found.map_or(cause.into(), |path| format!("at {path:.300}: {cause}"))
    }
}

/// Visits a schema and then those in it, each with its path.
fn each_schema(schema: &mut Json, path: &mut String, visit: &mut impl FnMut(&mut Object, &str)) {
    let Some(schema) = schema.as_object_mut() else { return };
    visit(schema, path);
    let length = path.len();
    for (keyword, value) in schema {
        let inner: Vec<(String, &mut Json)> = match value {
            Json::Object(map) if SCHEMA_MAPS.contains(&&keyword[..]) => {
                map.iter_mut().map(|(name, inner)| (format!("/{name}"), inner)).collect()
            }
            _ if !APPLICATORS.contains(&&keyword[..]) => continue,
            Json::Array(items) => (0..).map(|place| format!("/{place}")).zip(items).collect(),
            one => vec![(String::new(), one)],
        };
        for (step, inner) in inner {
            path.extend(["/", keyword, &step]);
            each_schema(inner, path, visit);
            path.truncate(length);
        }
    }
}

fn allows_all(schema: &Json) -> bool {
    *schema == true
        || schema.as_object().is_some_and(|map| map.keys().all(|key| NOTES.contains(&&key[..])))
}

fn restricts_nothing(keyword: &str, value: &Json, schema: &Object) -> bool {
    let is_idle = |keyword| schema.get(keyword).is_none_or(allows_all);
    let count = |keyword| schema.get(keyword).and_then(Json::as_u64);
    match keyword {
        "deprecated" | "contentSchema" | "$vocabulary" => true,
        "format" => value.as_str().is_some_and(|format| !HELD_FORMATS.contains(&format)),
        "uniqueItems" => *value == false || count("maxItems").is_some_and(|most| most < 2),
        "not" => *value == false,
        "if" | "then" | "else" => {
            !schema.contains_key("if") || (is_idle("then") && is_idle("else"))
        }
        "contains" | "minContains" | "maxContains" => {
            !schema.contains_key("contains")
                || (count("minContains") == Some(0) && !schema.contains_key("maxContains"))
        }
        "dependencies" | "dependentRequired" | "dependentSchemas" => value
            .as_object()
            .is_some_and(|map| map.values().all(|needs| allows_all(needs) || *needs == json!([]))),
        "unevaluatedProperties" | "unevaluatedItems" | "propertyNames" => allows_all(value),
        _ => false,
    }
}

/// llguidance takes an unknown keyword for a rule, and allows none beside a recursive `$ref`.
fn drop_unknown(schema: &mut Object, pointed_at: &HashSet<String>) {
    schema.retain(|keyword, _| {
        let mut known = RULES.split(' ').chain(APPLICATORS).chain(SCHEMA_MAPS).chain(NOTES);
        keyword.starts_with('$')
            || known.any(|name| name == keyword)
            || pointed_at.contains(keyword)
    });
}

/// Rewrites what llguidance would misread, or else returns the keyword at fault and the cause.
fn mend(schema: &mut Object) -> Result<(), (&'static str, String)> {
    for keyword in ["const", "enum"] {
        if let Some(number) = schema.get(keyword).and_then(inexact_integer) {
            return Err((keyword, format!("{number} is too long to be held exactly")));
        }
    }
    narrow_bounds(schema);
    if let Some(Json::String(pattern)) = schema.get_mut("pattern") {
        *pattern = for_llguidance(pattern).map_err(|error| ("pattern", error.to_string()))?;
    }
    if let Some(Json::String(address)) = schema.get_mut("$schema") {
        match DRAFTS.iter().find(|draft| address.contains(draft.0)) {
            Some(draft) => *address = draft.1.into(),
            None => drop(schema.shift_remove("$schema")),
        }
    }
    // With a keyword such as `anyOf` between these two, each would apply alone.
    if schema.contains_key("patternProperties")
        && let Some(others) = schema.shift_remove("additionalProperties")
    {
        let place = schema.keys().take_while(|&keyword| keyword != "patternProperties").count();
        schema.shift_insert(place + 1, "additionalProperties".into(), others);
    }
    Ok(())
}

/// `room` is how many bytes of schemas may yet be copied.
fn simplify(schema: &mut Object, root: &Json, room: &mut usize) {
    // pydantic's names for the versions of a UUID.
    if let Some(format) = schema.get("format").and_then(Json::as_str)
        && let Some(version) = format.strip_prefix("uuid").and_then(|rest| rest.parse::<u8>().ok())
    {
        schema.entry("pattern").or_insert(format!("^.{{14}}{version}.{{4}}[89abAB].*$").into());
        schema["format"] = "uuid".into();
    }
    let idle = schema.iter().filter(|(keyword, value)| restricts_nothing(keyword, value, schema));
    for keyword in idle.map(|entry| entry.0.clone()).collect::<Vec<_>>() {
        schema.shift_remove(&keyword);
    }
    if let Some(held) = property_names(schema, root, room) {
        schema.shift_remove("propertyNames");
        schema.extend(held);
    }
}

/// The keywords that say what `propertyNames` does, where it is the only rule about names.
fn property_names(schema: &Object, root: &Json, room: &mut usize) -> Option<Object> {
    let mut names = schema.get("propertyNames")?.as_object()?.clone();
    if let Some(reference) = names.shift_remove("$ref") {
        for (keyword, value) in resolve(root, reference.as_str()?)?.as_object()? {
            let old = names.insert(keyword.clone(), value.clone());
            (old.is_none() || NOTES.contains(&&keyword[..])).then_some(())?;
        }
    }
    names.retain(|keyword, value| {
        !(NOTES.contains(&&keyword[..])
            || keyword == "format"
            || (keyword == "type" && value == "string"))
    });
    if names.is_empty() {
        return Some(Object::new());
    }
    let has_others = schema.contains_key("properties") || schema.contains_key("patternProperties");
    let values = schema.get("additionalProperties").filter(|_| !has_others);
    let values = values.or((!has_others).then_some(&Json::Bool(true)))?;
    let length = |keyword| names.get(keyword).map_or(String::new(), Json::to_string);
    let (keyword, keys) = match &names.keys().map(String::as_str).collect::<Vec<_>>()[..] {
        ["enum"] => ("properties", names["enum"].as_array()?.clone()),
        ["const"] => ("properties", vec![names["const"].clone()]),
        ["pattern"] => ("patternProperties", vec![names["pattern"].clone()]),
        bounds if bounds.iter().all(|bound| ["minLength", "maxLength"].contains(bound)) => {
            let pattern = format!("^(?s:.{{0{},{}}})$", length("minLength"), length("maxLength"));
            ("patternProperties", vec![pattern.into()])
        }
        _ => return None,
    };
    *room = room.checked_sub(keys.len() * values.to_string().len())?;
    // pydantic lists an enum of integers as it is, and writes its keys as texts.
    let name = |key: Json| key.as_str().map_or_else(|| key.to_string(), Into::into);
    let entries: Object = keys.into_iter().map(|key| (name(key), values.clone())).collect();
    json!({keyword: entries, "additionalProperties": false}).as_object().cloned()
}
