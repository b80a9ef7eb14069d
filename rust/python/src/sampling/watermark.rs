use std::path::PathBuf;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use tokendraw_core::sampling as core;

use crate::convert::{self, Optional};
use crate::errors::{MANY_TOKENS, run, run_long};

/// A secret key that marks sampled text, and finds that mark again.
///
/// `key` has 16 to 1,024 bytes, and a string stands for its UTF-8. A token's noise depends on the `context`
/// tokens before it.
#[pyclass(frozen, module = "tokendraw")]
pub struct Watermark(core::Watermark);

impl Watermark {
    /// The argument `watermark`.
    pub fn of(given: Optional) -> PyResult<Option<core::Watermark>> {
        let cast = |given| convert::instance::<Self>("watermark", "a tokendraw.Watermark", given);
        Ok(given.map(cast).transpose()?.map(|watermark| watermark.get().0.clone()))
    }
}

fn context_of(given: Optional) -> PyResult<usize> {
    convert::count_or("context", given, core::Watermark::DEFAULT_CONTEXT)
}

#[pymethods]
impl Watermark {
    #[new]
    #[pyo3(signature = (key, context=None), text_signature = "(key, context=4)")]
    fn new(key: &Bound<PyAny>, context: Optional) -> PyResult<Self> {
        let (key, context) = (convert::secret("key", key)?, context_of(context)?);
        run(|| core::Watermark::new(key, context)).map(Self)
    }

    /// The key is the file's one line of text.
    #[staticmethod]
    #[pyo3(signature = (path, context=None), text_signature = "(path, context=4)")]
    fn from_file(py: Python, path: PathBuf, context: Optional) -> PyResult<Self> {
        let context = context_of(context)?;
        run_long(py, true, || core::Watermark::from_file(path, context)).map(Self)
    }

    /// The key in TOKENDRAW_WATERMARK_KEY, or in the file that TOKENDRAW_WATERMARK_KEY_FILE names. None if
    /// neither is set.
    #[staticmethod]
    #[pyo3(signature = (context=None), text_signature = "(context=4)")]
    fn from_env(context: Optional) -> PyResult<Option<Self>> {
        let context = context_of(context)?;
        Ok(run(|| core::Watermark::from_env(context))?.map(Self))
    }

    /// Tests a text's token ids for this watermark. It needs no model and no prompt.
    fn detect<'py>(&self, tokens: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let (py, ids) = (tokens.py(), convert::ids("tokens", tokens)?);
        let found = run_long(py, ids.len() > MANY_TOKENS, || self.0.detect(&ids))?;
        let fields = (found.p_value, found.log10_p_value, found.scored_tokens);
        py.import("tokendraw")?.call_method1("Detection", fields)
    }

    /// How many tokens a token's noise depends on.
    #[getter]
    fn context(&self) -> usize {
        self.0.context()
    }

    fn __repr__(&self) -> String {
        format!("<Watermark with context {}>", self.0.context())
    }

    fn __reduce__(&self) -> PyResult<()> {
        Err(PyTypeError::new_err(
            "a Watermark cannot be pickled, since that would store its key: make it in each \
             process, as with Watermark.from_env()",
        ))
    }

    fn __copy__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __deepcopy__(this: Py<Self>, memo: &Bound<PyAny>) -> Py<Self> {
        _ = memo;
        this
    }
}
