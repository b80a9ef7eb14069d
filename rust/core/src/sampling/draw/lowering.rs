//! The first stages of a plan, where they raise no logit. A logit before them is then a bound.

use crate::sampling::stages::Active;
use crate::sampling::stages::rule::{Adjustment, Context};

/// How many of the first stages only lower logits.
pub fn leading(stages: &[Active]) -> usize {
    stages
        .iter()
        .take_while(|stage| stage.adjustment().is_some_and(Adjustment::only_lowers))
        .count()
}

/// Those stages, for one row.
#[derive(Clone, Copy)]
pub struct Lowering<'a> {
    pub stages: &'a [Active],
    pub context: Context<'a>,
}

impl Lowering<'_> {
    fn adjustments(&self) -> impl Iterator<Item = &dyn Adjustment> {
        self.stages.iter().filter_map(Active::adjustment)
    }

    pub fn most_tokens(&self) -> usize {
        self.adjustments().map(|stage| stage.most_tokens(self.context)).sum()
    }

    pub fn lowered(&self, token: u32, logit: f32) -> f32 {
        self.adjustments().fold(logit, |logit, stage| stage.adjusted(self.context, token, logit))
    }
}
