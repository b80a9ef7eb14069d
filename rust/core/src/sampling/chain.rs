use std::sync::Arc;

use super::{Settings, Stage};
use crate::Result;
use crate::math::ln;

/// A first cut that keeps only the `k` best tokens and those within `reach` of them, after
/// penalties that raise no logit.
#[derive(Clone, Copy, Debug)]
pub(super) struct FirstCut {
    pub k: usize,
    pub reach: f64,
}

impl FirstCut {
    fn find(settings: &Settings, stages: &[Stage]) -> Option<Self> {
        let losses = [
            settings.repeat_penalty - 1.0,
            settings.frequency_penalty,
            settings.presence_penalty,
            settings.dry_multiplier,
        ];
        let [Stage::Penalties, rest @ ..] = stages else { return None };
        let mut temperature = 1.0;
        for stage in rest.iter().filter(|_| losses.iter().all(|&loss| loss >= 0.0)) {
            match stage {
                Stage::Dry => {}
                Stage::Temperature if settings.dynatemp_range > 0.0 => break,
                Stage::Temperature if settings.temperature > 0.0 => {
                    temperature = settings.temperature.max(1e-70)
                }
                Stage::Temperature => return Some(Self { k: 1, reach: 0.0 }),
                Stage::TopK => return Some(Self { k: settings.top_k, reach: 0.0 }),
                // The extra covers the rounding of the threshold.
                Stage::MinP => {
                    return Some(Self {
                        k: settings.min_keep.max(1),
                        reach: -ln(settings.min_p) * temperature * 1.001,
                    });
                }
                _ => break,
            }
        }
        None
    }
}

/// Settings that were validated, with the plan for running them. Samplers share one.
#[derive(Debug)]
pub struct Chain {
    pub(super) settings: Settings,
    /// The stages that are on, in order.
    pub(super) stages: Vec<Stage>,
    /// The same, less those that cannot change a greedy result.
    pub(super) needed: Vec<Stage>,
    /// A stage whose cut need not be found, since testing the drawn token against it is enough.
    pub(super) deferred: Option<Stage>,
    pub(super) first_cut: Option<FirstCut>,
    /// The highest id that bias or bans name. A full row must reach it.
    pub(super) highest_named: Option<(u32, &'static str)>,
}

impl Chain {
    pub fn new(settings: Settings) -> Result<Arc<Self>> {
        settings.validate()?;
        let stages: Vec<_> =
            settings.order.iter().copied().filter(|stage| stage.is_on(&settings)).collect();
        let fixed_temperature = settings.dynatemp_range == 0.0;
        let greedy = fixed_temperature && settings.temperature <= 0.0;

        let mut needed = stages.clone();
        if greedy {
            let before = stages.iter().take_while(|stage| **stage != Stage::Temperature).count();
            let idle =
                stages[..before].iter().rev().take_while(|stage| stage.keeps_the_best()).count();
            needed.drain(before - idle..before);
        }

        let commutes = |nucleus: Stage, later: &Stage| match later {
            Stage::Temperature => fixed_temperature && !greedy,
            Stage::MinP => nucleus == Stage::TopP && settings.min_keep <= 1,
            _ => false,
        };
        let plain_draw = settings.mirostat == 0 && settings.adaptive_target.is_none();
        let deferred = needed
            .iter()
            .rposition(|stage| matches!(stage, Stage::TopP | Stage::Typical))
            .filter(|&at| {
                plain_draw && needed[at + 1..].iter().all(|later| commutes(needed[at], later))
            })
            .map(|at| needed[at]);

        let biased = settings.logit_bias.iter().map(|&(token, _)| (token, "logit_bias"));
        let banned =
            settings.banned_sequences.iter().flatten().map(|&token| (token, "banned_sequences"));
        let highest_named = biased.chain(banned).max();
        let first_cut = FirstCut::find(&settings, &needed);
        Ok(Arc::new(Self { settings, stages, needed, deferred, first_cut, highest_named }))
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Whether `stage` is on.
    pub fn runs(&self, stage: Stage) -> bool {
        self.stages.contains(&stage)
    }
}
