use std::sync::Arc;

use crate::Result;
use crate::sampling::draw::early::Tail;
use crate::sampling::draw::shortlist::FirstCut;
use crate::sampling::{Settings, Stage};

/// Settings that were validated, with the plan for running them. Samplers share one.
#[derive(Debug)]
pub struct Chain {
    pub(crate) settings: Settings,
    /// The stages that are on, in order.
    pub(crate) stages: Vec<Stage>,
    /// The same, less those that cannot change a greedy result.
    pub(crate) needed: Vec<Stage>,
    /// A stage whose cut need not be found, since testing the drawn token against it is enough.
    pub(crate) deferred: Option<Stage>,
    pub(crate) first_cut: Option<FirstCut>,
    pub(crate) tail: Option<Tail>,
    /// The highest id that bias or bans name. A full row must reach it.
    pub(crate) highest_named: Option<(u32, &'static str)>,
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
        let tail = plain_draw.then(|| Tail::find(&settings, &needed)).flatten();
        Ok(Arc::new(Self { settings, stages, needed, deferred, first_cut, tail, highest_named }))
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Whether `stage` is on.
    pub fn runs(&self, stage: Stage) -> bool {
        self.stages.contains(&stage)
    }
}
