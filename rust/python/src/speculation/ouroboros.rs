//! The parts of Ouroboros that the decode loop puts together. These are private to the package.

use pyo3::prelude::*;
use tokendraw_core::sampling::top_tokens;
use tokendraw_core::speculation as core;
use tokendraw_core::{Error, Result, Row};

use crate::arrays::rows::Table;
use crate::errors::run;
use crate::locks::shared;
use crate::speculation::draft::Draft;
use crate::speculation::pool::CandidatePool;
use crate::speculation::sizing::Payoff;

/// Runs `work` on the pool, with a function that gives the model's best token after a node.
fn with_best(
    pool: &CandidatePool,
    logits: &Bound<PyAny>,
    work: impl FnOnce(&mut core::CandidatePool, &dyn Fn(i32) -> Result<u32>) -> Result<()>,
) -> PyResult<()> {
    Table::new("logits", logits)?.with_logits(logits.py(), |rows: &[Row]| {
        let mut pool = shared(&pool.0);
        let vocab_size = pool.vocab_size();
        let best = |node: i32| {
            let row = rows
                .get((node + 1) as usize)
                .ok_or_else(|| Error::Invalid(format!("logits has no row for node {node}")))?;
            Ok(top_tokens(*row, vocab_size, 1)?[0].0)
        };
        run(|| work(&mut pool, &best))
    })
}

#[pyclass(module = "tokendraw._native")]
pub struct JacobiWindow(core::JacobiWindow);

#[pymethods]
impl JacobiWindow {
    #[new]
    fn new() -> Self {
        Self(Default::default())
    }

    fn attach(
        &mut self,
        pool: &CandidatePool,
        draft: &Draft,
        text: Vec<u32>,
        columns: usize,
    ) -> PyResult<Draft> {
        run(|| self.0.attach(&shared(&pool.0), &draft.tree, &text, columns)).map(Into::into)
    }

    fn advance(&mut self, pool: &CandidatePool, logits: &Bound<PyAny>) -> PyResult<()> {
        with_best(pool, logits, |pool, best| self.0.advance(pool, best))
    }
}

#[pyclass(frozen, module = "tokendraw._native")]
pub struct Lengthened(core::Lengthened);

#[pymethods]
impl Lengthened {
    #[new]
    fn new(
        pool: &CandidatePool,
        payoff: &Payoff,
        text: Vec<u32>,
        chain: Vec<u32>,
        own: Vec<f64>,
        branches: usize,
        runners_up: Vec<(usize, u32, f64)>,
    ) -> PyResult<Self> {
        run(|| {
            core::Lengthened::new(&shared(&pool.0), &payoff.0, &text, &chain, &own, branches)?
                .with_runners_up(&runners_up)
        })
        .map(Self)
    }

    #[getter]
    fn draft(&self) -> Draft {
        Draft { probs: Some(self.0.probs.clone()), ..self.0.tree.clone().into() }
    }

    fn judge(&self, payoff: &mut Payoff, tokens: Vec<u32>) {
        self.0.judge(&mut payoff.0, &tokens);
    }

    fn harvest(
        &self,
        pool: &CandidatePool,
        logits: &Bound<PyAny>,
        accepted: usize,
    ) -> PyResult<()> {
        with_best(pool, logits, |pool, best| self.0.harvest(pool, accepted, best))
    }

    fn refine(&self, pool: &CandidatePool, logits: &Bound<PyAny>) -> PyResult<()> {
        let fed = logits.len()?.saturating_sub(1);
        with_best(pool, logits, |pool, best| self.0.refine(pool, fed, best))
    }
}
