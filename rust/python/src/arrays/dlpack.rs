//! Reading a DLPack export. NumPy's own importer has no bfloat16.

use std::ffi::c_void;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyCapsule};
use tokendraw_core::Format;

use crate::arrays::array::{Array, Element};
use crate::errors::require;

#[repr(C)]
struct Tensor {
    data: *const u8,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// In elements. Null means row-major.
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct VersionedTensor {
    major: u32,
    minor: u32,
    manager: *const c_void,
    deleter: *const c_void,
    flags: u64,
    tensor: Tensor,
}

/// Plain memory, and the pinned memory of CUDA and ROCm.
const HOST_DEVICES: [i32; 3] = [1, 3, 11];

/// The capsule is never marked as consumed, so it frees the export when the view drops it.
pub fn view(name: &str, exporter: &Bound<PyAny>) -> PyResult<Array> {
    let newer = [("max_version", (1, 0))].into_py_dict(exporter.py())?;
    let export = exporter
        .call_method("__dlpack__", (), Some(&newer))
        .or_else(|_| exporter.call_method0("__dlpack__"))?;
    let capsule = export.cast::<PyCapsule>()?;
    let tensor = if let Ok(pointer) = capsule.pointer_checked(Some(c"dltensor_versioned")) {
        // SAFETY: every version of the protocol starts this capsule's contents with its major version.
        let major = unsafe { pointer.cast::<u32>().read() };
        require!(major == 1, "{name} uses DLPack version {major}, and only 1 is known");
        // SAFETY: version 1 has this layout, and the capsule keeps it alive.
        unsafe { &pointer.cast::<VersionedTensor>().as_ref().tensor }
    } else {
        // SAFETY: a capsule of this name points to a struct that starts with the tensor.
        unsafe { capsule.pointer_checked(Some(c"dltensor"))?.cast::<Tensor>().as_ref() }
    };
    if !HOST_DEVICES.contains(&tensor.device_type) {
        return Err(PyTypeError::new_err(format!(
            "{name} must be on the CPU, got DLPack device type {}",
            tensor.device_type
        )));
    }
    let element = match (tensor.code, tensor.bits, tensor.lanes) {
        (0, bits @ (8 | 16 | 32 | 64), 1) => Element::Signed(usize::from(bits / 8)),
        (1, bits @ (8 | 16 | 32 | 64), 1) => Element::Unsigned(usize::from(bits / 8)),
        (2, 16, 1) => Element::Float(Format::F16),
        (2, 32, 1) => Element::Float(Format::F32),
        (2, 64, 1) => Element::Float(Format::F64),
        (4, 16, 1) => Element::Float(Format::BF16),
        (6, 8, 1) => Element::Bool,
        other => {
            return Err(PyTypeError::new_err(format!(
                "{name} must hold numbers of a common type, got DLPack type {other:?}"
            )));
        }
    };
    require!(
        (1..=3).contains(&tensor.ndim),
        "{name} must have one or two dimensions, got {}",
        tensor.ndim
    );
    let ndim = tensor.ndim as usize;
    let (mut shape, mut strides, mut packed) = ([0; 3], [0; 3], 1);
    for axis in (0..ndim).rev() {
        // SAFETY: `shape`, and `strides` unless it is null, each point to `ndim` numbers.
        let (len, stride) = unsafe {
            (
                *tensor.shape.add(axis),
                if tensor.strides.is_null() { packed } else { *tensor.strides.add(axis) },
            )
        };
        (shape[axis], strides[axis]) = (len as usize, stride as isize * element.size() as isize);
        packed = packed.saturating_mul(len);
    }
    let data = tensor.data.wrapping_add(tensor.byte_offset as usize);
    // SAFETY: the exporter promises that this memory is readable until the capsule frees it.
    unsafe {
        Array::from_parts(
            name,
            export.clone().unbind(),
            data,
            element,
            &shape[..ndim],
            &strides[..ndim],
        )
    }
}
