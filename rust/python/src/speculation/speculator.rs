//! What an engine drafts from, and what it learns. These are private to the package.

use pyo3::prelude::*;
use tokendraw_core::shared::Shared;
use tokendraw_core::speculation::Parts;
use tokendraw_core::speculation::budget::CostModel;
use tokendraw_core::speculation::speculator::{
    self as core, DraftModelRecord, DraftModelSpeculator, Ouroboros,
};
use tokendraw_core::speculation::tuning::AUTO_PARTS;

use super::drafter::Drafter;
use super::pool::CandidatePool;
use crate::convert::count;

/// The times of one backend: as the target, and as a draft model.
#[pyclass(frozen, module = "tokendraw._native")]
#[derive(Default)]
pub struct Learnt {
    pub costs: Shared<CostModel>,
    as_draft_model: DraftModelRecord,
}

#[pymethods]
impl Learnt {
    #[new]
    fn new() -> Self {
        Self::default()
    }
}

fn read_parts(parts: &Bound<PyAny>) -> PyResult<Parts> {
    let (is_on, number) =
        (|name| parts.getattr(name)?.is_truthy(), |name| count(name, &parts.getattr(name)?));
    Ok(Parts {
        phrases: is_on("phrases")?,
        jacobi: is_on("jacobi")?,
        branches: number("branches")?,
        harvest: is_on("harvest")?,
        refine: is_on("refine")?,
        runners_up: number("runners_up")?,
    })
}

#[pyclass(frozen, module = "tokendraw._native")]
pub struct Speculator(pub core::Speculator);

#[pymethods]
impl Speculator {
    /// With a draft model the pool is Ouroboros's, whose `parts` are by default those of "auto".
    #[new]
    #[pyo3(signature = (*, drafter=None, remembers=false, pool=None, draft_model=None, parts=None))]
    fn new(
        drafter: Option<&Drafter>,
        remembers: bool,
        pool: Option<&CandidatePool>,
        draft_model: Option<&Learnt>,
        parts: Option<&Bound<PyAny>>,
    ) -> PyResult<Self> {
        let (mut pool, parts) =
            (pool.map(|pool| pool.0.clone()), parts.map_or(Ok(AUTO_PARTS), read_parts)?);
        let draft_model = draft_model.map(|learnt| DraftModelSpeculator {
            record: learnt.as_draft_model.clone(),
            ouroboros: pool.take().map(|pool| Ouroboros { pool, parts }),
        });
        Ok(Self(core::Speculator {
            drafter: drafter.map(|drafter| drafter.0.clone()),
            remembers,
            pool,
            draft_model,
        }))
    }
}
