//! A query with its answers, in the form in which the host reads them, and the follow-ups that add to them.

use std::sync::Arc;

use super::query::{Findings, MASS_TOLERANCE, Probe, Query, Summary};
use crate::error::{Result, ensure};
use crate::kernels::estimate;
use crate::math::{Bounds, exp};

/// A sum of exp((logit - ceiling) * `scale`) over up to `terms` tokens, within a relative `tolerance`.
#[derive(Clone, Copy)]
pub(crate) struct RestMass {
    pub value: f64,
    pub scale: f64,
    terms: usize,
    tolerance: f64,
}

impl RestMass {
    fn new(value: f32, scale: f64, terms: usize) -> Self {
        Self { value: value.into(), scale, terms, tolerance: MASS_TOLERANCE }
    }

    /// Bounds on what the exact sum would make of `weight`, which is all or a part of it.
    pub fn bound(self, weight: f64) -> Bounds {
        estimate::bound_sum(weight, self.tolerance + estimate::TOLERANCE, self.terms)
    }

    /// The sum without these logits. Its error is as large as before.
    fn without(self, logits: &[f32], ceiling: f32) -> Self {
        let weight = |&logit: &f32| exp((f64::from(logit) - f64::from(ceiling)) * self.scale);
        let error = self.value * self.tolerance;
        let value = (self.value - logits.iter().map(weight).sum::<f64>()).max(error);
        Self { value, tolerance: if value > 0.0 { error / value } else { self.tolerance }, ..self }
    }
}

/// More about the rest of a summary.
#[derive(Clone)]
pub struct FollowUp {
    pub(crate) earlier: Arc<Fetched>,
    pub(crate) noise_key: u64,
    /// `challengers` are all of the rest whose exponential noise is at most this, since no other can win the draw.
    pub(crate) noise_bound: f64,
    /// The tokens whose logits to send, ascending. They leave the rest.
    pub challengers: Vec<u32>,
    /// One over the temperature at which the rest is weighed, if it is.
    pub scale: f64,
    /// Whether to weigh the rest even if no probe is measured.
    pub needs_mass: bool,
    pub probes: Vec<Probe>,
    /// About how many probes will pass their bars.
    pub expected_winners: f64,
}

impl FollowUp {
    /// The query whose row, length and mask apply.
    pub fn query(&self) -> &Query {
        &self.earlier.query
    }

    pub fn ceiling(&self) -> f32 {
        self.earlier.ceiling
    }

    /// The tokens that are not of the rest, apart from those at -inf.
    pub fn sent(&self) -> impl Iterator<Item = u32> {
        self.earlier.sent.iter().map(|entry| entry.0).chain(self.challengers.iter().copied())
    }
}

pub(crate) struct Fetched {
    pub query: Query,
    /// How many follow-ups have added to the summary.
    pub follow_ups: usize,
    /// No token of the rest has exponential noise up to this, under the query's `noise_key`.
    pub noise_bound: f64,
    /// Whether the row is free of NaN and +inf.
    pub is_sound: bool,
    /// Every token that was sent, by id.
    pub sent: Vec<(u32, f32)>,
    pub ceiling: f32,
    pub mass: Option<RestMass>,
    /// A token, the logit by which it was ranked, and the mass of the rest before it.
    pub probed: Vec<(u32, f32, f64)>,
}

impl Fetched {
    pub(super) fn new(query: Query, summary: Summary) -> Result<Self> {
        let Summary { peak, named, top: mut sent, ceiling, mass } = summary;
        ensure!(Bug: named.len() == query.named.len(), "a summary lacks some logits");
        sent.retain(|&(token, logit)| logit > f32::NEG_INFINITY && query.allows(token));
        sent.sort_unstable_by_key(|entry| entry.0);
        if !named.is_empty() {
            let masked = |(&token, logit)| {
                (token, if query.allows(token) { logit } else { f32::NEG_INFINITY })
            };
            sent = merged(&sent, query.named.iter().zip(named).map(masked));
        }
        Ok(Self {
            follow_ups: 0,
            noise_bound: 0.0,
            is_sound: peak < f32::INFINITY,
            sent,
            ceiling: if query.top == 0 { f32::NEG_INFINITY } else { ceiling },
            mass: query.scale.map(|scale| RestMass::new(mass, scale, query.len)),
            probed: Vec::new(),
            query,
        })
    }

    pub(super) fn after(follow_up: FollowUp, findings: Findings) -> Result<Self> {
        let FollowUp { earlier, noise_key, noise_bound, challengers, scale, probes, .. } =
            follow_up;
        ensure!(Bug: findings.logits.len() == challengers.len(), "a follow-up lacks some logits");
        // Earlier masses hold the challengers, which now leave the rest.
        let mass = match findings.mass {
            Some(mass) => Some(RestMass::new(mass, scale, earlier.query.len)),
            None => earlier.mass.map(|mass| mass.without(&findings.logits, earlier.ceiling)),
        };
        let is_same_sum = challengers.is_empty()
            && mass.map(|mass| mass.scale) == earlier.mass.map(|mass| mass.scale);
        let probed = if is_same_sum { earlier.probed.clone() } else { Vec::new() };
        let mut fetched = Self {
            query: Query { noise_key: Some(noise_key), ..earlier.query.clone() },
            follow_ups: earlier.follow_ups + 1,
            noise_bound: noise_bound.max(earlier.noise_bound),
            sent: merged(&earlier.sent, challengers.into_iter().zip(findings.logits)),
            mass,
            probed,
            ..*earlier
        };
        for (place, mass) in findings.probed {
            let probe = probes[place];
            let logit = probe.logit.or_else(|| fetched.logit(probe.token));
            fetched.probed.extend(logit.map(|logit| (probe.token, logit, mass.into())));
        }
        Ok(fetched)
    }

    pub fn logit(&self, token: u32) -> Option<f32> {
        let place = self.sent.binary_search_by_key(&token, |entry| entry.0).ok()?;
        Some(self.sent[place].1)
    }
}

/// Two lists by id as one, with each token once.
fn merged(
    first: &[(u32, f32)],
    second: impl ExactSizeIterator<Item = (u32, f32)>,
) -> Vec<(u32, f32)> {
    let mut all = Vec::with_capacity(first.len() + second.len());
    let mut first = first.iter().copied().peekable();
    for entry in second {
        all.extend(std::iter::from_fn(|| first.next_if(|other| other.0 < entry.0)));
        first.next_if(|other| other.0 == entry.0);
        all.push(entry);
    }
    all.extend(first);
    all
}
