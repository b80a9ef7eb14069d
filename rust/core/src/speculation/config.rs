//! From what a user asks of speculation to the sources that a batch drafts from.

use std::str::FromStr;

use foldhash::HashMap;

use super::budget::{CostModel, CostTable, DraftModelStats};
use super::drafter::Drafter;
use super::parts::Parts;
use super::pool::CandidatePool;
use super::salted::Salted;
use super::speculator::{DraftModelConfig, Speculator};
use super::tuning::AUTO_PARTS;
use crate::error::{Error, Result, ensure};
use crate::shared::Shared;

/// Where drafts come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    /// Plain decoding, with no guesses.
    Off,
    /// A [`Drafter`], which looks up n-grams and reuses the model's earlier rows.
    #[default]
    Auto,
    /// Only a pool of recent phrases.
    Pool,
    /// Only a draft model. A batch runs none, and refuses this mode.
    Model,
    /// A draft model and a pool together. A batch refuses this mode too.
    Ouroboros,
}

impl Mode {
    /// The names that [`str::parse`] takes, in the order of the variants.
    pub const NAMES: [&str; 5] = ["off", "auto", "pool", "model", "ouroboros"];

    /// The mode's entry in [`NAMES`](Self::NAMES).
    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }
}

impl FromStr for Mode {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let mut modes =
            [Self::Off, Self::Auto, Self::Pool, Self::Model, Self::Ouroboros].into_iter();
        modes.find(|mode| mode.name() == name).ok_or_else(|| {
            let names = Self::NAMES;
            Error::Invalid(format!(
                "speculate must be one of {names:?}, a pool or a drafter, got {name:.60?}"
            ))
        })
    }
}

/// How a batch drafts. Make one from a [`Mode`], and add a drafter to remember responses:
///
/// ```
/// use tokendraw_core::ModelInfo;
/// use tokendraw_core::batch::Batch;
/// use tokendraw_core::speculation::{Drafter, Mode, Salted, Speculation};
///
/// let drafter = Salted::new(Drafter::new(32_000, Drafter::DEFAULT_BYTES)?);
/// let speculation = Speculation { drafter: Some(drafter.clone()), ..Mode::Auto.into() };
/// let batch = Batch::new(ModelInfo::new(32_000), speculation)?;
/// # Ok::<(), tokendraw_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Speculation {
    /// Where drafts come from.
    pub mode: Mode,
    /// The drafter for [`Mode::Auto`], which remembers finished responses and may serve several batches. With
    /// `None`, a batch makes its own, which remembers no responses.
    pub drafter: Option<Salted<Drafter>>,
    #[doc(hidden)]
    pub pool: Option<Salted<CandidatePool>>,
    #[doc(hidden)]
    pub ouroboros: Parts,
    /// Whether Ouroboros's pool is kept with the draft model, from one call to the next.
    #[doc(hidden)]
    pub warm_start: bool,
}

impl From<Mode> for Speculation {
    fn from(mode: Mode) -> Self {
        Self { mode, drafter: None, pool: None, ouroboros: Parts::default(), warm_start: true }
    }
}

/// What is learnt about one backend, as the target and as a draft model. A clone shares it.
#[doc(hidden)]
#[derive(Clone, Default)]
pub struct Timings {
    pub(crate) as_target: Shared<CostModel>,
    as_draft_model: Shared<CostModel>,
    acceptance: Salted<DraftModelStats>,
    /// Ouroboros's warm pools, by the target's vocabulary size.
    pools: Shared<HashMap<usize, Salted<CandidatePool>>>,
}

impl Speculation {
    /// `remembers` says whether a drafter that is made here keeps responses.
    pub(crate) fn into_speculator(
        self,
        vocab_size: usize,
        draft_model: Option<(Timings, CostTable)>,
        remembers: bool,
    ) -> Result<Speculator> {
        let Self { mode, drafter, pool, ouroboros, warm_start } = self;
        let sizes = [
            ("Drafter", drafter.as_ref().map(|drafter| drafter.unsalted.lock().vocab_size())),
            ("CandidatePool", pool.as_ref().map(|pool| pool.unsalted.lock().vocab_size())),
        ];
        for (name, size) in sizes {
            let size = size.unwrap_or(vocab_size);
            ensure!(
                size == vocab_size,
                "the {name} must have the model's vocab_size {vocab_size}, got {size}"
            );
        }
        let new_pool = || CandidatePool::with_default_sizes(vocab_size).map(Salted::new);
        let pool = match (mode, pool, &draft_model) {
            (Mode::Pool, Some(pool), _) | (Mode::Ouroboros, Some(pool), Some(_)) => Some(pool),
            (Mode::Ouroboros, None, Some((timings, _))) if warm_start => {
                Some(timings.pools.lock().entry(vocab_size).or_insert(new_pool()?).clone())
            }
            (Mode::Pool, ..) | (Mode::Auto | Mode::Ouroboros, _, Some(_)) => Some(new_pool()?),
            _ => None,
        };
        let remembers = remembers || drafter.is_some();
        let new_drafter = || Drafter::new(vocab_size, Drafter::DEFAULT_BYTES).map(Salted::new);
        Ok(Speculator {
            drafter: (mode == Mode::Auto)
                .then(|| drafter.map_or_else(new_drafter, Ok))
                .transpose()?,
            remembers,
            pool,
            host_trust: Salted::default(),
            draft_model: draft_model.map(|(timings, table)| DraftModelConfig {
                stats: timings.acceptance,
                timings: timings.as_draft_model,
                table,
                ouroboros: if mode == Mode::Ouroboros { ouroboros } else { AUTO_PARTS },
            }),
        })
    }
}
