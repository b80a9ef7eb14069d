//! A device's summary as the head of a row, and what to ask for when it is not enough.

use super::head::{Rest, RestMass, TopTokens};
use super::race::Bar;
use crate::device::{DeviceRow, Fetched, MASS_TOLERANCE, Probe, Query};
use crate::error::Result;
use crate::kernels::SimdLevel;
use crate::sampling::candidates::buffers::Buffers;
use crate::sampling::candidates::survivors::{Candidate, Survivors};
use crate::sampling::noise::Noise;

/// A summary with more than this share of a row's tokens saves too little.
const LARGEST_SHARE: usize = 4;

/// What a summary lacks.
pub enum Lack {
    /// More of the likeliest tokens.
    Width,
    /// The tokens whose noise is large enough to win.
    Challengers(Box<Query>),
}

/// What `attempt` makes of a summary of `row`, or `None` if it takes the whole row.
///
/// After `first`, the device is asked for a wider head once at most, and for challengers once at most.
/// `noise_key` tells those answers from any that others get of the same row. For a draw it stands for
/// the noise.
pub fn prove<T>(
    row: DeviceRow,
    first: &Query,
    noise_key: u64,
    mut attempt: impl FnMut(&Fetched, SimdLevel) -> Result<T, Lack>,
) -> Result<Option<T>> {
    let level = SimdLevel::current()?;
    if !is_worth_asking(first) {
        return Ok(None);
    }
    loop {
        let fetched = row.summary(first, noise_key)?;
        let Query { top, noise_key: asked_again, .. } = fetched.query;
        // The whole row's error names the token that is NaN.
        let again = match fetched.is_sound.then(|| attempt(&fetched, level)) {
            Some(Ok(value)) => return Ok(Some(value)),
            Some(Err(Lack::Width)) if asked_again.is_none() => {
                Query { top: (8 * top).min(first.len / LARGEST_SHARE / 2), ..first.clone() }
            }
            Some(Err(Lack::Challengers(query))) if top > 0 => *query,
            _ => return Ok(None),
        };
        if !is_worth_asking(&again) || (1..=top).contains(&again.top) {
            return Ok(None);
        }
        row.ask_again(again, noise_key)?;
    }
}

/// Outside these scales, `f32` on the device might overflow where our own sums do not.
pub fn is_worth_asking(query: &Query) -> bool {
    query.top.saturating_add(query.named.len()) <= query.len / LARGEST_SHARE
        && query.scale.is_none_or(|scale| (1e-6..=1e6).contains(&scale))
}

/// `is_unadjusted` says that the query named every token that the sampler changes.
pub fn head_of<'a>(
    fetched: &Fetched,
    level: SimdLevel,
    is_unadjusted: bool,
    buffers: &'a mut Buffers,
) -> Result<TopTokens<'a>, Lack> {
    let survivors = Survivors::of_list(level, fetched.sent.iter(), 1.0, buffers);
    let (value, terms) = (fetched.mass, fetched.query.len);
    let mass = fetched.query.scale.map(|scale| RestMass {
        value,
        scale,
        terms,
        tolerance: MASS_TOLERANCE,
    });
    if survivors.best == f32::NEG_INFINITY {
        return Err(Lack::Width);
    }
    Ok(TopTokens::new(survivors, Rest { ceiling: fetched.ceiling, is_unadjusted, mass }))
}

/// The winner of the whole row, from a head that has been through all the stages.
///
/// The noise is known before the logits, so only a few tokens of the rest can beat the head's leader
/// with a logit up to the ceiling. This is the lazy Gumbel draw of Mussmann, Levy and Ermon (2017).
pub fn winner(head: &mut TopTokens, fetched: &Fetched, noise: Noise) -> Result<Candidate, Lack> {
    let leader = head.leader(noise).ok_or(Lack::Width)?;
    if head.is_closed() {
        return Ok(leader);
    }
    let (bar, len) = (Bar::new(leader, noise, head.survivors.scale), fetched.query.len);
    let (noise_bound, most) = (bar.most_noise(fetched.ceiling), len / LARGEST_SHARE / 4);
    let mut unseen = Vec::new();
    if noise_bound > fetched.query.noise_bound {
        let challengers = noise.luckier_than(noise_bound, len);
        unseen.extend(challengers.filter(|&token| fetched.logit(token).is_none()).take(most + 1));
    }
    if unseen.len() > most {
        return Err(Lack::Width);
    }
    let probed = |winner: Candidate| {
        let is_its =
            |probed: &&(u32, f32, f64)| (probed.0, probed.1) == (winner.token, winner.logit);
        fetched.probed.iter().find(is_its).map(|probed| probed.2)
    };
    if let Some(winner) = unseen.is_empty().then(|| head.winner(noise, probed)).flatten() {
        return Ok(winner);
    }
    Err(Lack::Challengers(Query { noise_bound, ..ask_for(unseen, head, fetched, bar) }.into()))
}

/// A query for all that was sent before, and the `unseen` challengers.
fn ask_for(unseen: Vec<u32>, head: &TopTokens, fetched: &Fetched, bar: Bar) -> Query {
    let mut named = [&fetched.sent.indices[..], &unseen].concat();
    named.sort();
    let mut probes = Vec::new();
    if head.has_nucleus() {
        let mut probe = |token: u32, logit: Option<f32>| {
            let (place, bar) =
                (named.partition_point(|&other| other < token), bar.least_logit(token));
            if logit.is_none_or(|logit| logit >= bar) {
                probes.push(Probe { place, logit, bar });
            }
        };
        unseen.iter().for_each(|&token| probe(token, None));
        let sent = head.survivors.list().into_iter().flat_map(|list| list.iter());
        sent.filter(|entry| entry.1 <= fetched.ceiling)
            .for_each(|(token, logit)| probe(token, Some(logit)));
    }
    let Query { len, scale, .. } = fetched.query;
    Query { len, mask: fetched.query.mask.clone(), named, scale, probes, ..Query::default() }
}
