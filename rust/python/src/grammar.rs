//! The core's grammars. `tokendraw.grammar` wraps them.

use std::sync::Mutex;

use numpy::PyArray1;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::{IntoPyObjectExt, PyTraverseError, PyVisit};
use tokendraw_core::batch::{Constraint, MaskBuffer};
use tokendraw_core::grammar::{self as core, GrammarSpec};
use tokendraw_core::request::{ConstraintContext, StartConstraint};
use tokendraw_core::{Result, Salt};

use crate::convert;
use crate::errors::{run, run_long};
use crate::locks::exclusive;
use crate::references::References;
use crate::text::tokenizer::HostModel;

#[pyclass(frozen, module = "tokendraw._native")]
pub struct Grammar(pub GrammarSpec);

impl Grammar {
    pub fn checked(py: Python, spec: GrammarSpec) -> PyResult<Self> {
        run_long(py, true, || spec.check()).map(|()| Self(spec))
    }
}

#[pymethods]
impl Grammar {
    #[new]
    fn new(kind: &str, source: &Bound<PyAny>, after: Option<String>) -> PyResult<Self> {
        let grammar = match kind {
            "json_schema" => core::Grammar::JsonSchema(source.extract()?),
            "regex" => core::Grammar::Regex(source.extract()?),
            "choice" => core::Grammar::Choice(source.extract()?),
            "lark" => core::Grammar::Lark(source.extract()?),
            "gbnf" => core::Grammar::Gbnf(source.extract()?),
            "llamacpp_gbnf" => core::Grammar::LlamaCppGbnf(source.extract()?),
            _ => return Err(PyValueError::new_err(format!("no grammar is of the kind {kind}"))),
        };
        Self::checked(source.py(), GrammarSpec { after, ..grammar.into() })
    }

    /// The body's key that gave it.
    #[getter]
    fn key(&self) -> Option<&str> {
        self.0.key.as_deref()
    }

    fn __getnewargs__(&self, py: Python) -> PyResult<Py<PyAny>> {
        let GrammarSpec { grammar, after, .. } = &self.0;
        let (kind, source) = match grammar {
            core::Grammar::JsonSchema(source) => ("json_schema", source),
            core::Grammar::Regex(source) => ("regex", source),
            core::Grammar::Lark(source) => ("lark", source),
            core::Grammar::Gbnf(source) => ("gbnf", source),
            core::Grammar::LlamaCppGbnf(source) => ("llamacpp_gbnf", source),
            core::Grammar::Choice(options) => return ("choice", options, after).into_py_any(py),
            core::Grammar::Calls(_) => unreachable!("only a request's tools make one"),
        };
        (kind, source, after).into_py_any(py)
    }

    /// A state outside any request. `tables` are those of the model's tokenizer.
    fn start(
        &self,
        model: &Bound<PyAny>,
        tables: &Bound<PyAny>,
        eos_tokens: &Bound<PyAny>,
    ) -> PyResult<GrammarState> {
        let (host, ends) =
            (HostModel::new(model, tables, None, false)?, convert::ids("eos_tokens", eos_tokens)?);
        let (model, salt) = (&host.info, Salt::default());
        let context =
            ConstraintContext { model, end_tokens: &ends, prompt: &[], salt, thinking_end: None };
        Ok(GrammarState(run(|| self.0.start(&context))?.into(), host.take_references()))
    }
}

/// A `tokendraw.ConstraintState`, for a caller that steps a grammar itself.
#[pyclass(frozen, module = "tokendraw._native")]
pub struct GrammarState(Mutex<Box<dyn Constraint>>, References);

impl GrammarState {
    fn call<T>(&self, work: impl FnOnce(&mut dyn Constraint) -> Result<T>) -> PyResult<T> {
        let mut state = exclusive("grammar", &self.0)?;
        run(|| work(&mut **state))
    }
}

#[pymethods]
impl GrammarState {
    fn mask<'py>(&self, ahead: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let (py, ahead) = (ahead.py(), convert::ids("ahead", ahead)?);
        Ok(self.call(|state| state.mask(&ahead))?.map(|mask| match mask {
            MaskBuffer::Bits(words) => {
                PyArray1::<i32>::from_slice(py, bytemuck::cast_slice(&words)).into_any()
            }
            MaskBuffer::Bools(bytes) => {
                PyArray1::from_iter(py, bytes.iter().map(|&byte| byte != 0)).into_any()
            }
        }))
    }

    fn forced(&self) -> PyResult<Vec<u32>> {
        self.call(|state| state.forced(&[]))
    }

    fn accept(&self, tokens: &Bound<PyAny>) -> PyResult<()> {
        let tokens = convert::ids("tokens", tokens)?;
        // A grammar reads tokens only when it is asked something, and a wrong one must fail before it stays.
        self.call(|state| state.may_end_before(&tokens, "").and_then(|_| state.accept(&tokens)))
    }

    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        self.1.traverse(&visit)
    }
}
