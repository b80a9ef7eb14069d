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
    /// The model may call only some of the functions.
    Allowed {
        /// The names of those functions.
        names: Vec<String>,
        /// Whether it must make at least one call.
        is_required: bool,
    },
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
        if choice.get("type") == Some(&"allowed_tools".into()) {
            return Self::read_allowed(choice.get("allowed_tools").unwrap_or(choice));
        }
        match (choice.as_text(), function_name(choice)) {
            (Some("auto"), _) => Ok(Self::Auto),
            (Some("none"), _) => Ok(Self::None),
            (Some("required"), _) => Ok(Self::Required),
            (_, Some(name)) => Ok(Self::Function(name.into())),
            _ => Err(Error::Invalid(format!(
                "tool_choice must be \"auto\", \"none\", \"required\", \
                 {{\"type\": \"function\", \"function\": {{\"name\": ...}}}} or \
                 {{\"type\": \"allowed_tools\", \"allowed_tools\": {{\"mode\": ..., \"tools\": ...}}}}, \
                 got {}",
                choice.excerpt()
            ))),
        }
    }

    fn read_allowed(allowed: &Value) -> Result<Self> {
        let mode = allowed.get("mode").and_then(Value::as_text);
        let is_required = mode == Some("required");
        ensure!(
            is_required || mode == Some("auto"),
            "the mode of allowed_tools must be \"auto\" or \"required\""
        );
        let tools =
            allowed.get("tools").unwrap_or(&Value::Null).list("allowed_tools", MAX_TOOLS)?;
        let names: Vec<_> = tools.iter().filter_map(function_name).map(String::from).collect();
        ensure!(names.len() == tools.len(), "each of allowed_tools must name a function");
        ensure!(
            !(is_required && names.is_empty()),
            "allowed_tools requires a call, and allows none"
        );
        Ok(if names.is_empty() { Self::None } else { Self::Allowed { names, is_required } })
    }

    /// The choice as OpenAI's API writes it.
    pub fn to_value(&self) -> Value {
        let named = |name| json!({"type": "function", "function": {"name": name}});
        let json = match self {
            Self::Auto => json!("auto"),
            Self::None => json!("none"),
            Self::Required => json!("required"),
            Self::Function(name) => named(name),
            Self::Allowed { names, is_required } => {
                let mode = if *is_required { "required" } else { "auto" };
                let tools: Vec<_> = names.iter().map(named).collect();
                json!({"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}})
            }
        };
        Value::from(json)
    }

    /// Whether an answer of text alone is ruled out.
    pub fn requires_call(&self) -> bool {
        matches!(self, Self::Required | Self::Function(_) | Self::Allowed { is_required: true, .. })
    }

    /// The only functions that may be called, unless all may.
    pub(super) fn names(&self) -> Option<&[String]> {
        match self {
            Self::Function(name) => Some(std::slice::from_ref(name)),
            Self::Allowed { names, .. } => Some(names),
            _ => None,
        }
    }

    /// Fails if the choice asks for a call that these tools cannot make.
    pub fn check(&self, tools: Option<&Tools>) -> Result<()> {
        let names = tools.iter().flat_map(|tools| &tools.functions).map(|each| &each.name);
        ensure!(tools.is_some() || !self.requires_call(), "tool_choice needs tools, and got none");
        for name in self.names().unwrap_or_default() {
            let is_known = names.clone().any(|known| known == name);
            ensure!(is_known, "tool_choice names {name:.200?}, which is not among the tools");
        }
        Ok(())
    }
}

fn function_name(tool: &Value) -> Option<&str> {
    let is_function = tool.get("type").is_none_or(|kind| *kind == "function".into());
    tool.get("function").unwrap_or(tool).get("name")?.as_text().filter(|_| is_function)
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
