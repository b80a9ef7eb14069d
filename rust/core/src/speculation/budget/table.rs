//! A fixed table of what a pass costs. Drafts that are sized from it do not depend on the clock.

use crate::error::{Result, ensure};
use crate::limits::MAX_DRAFT;
use crate::speculation::tuning::{UNKNOWN_COSTS, UNKNOWN_DRAFT_MODEL};

/// Seconds by rows, ascending. Between two entries the cost is a straight line.
#[derive(Clone, Debug)]
pub struct CostTable(Vec<(f64, f64)>);

/// The table for a backend that declares none.
impl Default for CostTable {
    fn default() -> Self {
        Self::new(1, UNKNOWN_COSTS.into()).expect("the table is well formed")
    }
}

impl CostTable {
    /// Each entry is a number of draft nodes, and the seconds of a pass of `sequences` sequences with as many.
    pub fn new(batch_size: usize, mut entries: Vec<(usize, f64)>) -> Result<Self> {
        entries.sort_by_key(|entry| entry.0);
        entries.dedup_by_key(|entry| entry.0);
        ensure!(
            entries.len() > 1 && entries[0].0 == 0,
            "costs must have an entry for 0 nodes, and at least one more"
        );
        for &(nodes, seconds) in &entries {
            ensure!(nodes <= MAX_DRAFT, "costs may go up to {MAX_DRAFT} nodes, got {nodes}");
            ensure!(
                (1e-100..=1e100).contains(&seconds),
                "each of costs must be finite and above 0, got {seconds}"
            );
        }
        Ok(Self(
            entries.into_iter().map(|(nodes, cost)| ((batch_size + nodes) as f64, cost)).collect(),
        ))
    }

    /// Past the last entry, a row costs what it did on average, or at the end if that is more.
    pub fn seconds(&self, rows: f64) -> f64 {
        let slope = |low: (f64, f64), high: (f64, f64)| (high.1 - low.1) / (high.0 - low.0);
        let next = self.0.partition_point(|entry| entry.0 <= rows);
        let Some(below) = next.checked_sub(1).map(|place| self.0[place]) else {
            return self.0[0].1;
        };
        let slope = match self.0.get(next) {
            Some(&above) => slope(below, above),
            None => slope(self.0[0], below).max(slope(self.0[next - 2], below)).max(0.0),
        };
        below.1 + slope * (rows - below.0)
    }

    /// A draft model's table in the units of this one, which is the target's. `declared` holds the tables
    /// that the target and the draft model come with, if both do.
    pub fn for_draft_model(&self, declared: Option<(&Self, &Self)>) -> Self {
        let (shape, factor) = match declared {
            Some((target, draft)) => (draft, self.0[0].1 / target.0[0].1),
            None => (self, UNKNOWN_DRAFT_MODEL),
        };
        Self(shape.0.iter().map(|&(rows, seconds)| (rows, seconds * factor)).collect())
    }
}
