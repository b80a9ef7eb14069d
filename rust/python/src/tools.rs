//! A request's tools and their format, which are private to the package, and its calls.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyType;
use tokendraw_core::Value;
use tokendraw_core::limits::MAX_IDS;
use tokendraw_core::text::{Message, ToolCall};
use tokendraw_core::tools::{self as core, ToolChoice};

use crate::calls::call;
use crate::convert::Optional;
use crate::errors::run;
use crate::value::{Copier, to_object};

fn copy(object: &Bound<PyAny>) -> PyResult<Value> {
    Copier::new(MAX_IDS).copy(object, 0)
}

/// Each as a `tokendraw.ToolCall`.
pub fn tool_calls<'py>(
    py: Python<'py>,
    message: Option<&Message>,
) -> PyResult<Vec<Bound<'py, PyAny>>> {
    static CLASS: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    let convert = |ToolCall { index, id, name, arguments, is_complete }: &ToolCall| {
        let class = CLASS.import(py, "tokendraw._engine.results", "ToolCall")?;
        call(class, (index, id, name, arguments, is_complete))
    };
    message.into_iter().flat_map(|message| &message.tool_calls).map(convert).collect()
}

#[pyclass(frozen, module = "tokendraw._native")]
pub struct Tools(Option<core::Tools>);

impl Tools {
    pub fn in_format(&self, format: Option<&ToolFormat>) -> Option<core::Tools> {
        let mut tools = self.0.clone()?;
        tools.format = format.map(|format| format.0.clone());
        Some(tools)
    }
}

#[pymethods]
impl Tools {
    #[new]
    fn new(definitions: Optional, choice: Optional, is_parallel: bool) -> PyResult<Self> {
        let (definitions, choice) =
            (definitions.map(copy).transpose()?, choice.map(copy).transpose()?);
        run(|| {
            let mut tools = definitions.map(core::Tools::read).transpose()?.flatten();
            let choice = choice.as_ref().map(ToolChoice::read).transpose()?.unwrap_or_default();
            choice.check(tools.as_ref())?;
            if let Some(tools) = &mut tools {
                (tools.choice, tools.is_parallel) = (choice, is_parallel);
            }
            Ok(Self(tools))
        })
    }

    /// A copy for the chat template, or None if there are none.
    #[getter]
    fn definitions<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        self.0.as_ref().map(|tools| to_object(py, &tools.definitions, false)).transpose()
    }
}

#[pyclass(frozen, module = "tokendraw._native")]
pub struct ToolFormat(core::ToolFormat);

#[pymethods]
impl ToolFormat {
    #[classattr]
    const NAMES: [&str; 4] = core::ToolFormat::NAMES;

    #[new]
    fn new(format: &Bound<PyAny>) -> PyResult<Self> {
        let format = copy(format)?;
        run(|| core::ToolFormat::read(&format)).map(Self)
    }

    #[staticmethod]
    fn probe(py: Python) -> PyResult<Bound<PyAny>> {
        to_object(py, &core::ToolFormat::probe(), false)
    }

    #[staticmethod]
    fn detect(prompt: &str, with_call: &str) -> Option<Self> {
        core::ToolFormat::detect(prompt, with_call).map(Self)
    }

    #[getter]
    fn name(&self) -> &str {
        self.0.name
    }

    fn write(&self, tool_calls: &Bound<PyAny>) -> PyResult<String> {
        let calls = copy(tool_calls)?;
        run(|| self.0.write(&calls))
    }
}
