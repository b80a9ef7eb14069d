//! What an engine drafts from, and what it learns. These are private to the package.

use pyo3::prelude::*;
use tokendraw_core::limits::MAX_DRAFT;
use tokendraw_core::shared::Shared;
use tokendraw_core::speculation::Parts;
use tokendraw_core::speculation::budget::{self, CostModel, DraftModelStats};
use tokendraw_core::speculation::salted::Salted;
use tokendraw_core::speculation::speculator::{self as core, DraftModelConfig};
use tokendraw_core::speculation::tuning::AUTO_PARTS;

use super::drafter::Drafter;
use super::pool::CandidatePool;
use crate::convert::{self, count};
use crate::errors::run;

/// The times of one backend: as the target, and as a draft model.
#[pyclass(frozen, module = "tokendraw._native")]
#[derive(Default)]
pub struct Learnt {
    pub costs: Shared<CostModel>,
    draft_costs: Shared<CostModel>,
    draft_stats: Salted<DraftModelStats>,
}

#[pymethods]
impl Learnt {
    #[new]
    fn new() -> Self {
        Self::default()
    }
}

#[pyclass(frozen, module = "tokendraw._native")]
pub struct CostTable(pub budget::CostTable);

#[pymethods]
impl CostTable {
    /// From seconds by draft nodes, as a mapping or a sequence. With none it is the default table.
    #[new]
    fn new(costs: Option<&Bound<PyAny>>) -> PyResult<Self> {
        let Some(costs) = costs else { return Ok(Self(budget::CostTable::default())) };
        let expected = r#"seconds by draft nodes, as a mapping or a sequence, or "measure""#;
        let seconds = |cost: &Bound<PyAny>| convert::real("each of costs", cost);
        let entries = match costs.getattr_opt("items")? {
            Some(items) => {
                convert::each("costs", expected, &items.call0()?, MAX_DRAFT + 1, |entry| {
                    Ok((
                        count("each key of costs", &entry.get_item(0)?)?,
                        seconds(&entry.get_item(1)?)?,
                    ))
                })?
            }
            None => {
                let costs = convert::each("costs", expected, costs, MAX_DRAFT + 1, seconds)?;
                costs.into_iter().enumerate().collect()
            }
        };
        run(|| budget::CostTable::new(1, entries)).map(Self)
    }

    /// A draft model's table in the units of this one, from the two that the backends declare.
    fn for_draft_model(&self, target: Option<&Self>, draft_model: Option<&Self>) -> Self {
        Self(self.0.for_draft_model(target.zip(draft_model).map(|(a, b)| (&a.0, &b.0))))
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
        draft_model: Option<(PyRef<Learnt>, PyRef<CostTable>)>,
        parts: Option<&Bound<PyAny>>,
    ) -> PyResult<Self> {
        let ouroboros = parts.map_or(Ok(AUTO_PARTS), read_parts)?;
        let draft_model = draft_model.map(|(learnt, table)| DraftModelConfig {
            stats: learnt.draft_stats.clone(),
            timings: learnt.draft_costs.clone(),
            table: table.0.clone(),
            ouroboros,
        });
        Ok(Self(core::Speculator {
            drafter: drafter.map(|drafter| drafter.0.clone()),
            remembers,
            pool: pool.map(|pool| pool.0.clone()),
            draft_model,
        }))
    }
}
