//! Decoding, and the strings that a request watches for. These are private to the package.

use std::sync::Arc;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyString;
use tokendraw_core::limits::MAX_PATTERN_BYTES;
use tokendraw_core::text::{self as core, Decode, Decoder, TextStream};
use tokendraw_core::{Error, Result};

use super::vocabulary::Vocabulary;
use crate::calls::{call_method, call_with};
use crate::convert;
use crate::errors::{call_back, require, run};
use crate::references::{Borrowed, References};

struct OwnDecode {
    tokenizer: Borrowed,
    revisable: usize,
}

impl Decode for OwnDecode {
    fn decode(&self, tokens: &[u32]) -> Result<String> {
        call_back(|py| {
            call_method(&self.tokenizer.get(py)?, intern!(py, "decode"), (tokens,))?.extract()
        })
    }

    fn ends_with_replacement(&self, tokens: &[u32]) -> Result<bool> {
        // A tokenizer that cannot encode one has no way to mean one.
        let spelling = call_back(|py| {
            let options =
                pyo3::types::IntoPyDict::into_py_dict([("add_special_tokens", false)], py)?;
            convert::ids(
                "ids",
                &call_with(
                    &self.tokenizer.get(py)?.getattr("encode")?,
                    ("\u{fffd}",),
                    Some(&options),
                )?,
            )
        });
        match spelling {
            // SentencePiece puts a space before the three bytes.
            Ok(ids) => Ok(!ids.is_empty() && tokens.ends_with(&ids[ids.len().saturating_sub(3)..])),
            Err(interrupt @ Error::Interrupt(_)) => Err(interrupt),
            Err(_) => Ok(false),
        }
    }

    fn revisable(&self) -> usize {
        self.revisable
    }
}

enum Method {
    Table(core::Detokenizer),
    Decode { tokenizer: Py<PyAny>, revisable: usize },
}

#[pyclass(frozen, module = "tokendraw._native")]
pub struct Detokenizer(Method);

impl Detokenizer {
    pub fn for_request(&self, py: Python, references: &mut References) -> core::Detokenizer {
        match self.0 {
            Method::Table(ref table) => table.clone(),
            Method::Decode { ref tokenizer, revisable } => {
                let tokenizer = references.hold(tokenizer.bind(py));
                core::Detokenizer::Callback(Arc::new(OwnDecode { tokenizer, revisable }))
            }
        }
    }
}

#[pymethods]
impl Detokenizer {
    /// With `byte_tokens` it follows the rule of byte fallback, and else it joins all the bytes.
    #[staticmethod]
    fn by_table(vocabulary: &Vocabulary, byte_tokens: Option<Vec<u32>>) -> Self {
        let vocabulary = vocabulary.inner.clone();
        Self(Method::Table(match byte_tokens {
            Some(tokens) => core::Detokenizer::byte_fallback(vocabulary, &tokens),
            None => core::Detokenizer::Bytes(vocabulary),
        }))
    }

    #[staticmethod]
    fn by_decode(tokenizer: Py<PyAny>, revisable: usize) -> Self {
        Self(Method::Decode { tokenizer, revisable })
    }

    /// The text that a request with this prompt would show for these tokens.
    fn text(&self, py: Python, prompt: Vec<u32>, tokens: Vec<u32>) -> PyResult<String> {
        let detokenizer = self.for_request(py, &mut References::default());
        run(|| {
            let (mut stream, mut text) = (
                TextStream::new(Decoder::after(detokenizer, &prompt)?, Arc::default()),
                String::new(),
            );
            for token in tokens {
                stream.push(token, &mut text, |_| Ok(true))?;
            }
            stream.finish(&mut text)?;
            Ok(text)
        })
    }
}

/// Reads an option that is a string, or several.
pub fn patterns(name: &str, value: convert::Optional) -> PyResult<Vec<String>> {
    let mut bytes = 0;
    let mut text = |item: &Bound<PyAny>| {
        let text = convert::instance::<PyString>(&format!("each of {name}"), "a string", item)?;
        let text = text.to_str()?;
        bytes += text.len();
        require!(
            bytes <= MAX_PATTERN_BYTES,
            "{name} may hold {MAX_PATTERN_BYTES} bytes in all, got more"
        );
        Ok(text.to_owned())
    };
    match value {
        None => Ok(Vec::new()),
        Some(value) if value.is_instance_of::<PyString>() => Ok(vec![text(value)?]),
        Some(value) => {
            convert::each(name, "a string or a list of them", value, MAX_PATTERN_BYTES, text)
        }
    }
}
