//! What the host may ask of one row, and the device's answer. The format is not promised.

use std::sync::Arc;

use crate::error::{Result, ensure};
use crate::kernels::{List, Row};

/// How far, relatively, a device's sum of weights may be from the true one. In `f32` the argument of
/// a weight that counts is off by 1e-5 at most, and a tree of additions adds 2e-6.
pub const MASS_TOLERANCE: f64 = 1e-4;
/// How many of a query's probes the device measures.
pub const PROBED: usize = 3;

pub trait Device: Send + Sync {
    /// An answer for each query, all in one transfer.
    fn summarize(&self, queries: &[Query]) -> Result<Vec<Summary>>;

    /// These whole rows, in one transfer.
    fn copy(&self, rows: &[usize]) -> Result<Vec<Box<dyn CopiedRow>>>;
}

pub trait CopiedRow: Send + Sync {
    fn row(&self) -> Result<Row<'_>>;
}

/// The device sends the `named` tokens, and the `top` likeliest of the others. What is left is the rest.
#[derive(Clone, Debug, Default)]
pub struct Query {
    pub row: usize,
    /// Logits from here on are ignored.
    pub len: usize,
    /// One bit for each token. Those that it forbids count as -inf.
    pub mask: Option<Arc<[u32]>>,
    /// Ascending.
    pub named: Vec<u32>,
    /// Less than `len`.
    pub top: usize,
    /// One over the temperature at which to weigh the rest, if its mass is wanted.
    pub scale: Option<f64>,
    pub probes: Vec<Probe>,
    /// Who asked again, after a summary that was not enough.
    pub(crate) noise_key: Option<u64>,
    /// The query lists every token whose exponential noise is at most this, since no other can win the draw.
    pub(crate) noise_bound: f64,
}

/// A named token that may win, in which case the host needs the mass of the rest that ranks before it.
/// The device measures that for the few that pass their bars by the most.
#[derive(Clone, Copy, Debug)]
pub struct Probe {
    /// Its place in `named`.
    pub place: usize,
    /// The logit by which it ranks, unless that is its own.
    pub logit: Option<f32>,
    /// About the least logit with which it wins.
    pub bar: f32,
}

#[derive(Clone, Debug, Default)]
pub struct Summary {
    /// The highest logit before the mask, which is NaN if any is.
    pub peak: f32,
    pub named: Vec<f32>,
    /// In any order, and at least as many as were asked for. Those at -inf mean nothing.
    pub top: Vec<(u32, f32)>,
    /// The highest logit of the rest. A mass is a sum of exp((logit - ceiling) * scale).
    pub ceiling: f32,
    pub mass: f32,
    /// For some of the probes, by their places in the query: the mass that ranks before each.
    pub probed: Vec<(usize, f32)>,
}

impl Query {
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
}

/// A query with its answer, in the form in which the host reads it.
pub(crate) struct Fetched {
    pub query: Query,
    /// Whether the row is free of NaN and +inf.
    pub is_sound: bool,
    /// Every token that was sent, by id.
    pub sent: List,
    pub ceiling: f32,
    pub mass: f64,
    /// A token, the logit by which it was ranked, and the mass of the rest before it.
    pub probed: Vec<(u32, f32, f64)>,
}

impl Fetched {
    pub(super) fn new(query: Query, summary: Summary) -> Result<Self> {
        let Summary { peak, named, mut top, ceiling, mass, probed } = summary;
        ensure!(Bug: named.len() == query.named.len(), "a summary lacks some logits");
        let probed = probed.into_iter().filter_map(|(probe, mass)| {
            let Probe { place, logit, .. } = *query.probes.get(probe)?;
            Some((query.named[place], logit.unwrap_or(named[place]), mass.into()))
        });
        let probed = probed.collect();
        top.retain(|entry| entry.1 > f32::NEG_INFINITY);
        top.sort_unstable_by_key(|entry| entry.0);
        let (mut sent, mut top) = (List::default(), top.into_iter().peekable());
        sent.reserve(top.len() + named.len());
        for (&token, logit) in query.named.iter().zip(named) {
            while let Some((earlier, logit)) = top.next_if(|entry| entry.0 < token) {
                sent.push(earlier, logit);
            }
            sent.push(token, logit);
        }
        top.for_each(|(token, logit)| sent.push(token, logit));
        sent.pad();
        Ok(Self { query, is_sound: peak < f32::INFINITY, sent, ceiling, mass: mass.into(), probed })
    }

    pub fn logit(&self, token: u32) -> Option<f32> {
        self.sent.indices.binary_search(&token).ok().map(|place| self.sent.values[place])
    }
}
