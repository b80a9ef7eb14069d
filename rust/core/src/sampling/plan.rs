//! From validated settings to the stages that run, and the work that can be skipped.

use std::sync::Arc;

use super::draw::adaptive::AdaptiveDraw;
use super::draw::deferred::DeferredCut;
use super::draw::lowering::LoweredDraw;
use super::draw::near_best::NearBest;
use super::draw::opening::FirstTruncation;
use super::order::Stage;
use super::settings::Settings;
use super::stages::Active;
use super::stages::rule::Effect;
use crate::error::{Result, ensure};

/// Validated settings, with the stages that they turn on. Any number of samplers can share one plan.
#[derive(Debug)]
pub struct Plan {
    pub(super) settings: Settings,
    /// The first is sorted. The second adds the EOS tokens that only `min_tokens` heeds.
    pub(super) end_tokens: Vec<u32>,
    pub(super) banned_early: Vec<u32>,
    /// The stages that are on, in order.
    pub(super) stages: Vec<Active>,
    /// The same, less those that cannot change the result.
    pub(super) needed: Vec<Active>,
    /// Those that change logits by the text.
    pub(super) adjusting: Vec<Active>,
    /// Whether those come first, and nothing after them changes a logit.
    pub(super) adjusts_first: bool,
    pub(super) adaptive: Option<AdaptiveDraw>,
    pub(super) opening: Option<FirstTruncation>,
    pub(super) near_best: Option<NearBest>,
    pub(super) lowered_draw: Option<LoweredDraw>,
    pub(super) deferred: Option<DeferredCut>,
    /// The highest id that bias or bans name. A full row must reach it.
    pub(super) highest_named: Option<(u32, &'static str)>,
}

impl Plan {
    /// Checks the settings. An [`Error::Invalid`](crate::Error::Invalid) names the field at fault.
    pub fn new(settings: Settings) -> Result<Arc<Self>> {
        Self::with_ignored_eos(settings, &[])
    }

    /// `ignored` are EOS tokens that do not end the text, and yet are banned until `min_tokens`.
    pub(crate) fn with_ignored_eos(settings: Settings, ignored: &[u32]) -> Result<Arc<Self>> {
        settings.validate()?;
        let mut end_tokens = settings.end_tokens();
        end_tokens.sort_unstable();
        end_tokens.dedup();
        for stage in Stage::DEFAULT_ORDER {
            ensure!(
                settings.order.contains(&stage) || Active::new(stage, &settings).is_none(),
                "order must name every stage that is on, but {:?} is missing",
                stage.name()
            );
        }
        let stages: Vec<_> = settings
            .full_order()
            .into_iter()
            .filter_map(|stage| Active::new(stage, &settings))
            .collect();
        let needed = without_idle_cuts(&stages);
        let adaptive = AdaptiveDraw::new(&settings);
        let is_adjusting = |stage: &&Active| stage.adjustment().is_some();
        let adjusting: Vec<_> = stages.iter().filter(is_adjusting).cloned().collect();
        let changes_logits =
            |stage: &Active| matches!(stage.effect(), Effect::Adjusts(_) | Effect::Reshapes);
        let near_best = NearBest::plan(&needed);
        let biased = settings.logit_bias.iter().map(|&(token, _)| (token, "logit_bias"));
        let banned =
            settings.banned_sequences.iter().flatten().map(|&token| (token, "banned_sequences"));
        Ok(Arc::new(Self {
            adjusts_first: adaptive.is_none()
                && !needed[adjusting.len()..].iter().any(changes_logits),
            opening: FirstTruncation::of(&needed),
            lowered_draw: LoweredDraw::plan(&needed),
            deferred: DeferredCut::plan(&needed)
                .filter(|cut| near_best.is_none_or(|near| cut.place >= near.start)),
            highest_named: biased.chain(banned).max(),
            banned_early: [&end_tokens, ignored].concat(),
            end_tokens,
            settings,
            stages,
            needed,
            adaptive,
            adjusting,
            near_best,
        }))
    }

    /// Whether a stage leaves one token, so that no noise can matter.
    pub(super) fn is_greedy(&self) -> bool {
        self.needed.iter().any(|stage| match stage.effect() {
            Effect::KeepsTop(k) => k == 1,
            Effect::KeepsMass(cut) => cut.share == 0.0 && cut.min_keep <= 1,
            Effect::KeepsNearBest { log_ratio, min_keep } => log_ratio >= 0.0 && min_keep <= 1,
            _ => false,
        })
    }

    /// The settings that the plan was made from.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }
}

/// Beside a stage that keeps only the best token, a cut that keeps it too does nothing.
fn without_idle_cuts(stages: &[Active]) -> Vec<Active> {
    let is_greedy = |stage: &Active| matches!(stage.effect(), Effect::KeepsTop(1));
    let Some(greedy) = stages.iter().position(is_greedy) else { return stages.into() };
    let matters = |stage: &Active| !stage.effect().keeps_the_best();
    let before = stages[..greedy].iter().rposition(matters).map_or(0, |last| last + 1);
    let after = stages[greedy + 1..].iter().filter(|stage| matters(stage));
    stages[..before].iter().chain([&stages[greedy]]).chain(after).cloned().collect()
}
