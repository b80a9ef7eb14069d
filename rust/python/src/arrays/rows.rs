//! Logits, masks and ids for one row or many, held so that the core can borrow them.

use std::sync::Arc;

use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use tokendraw_core::batch::MaskBuffer;
use tokendraw_core::device::DeviceRows;
use tokendraw_core::limits::{MAX_ROWS, MAX_VOCABULARY};
use tokendraw_core::sampling::Input;
use tokendraw_core::{AnyRow, Mask};

use crate::arrays::array::{Array, Element};
use crate::arrays::device;
use crate::calls::call_method;
use crate::convert;
use crate::errors::{require, wrong_type};

pub enum HeldMask {
    InPlace(Array),
    Copied(MaskBuffer),
}

impl HeldMask {
    fn check(array: &Array) -> PyResult<()> {
        if !matches!(array.element, Element::Bool | Element::Signed(4) | Element::Unsigned(4)) {
            return Err(PyTypeError::new_err(format!(
                "a mask must be an int32 bitmask or a bool array, got {}",
                array.element.name()
            )));
        }
        require!(
            array.width() <= MAX_VOCABULARY,
            "a mask may hold {MAX_VOCABULARY} values, got {}",
            array.width()
        );
        Ok(())
    }

    fn borrow(array: &Array) -> Option<Mask<'_>> {
        match array.element {
            Element::Bool => array.packed().map(Mask::Bools),
            _ => bytemuck::try_cast_slice(array.packed()?).ok().map(Mask::Bits),
        }
    }

    pub fn new(array: Array) -> PyResult<Self> {
        Self::check(&array)?;
        if Self::borrow(&array).is_some() { Ok(Self::InPlace(array)) } else { Self::copy(&array) }
    }

    /// For a mask whose buffer its maker may fill again.
    pub fn buffer(array: &Array) -> PyResult<MaskBuffer> {
        Self::check(array)?;
        Ok(match Self::borrow(array) {
            Some(Mask::Bits(words)) => MaskBuffer::Bits(words.into()),
            Some(Mask::Bools(bytes)) => MaskBuffer::Bools(bytes.into()),
            None if array.element == Element::Bool => {
                MaskBuffer::Bools(array.numbers().map(|number| number as u8).collect())
            }
            None => MaskBuffer::Bits(array.numbers().map(|number| number as u32).collect()),
        })
    }

    pub fn copy(array: &Array) -> PyResult<Self> {
        Self::buffer(array).map(Self::Copied)
    }

    fn mask(&self) -> Option<Mask<'_>> {
        match self {
            Self::InPlace(array) => Self::borrow(array),
            Self::Copied(buffer) => Some(buffer.mask()),
        }
    }
}

pub enum HeldRow {
    Host(Array),
    Device(Arc<DeviceRows>, usize),
}

impl HeldRow {
    fn new(logits: &Bound<PyAny>) -> PyResult<Self> {
        let Some(rows) = device::rows_of(logits)? else {
            return one_row("logits", logits).map(Self::Host);
        };
        let shape = [rows.count(), rows.width()];
        require!(
            shape[0] == 1,
            "logits must be one row, shaped [n] or [1, n], got shape {shape:?}"
        );
        Ok(Self::Device(rows.into(), 0))
    }

    #[inline]
    pub fn logits(&self) -> PyResult<AnyRow<'_>> {
        match self {
            Self::Host(array) => array.logits().map(Into::into),
            Self::Device(rows, index) => Ok(rows.row(*index)),
        }
    }
}

/// One row of logits with its mask and ids.
pub struct Step {
    logits: HeldRow,
    pub mask: Option<HeldMask>,
    ids: Option<Vec<u32>>,
}

pub fn one_row(name: &str, value: &Bound<PyAny>) -> PyResult<Array> {
    let array = Array::new(name, value)?;
    let is_listed = value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>();
    if name == "logits" && is_listed && matches!(array.element, Element::Signed(_)) {
        // Written by hand, [0, 3, 1] is a row of logits too.
        return one_row(
            name,
            &value.py().import("numpy")?.call_method1("asarray", (value, "float64"))?,
        );
    }
    array.into_row(name)
}

impl Step {
    pub fn new(
        logits: &Bound<PyAny>,
        mask: Option<&Bound<PyAny>>,
        ids: Option<&Bound<PyAny>>,
    ) -> PyResult<Self> {
        Ok(Self {
            logits: HeldRow::new(logits)?,
            mask: mask.map(|mask| HeldMask::new(one_row("mask", mask)?)).transpose()?,
            ids: ids.map(|ids| convert::ids("ids", ids)).transpose()?,
        })
    }

    pub fn input(&self) -> PyResult<Input<'_>> {
        Ok(Input {
            row: self.logits.logits()?,
            mask: self.mask.as_ref().and_then(HeldMask::mask),
            ids: self.ids.as_deref(),
        })
    }
}

/// Rows as one array, or as any sequence, which is then indexed only for the rows that are read.
pub struct Table {
    name: &'static str,
    pub len: usize,
    source: Source,
}

enum Source {
    Whole(Array),
    Device(Arc<DeviceRows>),
    /// A plain list or tuple, whose rows all exist at once.
    Listed(Py<PyAny>),
    /// Makes each row on demand, perhaps in the buffer that held the last. So each is copied.
    Lazy(Py<PyAny>),
}

impl Table {
    pub fn new(name: &'static str, value: &Bound<PyAny>) -> PyResult<Self> {
        if name == "logits"
            && let Some(rows) = device::rows_of(value)?
        {
            return Ok(Self { name, len: rows.count(), source: Source::Device(rows.into()) });
        }
        let is_listed = value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>();
        let is_array = !is_listed
            && (value.hasattr("__dlpack__")?
                || value.hasattr("__array__")?
                || pyo3::types::PyMemoryView::from(value).is_ok());
        let (len, source) = if is_array {
            Array::new(name, value).map(|array| (array.rows(), Source::Whole(array)))?
        } else {
            let len = value
                .len()
                .map_err(|_| wrong_type(name, "an array or a sequence of rows", value))?;
            let is_plain =
                value.is_exact_instance_of::<PyList>() || value.is_exact_instance_of::<PyTuple>();
            let rows = value.clone().unbind();
            (len, if is_plain { Source::Listed(rows) } else { Source::Lazy(rows) })
        };
        require!(len <= MAX_ROWS, "{name} may hold {MAX_ROWS} rows, got {len}");
        Ok(Self { name, len, source })
    }

    /// A table that must have `len` rows, each of which is `one_for`.
    pub fn sized(
        name: &'static str,
        value: &Bound<PyAny>,
        len: usize,
        one_for: &str,
    ) -> PyResult<Self> {
        let table = Self::new(name, value)?;
        require!(table.len == len, "{name} must have {len} rows, {one_for}, got {}", table.len);
        Ok(table)
    }

    /// Whether its rows are made only when they are asked for.
    pub fn is_lazy(&self) -> bool {
        matches!(self.source, Source::Lazy(_))
    }

    pub fn device(&self) -> Option<&DeviceRows> {
        match &self.source {
            Source::Device(rows) => Some(rows),
            _ => None,
        }
    }

    /// A row on the host. `None` where a sequence holds `None`.
    pub fn get(&self, py: Python, row: usize) -> PyResult<Option<Array>> {
        let fetch = |rows: &Py<PyAny>| {
            let mut item = call_method(rows.bind(py), intern!(py, "__getitem__"), (row,))?;
            // Rows that lie apart on a device could share no transfer, so each is copied whole.
            if self.name == "logits"
                && let Some(copy) = device::copy_of_row(&item)?
            {
                item = copy;
            }
            (!item.is_none()).then(|| one_row(self.name, &item)).transpose()
        };
        match &self.source {
            Source::Whole(array) => array.row(py, row).map(Some),
            Source::Device(_) => Ok(None),
            Source::Listed(rows) => fetch(rows),
            Source::Lazy(rows) => fetch(rows)?.map(|array| array.copied(py, self.name)).transpose(),
        }
    }

    /// Fetches every row, and runs `work` on them as logits.
    pub fn with_logits<T>(
        &self,
        py: Python,
        work: impl FnOnce(&[AnyRow]) -> PyResult<T>,
    ) -> PyResult<T> {
        let arrays =
            (0..self.len).map(|row| self.required(py, row)).collect::<PyResult<Vec<_>>>()?;
        work(&arrays.iter().map(HeldRow::logits).collect::<PyResult<Vec<_>>>()?)
    }

    pub fn required(&self, py: Python, row: usize) -> PyResult<HeldRow> {
        if let Source::Device(rows) = &self.source {
            return Ok(HeldRow::Device(rows.clone(), row));
        }
        self.get(py, row)?.map(HeldRow::Host).ok_or_else(|| {
            PyTypeError::new_err(format!("{} must hold rows, got None at {row}", self.name))
        })
    }
}

/// The arguments of a call over many rows.
pub struct Steps {
    logits: Table,
    masks: Option<Table>,
    ids: Option<Table>,
    pub logsumexp: Vec<Option<f64>>,
}

impl Steps {
    pub fn new(
        rows: usize,
        one_for: &str,
        logits: &Bound<PyAny>,
        masks: Option<&Bound<PyAny>>,
        ids: Option<&Bound<PyAny>>,
        logsumexp: Option<&Bound<PyAny>>,
    ) -> PyResult<Self> {
        let table = |name, value| Table::sized(name, value, rows, one_for);
        let number = |item: &Bound<PyAny>| {
            (!item.is_none()).then(|| convert::real("logsumexp", item)).transpose()
        };
        let logits = table("logits", logits)?;
        let logsumexp = logsumexp.map_or(Ok(vec![None; rows]), |values| {
            convert::each("logsumexp", "a sequence of numbers", values, rows, number)
        })?;
        require!(
            logsumexp.len() == rows,
            "logsumexp must have {rows} values, one for each row, got {}",
            logsumexp.len()
        );
        Ok(Self {
            logits,
            masks: masks.map(|masks| table("masks", masks)).transpose()?,
            ids: ids.map(|ids| table("ids", ids)).transpose()?,
            logsumexp,
        })
    }

    pub fn device(&self) -> Option<&DeviceRows> {
        self.logits.device()
    }

    pub fn get(&self, py: Python, row: usize) -> PyResult<Step> {
        let optional =
            |table: &Option<Table>| table.as_ref().map_or(Ok(None), |table| table.get(py, row));
        Ok(Step {
            logits: self.logits.required(py, row)?,
            mask: optional(&self.masks)?.map(HeldMask::new).transpose()?,
            ids: optional(&self.ids)?.map(|ids| convert::array_ids("ids", &ids)).transpose()?,
        })
    }
}
