//! `tokendraw.Settings` in the core's form.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use tokendraw_core::Value;
use tokendraw_core::limits::MAX_IDS;
use tokendraw_core::sampling::{self as core, Settings};

use crate::errors::{run, wrong_type};
use crate::value::{Copier, to_object};

/// The validated form of a `tokendraw.Settings`.
#[pyclass(frozen, module = "tokendraw._native")]
pub struct Plan(pub Arc<core::Plan>);

impl Plan {
    pub fn of(settings: &Bound<PyAny>) -> PyResult<Arc<core::Plan>> {
        let plan = settings.getattr("_plan").ok().and_then(|plan| plan.cast_into::<Self>().ok());
        plan.map(|plan| plan.get().0.clone())
            .ok_or_else(|| wrong_type("settings", "a tokendraw.Settings", settings))
    }
}

/// The fields that are not at their defaults.
pub fn changes<'py>(py: Python<'py>, settings: &Settings) -> PyResult<Bound<'py, PyDict>> {
    let fields = PyDict::new(py);
    for (name, value) in settings.changes() {
        fields.set_item(name, to_object(py, &value, true)?)?;
    }
    Ok(fields)
}

/// Returns the plan, and a plain, frozen copy of each of `fields`. No limit on size applies to `stored`.
#[pyfunction]
pub fn read_settings<'py>(
    fields: &Bound<'py, PyDict>,
    stored: &Bound<'py, PyDict>,
) -> PyResult<(Plan, Bound<'py, PyDict>)> {
    let (py, mut settings) = (fields.py(), Settings::default());
    for (name, given) in stored {
        let (name, value) = (name.extract()?, Copier::new(usize::MAX).copy(&given, 0)?);
        run(|| settings.restore(name, name, &value))?;
    }
    let frozen = PyDict::new(py);
    for (key, given) in fields.copy()? {
        let (name, value) = (key.extract()?, Copier::new(MAX_IDS).copy(&given, 0)?);
        run(|| settings.set(name, name, &value))?;
        match value {
            _ if name == "logit_bias" => frozen.set_item(&key, &settings.logit_bias)?,
            // It was saturated.
            Value::Int(i128::MIN | i128::MAX) => frozen.set_item(&key, given)?,
            _ => frozen.set_item(&key, to_object(py, &value, true)?)?,
        }
    }
    Ok((Plan(run(|| core::Plan::new(settings))?), frozen))
}

type FieldRow<'py> = (&'static str, &'static str, &'static str, String, Bound<'py, PyAny>);

/// Each setting's name, family, meaning, kind and default.
#[pyfunction]
pub fn setting_fields(py: Python<'_>) -> PyResult<Vec<FieldRow<'_>>> {
    let rows =
        Settings::FIELDS.iter().zip(Settings::default().values()).map(|(field, (_, default))| {
            let kind = format!("{:?}", field.kind);
            Ok((field.name, field.family, field.help.trim(), kind, to_object(py, &default, true)?))
        });
    rows.collect()
}
