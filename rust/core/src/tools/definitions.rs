//! A request's tools, as OpenAI's API gives them.

use serde_json::{Map, Value as Json, json};

use super::format::ToolFormat;
use crate::error::{Error, Result, ensure};
use crate::limits::{MAX_GRAMMAR_CHARACTERS, MAX_TOOL_NAME, MAX_TOOLS};
use crate::value::Value;

/// With any of these, the properties that a schema lists need not be all that it means.
pub const APPLICATORS: [&str; 4] = ["$ref", "allOf", "anyOf", "oneOf"];

/// Whether the model may, must or must not call a tool.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    /// The model chooses between text and calls.
    #[default]
    Auto,
    /// The model must not call a tool.
    None,
    /// The model must make at least one call.
    Required,
    /// The model must call the function of this name, once.
    Function(String),
}

#[derive(Clone, Debug)]
pub struct Function {
    pub name: String,
    /// The schema of its arguments, which are an object.
    pub parameters: Json,
}

/// The functions that a model may call, and how.
#[derive(Clone, Debug)]
pub struct Tools {
    /// The tools as they were given, for the chat template.
    pub definitions: Value,
    pub(super) functions: Vec<Function>,
    /// Whether the model may, must or must not call one.
    pub choice: ToolChoice,
    /// Whether an output may hold more than one call, if the format has room for that.
    pub is_parallel: bool,
    /// How the model writes a call. A request needs this, and the host finds it from the chat template with
    /// [`ToolFormat::detect`].
    pub format: Option<ToolFormat>,
}

impl ToolChoice {
    /// Reads OpenAI's `tool_choice`.
    pub fn read(choice: &Value) -> Result<Self> {
        let is_function = choice.get("type").is_none_or(|kind| *kind == "function".into());
        let name = choice.get("function").unwrap_or(choice).get("name").and_then(Value::as_text);
        match (choice.as_text(), name) {
            (Some("auto"), _) => Ok(Self::Auto),
            (Some("none"), _) => Ok(Self::None),
            (Some("required"), _) => Ok(Self::Required),
            (_, Some(name)) if is_function => Ok(Self::Function(name.into())),
            _ => Err(Error::Invalid(format!(
                "tool_choice must be \"auto\", \"none\", \"required\" or \
                 {{\"type\": \"function\", \"function\": {{\"name\": ...}}}}, got {}",
                choice.excerpt()
            ))),
        }
    }

    /// The choice as OpenAI's API writes it.
    pub fn to_value(&self) -> Value {
        let json = match self {
            Self::Auto => json!("auto"),
            Self::None => json!("none"),
            Self::Required => json!("required"),
            Self::Function(name) => json!({"type": "function", "function": {"name": name}}),
        };
        Value::from(json)
    }

    /// Whether an answer of text alone is ruled out.
    pub fn requires_call(&self) -> bool {
        matches!(self, Self::Required | Self::Function(_))
    }

    /// Fails if the choice asks for a call that these tools cannot make.
    pub fn check(&self, tools: Option<&Tools>) -> Result<()> {
        let mut names = tools.iter().flat_map(|tools| &tools.functions).map(|each| &each.name);
        ensure!(tools.is_some() || !self.requires_call(), "tool_choice needs tools, and got none");
        if let Self::Function(name) = self {
            let is_known = names.any(|known| known == name);
            ensure!(is_known, "tool_choice names {name:.200?}, which is not among the tools");
        }
        Ok(())
    }
}

impl Tools {
    /// Reads OpenAI's `tools`. An empty list is none.
    pub fn read(definitions: Value) -> Result<Option<Self>> {
        let listed = definitions.list("tools", MAX_TOOLS)?;
        let characters = definitions.to_json()?.chars().count();
        ensure!(
            characters <= MAX_GRAMMAR_CHARACTERS,
            "tools may hold {MAX_GRAMMAR_CHARACTERS} characters, got {characters}"
        );
        let mut functions = Vec::<Function>::new();
        for (place, tool) in listed.iter().enumerate() {
            let function = function(tool, &format!("tools[{place}]"))?;
            let is_new = functions.iter().all(|earlier| earlier.name != function.name);
            ensure!(is_new, "tools has two functions named {}", function.name);
            functions.push(function);
        }
        let (choice, format) = Default::default();
        let tools = Self { definitions, functions, choice, is_parallel: true, format };
        Ok(Some(tools).filter(|tools| !tools.functions.is_empty()))
    }
}

fn function(tool: &Value, path: &str) -> Result<Function> {
    let Value::Object(_) = tool else { return Err(tool.wrong_type(path, "a dict")) };
    if let Some(kind) = tool.get("type").filter(|&kind| *kind != "function".into()) {
        let kind = kind.excerpt();
        return Err(Error::Invalid(format!("{path} must have the type \"function\", got {kind}")));
    }
    let function = tool.get("function").unwrap_or(tool);
    let name = function.get("name").unwrap_or(&Value::Null).text(&format!("the name in {path}"))?;
    let is_plain = |character: char| character.is_alphanumeric() || "_-.:/".contains(character);
    ensure!(
        (1..=MAX_TOOL_NAME).contains(&name.len()) && name.chars().all(is_plain),
        "the name in {path} must be 1 to {MAX_TOOL_NAME} bytes of letters, digits and _-.:/, got {name:.200?}"
    );
    // Other APIs' word for it. Passing over it would leave the function with no arguments.
    ensure!(function.get("input_schema").is_none(), "{path} must call its input_schema parameters");
    let parameters = match function.get("parameters").unwrap_or(&Value::Null) {
        Value::Null => json!({"properties": {}}),
        given => serde_json::to_value(given).map_err(|error| Error::Type(error.to_string()))?,
    };
    match parameters {
        Json::Object(schema) if schema.get("type").is_none_or(|kind| kind == "object") => {
            Ok(Function { name: name.into(), parameters: closed(schema).into() })
        }
        _ => Err(Error::Invalid(format!("the parameters in {path} must be a schema of an object"))),
    }
}

/// A function takes no argument that it does not list, unless it says so or lists nothing at all.
fn closed(mut schema: Map<String, Json>) -> Map<String, Json> {
    if APPLICATORS.iter().any(|keyword| schema.contains_key(*keyword)) {
        // Beside a reference to itself, llguidance takes no other keyword.
        if !schema.contains_key("$ref") {
            schema.insert("type".into(), "object".into());
        }
        return schema;
    }
    let is_listed = schema.contains_key("properties") || schema.is_empty();
    let required = schema.get("required").and_then(Json::as_array).cloned().unwrap_or_default();
    if is_listed && !schema.contains_key("additionalProperties") {
        if let Json::Object(properties) = schema.entry("properties").or_insert(json!({})) {
            for name in required.iter().filter_map(Json::as_str) {
                properties.entry(name).or_insert(true.into());
            }
        }
        schema.insert("additionalProperties".into(), false.into());
    }
    schema.insert("type".into(), "object".into());
    schema
}
