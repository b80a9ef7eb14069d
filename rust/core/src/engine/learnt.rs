//! What an engine has learnt, as a file: its costs, its drafter, its pool and its draft model's record.

use std::mem::swap;
use std::path::Path;

use crate::error::{Result, ensure};
use crate::shared::Shared;
use crate::speculation::budget::{CostModel, DraftModelStats};
use crate::speculation::drafter::Drafter;
use crate::speculation::pool::CandidatePool;
use crate::speculation::speculator::{DraftModelRecord, Speculator};
use crate::storage::{Kind, Reader, Writer};

const SAVED: Kind = Kind { name: "engine", tag: *b"tdrawENG", version: 1 };

/// A copy that no other thread has, so it can be written and read at leisure.
pub struct Learnt {
    costs: CostModel,
    drafter: Option<Drafter>,
    pool: Option<CandidatePool>,
    draft_model: Option<(DraftModelStats, CostModel)>,
}

fn describe_drafter(drafter: &Drafter) -> String {
    format!(
        "a drafter of vocab_size {} and max_bytes {}",
        drafter.vocab_size(),
        drafter.max_bytes()
    )
}

fn describe_pool(pool: &CandidatePool) -> String {
    let (vocab_size, window, length) = (pool.vocab_size(), pool.window(), pool.phrase_length());
    format!("a pool of vocab_size {vocab_size}, window {window} and phrase_length {length}")
}

/// All that must be the same in two engines, in words.
fn describe(drafter: Option<String>, pool: Option<String>, has_draft_model: bool) -> String {
    let parts = [drafter, pool, has_draft_model.then(|| "a draft model".into())];
    let parts: Vec<_> = parts.into_iter().flatten().collect();
    if parts.is_empty() { "no speculation".into() } else { parts.join(", and ") }
}

impl Learnt {
    /// It is good only for saving.
    pub fn snapshot(costs: &Shared<CostModel>, speculator: &Speculator) -> Self {
        let copy =
            |record: &DraftModelRecord| (record.stats.lock().clone(), record.costs.lock().clone());
        Self {
            costs: costs.lock().clone(),
            drafter: speculator.drafter.as_ref().map(|drafter| drafter.lock().snapshot()),
            pool: speculator.any_pool().map(|pool| pool.lock().clone()),
            draft_model: speculator.draft_model.as_ref().map(|model| copy(&model.record)),
        }
    }

    /// Changes places with what an engine has learnt, if that has the same parts, and else fails.
    pub fn exchange(&mut self, costs: &Shared<CostModel>, speculator: &Speculator) -> Result<()> {
        let saved = describe(
            self.drafter.as_ref().map(describe_drafter),
            self.pool.as_ref().map(describe_pool),
            self.draft_model.is_some(),
        );
        let own = describe(
            speculator.drafter.as_ref().map(|drafter| describe_drafter(&drafter.lock())),
            speculator.any_pool().map(|pool| describe_pool(&pool.lock())),
            speculator.draft_model.is_some(),
        );
        ensure!(saved == own, "the saved engine had {saved}, but this one has {own}");
        swap(&mut self.costs, &mut costs.lock());
        if let (Some(saved), Some(own)) = (&mut self.drafter, &speculator.drafter) {
            saved.take_over_from(&mut own.lock());
        }
        if let (Some(saved), Some(own)) = (&mut self.pool, speculator.any_pool()) {
            swap(saved, &mut own.lock());
        }
        if let (Some((stats, costs)), Some(own)) = (&mut self.draft_model, &speculator.draft_model)
        {
            swap(stats, &mut own.record.stats.lock());
            swap(costs, &mut own.record.costs.lock());
        }
        Ok(())
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut writer = Writer::new(SAVED);
        self.costs.write(&mut writer);
        writer.nested(&self.drafter.as_ref().map(Drafter::to_bytes).unwrap_or_default());
        writer.nested(&self.pool.as_ref().map(CandidatePool::to_bytes).unwrap_or_default());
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
                drafter: optional(reader.nested()?, Drafter::from_bytes)?,
                pool: optional(reader.nested()?, CandidatePool::from_bytes)?,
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
