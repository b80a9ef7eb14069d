//! Where the cost of a pass comes from: the clock, or a table.

use super::costs::CostModel;
use super::table::CostTable;
use crate::shared::Shared;
use crate::speculation::tuning::WIDTHS;

#[derive(Clone, Copy)]
pub enum Costs<'a> {
    Measured(&'a Shared<CostModel>),
    /// For sequences that make up `share` of the pass. They pay that share of a pass in which the others
    /// draft as much as they do, so their choice does not depend on what the others really draft.
    Table {
        table: &'a CostTable,
        share: f64,
    },
}

impl<'a> From<&'a CostTable> for Costs<'a> {
    fn from(table: &'a CostTable) -> Self {
        Self::Table { table, share: 1.0 }
    }
}

impl<'a> Costs<'a> {
    /// Measured costs learn from all that drafts by them, so they serve only a pass of one salt.
    pub(crate) fn for_share(self, share: f64) -> Self {
        match self {
            Self::Table { table, .. } => Self::Table { table, share },
            measured => measured,
        }
    }

    /// The expected time of a step with `width` draft nodes in all, if that is known.
    pub fn seconds(self, batch_size: usize, width: usize) -> Option<f64> {
        match self {
            Self::Measured(costs) => costs.lock().seconds(batch_size, width),
            Self::Table { table, share } => {
                Some(share * table.seconds((batch_size + width) as f64 / share))
            }
        }
    }

    /// The same, unless that would be a mere hope.
    pub fn sober_seconds(self, batch_size: usize, width: usize) -> Option<f64> {
        match self {
            Self::Measured(costs) => costs.lock().sober_seconds(batch_size, width),
            table => table.seconds(batch_size, width),
        }
    }

    /// The time that feeding this many tokens takes, if that is known.
    pub fn prefill_seconds(self, tokens: usize) -> Option<f64> {
        match self {
            Self::Measured(costs) => costs.lock().prefill_seconds(tokens),
            Self::Table { table, .. } => Some(table.seconds(tokens as f64) - table.seconds(0.0)),
        }
    }

    /// The share of a plain step's time that its rows take. The rest is the same for any pass.
    pub fn rows_share(self, batch_size: usize) -> Option<f64> {
        Some(
            (self.seconds(batch_size, batch_size)? / self.seconds(batch_size, 0)? - 1.0)
                .clamp(0.0, 1.0),
        )
    }

    /// The widest width whose step takes at most `tolerance` longer, as a share, than `width`'s.
    pub fn widest_free(self, batch_size: usize, width: usize, tolerance: f64) -> usize {
        let Some(seconds) = self.seconds(batch_size, width) else { return width };
        let is_free =
            |&other: &usize| self.seconds(batch_size, other) <= Some(seconds * (1.0 + tolerance));
        WIDTHS
            .into_iter()
            .filter(|&other| other > width)
            .take_while(is_free)
            .last()
            .unwrap_or(width)
    }

    /// What is known now of steps of that many sequences, as a table.
    pub fn table(self, batch_size: usize) -> Option<CostTable> {
        let entry = |&width: &usize| Some((width, self.seconds(batch_size, width)?));
        CostTable::new(batch_size, WIDTHS.iter().map(entry).collect::<Option<_>>()?).ok()
    }
}
