//! What an engine has learnt, as a file: its costs, its drafter, its pool and its draft model's record.

use std::path::Path;

use crate::error::{Result, ensure};
use crate::shared::Shared;
use crate::speculation::budget::{CostModel, DraftModelStats};
use crate::speculation::drafter::Drafter;
use crate::speculation::pool::CandidatePool;
use crate::speculation::salted::{Salted, Saved, Snapshot};
use crate::speculation::speculator::{DraftModelConfig, Speculator};
use crate::storage::{Kind, Reader, Writer};

const SAVED: Kind = Kind { name: "engine", tag: *b"tdrawENG", version: 1 };

/// What an engine learns into. A clone is the same state.
#[derive(Clone)]
pub struct Learning {
    pub(super) costs: Shared<CostModel>,
    pub(super) speculator: Speculator,
}

/// A copy that no other thread has, so it can be written and read at leisure.
pub struct EngineSnapshot {
    costs: CostModel,
    drafter: Option<Snapshot<Drafter>>,
    pool: Option<Snapshot<CandidatePool>>,
    draft_model: Option<(DraftModelStats, CostModel)>,
}

/// All that must be the same in two engines, in words.
fn describe(drafter: Option<String>, pool: Option<String>, has_draft_model: bool) -> String {
    let parts = [drafter, pool, has_draft_model.then(|| "a draft model".into())];
    let parts: Vec<_> = parts.into_iter().flatten().collect();
    if parts.is_empty() { "no speculation".into() } else { parts.join(", and ") }
}

fn describe_store<T: Saved>(stores: &Option<Salted<T>>) -> Option<String> {
    stores.as_ref().map(|stores| stores.unsalted.lock().describe())
}

impl EngineSnapshot {
    /// It is good only for saving. Of a draft model's statistics, it has the unsalted ones.
    pub fn of(Learning { costs, speculator }: &Learning) -> Self {
        let copy = |config: &DraftModelConfig| {
            (config.stats.unsalted.lock().clone(), config.timings.lock().clone())
        };
        // A step takes the drafter's lock first, so this one must be free again before that is taken.
        let costs = costs.lock().clone();
        Self {
            costs,
            drafter: speculator.drafter.as_ref().map(Salted::snapshot),
            pool: speculator.pool.as_ref().map(Salted::snapshot),
            draft_model: speculator.draft_model.as_ref().map(copy),
        }
    }

    /// Replaces what an engine has learnt, if that has the same parts, and else fails.
    pub fn replace(self, Learning { costs, speculator }: &Learning) -> Result<()> {
        let saved = describe(
            self.drafter.as_ref().map(Snapshot::describe),
            self.pool.as_ref().map(Snapshot::describe),
            self.draft_model.is_some(),
        );
        let own = describe(
            describe_store(&speculator.drafter),
            describe_store(&speculator.pool),
            speculator.draft_model.is_some(),
        );
        ensure!(saved == own, "the saved engine had {saved}, but this one has {own}");
        *costs.lock() = self.costs;
        if let (Some(saved), Some(own)) = (self.drafter, &speculator.drafter) {
            Salted::from(saved).take_over_from(own);
        }
        if let (Some(saved), Some(own)) = (self.pool, &speculator.pool) {
            Salted::from(saved).take_over_from(own);
        }
        if let (Some((stats, costs)), Some(own)) = (self.draft_model, &speculator.draft_model) {
            (*own.stats.unsalted.lock(), *own.timings.lock()) = (stats, costs);
        }
        Ok(())
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut writer = Writer::new(SAVED);
        self.costs.write(&mut writer);
        writer.nested(&self.drafter.as_ref().map(Snapshot::to_bytes).unwrap_or_default());
        writer.nested(&self.pool.as_ref().map(Snapshot::to_bytes).unwrap_or_default());
        writer.u32(self.draft_model.is_some().into());
        if let Some((stats, costs)) = &self.draft_model {
            stats.write(&mut writer);
            costs.write(&mut writer);
        }
        writer.finish()
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        fn optional<T>(bytes: &[u8], parse: fn(&[u8]) -> Result<T>) -> Result<Option<T>> {
            (!bytes.is_empty()).then(|| parse(bytes)).transpose()
        }
        Reader::parse(SAVED, bytes, |reader| {
            Ok(Self {
                costs: CostModel::read(reader)?,
                drafter: optional(reader.nested()?, Snapshot::from_bytes)?,
                pool: optional(reader.nested()?, Snapshot::from_bytes)?,
                draft_model: match reader.u32()? {
                    0 => None,
                    _ => Some((DraftModelStats::read(reader)?, CostModel::read(reader)?)),
                },
            })
        })
    }

    /// Replaces the file whole, or leaves it as it was.
    pub fn save(&self, path: &Path) -> Result<()> {
        crate::write_atomically(path, &self.to_bytes())
    }

    pub fn load(path: &Path) -> Result<Self> {
        SAVED.load(path, Self::from_bytes)
    }
}
