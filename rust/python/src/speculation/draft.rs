use std::ops::Deref;

use pyo3::prelude::*;
use pyo3::types::PyType;
use tokendraw_core::limits::MAX_DRAFT;
use tokendraw_core::speculation as core;
use tokendraw_core::speculation::tree::Tree;

use crate::convert;
use crate::errors::{require, run};

/// Guessed tokens, as a chain or a tree that hangs off the committed text.
///
/// Parent -1 is that text, and a parent precedes its children. With no `parents` it is a chain.
#[pyclass(frozen, eq, module = "tokendraw")]
pub struct Draft(pub core::Draft);

impl Deref for Draft {
    type Target = core::Draft;

    fn deref(&self) -> &core::Draft {
        &self.0
    }
}

impl PartialEq for Draft {
    fn eq(&self, other: &Self) -> bool {
        (&self.tree, &self.probs) == (&other.tree, &other.probs)
    }
}

impl Draft {
    /// A `Draft`, or plain ids as a chain.
    pub fn coerce<'py>(value: &Bound<'py, PyAny>) -> PyResult<Bound<'py, Self>> {
        match value.cast::<Self>() {
            Ok(draft) => Ok(draft.clone()),
            Err(_) => Bound::new(value.py(), Self::build("draft", value, None, None)?),
        }
    }

    fn build(
        name: &str,
        tokens: &Bound<PyAny>,
        parents: Option<&Bound<PyAny>>,
        probs: Option<&Bound<PyAny>>,
    ) -> PyResult<Self> {
        let len = tokens.len().unwrap_or(0);
        require!(len <= MAX_DRAFT, "a draft may hold {MAX_DRAFT} nodes, got {len}");
        let tokens = convert::ids(name, tokens)?;
        let len = tokens.len();
        require!(len <= MAX_DRAFT, "a draft may hold {MAX_DRAFT} nodes, got {len}");
        let parent = |item: &Bound<PyAny>| {
            Ok(convert::integer("each of parents", item)?.clamp(i32::MIN.into(), i32::MAX.into())
                as i32)
        };
        let parents = parents
            .map(|parents| {
                convert::each("parents", "a sequence of integers", parents, MAX_DRAFT, parent)
            })
            .transpose()?;
        let prob = |item: &Bound<PyAny>| convert::real("each of probs", item);
        let probs = probs
            .map(|probs| convert::each("probs", "a sequence of numbers", probs, MAX_DRAFT, prob))
            .transpose()?;
        let tree = run(|| match parents {
            Some(parents) => Tree::new(tokens, parents),
            None => Tree::chain(tokens),
        })?;
        let draft = core::Draft { probs, ..tree.into() };
        run(|| draft.check_probs())?;
        Ok(Self(draft))
    }
}

type Fields = (Vec<u32>, Vec<i32>, Option<Vec<f64>>);

#[pymethods]
impl Draft {
    #[new]
    #[pyo3(signature = (tokens, parents=None, probs=None))]
    fn new(
        tokens: &Bound<PyAny>,
        parents: Option<&Bound<PyAny>>,
        probs: Option<&Bound<PyAny>>,
    ) -> PyResult<Self> {
        Self::build("tokens", tokens, parents, probs)
    }

    /// The token of each node.
    #[getter]
    fn tokens(&self) -> &[u32] {
        self.tree.tokens()
    }

    /// The parent of each node.
    #[getter]
    fn parents(&self) -> &[i32] {
        self.tree.parents()
    }

    /// The first `n` nodes. Of a drafter's draft, they are the best draft of that size.
    fn first(&self, n: &Bound<PyAny>) -> PyResult<Self> {
        Ok(Self(self.0.clone().first(convert::count("n", n)?)))
    }

    /// For each node, the chance that it is accepted, if its maker knows.
    #[getter]
    fn probs(&self) -> Option<&[f64]> {
        self.0.probs.as_deref()
    }

    #[getter]
    fn _sources(&self) -> Vec<&'static str> {
        self.sources.iter().map(|source| source.name()).collect()
    }

    fn __len__(&self) -> usize {
        self.tree.len()
    }

    fn __repr__(&self) -> String {
        format!("Draft({:?}, {:?})", self.tree.tokens(), self.tree.parents())
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> (Bound<'py, PyType>, Fields) {
        (
            py.get_type::<Self>(),
            (self.tree.tokens().into(), self.tree.parents().into(), self.probs.clone()),
        )
    }
}
