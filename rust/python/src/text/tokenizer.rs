//! A Python tokenizer, with the tables that are kept for it, as the core's.

use std::sync::Arc;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use tokendraw_core::grammar::{self, PlainEncoder};
use tokendraw_core::sampling::{BreakerTables, Encode};
use tokendraw_core::shared::Shared;
use tokendraw_core::{Encoding, ModelInfo, Result, Tokenizer, text};

use super::detokenizer::Detokenizer;
use super::vocabulary::Vocabulary;
use crate::calls::{call, call_method};
use crate::convert;
use crate::errors::{call_back, from_python};
use crate::locks::DETACH;
use crate::references::References;

#[pyclass(frozen, module = "tokendraw._native")]
pub struct GrammarTables(Arc<grammar::GrammarTables>);

#[pymethods]
impl GrammarTables {
    #[new]
    fn new(spellings: &Vocabulary, special_tokens: Vec<u32>) -> Self {
        Self(grammar::GrammarTables::new(spellings.inner.clone(), special_tokens).into())
    }
}

/// A model, and the references that its tokenizer takes while a request is made.
pub struct HostModel {
    pub info: ModelInfo,
    references: Shared<References>,
}

impl HostModel {
    /// `model` is a backend or stands for one, and `tables` are those of its tokenizer.
    pub fn new(
        model: &Bound<PyAny>,
        tables: &Bound<PyAny>,
        context_length: Option<usize>,
        has_text: bool,
    ) -> PyResult<Self> {
        let py = model.py();
        let tokenizer =
            HostTokenizer::new(tables, &model.getattr(intern!(py, "tokenizer"))?, has_text);
        let references = tokenizer.as_ref().map(|own| own.references.clone()).unwrap_or_default();
        let info = ModelInfo {
            vocab_size: convert::count("vocab_size", &model.getattr(intern!(py, "vocab_size"))?)?,
            eos_tokens: convert::ids("eos_tokens", &model.getattr(intern!(py, "eos_tokens"))?)?,
            context_length,
            tokenizer: tokenizer.map(|tokenizer| Arc::new(tokenizer) as _),
            detach: DETACH,
        };
        Ok(Self { info, references })
    }

    pub fn take_references(&self) -> References {
        std::mem::take(&mut self.references.lock())
    }
}

/// It serves the making of one request.
pub struct HostTokenizer {
    /// A `TokenTables`, whose methods take the tokenizer.
    tables: Py<PyAny>,
    tokenizer: Py<PyAny>,
    has_text: bool,
    /// What the request's detokenizer and grammars refer to.
    references: Shared<References>,
}

impl HostTokenizer {
    /// Without `has_text`, requests are not detokenised.
    pub fn new(tables: &Bound<PyAny>, tokenizer: &Bound<PyAny>, has_text: bool) -> Option<Self> {
        (!tokenizer.is_none()).then(|| Self {
            tables: tables.clone().unbind(),
            tokenizer: tokenizer.clone().unbind(),
            has_text,
            references: Shared::default(),
        })
    }

    fn table<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
        call_method(self.tables.bind(py), name, (&self.tokenizer,))
    }
}

impl Tokenizer for HostTokenizer {
    fn encode(&self, text: &str, encoding: Encoding) -> Result<Vec<u32>> {
        call_back(|py| {
            let ids = if encoding == Encoding::Plain {
                call(&self.table(py, "plain_encoder")?, (text,))?
            } else {
                let arguments = (&self.tokenizer, text, encoding == Encoding::Prompt);
                call_method(self.tables.bind(py), "encode", arguments)?
            };
            convert::ids("the result of encode", &ids)
        })
    }

    fn detokenizer(&self) -> Result<Option<text::Detokenizer>> {
        let make = |py: Python| {
            let detokenizer = self.table(py, "detokenizer")?.cast_into::<Detokenizer>()?;
            Ok(detokenizer.get().for_request(py, &mut self.references.lock()))
        };
        self.has_text.then(|| call_back(make)).transpose()
    }

    fn with_tables(
        &self,
        work: &mut dyn FnMut(&BreakerTables, Option<Encode>) -> Result<()>,
    ) -> Result<()> {
        Python::attach(|py| {
            let vocabulary = self.table(py, "vocabulary_if_known").map_err(from_python)?;
            vocabulary.cast::<Vocabulary>().map_or(Ok(()), |known| known.get().with_tables(work))
        })
    }

    fn spellings(&self) -> Result<Arc<text::Vocabulary>> {
        call_back(|py| Ok(self.table(py, "spellings")?.cast::<Vocabulary>()?.get().inner.clone()))
    }

    fn special_tokens(&self) -> Result<Vec<(u32, String)>> {
        call_back(|py| self.table(py, "specials")?.cast::<PyDict>()?.items().extract())
    }

    fn start_token(&self) -> Result<Option<u32>> {
        call_back(|py| self.table(py, "start_token")?.extract())
    }

    fn grammar_tables(&self) -> Result<Arc<grammar::GrammarTables>> {
        call_back(|py| {
            Ok(self.table(py, "grammar_tables")?.cast::<GrammarTables>()?.get().0.clone())
        })
    }

    fn encoder(&self) -> Result<Option<PlainEncoder>> {
        let function = call_back(|py| {
            let function = self.table(py, "fragment_encoder")?;
            Ok((!function.is_none()).then(|| self.references.lock().hold(&function)))
        })?;
        Ok(function.map(|function| {
            let encode = move |py: Python, text: &str| {
                convert::ids("the result of encode", &call(&function.get(py)?, (text,))?)
            };
            Box::new(move |text: &str| call_back(|py| encode(py, text))) as _
        }))
    }
}
