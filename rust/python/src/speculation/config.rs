//! The arguments `speculate` and `costs`, in the core's form.

use pyo3::prelude::*;
use pyo3::types::PyString;
use tokendraw_core::engine::CostSource;
use tokendraw_core::limits::MAX_DRAFT;
use tokendraw_core::speculation::budget::CostTable;
use tokendraw_core::speculation::{self as core, Mode, Parts, Speculation};

use super::drafter::Drafter;
use super::pool::CandidatePool;
use crate::convert::{self, Optional, count};
use crate::errors::{run, wrong_type};

/// What single calls have learnt about one backend.
#[pyclass(frozen, module = "tokendraw._native")]
#[derive(Default)]
pub struct Timings(pub core::Timings);

#[pymethods]
impl Timings {
    #[new]
    fn new() -> Self {
        Self::default()
    }
}

/// From seconds by draft nodes, as a mapping or a sequence, or "measure".
pub fn cost_source(costs: Optional) -> PyResult<CostSource> {
    let Some(costs) = costs.filter(|costs| !costs.is_none()) else {
        return Ok(CostSource::Unknown);
    };
    if costs.cast::<PyString>().is_ok_and(|word| word == "measure") {
        return Ok(CostSource::Measure);
    }
    let expected = r#"seconds by draft nodes, as a mapping or a sequence, or "measure""#;
    let seconds = |cost: &Bound<PyAny>| convert::real("each of costs", cost);
    let entries = match costs.getattr_opt("items")? {
        Some(items) => convert::each("costs", expected, &items.call0()?, MAX_DRAFT + 1, |entry| {
            Ok((count("each key of costs", &entry.get_item(0)?)?, seconds(&entry.get_item(1)?)?))
        })?,
        None => {
            let costs = convert::each("costs", expected, costs, MAX_DRAFT + 1, seconds)?;
            costs.into_iter().enumerate().collect()
        }
    };
    run(|| CostTable::new(1, entries)).map(CostSource::Table)
}

#[pyfunction]
pub fn check_costs(costs: &Bound<PyAny>) -> PyResult<()> {
    cost_source(Some(costs)).map(drop)
}

/// From a mode's name, a pool, a drafter or a `tokendraw.Ouroboros`.
pub fn speculation(given: &Bound<PyAny>, has_draft_model: bool) -> PyResult<Speculation> {
    let pool =
        |value: &Bound<PyAny>| value.cast::<CandidatePool>().ok().map(|pool| pool.get().0.clone());
    if let Ok(name) = given.cast::<PyString>() {
        let name = name.to_str()?;
        return run(|| name.parse::<Mode>()).map(Into::into);
    } else if let Ok(drafter) = given.cast::<Drafter>() {
        return Ok(Speculation { drafter: Some(drafter.get().0.clone()), ..Mode::Auto.into() });
    } else if let pool @ Some(_) = pool(given) {
        let mode = if has_draft_model { Mode::Ouroboros } else { Mode::Pool };
        return Ok(Speculation { pool, ..mode.into() });
    } else if !given.is_instance(&given.py().import("tokendraw")?.getattr("Ouroboros")?)? {
        let expected = format!("one of {:?}, a pool or a drafter", Mode::NAMES);
        return Err(wrong_type("speculate", &expected, given));
    }
    let (is_on, number) =
        (|name| given.getattr(name)?.is_truthy(), |name| count(name, &given.getattr(name)?));
    let ouroboros = Parts {
        phrases: is_on("phrases")?,
        jacobi: is_on("jacobi")?,
        branches: number("branches")?,
        harvest: is_on("harvest")?,
        refine: is_on("refine")?,
        runners_up: number("runners_up")?,
    };
    let (pool, warm_start) = (pool(&given.getattr("pool")?), is_on("warm_start")?);
    Ok(Speculation { pool, ouroboros, warm_start, ..Mode::Ouroboros.into() })
}
