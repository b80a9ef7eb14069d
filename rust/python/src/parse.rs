//! The core's parser of request bodies. `tokendraw.parse_request` and the presets wrap it.

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyBytes, PyDict, PyString};
use pyo3::{IntoPyObjectExt, intern};
use tokendraw_core::limits::MAX_IDS;
use tokendraw_core::request::{self as core, Dialect, KEYS, Key, Prompt, Scope};
use tokendraw_core::sampling::Phrase;
use tokendraw_core::tools::ToolChoice;
use tokendraw_core::{Error, Tokenizer, Value};

use crate::convert::Optional;
use crate::errors::run;
use crate::grammar::Grammar;
use crate::sampling::settings::{Plan, changes};
use crate::text::tokenizer::HostTokenizer;
use crate::value::{self, Copier, to_object};

fn body(given: &Bound<PyAny>, scope: Scope) -> PyResult<Value> {
    if let Ok(text) = given.cast::<PyString>() {
        let text = text.to_str().map_err(|error| value::blame(None, error, given.py()))?;
        run(|| Value::from_json(text.as_bytes()))
    } else if let Ok(bytes) = given.extract::<PyBackedBytes>() {
        run(|| Value::from_json(&bytes))
    } else {
        value::body(given, scope)
    }
}

/// The fields that a preset sets. Its errors are plain, and not `RequestError`.
#[pyfunction]
pub fn parse_settings<'py>(
    params: &Bound<'py, PyAny>,
    dialect: &str,
    tables: &Bound<PyAny>,
    tokenizer: &Bound<PyAny>,
) -> PyResult<Bound<'py, PyDict>> {
    let (body, tokenizer) =
        (value::body(params, Scope::Settings)?, HostTokenizer::new(tables, tokenizer, false));
    let tokenizer = tokenizer.as_ref().map(|tokenizer| tokenizer as &dyn Tokenizer);
    let settings = run(|| match core::parse_settings(body, dialect.parse()?, tokenizer, None) {
        Err(Error::Request { cause, .. }) => Err(*cause),
        other => other,
    })?;
    changes(params.py(), &settings)
}

/// A parsed body, with the keywords of `Batch.add` that need no conversion by Python in `arguments`.
#[pyclass(frozen, get_all, module = "tokendraw._native")]
pub struct Parsed {
    arguments: Py<PyDict>,
    plan: Py<Plan>,
    fields: Py<PyDict>,
    prompts: Vec<Py<PyAny>>,
    grammars: Vec<Py<Grammar>>,
    n: usize,
    stream: bool,
    include_usage: bool,
    unread: Vec<String>,
    /// Each key that was read, with its meaning.
    sources: Vec<(&'static str, &'static str)>,
}

#[pyfunction]
pub fn parse_request(
    given: &Bound<PyAny>,
    dialect: &str,
    tables: &Bound<PyAny>,
    tokenizer: &Bound<PyAny>,
    defaults: Optional,
) -> PyResult<Parsed> {
    let (py, dialect) = (given.py(), run(|| dialect.parse())?);
    let defaults = defaults.map(|defaults| value::body(defaults, Scope::Request)).transpose()?;
    let (body, tokenizer) =
        (body(given, Scope::Request)?, HostTokenizer::new(tables, tokenizer, false));
    let tokenizer = tokenizer.as_ref().map(|tokenizer| tokenizer as &dyn Tokenizer);
    let parsed = run(|| core::parse_request(body, dialect, tokenizer, defaults))?;

    let (arguments, options) = (PyDict::new(py), parsed.options);
    let tools = options.tools.as_ref();
    let choice = tools.map(|tools| &tools.choice).filter(|&choice| *choice != ToolChoice::Auto);
    macro_rules! set {
        ($($name:literal: $value:expr,)+) => {$(
            if let Some(value) = $value {
                arguments.set_item(intern!(py, $name), value)?;
            }
        )+};
    }
    set! {
        "seed": parsed.seed,
        "max_tokens": parsed.max_tokens,
        "stop": Some(options.stop).filter(|texts| !texts.is_empty()),
        "banned_strings": Some(options.banned_strings).filter(|texts| !texts.is_empty()),
        "banned_strings_ignore_case": options.banned_strings_ignore_case.then_some(true),
        "heal_prompt": options.heal_prompt.then_some(true),
        "logprobs": options.logprobs.map(|request| request.top),
        "logprob_mode": options.logprobs.map(|request| request.mode.name()),
        "cache_salt": options.cache_salt.map(|salt| PyBytes::new(py, &salt)),
        "prediction": options.prediction.map(|prediction| match prediction {
            Phrase::Text(text) => text.into_py_any(py),
            Phrase::Tokens(tokens) => tokens.into_py_any(py),
        }).transpose()?,
        "tools": tools.map(|tools| to_object(py, &tools.definitions, false)).transpose()?,
        "tool_choice": choice.map(|choice| to_object(py, &choice.to_value(), false)).transpose()?,
        "parallel_tool_calls": tools.is_some_and(|tools| !tools.is_parallel).then_some(false),
        "tool_format": tools.and_then(|tools| Some(tools.format.as_ref()?.name)),
        "template": options.template.map(|value| to_object(py, &value, false)).transpose()?,
    }
    let prompt = |prompt| match prompt {
        Prompt::Text(text) => text.into_py_any(py),
        Prompt::Tokens(tokens) => tokens.into_py_any(py),
        Prompt::Chat(messages) => to_object(py, &Value::List(messages), false).map(Bound::unbind),
    };
    Ok(Parsed {
        arguments: arguments.unbind(),
        fields: changes(py, parsed.plan.settings())?.unbind(),
        plan: Py::new(py, Plan(parsed.plan))?,
        prompts: parsed.prompts.into_iter().map(prompt).collect::<PyResult<_>>()?,
        grammars: options
            .grammars
            .into_iter()
            .map(|spec| Py::new(py, Grammar::checked(py, spec)?))
            .collect::<PyResult<_>>()?,
        n: parsed.n,
        stream: parsed.stream,
        include_usage: parsed.include_usage,
        unread: parsed.unread,
        sources: parsed.sources,
    })
}

/// The table of keys: each with its meaning, and the dialects that read it.
#[pyfunction]
pub fn request_keys() -> Vec<(&'static str, &'static str, Vec<&'static str>)> {
    let readers = |key: &Key| {
        let named = Dialect::ALL.into_iter().zip(Dialect::NAMES);
        named.filter(|entry| key.is_read_by(entry.0)).map(|entry| entry.1).collect()
    };
    KEYS.iter().map(|key| (key.name, key.meaning, readers(key))).collect()
}

/// Whether a key at this value turns on some way of sampling, in any dialect.
#[pyfunction]
pub fn turns_on_sampling(name: &str, value: &Bound<PyAny>) -> PyResult<bool> {
    Key::find(name)
        .map_or(Ok(false), |key| Ok(key.turns_on_sampling(&Copier::new(MAX_IDS).copy(value, 0)?)))
}
