//! Numbers and token ids from Python, with errors that name the argument.

use numpy::PyUntypedArray;
use pyo3::exceptions::{PyOverflowError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyList, PyString, PyTuple};
use tokendraw_core::Salt;
use tokendraw_core::limits::{MAX_HISTORY, MAX_VOCABULARY};

use crate::arrays::array::Array;
use crate::errors::{require, run, wrong_type};

/// An argument that may be None.
pub type Optional<'a, 'py> = Option<&'a Bound<'py, PyAny>>;

/// Any Python integer, saturated.
pub fn integer(name: &str, value: &Bound<PyAny>) -> PyResult<i128> {
    match value.extract::<i64>() {
        Ok(_) if value.is_instance_of::<PyBool>() => Err(wrong_type(name, "an integer", value)),
        Ok(small) => Ok(small.into()),
        Err(error) if error.is_instance_of::<PyOverflowError>(value.py()) => {
            value.extract().or_else(|_| Ok(if value.lt(0)? { i128::MIN } else { i128::MAX }))
        }
        Err(_) => Err(wrong_type(name, "an integer", value)),
    }
}

/// An integer of 0 or more. One too large for the machine becomes the largest.
pub fn count(name: &str, value: &Bound<PyAny>) -> PyResult<usize> {
    let number = integer(name, value)?;
    require!(number >= 0, "{name} must be 0 or more, got {value}");
    Ok(usize::try_from(number).unwrap_or(usize::MAX))
}

pub fn count_or(name: &str, value: Option<&Bound<PyAny>>, default: usize) -> PyResult<usize> {
    value.filter(|value| !value.is_none()).map_or(Ok(default), |value| count(name, value))
}

pub fn word(name: &str, value: &Bound<PyAny>) -> PyResult<u64> {
    u64::try_from(integer(name, value)?).map_err(|_| {
        PyValueError::new_err(format!("{name} must be from 0 to 2**64 - 1, got {value}"))
    })
}

pub fn real(name: &str, value: &Bound<PyAny>) -> PyResult<f64> {
    value.extract().map_err(|error: PyErr| {
        if error.is_instance_of::<PyOverflowError>(value.py()) {
            PyValueError::new_err(format!("{name} is too large for a float"))
        } else {
            wrong_type(name, "a number", value)
        }
    })
}

fn to_id(name: &str, number: i128) -> PyResult<u32> {
    require!(
        (0..MAX_VOCABULARY as i128).contains(&number),
        "{name}: a token id must be from 0 to {}, got {number}",
        MAX_VOCABULARY - 1
    );
    Ok(number as u32)
}

pub fn id(name: &str, value: &Bound<PyAny>) -> PyResult<u32> {
    to_id(name, integer(name, value)?)
}

/// Token ids from an integer array or any iterable.
pub fn ids(name: &str, value: &Bound<PyAny>) -> PyResult<Vec<u32>> {
    let is_listed = value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>();
    if !is_listed && (value.is_instance_of::<PyUntypedArray>() || value.hasattr("__dlpack__")?) {
        return array_ids(name, &Array::new(name, value)?.into_row(name)?);
    }
    each(name, "a sequence of token ids", value, MAX_HISTORY, |item| {
        to_id(
            name,
            integer(name, item)
                .map_err(|_| wrong_type(&format!("each of {name}"), "an integer", item))?,
        )
    })
}

pub fn id_or_ids(name: &str, value: &Bound<PyAny>) -> PyResult<Vec<u32>> {
    if value.len().is_err() && value.hasattr("__index__")? {
        Ok(vec![id(name, value)?])
    } else {
        ids(name, value)
    }
}

pub fn array_ids(name: &str, row: &Array) -> PyResult<Vec<u32>> {
    require!(
        row.width() <= MAX_HISTORY,
        "{name} may hold {MAX_HISTORY} items, got {}",
        row.width()
    );
    row.integers(name)?.map(|number| to_id(name, number)).collect()
}

/// Converts the items of an iterable that is no text or mapping, of which there may be `most`.
pub fn each<'py, T>(
    name: &str,
    expected: &str,
    value: &Bound<'py, PyAny>,
    most: usize,
    mut convert: impl FnMut(&Bound<'py, PyAny>) -> PyResult<T>,
) -> PyResult<Vec<T>> {
    let is_other = value.is_instance_of::<PyString>()
        || value.is_instance_of::<PyBytes>()
        || value.is_instance_of::<PyDict>();
    let items = value
        .try_iter()
        .ok()
        .filter(|_| !is_other)
        .ok_or_else(|| wrong_type(name, expected, value))?;
    let len = value.len().unwrap_or(0);
    require!(len <= most, "{name} may hold {most} items, got {len}");
    let mut converted = Vec::with_capacity(len.min(1 << 16));
    for item in items {
        require!(converted.len() < most, "{name} may hold {most} items, got more");
        converted.push(convert(&item?)?);
    }
    Ok(converted)
}

pub fn instance<'py, T: pyo3::PyTypeCheck>(
    name: &str,
    expected: &str,
    value: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, T>> {
    value.cast::<T>().cloned().map_err(|_| wrong_type(name, expected, value))
}

/// Lets the Python layer check ids by the same rules.
#[pyfunction]
pub fn checked_ids(name: &str, value: &Bound<PyAny>) -> PyResult<Vec<u32>> {
    ids(name, value)
}

#[pyfunction]
pub fn checked_count(name: &str, value: &Bound<PyAny>) -> PyResult<usize> {
    count(name, value)
}

/// Bytes, or a text's UTF-8. Python's own error for a text that has none would hold the secret.
pub fn secret<'a>(name: &str, value: &'a Bound<PyAny>) -> PyResult<&'a [u8]> {
    match (value.cast::<PyString>(), value.cast::<PyBytes>()) {
        (Ok(text), _) => text.to_str().map(str::as_bytes).map_err(|_| {
            PyValueError::new_err(format!("{name} holds half of a character (a lone surrogate)"))
        }),
        (_, Ok(bytes)) => Ok(bytes.as_bytes()),
        _ => Err(wrong_type(name, "a string or bytes", value)),
    }
}

pub fn salt(value: Optional) -> PyResult<Salt> {
    let Some(value) = value else { return Ok(Salt::default()) };
    let secret = secret("cache_salt", value)?;
    run(|| Salt::new(secret))
}
