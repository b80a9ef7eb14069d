use numpy::{AllowTypeChange, PyArray1, PyArrayLike1};
use pyo3::prelude::*;
use pyo3::types::PyType;
use tokendraw_core::sampling::{self as core, noise};
use tokendraw_core::speculation::verify;

use crate::convert::{self, real, word};
use crate::errors::{require, run, wrong_type};

/// Tokens and their probabilities, the likeliest first and ties to the lower id.
#[pyclass(frozen, eq, module = "tokendraw")]
#[derive(PartialEq)]
pub struct Distribution(pub core::Distribution);

pub fn id_array<'py>(py: Python<'py>, ids: &[u32]) -> Bound<'py, PyArray1<i64>> {
    PyArray1::from_iter(py, ids.iter().map(|&id| id.into()))
}

#[pymethods]
impl Distribution {
    #[new]
    fn new(tokens: &Bound<PyAny>, probs: &Bound<PyAny>) -> PyResult<Self> {
        let tokens = convert::ids("tokens", tokens)?;
        let len = probs.len().map_err(|_| wrong_type("probs", "a sequence of numbers", probs))?;
        require!(
            len == tokens.len(),
            "probs must have one entry for each of the {} tokens, got {len}",
            tokens.len()
        );
        let array: PyArrayLike1<f64, AllowTypeChange> =
            probs.extract().map_err(|_| wrong_type("probs", "a sequence of numbers", probs))?;
        // A copy, because the caller's array may be strided or unaligned.
        let probs = numpy::PyArrayMethods::to_vec(
            &array.call_method0("copy")?.cast_into::<PyArray1<f64>>()?,
        )?;
        run(|| core::Distribution::new(&tokens, &probs)).map(Self)
    }

    /// The ids, as a new int64 array.
    #[getter]
    fn tokens<'py>(&self, py: Python<'py>) -> Bound<'py, PyArray1<i64>> {
        id_array(py, self.0.tokens())
    }

    /// Their probabilities, as a new float64 array.
    #[getter]
    fn probs<'py>(&self, py: Python<'py>) -> Bound<'py, PyArray1<f64>> {
        PyArray1::from_slice(py, self.0.probs())
    }

    /// The probability of one token, which is 0 if it is not listed.
    fn prob(&self, token: &Bound<PyAny>) -> PyResult<f64> {
        Ok(self.0.prob(convert::id("token", token)?))
    }

    /// The first token whose running sum exceeds `u`.
    fn draw(&self, u: &Bound<PyAny>) -> PyResult<u32> {
        let u = real("u", u)?;
        run(|| self.0.draw(u))
    }

    fn __len__(&self) -> usize {
        self.0.count()
    }

    fn __repr__(&self) -> String {
        let pairs = self.0.tokens().iter().zip(self.0.probs()).take(5);
        let shown: Vec<_> = pairs.map(|(token, prob)| format!("{token}: {prob:.4}")).collect();
        format!(
            "<Distribution of {} tokens: {}{}>",
            self.__len__(),
            shown.join(", "),
            if self.__len__() > 5 { ", ..." } else { "" }
        )
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> (Bound<'py, PyType>, (Vec<u32>, Vec<f64>)) {
        (py.get_type::<Self>(), (self.0.tokens().into(), self.0.probs().into()))
    }
}

/// One step of speculative sampling for a `token` that was drawn from `draft`.
///
/// Returns whether it is accepted, and the token to commit.
#[pyfunction]
pub fn rejection_sample(
    target: &Distribution,
    draft: &Distribution,
    token: &Bound<PyAny>,
    u_accept: &Bound<PyAny>,
    u_resample: &Bound<PyAny>,
) -> PyResult<(bool, u32)> {
    let (token, u_accept, u_resample) = (
        convert::id("token", token)?,
        real("u_accept", u_accept)?,
        real("u_resample", u_resample)?,
    );
    run(|| verify::rejection_sample(&target.0, &draft.0, token, u_accept, u_resample))
}

/// A keyed random number in (0, 1), independent of all that a sampler uses itself.
#[pyfunction]
#[pyo3(signature = (seed, position, stream=None), text_signature = "(seed, position, stream=0)")]
pub fn uniform(
    seed: &Bound<PyAny>,
    position: &Bound<PyAny>,
    stream: Option<&Bound<PyAny>>,
) -> PyResult<f64> {
    Ok(noise::uniform(
        word("seed", seed)?,
        word("position", position)?,
        stream.map_or(Ok(0), |stream| word("stream", stream))?,
    ))
}

/// The seed of output number `index` of a call that has one seed.
#[pyfunction]
pub fn output_seed(seed: &Bound<PyAny>, index: u64) -> PyResult<u64> {
    Ok(noise::output_seed(convert::word("seed", seed)?, index))
}
