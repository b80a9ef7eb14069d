//! Where the cost of a pass comes from: the clock, or a table.

use super::costs::{CostModel, fastest};
use super::curve::width_index;
use super::table::CostTable;
use crate::shared::Shared;
use crate::speculation::tuning::{CAUTION, WIDTHS};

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
    pub fn measured(self) -> Option<&'a Shared<CostModel>> {
        match self {
            Self::Measured(costs) => Some(costs),
            Self::Table { .. } => None,
        }
    }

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

    /// How far chances should be doubted, from 0 to 1.
    pub fn caution(self) -> f64 {
        self.measured().map_or(CAUTION, |costs| costs.lock().caution())
    }

    /// How many of the first nodes give the most tokens a second, and that rate. `probs` holds each node's
    /// chance of being accepted.
    pub fn choose(self, batch_size: usize, probs: &[f64], may_probe: bool) -> (usize, f64) {
        if let Self::Measured(costs) = self {
            return costs.lock().choose(batch_size, probs, may_probe);
        }
        let rates = WIDTHS[..=width_index(probs.len())].iter().filter_map(|&width| {
            let width = width.min(probs.len());
            let tokens = batch_size as f64 + probs[..width].iter().sum::<f64>();
            Some((width, tokens / self.seconds(batch_size, width)?))
        });
        fastest(rates, |option| option.1).unwrap_or_default()
    }
}
