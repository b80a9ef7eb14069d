//! What the decode loop learns about a backend. These are private to the package.

use pyo3::prelude::*;
use tokendraw_core::speculation as core;

use crate::errors::run;

#[pyclass(module = "tokendraw._native")]
pub struct CostModel(core::CostModel);

#[pymethods]
impl CostModel {
    #[new]
    fn new() -> Self {
        Self(Default::default())
    }

    #[classattr]
    const WIDEST: usize = core::WIDTHS[core::WIDTHS.len() - 1];

    fn record(&mut self, width: usize, seconds: f64) -> PyResult<()> {
        run(|| {
            self.0.record(width, seconds);
            Ok(())
        })
    }

    fn record_prompt(&mut self, tokens: usize, seconds: f64) {
        self.0.record_prompt(tokens, seconds);
    }

    fn seconds(&self, width: usize) -> Option<f64> {
        self.0.seconds(width)
    }

    fn choose(&mut self, probs: Vec<f64>) -> PyResult<(usize, f64)> {
        run(|| Ok(self.0.choose(&probs)))
    }

    fn widest_free(&self, width: usize, tolerance: f64) -> usize {
        self.0.widest_free(width, tolerance)
    }
}

#[pyclass(module = "tokendraw._native")]
pub struct Payoff(pub core::Payoff);

#[pymethods]
impl Payoff {
    #[new]
    fn new() -> Self {
        Self(Default::default())
    }

    fn start_request(&mut self) {
        self.0.start_request();
    }

    fn record_pass(&mut self, seconds: f64, tokens: usize) {
        self.0.record_pass(seconds, tokens);
    }

    fn record_draft(&mut self, own: Vec<f64>, accepted: usize) {
        self.0.record_draft(&own, accepted);
    }

    fn should_run(&mut self, target: &CostModel, rival_rate: f64, bar: f64) -> PyResult<bool> {
        run(|| Ok(self.0.should_run(&target.0, rival_rate, bar)))
    }

    fn should_extend(&self, target: &CostModel, own: Vec<f64>, bar: f64) -> PyResult<bool> {
        run(|| Ok(self.0.should_extend(&target.0, &own, bar)))
    }
}
