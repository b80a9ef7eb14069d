//! What the host may ask of one row, and the device's answers. The format is not promised.
//!
//! A query's rows are all read once, for their likeliest tokens. A follow-up reads single logits, and weighs
//! a row only where top_p's verdict is in doubt.

use std::sync::Arc;

/// How far, relatively, a device's sum of weights may be from the true one. In `f32` the argument of
/// a weight that counts is off by 1e-5 at most, and a tree of additions adds 2e-6.
pub const MASS_TOLERANCE: f64 = 1e-4;

/// The device sends the `named` tokens, and about the `top` likeliest. What is left is the rest.
#[derive(Clone, Debug, Default)]
pub struct Query {
    pub row: usize,
    /// Logits from here on are ignored.
    pub len: usize,
    /// One bit for each token. Those that it forbids count as -inf.
    pub mask: Option<Arc<[u32]>>,
    /// Whether the row's likeliest tokens may hold too few that the mask allows.
    pub is_mask_sparse: bool,
    /// Ascending.
    pub named: Vec<u32>,
    /// At most a quarter of `len`. With 0, `named` holds all that the mask allows, so there is no rest.
    pub top: usize,
    /// One over the temperature at which to weigh the rest, if its mass is wanted.
    pub scale: Option<f64>,
    /// Who asked again, after a summary that was not enough.
    pub(crate) noise_key: Option<u64>,
}

#[derive(Clone, Debug, Default)]
pub struct Summary {
    /// The highest logit before the mask, which is NaN if any is.
    pub peak: f32,
    /// The host applies the mask to these and to `top`.
    pub named: Vec<f32>,
    /// In any order. They may repeat named tokens, and those at -inf mean nothing.
    pub top: Vec<(u32, f32)>,
    /// No logit of the rest is higher. A mass is a sum of exp((logit - ceiling) * scale).
    pub ceiling: f32,
    pub mass: f32,
}

/// A token that may win, in which case the host needs the mass of the rest, and of the part that ranks before it.
/// Of all the probes in a transfer, the device measures a few that pass their bars by the most.
#[derive(Clone, Copy, Debug)]
pub struct Probe {
    pub token: u32,
    /// The logit by which it ranks, unless that is its own.
    pub logit: Option<f32>,
    /// About the least logit with which it wins.
    pub bar: f32,
}

#[derive(Clone, Debug, Default)]
pub struct Findings {
    /// The logit of each challenger.
    pub logits: Vec<f32>,
    /// It is set if it was needed, or if a probe was measured.
    pub mass: Option<f32>,
    /// For some of the probes, by their places in the follow-up: the mass that ranks before each.
    pub probed: Vec<(usize, f32)>,
}

impl Query {
    pub(crate) fn allows(&self, token: u32) -> bool {
        self.mask.as_ref().is_none_or(|words| words[token as usize / 32] >> (token % 32) & 1 == 1)
    }

    /// Whether its answer tells all that `other`'s would, but for the likeliest tokens.
    pub(super) fn fits(&self, other: &Self) -> bool {
        let mut named = self.named.iter();
        (self.len, &self.mask) == (other.len, &other.mask)
            && (other.scale.is_none() || self.scale == other.scale)
            && other.named.iter().all(|token| named.any(|own| own == token))
    }

    pub(super) fn covers(&self, other: &Self) -> bool {
        self.noise_key == other.noise_key && self.top >= other.top && self.fits(other)
    }

    /// One query that covers both, if there is one.
    pub(crate) fn joined(&self, other: &Self) -> Option<Self> {
        let (top, scale) = (self.top.max(other.top), self.scale.or(other.scale));
        Some(Self { top, scale, ..self.clone() }).filter(|joined| joined.covers(other))
    }
}
