use pyo3::prelude::*;
use tokendraw_core::scoring::{self as core, Limits, Support};

use crate::arrays::rows::Table;
use crate::errors::{require, run, run_long};

#[pyclass(module = "tokendraw._native")]
pub struct Scorer(core::Scorer);

/// The cached length, then the tokens, parents and wanted nodes, and last the path to keep.
type Pass = (usize, Vec<u32>, Vec<i32>, Vec<usize>, Vec<usize>);

#[pymethods]
impl Scorer {
    #[new]
    fn new(
        py: Python,
        pairs: Vec<(Vec<u32>, Vec<u32>)>,
        vocab_size: usize,
        context_length: Option<usize>,
        budget: usize,
        supports: &str,
    ) -> PyResult<Self> {
        let support =
            [("tree", Support::Tree), ("chain", Support::Chain), ("append", Support::Append)]
                .into_iter()
                .find(|known| known.0 == supports);
        require!(
            support.is_some(),
            "a backend supports \"tree\", \"chain\" or \"append\", got {supports:?}"
        );
        let support = support.map_or(Support::Append, |known| known.1);
        let limits = Limits {
            vocab_size,
            context_length: context_length.unwrap_or(usize::MAX),
            budget,
            support,
        };
        run_long(py, pairs.len() > 256, || core::Scorer::new(&pairs, limits)).map(Self)
    }

    fn next_pass(&mut self) -> PyResult<Option<Pass>> {
        let pass = run(|| Ok(self.0.next_pass()))?;
        Ok(pass.map(|pass| {
            (
                pass.cached,
                pass.tree.tokens().into(),
                pass.tree.parents().into(),
                pass.wanted,
                pass.keep,
            )
        }))
    }

    fn absorb(&mut self, rows: &Bound<PyAny>) -> PyResult<()> {
        let py = rows.py();
        Table::new("logits", rows)?
            .with_logits(py, |rows| run_long(py, rows.len() > 1, || self.0.absorb(rows)))
    }

    fn progress(&self) -> (usize, usize) {
        self.0.progress()
    }

    fn scores(&self) -> Vec<(f64, bool)> {
        self.0.scores().iter().map(|score| (score.logprob, score.is_greedy)).collect()
    }
}
