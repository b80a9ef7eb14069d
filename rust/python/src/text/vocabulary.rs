use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyString;
use pyo3::{PyTraverseError, PyVisit};
use tokendraw_core::limits::MAX_VOCABULARY;
use tokendraw_core::sampling::{BreakerTables, Encode};
use tokendraw_core::text as core;

use crate::convert;
use crate::errors::{from_python, require, run, wrong_type};

#[pyclass(frozen, subclass, module = "tokendraw._native")]
pub struct Vocabulary {
    pub inner: Arc<core::Vocabulary>,
    breakers: BreakerTables,
    encode: Option<Py<PyAny>>,
}

impl Vocabulary {
    /// The lock of the tables is only taken under the GIL, so that no `os.fork` can copy it while held.
    pub fn with_tables<T>(&self, work: impl FnOnce(&BreakerTables, Option<Encode>) -> T) -> T {
        let encode = self.encode.as_ref().map(|encode| {
            move |text: &str| {
                Python::attach(|py| encoded(encode.bind(py), text)).map_err(from_python)
            }
        });
        work(&self.breakers, encode.as_ref().map(|encode| encode as Encode))
    }
}

/// The tokenizers library gives an object that holds the ids.
fn encoded(encode: &Bound<PyAny>, text: &str) -> PyResult<Vec<u32>> {
    let result = encode.call1((text,))?;
    convert::ids("the result of encode", &result.getattr_opt("ids")?.unwrap_or(result))
}

#[pymethods]
impl Vocabulary {
    #[new]
    #[pyo3(signature = (token_bytes, encode=None))]
    fn new(token_bytes: &Bound<PyAny>, encode: Option<Bound<PyAny>>) -> PyResult<Self> {
        if let Some(encode) = encode.as_ref().filter(|encode| !encode.is_callable()) {
            return Err(wrong_type("encode", "a function from text to ids", encode));
        }
        let tokens = convert::each(
            "token_bytes",
            "a sequence of bytes",
            token_bytes,
            MAX_VOCABULARY,
            |token| {
                let bytes = if token.is_instance_of::<PyString>() {
                    token.call_method0("encode")?
                } else {
                    token.clone()
                };
                bytes
                    .extract::<PyBackedBytes>()
                    .map_err(|_| wrong_type("each of token_bytes", "bytes", token))
            },
        )?;
        let inner = Arc::new(run(|| core::Vocabulary::new(tokens))?);
        Ok(Self {
            breakers: BreakerTables::new(inner.clone()),
            inner,
            encode: encode.map(Bound::unbind),
        })
    }

    fn __len__(&self) -> usize {
        self.inner.size()
    }

    /// The bytes of one token.
    fn token_bytes(&self, token: &Bound<PyAny>) -> PyResult<&[u8]> {
        let bytes = self.inner.token_bytes(convert::id("token", token)?);
        require!(bytes.is_some(), "token must be below {}, got {token}", self.inner.size());
        Ok(bytes.unwrap_or_default())
    }

    fn _first_difference(&self, other: &Self) -> Option<u32> {
        self.inner.first_difference(&other.inner)
    }

    fn __getnewargs__(&self) -> (Vec<&[u8]>, Option<&Py<PyAny>>) {
        (self.inner.tokens().map(|(_, bytes)| bytes).collect(), self.encode.as_ref())
    }

    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        visit.call(&self.encode)
    }
}
