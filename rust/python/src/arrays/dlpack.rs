//! Reading a DLPack export. NumPy's own importer has no bfloat16.

use dlpark::ffi::{
    DLDataType, DLDataTypeCode as Code, DLDeviceType, DLManagedTensor, DLManagedTensorVersioned,
    DLPackVersion, DLTensor,
};
use pyo3::exceptions::{PyException, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyCapsule};
use tokendraw_core::Format;

use crate::arrays::element::Element;
use crate::errors::require;

/// Plain memory, and pinned memory.
const HOST_DEVICES: [DLDeviceType; 3] =
    [DLDeviceType::CPU, DLDeviceType::CUDAHOST, DLDeviceType::ROCMHOST];

/// Where a capsule's elements lie, for as long as it lives.
pub struct Export {
    pub data: *const u8,
    pub element: Element,
    pub shape: Vec<usize>,
    /// In bytes.
    pub strides: Vec<isize>,
}

/// Asks for the CPU's view, since MLX on Apple silicon would else give a pointer to an `MTLBuffer`.
pub fn capsule_of<'py>(exporter: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    const CPU: (i32, i32) = (1, 0);
    let py = exporter.py();
    let options = [("max_version", (1, 0)), ("dl_device", CPU)].into_py_dict(py)?;
    match exporter.call_method("__dlpack__", (), Some(&options)) {
        // The protocol has a consumer ask again without the options, which an exporter may lack.
        Err(error) if error.is_instance_of::<PyException>(py) => {
            exporter.call_method0("__dlpack__")
        }
        result => result,
    }
}

fn tensor<'a>(name: &str, capsule: &'a Bound<PyCapsule>) -> PyResult<&'a DLTensor> {
    if !capsule.is_valid_checked(Some(c"dltensor_versioned")) {
        let pointer = capsule.pointer_checked(Some(c"dltensor"))?;
        // SAFETY: a capsule of this name points to this struct, and keeps it alive.
        return Ok(unsafe { &pointer.cast::<DLManagedTensor>().as_ref().dl_tensor });
    }
    let pointer = capsule.pointer_checked(Some(c"dltensor_versioned"))?;
    // SAFETY: every version of the protocol starts this capsule's contents with its version.
    let major = unsafe { pointer.cast::<DLPackVersion>().read() }.major;
    require!(major == 1, "{name} uses DLPack version {major}, and only 1 is known");
    // SAFETY: version 1 has this layout, and the capsule keeps it alive.
    Ok(unsafe { &pointer.cast::<DLManagedTensorVersioned>().as_ref().dl_tensor })
}

fn element(name: &str, DLDataType { code, bits, lanes }: DLDataType) -> PyResult<Element> {
    Ok(match (code, bits, lanes) {
        (Code::INT, 8 | 16 | 32 | 64, 1) => Element::Signed(usize::from(bits / 8)),
        (Code::UINT, 8 | 16 | 32 | 64, 1) => Element::Unsigned(usize::from(bits / 8)),
        (Code::FLOAT, 16, 1) => Element::Float(Format::F16),
        (Code::FLOAT, 32, 1) => Element::Float(Format::F32),
        (Code::FLOAT, 64, 1) => Element::Float(Format::F64),
        (Code::BFLOAT, 16, 1) => Element::Float(Format::BF16),
        (Code::BOOL, 8, 1) => Element::Bool,
        _ => {
            return Err(PyTypeError::new_err(format!(
                "{name} must hold numbers of a common type, got DLPack type {:?}",
                (code.0, bits, lanes)
            )));
        }
    })
}

pub fn no_storage(name: &str) -> PyErr {
    PyTypeError::new_err(format!(
        "{name} must hold its values in memory, got a tensor with no storage"
    ))
}

pub fn read(name: &str, capsule: &Bound<PyAny>) -> PyResult<Export> {
    let tensor = tensor(name, capsule.cast()?)?;
    if !HOST_DEVICES.contains(&tensor.device.device_type) {
        return Err(PyTypeError::new_err(format!(
            "{name} must be on the CPU, got DLPack device type {}",
            tensor.device.device_type.0
        )));
    }
    let element = element(name, tensor.dtype)?;
    require!(
        (1..=3).contains(&tensor.ndim),
        "{name} must have one or two dimensions, got {}",
        tensor.ndim
    );
    let ndim = tensor.ndim as usize;
    let (mut shape, mut strides, mut packed) = (vec![0; ndim], vec![0; ndim], 1);
    for axis in (0..ndim).rev() {
        // SAFETY: `shape`, and `strides` unless it is null for row-major, point to `ndim` numbers.
        let (len, stride) = unsafe {
            (
                *tensor.shape.add(axis),
                if tensor.strides.is_null() { packed } else { *tensor.strides.add(axis) },
            )
        };
        (shape[axis], strides[axis]) = (len as usize, stride as isize * element.size() as isize);
        packed = packed.saturating_mul(len);
    }
    if tensor.data.is_null() && packed != 0 {
        return Err(no_storage(name));
    }
    let data = tensor.data.cast::<u8>().cast_const().wrapping_add(tensor.byte_offset as usize);
    Ok(Export { data, element, shape, strides })
}
