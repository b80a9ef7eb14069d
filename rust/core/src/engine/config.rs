//! What an engine is made from: its options, and what its backends can do and cost.

use super::backend::Capabilities;
use crate::error::{Result, ensure};
use crate::limits::{MAX_SEQUENCES, check_size};
use crate::speculation::budget::CostTable;
use crate::speculation::speculator::Speculator;
use crate::speculation::verify::Rule;
use crate::speculation::{Mode, Speculation, Timings};

/// Where the cost of a pass comes from.
#[derive(Clone, Default)]
pub enum CostSource {
    /// A cautious table, or the clock if a call brings its own.
    #[default]
    Unknown,
    /// The clock, which is safe if a pass's shape cannot change its logits.
    Measure,
    Table(CostTable),
}

impl CostSource {
    pub(super) fn is_timed(&self, has_own_clock: bool) -> bool {
        matches!((self, has_own_clock), (Self::Measure, _) | (Self::Unknown, true))
    }

    fn table(&self) -> Option<&CostTable> {
        if let Self::Table(table) = self { Some(table) } else { None }
    }
}

/// One backend, as an engine sees it before any pass.
#[derive(Clone)]
pub struct Profile {
    pub capabilities: Capabilities,
    pub costs: CostSource,
    /// What earlier engines for a single call have learnt about it.
    pub timings: Timings,
    /// Why it cannot roll back, if it says.
    pub why_plain: Option<String>,
}

/// The one call that an engine serves, as `generate`'s does.
#[derive(Clone, Copy, Default)]
pub struct SingleCall {
    pub has_own_clock: bool,
    pub rule: Rule,
}

pub struct Config {
    pub speculation: Speculation,
    /// In place of the target's own, unless they are unknown.
    pub costs: CostSource,
    pub max_sequences: usize,
    /// The most streams that may wait for their first pass, or to resume.
    pub max_waiting: usize,
    pub reuses_prefix: bool,
    /// An engine for a single call remembers no response. Any other learns for itself, from all its requests.
    pub single_call: Option<SingleCall>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            speculation: Mode::Auto.into(),
            costs: CostSource::Unknown,
            max_sequences: 16,
            max_waiting: 1 << 16,
            reuses_prefix: true,
            single_call: None,
        }
    }
}

/// What a config comes to on some backends.
pub(super) struct Resolved {
    /// The mode that was asked for.
    pub mode: Mode,
    pub speculator: Speculator,
    pub costs: CostSource,
    pub table: CostTable,
    pub timings: Timings,
    /// Why the speculation that was asked for is off, if it is.
    pub reason: Option<String>,
}

impl Config {
    pub(super) fn resolve(
        &self,
        target: &Profile,
        draft_model: Option<&Profile>,
    ) -> Result<Resolved> {
        check_size("max_sequences", self.max_sequences, MAX_SEQUENCES)?;
        ensure!(self.max_waiting > 0, "max_waiting must be 1 or more, got 0");
        let mut speculation = self.speculation.clone();
        let mode = speculation.mode;
        ensure!(
            draft_model.is_some() || !matches!(mode, Mode::Model | Mode::Ouroboros),
            "speculate={:?} needs a draft_model",
            mode.name()
        );
        ensure!(
            self.single_call.is_some() || speculation.warm_start || speculation.pool.is_some(),
            "an engine's requests share one pool, so warm_start must be True"
        );
        let (mut draft_model, mut reason) =
            (draft_model.filter(|_| !matches!(mode, Mode::Off | Mode::Pool)), None);
        if mode != Mode::Off && !target.capabilities.can_roll_back {
            (speculation, draft_model) = (Mode::Off.into(), None);
            let why = target.why_plain.as_ref().map_or(String::new(), |why| format!(": {why}"));
            reason = Some(format!("the model cannot roll back, so it decodes plainly{why}"));
        } else if draft_model.take_if(|draft| !draft.capabilities.can_roll_back).is_some()
            && mode != Mode::Auto
        {
            reason = Some("the draft model cannot roll back, so the model decodes plainly".into());
        }

        let costs = if let CostSource::Unknown = self.costs { &target.costs } else { &self.costs };
        let table = costs.table().cloned().unwrap_or_default();
        // Where a pass's shape changes the logits, no call may draft from what an earlier one left.
        let shares = self
            .single_call
            .is_some_and(|call| costs.is_timed(call.has_own_clock) && call.rule == Rule::Match);
        let timings =
            |profile: &Profile| if shares { profile.timings.clone() } else { Timings::default() };
        let draft_model = draft_model.map(|draft| {
            (timings(draft), table.for_draft_model(target.costs.table().zip(draft.costs.table())))
        });
        let (vocab_size, remembers) = (target.capabilities.vocab_size, self.single_call.is_none());
        let speculator = speculation.into_speculator(vocab_size, draft_model, remembers)?;
        Ok(Resolved {
            mode,
            speculator,
            costs: costs.clone(),
            table,
            timings: timings(target),
            reason,
        })
    }
}
