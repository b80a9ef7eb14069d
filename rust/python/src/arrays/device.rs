//! A `DeviceLogits` as the core's device: queries go to it as arrays, and summaries come back as words.

use numpy::PyReadonlyArray1;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyList, PySlice, PyType};
use tokendraw_core::device::{CopiedRow, Device, DeviceRows, Findings, FollowUp, Query, Summary};
use tokendraw_core::limits::{MAX_ROWS, MAX_VOCABULARY};
use tokendraw_core::{Result, Row};

use crate::arrays::array::Array;
use crate::arrays::queries::{Heads, Weighing, Words, challenger_arguments, read_challengers};
use crate::errors::{call_back, from_callback, require};

/// `value` as a `DeviceLogits`, if it is one, or a torch tensor that is not on the CPU.
fn wrapped<'py>(value: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    static CLASS: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    let py = value.py();
    // Looking for an attribute that is not there is slow.
    if value.is_instance_of::<numpy::PyUntypedArray>() || value.is_instance_of::<PyList>() {
        return Ok(None);
    }
    let class = CLASS.import(py, "tokendraw._sampling.device", "DeviceLogits")?;
    Ok(match value.getattr_opt(intern!(py, "is_cpu"))? {
        Some(is_cpu) if !is_cpu.is_truthy()? => Some(class.call1((value,))?),
        None if value.is_instance(class)? => Some(value.clone()),
        _ => None,
    })
}

/// All of `value` on the host, if it is on a device.
pub fn copy_of_row<'py>(value: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    wrapped(value)?.map(|logits| logits.get_item(PySlice::full(value.py()))).transpose()
}

/// The rows of `value`, if it is on a device.
pub fn rows_of(value: &Bound<PyAny>) -> PyResult<Option<DeviceRows>> {
    let Some(logits) = wrapped(value)? else { return Ok(None) };
    let (rows, width): (usize, usize) = logits.getattr("_tensor")?.getattr("shape")?.extract()?;
    require!(rows <= MAX_ROWS, "logits may hold {MAX_ROWS} rows, got {rows}");
    require!(
        rows == 0 || (1..=MAX_VOCABULARY).contains(&width),
        "a row of logits must hold from 1 to {MAX_VOCABULARY} values, got {width}"
    );
    Ok(Some(DeviceRows::new(Box::new(Tensor(logits.unbind())), rows, width)))
}

struct Tensor(Py<PyAny>);

impl CopiedRow for Array {
    fn row(&self) -> Result<Row<'_>> {
        self.logits().map_err(from_callback)
    }
}

impl Device for Tensor {
    fn summarize(
        &self,
        queries: &[Query],
        follow_ups: &[FollowUp],
    ) -> Result<(Vec<Summary>, Vec<Findings>)> {
        let (heads, weighings) = (Heads::group(queries), Weighing::group(follow_ups));
        call_back(|py| {
            let arguments = (
                heads.iter().map(|group| group.arguments(py)).collect::<PyResult<Vec<_>>>()?,
                challenger_arguments(py, follow_ups),
                weighings.iter().map(|group| group.arguments(py)).collect::<PyResult<Vec<_>>>()?,
            );
            let words: PyReadonlyArray1<i32> =
                self.0.bind(py).call_method1(intern!(py, "_summarize"), (arguments,))?.extract()?;
            let words = &mut Words(bytemuck::cast_slice(words.as_slice()?));
            let mut summaries = vec![Summary::default(); queries.len()];
            heads.iter().try_for_each(|group| group.read(words, &mut summaries))?;
            let mut findings = read_challengers(words, follow_ups)?;
            weighings.iter().try_for_each(|group| group.read(words, &mut findings))?;
            Ok((summaries, findings))
        })
    }

    fn copy(&self, rows: &[usize]) -> Result<Vec<Box<dyn CopiedRow>>> {
        call_back(|py| {
            let copy = Array::new("logits", &self.0.bind(py).call_method1("_rows", (rows,))?)?;
            (0..rows.len()).map(|row| Ok(Box::new(copy.row(py, row)?) as _)).collect()
        })
    }
}
