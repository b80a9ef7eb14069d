//! A `DeviceLogits` as the core's device: queries go to it as arrays, and summaries come back as words.

use numpy::{IntoPyArray, PyArrayMethods, PyReadonlyArray1};
use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyList, PySlice, PyType};
use tokendraw_core::device::{CopiedRow, Device, DeviceRows, PROBED, Query, Summary};
use tokendraw_core::limits::{MAX_ROWS, MAX_VOCABULARY};
use tokendraw_core::{Result, Row};

use crate::arrays::array::Array;
use crate::errors::{call_back, from_callback, require};

/// The device works on a float32 copy of a group's rows, so a group holds no more logits than this.
const GROUP_LOGITS: usize = 1 << 25;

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
    fn summarize(&self, queries: &[Query]) -> Result<Vec<Summary>> {
        let kind = |&place: &usize| {
            let query = &queries[place];
            (query.len, query.top.checked_ilog2(), query.scale.is_some(), query.probes.is_empty())
        };
        let mut order: Vec<_> = (0..queries.len()).collect();
        order.sort_by_key(kind);
        let groups: Vec<_> = order
            .chunk_by(|first, second| kind(first) == kind(second))
            .flat_map(|alike| alike.chunks((GROUP_LOGITS / queries[alike[0]].len).max(1)))
            .map(|places| Group::new(places.iter().map(|&place| &queries[place]).collect()))
            .collect();
        call_back(|py| {
            let arguments =
                groups.iter().map(|group| group.arguments(py)).collect::<PyResult<Vec<_>>>()?;
            let words: PyReadonlyArray1<i32> =
                self.0.bind(py).call_method1(intern!(py, "_summarize"), (arguments,))?.extract()?;
            let mut words = Words(bytemuck::cast_slice(words.as_slice()?));
            let (mut summaries, mut places) =
                (vec![Summary::default(); queries.len()], order.iter());
            for group in &groups {
                for (summary, &place) in group.read(&mut words)?.into_iter().zip(&mut places) {
                    summaries[place] = summary;
                }
            }
            Ok(summaries)
        })
    }

    fn copy(&self, rows: &[usize]) -> Result<Vec<Box<dyn CopiedRow>>> {
        call_back(|py| {
            let copy = Array::new("logits", &self.0.bind(py).call_method1("_rows", (rows,))?)?;
            (0..rows.len()).map(|row| Ok(Box::new(copy.row(py, row)?) as _)).collect()
        })
    }
}

struct Words<'a>(&'a [u32]);

impl<'a> Words<'a> {
    fn take<T: bytemuck::Pod>(&mut self, count: usize) -> PyResult<&'a [T]> {
        let words = self.0.split_off(..count).map(bytemuck::cast_slice);
        words.ok_or_else(|| PyRuntimeError::new_err("a bug in tokendraw: a summary is too short"))
    }
}

/// Queries that the same tensor operations answer.
struct Group<'a> {
    queries: Vec<&'a Query>,
    /// The most of any query.
    top: usize,
    probes: usize,
}

impl<'a> Group<'a> {
    fn new(queries: Vec<&'a Query>) -> Self {
        let top = queries.iter().map(|query| query.top).max().unwrap_or(0);
        let probes = queries.iter().map(|query| query.probes.len()).max().unwrap_or(0);
        Self { queries, top, probes }
    }

    /// The fields of Python's `Queries`.
    fn arguments<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (width, shape) = (self.queries[0].len, [self.queries.len(), self.probes]);
        let (mut rows, mut named, mut masked, mut masks, mut scales) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let (mut places, mut levels, mut bars) = (Vec::new(), Vec::new(), Vec::new());
        for (index, query) in self.queries.iter().enumerate() {
            let place_of = |token: &u32| (index * width) as i64 + i64::from(*token);
            rows.push(query.row as i64);
            named.extend(query.named.iter().map(place_of));
            scales.extend(query.scale.map(|scale| scale as f32));
            if let Some(mask) = &query.mask {
                masked.push(index as i64);
                masks.extend(mask.iter().flat_map(|word| word.to_le_bytes()));
            }
            for probe in (0..self.probes).map(|probe| query.probes.get(probe)) {
                places.push(probe.map_or(0, |probe| place_of(&query.named[probe.place])));
                levels.push(probe.map_or(0.0, |probe| probe.logit.unwrap_or(f32::NAN)));
                bars.push(probe.map_or(f32::INFINITY, |probe| probe.bar));
            }
        }
        let probes = (
            places.into_pyarray(py).reshape(shape)?,
            levels.into_pyarray(py).reshape(shape)?,
            bars.into_pyarray(py).reshape(shape)?,
        );
        let fields = PyDict::new(py);
        fields.set_item("rows", rows.into_pyarray(py))?;
        fields.set_item("width", width)?;
        fields.set_item("top", self.top)?;
        fields.set_item("named", named.into_pyarray(py))?;
        fields.set_item("masked", masked.into_pyarray(py))?;
        fields.set_item("masks", masks.into_pyarray(py))?;
        fields.set_item("scales", (!scales.is_empty()).then(|| scales.into_pyarray(py)))?;
        fields.set_item("probes", (self.probes > 0).then_some(probes))?;
        fields.set_item("probed", self.probes.min(PROBED))?;
        Ok(fields)
    }

    /// Takes the parts that Python's `summarize` returns, in its order.
    fn read(&self, words: &mut Words) -> PyResult<Vec<Summary>> {
        let (count, top, probed) = (self.queries.len(), self.top, self.probes.min(PROBED));
        let peaks: &[f32] = words.take(count)?;
        let mut named =
            Words(words.take(self.queries.iter().map(|query| query.named.len()).sum())?);
        let (logits, ids): (&[f32], &[u32]) = (words.take(count * top)?, words.take(count * top)?);
        let ceilings: &[f32] = words.take(count)?;
        let masses: &[f32] = words.take(if self.queries[0].scale.is_some() { count } else { 0 })?;
        let (chosen, ahead): (&[u32], &[f32]) =
            (words.take(count * probed)?, words.take(count * probed)?);
        let summary = |(index, query): (usize, &&Query)| {
            let probe =
                |rank| (chosen[index * probed + rank] as usize, ahead[rank * count + index]);
            Ok(Summary {
                peak: peaks[index],
                named: named.take(query.named.len())?.to_vec(),
                top: (index * top..(index + 1) * top).map(|at| (ids[at], logits[at])).collect(),
                ceiling: ceilings[index],
                mass: masses.get(index).copied().unwrap_or_default(),
                probed: (0..probed).map(probe).collect(),
            })
        };
        self.queries.iter().enumerate().map(summary).collect()
    }
}
