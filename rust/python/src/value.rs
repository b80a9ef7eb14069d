//! Python objects as the core's values, and back.

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{
    PyBool, PyByteArray, PyBytes, PyDict, PyFloat, PyInt, PyList, PyMapping, PyString, PyTuple,
};
use tokendraw_core::limits::{MAX_IDS, MAX_KEYS, MAX_NESTED_IDS};
use tokendraw_core::request::Scope;
use tokendraw_core::{Error, Value};

use crate::convert::integer;
use crate::errors::{require, run, to_python};

/// As deep as JSON text may be nested.
const DEEPEST: usize = 128;

/// Copies an object, but no list that is too long: the core then names the limit that it breaks.
pub struct Copier {
    longest: usize,
    /// How many more items there may be, in all lists together.
    left: usize,
}

impl Copier {
    pub fn new(longest: usize) -> Self {
        Self { longest, left: longest.saturating_add(MAX_NESTED_IDS) }
    }

    pub fn copy(&mut self, object: &Bound<PyAny>, depth: usize) -> PyResult<Value> {
        require!(depth <= DEEPEST, "a value may be nested {DEEPEST} deep, got more");
        Ok(if object.is_none() {
            Value::Null
        } else if let Ok(flag) = object.cast::<PyBool>() {
            Value::Bool(flag.is_true())
        } else if object.is_instance_of::<PyInt>() {
            Value::Int(integer("a value", object)?)
        } else if let Ok(number) = object.cast::<PyFloat>() {
            Value::Float(number.value())
        } else if let Ok(text) = object.cast::<PyString>() {
            text.to_str()?.into()
        } else if object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() {
            self.list(object, depth)?
        } else if object.cast::<PyMapping>().is_ok() {
            let pair = |this: &mut Self, key: Bound<PyAny>| {
                Ok((this.copy(&key, depth + 1)?, this.copy(&object.get_item(key)?, depth + 1)?))
            };
            self.items(object, pair)?.map_or_else(Value::Overlong, Value::Object)
        } else {
            self.foreign(object, depth)?
        })
    }

    /// Arrays, their scalars, and whatever else acts as a list or a number.
    fn foreign(&mut self, object: &Bound<PyAny>, depth: usize) -> PyResult<Value> {
        let is_scalar = object.getattr_opt("ndim")?.is_some_and(|n| n.eq(0).unwrap_or(false));
        let is_bytes = object.is_instance_of::<PyBytes>() || object.is_instance_of::<PyByteArray>();
        if is_scalar && object.hasattr("item")? {
            self.copy(&object.call_method0("item")?, depth + 1)
        } else if !is_bytes && object.hasattr("__iter__")? {
            self.list(object, depth)
        } else if object.hasattr("__index__")? {
            integer("a value", object).map(Value::Int)
        } else if let Ok(number) = object.extract() {
            Ok(Value::Float(number))
        } else {
            Ok(Value::Other(object.get_type().name()?.to_string()))
        }
    }

    fn list(&mut self, object: &Bound<PyAny>, depth: usize) -> PyResult<Value> {
        let items = self.items(object, |this, item| this.copy(&item, depth + 1))?;
        Ok(items.map_or_else(Value::Overlong, Value::List))
    }

    /// The inner error is for too many items, and has their number if that is known.
    fn items<'py, T>(
        &mut self,
        object: &Bound<'py, PyAny>,
        mut copy: impl FnMut(&mut Self, Bound<'py, PyAny>) -> PyResult<T>,
    ) -> PyResult<Result<Vec<T>, Option<usize>>> {
        let length = object.len().ok();
        if length.is_some_and(|length| length > self.longest.min(self.left)) {
            return Ok(Err(length));
        }
        let mut items = Vec::with_capacity(length.unwrap_or(0));
        for item in object.try_iter()? {
            if items.len() == self.longest || self.left == 0 {
                return Ok(Err(None));
            }
            self.left -= 1;
            items.push(copy(self, item?)?);
        }
        Ok(Ok(items))
    }
}

/// The fields of a struct, a config or a pydantic model, and else the object itself.
fn fields<'py>(object: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    if object.is_exact_instance_of::<PyDict>() {
        return Ok(object.clone());
    }
    // A mapping's own keys may show as attributes, and may have any name, so only its class is asked.
    let is_mapping = object.cast::<PyMapping>().is_ok();
    let class = object.get_type().into_any();
    for (owner, is_class) in
        [(&class, true), (object, false)].into_iter().take(2 - is_mapping as usize)
    {
        let names = owner.getattr_opt("__struct_fields__")?;
        if let Some(names) = names.and_then(|names| names.extract::<Vec<String>>().ok()) {
            let fields = PyDict::new(object.py());
            names.iter().try_for_each(|name| fields.set_item(name, object.getattr(name)?))?;
            return Ok(fields.into_any());
        }
        for name in ["to_dict", "model_dump"] {
            if let Some(export) = owner.getattr_opt(name)?.filter(|export| export.is_callable()) {
                return if is_class { export.call1((object,)) } else { export.call0() };
            }
        }
    }
    Ok(object.clone())
}

/// Text with a lone surrogate, or a value that is nested too deep, is the fault of its key.
pub fn blame(key: Option<&str>, error: PyErr, py: Python) -> PyErr {
    if !error.is_instance_of::<PyValueError>(py) {
        return error;
    }
    let cause = Error::Invalid(format!(
        "{} cannot be read: {}",
        key.unwrap_or("the body"),
        error.value(py)
    ));
    to_python(Error::Request { param: key.map(Into::into), cause: cause.into() })
}

/// A request's body. Only the values that the parser will look at are copied.
pub fn body(object: &Bound<PyAny>, scope: Scope) -> PyResult<Value> {
    let object = fields(object)?;
    if object.cast::<PyMapping>().is_err() {
        return Ok(Value::Other(object.get_type().name()?.to_string()));
    }
    let mut entries = Vec::new();
    // One key too many lets the parser refuse it.
    for key in object.try_iter()?.take(MAX_KEYS + 1) {
        let key = key?;
        let (name, given) = (Copier::new(0).copy(&key, 0)?, object.get_item(&key)?);
        let copy = || {
            Ok(match name.as_text().filter(|name| scope.reads(name)) {
                _ if given.is_none() => Value::Null,
                Some(name) if Scope::has_fields(name) => {
                    let given = fields(&given)?;
                    let is_mapping = given.cast::<PyMapping>().is_ok();
                    let attributes = given.getattr_opt("__dict__")?.filter(|_| !is_mapping);
                    Copier::new(MAX_IDS).copy(&attributes.unwrap_or(given), 0)?
                }
                Some(name) => Copier::new(Scope::longest_list(name)).copy(&given, 0)?,
                None => Value::Other(String::new()),
            })
        };
        let value = copy().map_err(|error| blame(name.as_text(), error, object.py()))?;
        entries.push((name, value));
    }
    Ok(Value::Object(entries))
}

/// With `is_frozen`, lists become tuples.
pub fn to_object<'py>(
    py: Python<'py>,
    value: &Value,
    is_frozen: bool,
) -> PyResult<Bound<'py, PyAny>> {
    let inner = |value| to_object(py, value, is_frozen);
    match value {
        Value::Null => Ok(py.None().into_bound(py)),
        Value::Bool(flag) => flag.into_bound_py_any(py),
        Value::Int(number) => match i64::try_from(*number) {
            Ok(small) => small.into_bound_py_any(py),
            Err(_) => number.into_bound_py_any(py),
        },
        Value::Float(number) => number.into_bound_py_any(py),
        Value::Text(text) => text.into_bound_py_any(py),
        Value::List(items) => {
            let items = items.iter().map(inner).collect::<PyResult<Vec<_>>>()?;
            if is_frozen {
                PyTuple::new(py, items)?.into_bound_py_any(py)
            } else {
                items.into_bound_py_any(py)
            }
        }
        Value::Object(entries) => {
            let dict = PyDict::new(py);
            entries.iter().try_for_each(|(key, value)| {
                dict.set_item(to_object(py, key, true)?, inner(value)?)
            })?;
            Ok(dict.into_any())
        }
        // These have no JSON, and the error says what they are.
        Value::Overlong(_) | Value::Other(_) => run(|| value.to_json())?.into_bound_py_any(py),
    }
}
