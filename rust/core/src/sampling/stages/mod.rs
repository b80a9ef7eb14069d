//! One file for each stage, and the one loop that runs them.

pub mod bans;
pub mod dry;
mod epsilon;
mod eta;
mod min_p;
mod penalties;
pub mod rule;
mod smoothing;
mod tail_free;
mod temperature;
mod top_a;
mod top_h;
mod top_k;
mod top_n_sigma;
mod top_p;
mod typical;
mod xtc;

use std::sync::Arc;

use rule::{Adjustment, Context, Effect, Rule};
pub use temperature::scale_of;

use super::candidates::survivors::Survivors;
use super::order::Stage;
use super::settings::Settings;

/// A stage that is on.
#[derive(Clone, Debug)]
pub struct Active {
    pub stage: Stage,
    rule: Arc<dyn Rule>,
}

impl Active {
    pub fn new(stage: Stage, settings: &Settings) -> Option<Self> {
        let build = match stage {
            Stage::Penalties => penalties::build,
            Stage::Dry => dry::build,
            Stage::Temperature => temperature::build,
            Stage::TopNSigma => top_n_sigma::build,
            Stage::TopK => top_k::build,
            Stage::TopP => top_p::build,
            Stage::MinP => min_p::build,
            Stage::Typical => typical::build,
            Stage::Epsilon => epsilon::build,
            Stage::Eta => eta::build,
            Stage::Xtc => xtc::build,
            Stage::Smoothing => smoothing::build,
            Stage::TopH => top_h::build,
            Stage::TailFree => tail_free::build,
            Stage::TopA => top_a::build,
        };
        Some(Self { stage, rule: build(settings)?.into() })
    }

    pub fn effect(&self) -> Effect<'_> {
        self.rule.effect()
    }

    pub fn adjustment(&self) -> Option<&dyn Adjustment> {
        match self.effect() {
            Effect::Adjusts(adjustment) => Some(adjustment),
            _ => None,
        }
    }
}

/// Runs `stages` in order, and shows `watch` what each one leaves.
#[inline]
pub fn run_watched(
    stages: &[Active],
    context: Context,
    survivors: &mut Survivors,
    mut watch: impl FnMut(&'static str, &Survivors),
) {
    for active in stages {
        active.rule.apply(context, survivors);
        watch(active.stage.name(), survivors);
    }
}

#[inline]
pub fn run(stages: &[Active], context: Context, survivors: &mut Survivors) {
    run_watched(stages, context, survivors, |_, _| {});
}
