//! A Python tokenizer, with the tables that are kept for it, as the core's.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use tokendraw_core::sampling::{BreakerTables, Encode};
use tokendraw_core::shared::Shared;
use tokendraw_core::{Encoding, Result, Tokenizer, text};

use super::detokenizer::Detokenizer;
use super::vocabulary::Vocabulary;
use crate::calls::{call, call_method};
use crate::convert;
use crate::errors::{call_back, from_python};
use crate::references::References;

/// It serves the making of one request.
pub struct HostTokenizer {
    /// A `TokenTables`, whose methods take the tokenizer.
    tables: Py<PyAny>,
    tokenizer: Py<PyAny>,
    has_text: bool,
    /// What the request's detokenizer refers to.
    pub references: Shared<References>,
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
}
