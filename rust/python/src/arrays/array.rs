//! A view of a host's array, with no copy. This file and `dlpack.rs` hold all of our `unsafe`.

use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyString};
use tokendraw_core::limits::MAX_VOCABULARY;
use tokendraw_core::{Format, Row};

use crate::arrays::dlpack::{self, Export};
pub use crate::arrays::element::Element;
use crate::errors::{require, run, wrong_type};

/// Rows of equal width. A vector is one row.
pub struct Array {
    /// Keeps the memory alive.
    owner: Py<PyAny>,
    data: *const u8,
    pub element: Element,
    shape: [usize; 2],
    /// In bytes.
    strides: [isize; 2],
    /// How many rows the array had that this is, or was cut from.
    whole_rows: usize,
}

// SAFETY: the pointer is only read through, and `owner` keeps its memory alive on any thread. As with
// NumPy's own GIL-free loops, the caller must not write to an array while we read it.
unsafe impl Send for Array {}
// SAFETY: as for `Send`.
unsafe impl Sync for Array {}

impl Array {
    /// # Safety
    ///
    /// While `owner` lives, every element that `shape` and `strides` address from `data` must be
    /// readable and lie in one allocation.
    unsafe fn from_parts(
        name: &str,
        owner: Py<PyAny>,
        data: *const u8,
        element: Element,
        shape: &[usize],
        strides: &[isize],
    ) -> PyResult<Self> {
        let (shape, strides) = match (shape, strides) {
            (&[width], &[stride]) => ([1, width], [0, stride]),
            // Models give a leading batch dimension of one.
            (&[rows, width] | &[1, rows, width], &[.., row_stride, stride]) => {
                ([rows, width], [row_stride, stride])
            }
            _ => {
                return Err(PyValueError::new_err(format!(
                    "{name} must have one or two dimensions, got shape {shape:?}"
                )));
            }
        };
        Ok(Self { owner, data, element, shape, strides, whole_rows: shape[0] })
    }

    pub fn new(name: &str, value: &Bound<PyAny>) -> PyResult<Self> {
        let py = value.py();
        if let Ok(array) = value.cast::<PyUntypedArray>() {
            return Self::from_numpy(name, array);
        }
        if value.hasattr(intern!(py, "is_cpu"))? && value.hasattr(intern!(py, "detach"))? {
            return Self::from_torch(name, value);
        }
        if value.hasattr(intern!(py, "__dlpack__"))? {
            return Self::from_dlpack(name, dlpack::capsule_of(value)?);
        }
        let array = py.import("numpy")?.call_method1("asarray", (value,));
        match array.ok().and_then(|array| array.cast_into::<PyUntypedArray>().ok()) {
            Some(array)
                if array.ndim() > 0
                    && !value.is_instance_of::<PyString>()
                    && !value.is_instance_of::<PyBytes>() =>
            {
                Self::from_numpy(name, &array)
            }
            _ => Err(wrong_type(name, "an array", value)),
        }
    }

    fn from_numpy(name: &str, array: &Bound<PyUntypedArray>) -> PyResult<Self> {
        if !array.is_exact_instance_of::<PyUntypedArray>() {
            let is_masked = array.py().import("numpy.ma")?.call_method1("is_masked", (array,))?;
            require!(
                !is_masked.is_truthy()?,
                "{name} is a masked array with entries masked: give them values with .filled(), \
                 such as -inf for logits"
            );
        }
        let dtype = array.dtype();
        if dtype.is_native_byteorder() == Some(false) {
            return Self::new(
                name,
                &array.call_method1("astype", (dtype.call_method1("newbyteorder", ("=",))?,))?,
            );
        }
        let element = match (dtype.kind(), dtype.itemsize()) {
            (b'f', 4) => Element::Float(Format::F32),
            (b'f', 2) => Element::Float(Format::F16),
            (b'f', 8) => Element::Float(Format::F64),
            (b'i', size @ (1 | 2 | 4 | 8)) => Element::Signed(size),
            (b'u', size @ (1 | 2 | 4 | 8)) => Element::Unsigned(size),
            (b'b', 1) => Element::Bool,
            (_, 2) if dtype.typeobj().name()? == "bfloat16" => Element::Float(Format::BF16),
            _ => {
                return Err(PyTypeError::new_err(format!(
                    "{name} must hold numbers of a common type, got {dtype}"
                )));
            }
        };
        // SAFETY: `array` is a live NumPy array, whose shape and strides describe its own memory.
        unsafe {
            let data = (*array.as_array_ptr()).fields.data.cast_const().cast();
            Self::from_parts(
                name,
                array.clone().into_any().unbind(),
                data,
                element,
                array.shape(),
                array.strides(),
            )
        }
    }

    fn from_dlpack(name: &str, capsule: Bound<PyAny>) -> PyResult<Self> {
        let Export { data, element, shape, strides } = dlpack::read(name, &capsule)?;
        // SAFETY: the exporter promises that this memory is readable until the capsule frees it. The
        // capsule is never marked as consumed, so it does that when the view drops it.
        unsafe { Self::from_parts(name, capsule.unbind(), data, element, &shape, &strides) }
    }

    /// `Tensor.numpy` would stop the storage from ever growing, and `Tensor.__dlpack__` is slow.
    fn from_torch(name: &str, tensor: &Bound<PyAny>) -> PyResult<Self> {
        let py = tensor.py();
        if !tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
            return Err(PyTypeError::new_err(format!(
                "{name} must be on the CPU, got a tensor on {}: call .cpu()",
                tensor.getattr("device")?
            )));
        }
        static TO_DLPACK: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        // DLPack has no way to say that a view is yet to be negated.
        let plain = tensor.call_method0(intern!(py, "resolve_neg"))?;
        let offset: usize = plain
            .call_method0(intern!(py, "storage_offset"))
            .and_then(|offset| offset.extract())
            .unwrap_or(0);
        let capsule = TO_DLPACK.import(py, "torch.utils.dlpack", "to_dlpack")?.call1((plain,));
        let refused =
            |error| PyTypeError::new_err(format!("{name} must be a dense tensor: {error}"));
        let array = Self::from_dlpack(name, capsule.map_err(refused)?)?;
        // For a view of freed or fake storage, torch adds the offset to a null pointer.
        if array.data.addr() == offset * array.element.size() && !array.shape.contains(&0) {
            return Err(dlpack::no_storage(name));
        }
        Ok(array)
    }

    pub fn rows(&self) -> usize {
        self.shape[0]
    }

    pub fn width(&self) -> usize {
        self.shape[1]
    }

    pub fn row(&self, py: Python, row: usize) -> PyResult<Self> {
        require!(row < self.rows(), "there is no row {row} among {}", self.rows());
        let data = self.data.wrapping_offset(row as isize * self.strides[0]);
        Ok(Self { owner: self.owner.clone_ref(py), data, shape: [1, self.width()], ..*self })
    }

    /// A copy of the first row, for one whose maker may fill its buffer again.
    pub fn copied(&self, py: Python, name: &str) -> PyResult<Self> {
        let (width, size) = (self.width(), self.element.size());
        require!(
            width <= MAX_VOCABULARY,
            "a row of {name} may hold {MAX_VOCABULARY} values, got {width}"
        );
        let copy = match self.packed() {
            Some(bytes) => PyBytes::new(py, bytes),
            None => PyBytes::new(py, &self.elements().flatten().copied().collect::<Vec<_>>()),
        };
        Ok(Self {
            data: copy.as_bytes().as_ptr(),
            owner: copy.into_any().unbind(),
            element: self.element,
            shape: [1, width],
            strides: [0, size as isize],
            whole_rows: 1,
        })
    }

    pub fn into_row(self, name: &str) -> PyResult<Self> {
        require!(
            self.rows() == 1,
            "{name} must be one row, shaped [n] or [1, n], got shape {:?}",
            self.shape
        );
        Ok(self)
    }

    /// The bytes from the lowest element of the first row to its highest.
    fn span(&self) -> &[u8] {
        if self.shape.contains(&0) {
            return &[];
        }
        let reach = self.strides[1] * (self.width() - 1) as isize;
        // SAFETY: both ends are elements of the array, which `from_parts` requires to lie in one
        // allocation that lives as long as `self.owner`. Bytes need no alignment.
        unsafe {
            std::slice::from_raw_parts(
                self.data.offset(reach.min(0)),
                reach.unsigned_abs() + self.element.size(),
            )
        }
    }

    /// The first row's bytes, if its elements lie end to end.
    pub fn packed(&self) -> Option<&[u8]> {
        (self.strides[1] == self.element.size() as isize).then(|| self.span())
    }

    pub fn logits(&self) -> PyResult<Row<'_>> {
        let Element::Float(format) = self.element else {
            return Err(PyTypeError::new_err(format!(
                "logits must be float32, float16, bfloat16 or float64, got {}",
                self.element.name()
            )));
        };
        require!(
            (1..=MAX_VOCABULARY).contains(&self.width()),
            "a row of logits must hold from 1 to {MAX_VOCABULARY} values, got {}",
            self.width()
        );
        let row = run(|| Row::strided(self.span(), format, self.strides[1], self.width()))?;
        Ok(row.one_of(self.whole_rows))
    }

    /// The bytes of each of the first row's elements.
    fn elements(&self) -> impl Iterator<Item = &[u8]> {
        let (bytes, size, stride) = (self.span(), self.element.size(), self.strides[1]);
        let first = if stride < 0 { bytes.len().saturating_sub(size) } else { 0 };
        (0..self.width())
            .map(move |index| &bytes[first.wrapping_add_signed(index as isize * stride)..][..size])
    }

    /// The first row's elements. A bool is 0 or not.
    pub fn numbers(&self) -> impl Iterator<Item = i128> {
        let size = self.element.size();
        let unused_bits = 128 - 8 * size;
        self.elements().map(move |bytes| {
            let bits: i128 = match size {
                1 => bytes[0].into(),
                2 => bytemuck::pod_read_unaligned::<u16>(bytes).into(),
                4 => bytemuck::pod_read_unaligned::<u32>(bytes).into(),
                _ => bytemuck::pod_read_unaligned::<u64>(bytes).into(),
            };
            if matches!(self.element, Element::Signed(_)) {
                bits << unused_bits >> unused_bits
            } else {
                bits
            }
        })
    }

    pub fn integers(&self, name: &str) -> PyResult<impl Iterator<Item = i128>> {
        if self.width() > 0 && !matches!(self.element, Element::Signed(_) | Element::Unsigned(_)) {
            return Err(PyTypeError::new_err(format!(
                "{name} must hold integers, got {}",
                self.element.name()
            )));
        }
        Ok(self.numbers())
    }
}
