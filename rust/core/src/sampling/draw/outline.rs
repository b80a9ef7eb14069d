//! What a plan's stages look like from outside, as far as that tells which head is worth taking.

use crate::sampling::stages::Active;
use crate::sampling::stages::rule::Effect;

/// The first stage that drops tokens, where only adjustments and fixed temperatures come before it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FirstCut {
    /// No stage does.
    None,
    /// top_k or min_p, which keep this many at least and mostly few more.
    Near(usize),
    /// top_p, with its `min_keep`.
    Mass(usize),
}

#[derive(Clone, Copy, Debug)]
pub struct Opening {
    pub cut: FirstCut,
    /// One over the temperature there.
    pub scale: f64,
    /// Whether the adjustments before it raise no logit.
    pub only_lowers: bool,
}

impl Opening {
    /// `None` if a stage that needs the whole row comes first.
    pub fn of(stages: &[Active]) -> Option<Self> {
        let mut opening = Self { cut: FirstCut::None, scale: 1.0, only_lowers: true };
        for stage in stages {
            match stage.effect() {
                Effect::Adjusts(adjustment) => opening.only_lowers &= adjustment.only_lowers(),
                Effect::Scales(scale) => opening.scale = scale,
                Effect::KeepsTop(k) | Effect::KeepsNearBest { min_keep: k, .. } => {
                    return Some(Self { cut: FirstCut::Near(k.max(1)), ..opening });
                }
                Effect::KeepsMass(cut) if cut.is_by_likelihood() => {
                    return Some(Self { cut: FirstCut::Mass(cut.min_keep), ..opening });
                }
                _ => return None,
            }
        }
        Some(opening)
    }
}

/// A head that nearly always holds the `k` best tokens, after penalties and with their ties.
pub fn head_for(k: usize) -> usize {
    k.saturating_mul(3).saturating_add(32)
}

/// The last stages, where they only scale and drop the least likely, and min_p is one of them. The
/// tokens above min_p are then a head that needs no search.
#[derive(Clone, Copy, Debug)]
pub struct NearBest {
    /// How many stages come before them.
    pub start: usize,
    pub log_ratio: f64,
    /// One over the temperature at min_p, if one of these stages sets it.
    pub scale: Option<f64>,
    /// The same after the last of them.
    pub last_scale: Option<f64>,
    pub has_other_cuts: bool,
    /// With more tokens above min_p than this, the head is of no use.
    pub most: usize,
}

impl NearBest {
    pub fn of(stages: &[Active]) -> Option<Self> {
        let is_plain = |stage: &Active| match stage.effect() {
            Effect::KeepsMass(cut) => cut.is_by_likelihood(),
            effect => {
                matches!(
                    effect,
                    Effect::Scales(_) | Effect::KeepsTop(_) | Effect::KeepsNearBest { .. }
                )
            }
        };
        let start = stages.iter().rposition(|stage| !is_plain(stage)).map_or(0, |last| last + 1);
        let (mut scale, mut most, mut found) = (None, 256, None);
        for stage in &stages[start..] {
            match stage.effect() {
                Effect::Scales(new) => scale = Some(new),
                Effect::KeepsTop(k) => most = k.min(most),
                Effect::KeepsNearBest { log_ratio, min_keep: 0 | 1 } => {
                    found = Some((log_ratio, scale))
                }
                _ => {}
            }
        }
        let has_other_cuts =
            stages[start..].iter().filter(|stage| stage.effect().keeps_the_best()).count() > 1;
        found.map(|(log_ratio, at_min_p)| Self {
            start,
            log_ratio,
            scale: at_min_p,
            last_scale: scale,
            has_other_cuts,
            most,
        })
    }
}
