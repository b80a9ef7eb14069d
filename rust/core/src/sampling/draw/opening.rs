//! How a plan's stages begin, which tells whether a head is worth taking, and how wide.

use crate::sampling::stages::Active;
use crate::sampling::stages::rule::Effect;

/// The first stage that drops tokens, where only adjustments and fixed temperatures come before it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FirstCut {
    /// No stage does.
    None,
    Top(usize),
    /// min_p and top_p, with their `min_keep`.
    Near(usize),
    Mass(usize),
}

#[derive(Clone, Copy, Debug)]
pub struct FirstTruncation {
    pub cut: FirstCut,
    /// One over the temperature there.
    pub scale: f64,
    /// Whether the adjustments before it raise no logit.
    pub only_lowers: bool,
}

impl FirstTruncation {
    /// `None` if a stage that needs the whole row comes first.
    pub fn of(stages: &[Active]) -> Option<Self> {
        let mut opening = Self { cut: FirstCut::None, scale: 1.0, only_lowers: true };
        for stage in stages {
            match stage.effect() {
                Effect::Adjusts(adjustment) => opening.only_lowers &= adjustment.only_lowers(),
                Effect::Scales(scale) => opening.scale = scale,
                Effect::KeepsTop(k) => return Some(Self { cut: FirstCut::Top(k), ..opening }),
                Effect::KeepsNearBest { min_keep, .. } => {
                    return Some(Self { cut: FirstCut::Near(min_keep.max(1)), ..opening });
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
