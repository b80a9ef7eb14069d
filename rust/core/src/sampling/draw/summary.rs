//! A device's summary as the head of a row, and what to ask for when it is not enough.

use std::sync::Arc;

use super::head::{Rest, TopTokens};
use super::race::Bar;
use crate::device::{DeviceRow, Fetched, FollowUp, Probe, Query};
use crate::error::Result;
use crate::kernels::{BLOCK, SimdLevel};
use crate::sampling::candidates::buffers::Buffers;
use crate::sampling::candidates::survivors::{Candidate, Survivors};
use crate::sampling::noise::Noise;

/// A summary with more than this share of a row's tokens saves too little.
const LARGEST_SHARE: usize = 4;
/// One fetches the challengers. A second is for a winner among them that the first did not measure.
const MOST_FOLLOW_UPS: usize = 2;
/// The most probes of one row that are worth a pass over it each.
const MOST_MEASURED: usize = 3;
/// The rest of a language model's row seldom weighs more than so many heads of tokens at the ceiling.
const HEADS_IN_A_TAIL: f64 = 2.0;

/// What a summary lacks.
pub enum Lack {
    /// More of the likeliest tokens.
    Width,
    /// The tokens whose noise is large enough to win, or masses that tell whether top_p keeps the winner.
    Details(Box<FollowUp>),
}

/// What `attempt` makes of a summary of `row`, or `None` if it takes the whole row.
///
/// After `first`, the device is asked for a wider head once at most, and then for details.
/// Those answers serve whoever has the same row and `noise_key`. For a draw, that stands for the noise and
/// the temperature.
pub fn prove<T>(
    row: DeviceRow,
    first: &Query,
    noise_key: u64,
    mut attempt: impl FnMut(&Arc<Fetched>, SimdLevel) -> Result<T, Lack>,
) -> Result<Option<T>> {
    let level = SimdLevel::current()?;
    if !is_worth_asking(first) {
        return Ok(None);
    }
    loop {
        let fetched = row.summary(first, noise_key)?;
        let Query { top, noise_key: asked_again, .. } = fetched.query;
        // The whole row's error names the token that is NaN.
        match fetched.is_sound.then(|| attempt(&fetched, level)) {
            Some(Ok(value)) => return Ok(Some(value)),
            Some(Err(Lack::Width)) if asked_again.is_none() && top > 0 => {
                let wider = (8 * top).min(first.len / LARGEST_SHARE / 2);
                let again = Query { top: wider, is_mask_sparse: true, ..first.clone() };
                if wider <= top || !is_worth_asking(&again) {
                    return Ok(None);
                }
                row.ask_again(again, noise_key)?;
            }
            Some(Err(Lack::Details(follow_up))) if fetched.follow_ups < MOST_FOLLOW_UPS => {
                row.follow_up(FollowUp { noise_key, ..*follow_up })?;
            }
            _ => return Ok(None),
        }
    }
}

pub fn is_worth_asking(query: &Query) -> bool {
    query.len >= BLOCK
        && query.top.saturating_add(query.named.len()) <= query.len / LARGEST_SHARE
        && query.scale.is_none_or(can_weigh_at)
}

/// Outside these scales, `f32` on the device might overflow where our own sums do not.
pub fn can_weigh_at(scale: f64) -> bool {
    (1e-6..=1e6).contains(&scale)
}

/// `is_unadjusted` says that the query named every token that the sampler changes.
pub fn head_of<'a>(
    fetched: &Fetched,
    level: SimdLevel,
    is_unadjusted: bool,
    buffers: &'a mut Buffers,
) -> Result<TopTokens<'a>, Lack> {
    let survivors = Survivors::of_list(level, fetched.sent.iter().copied(), 1.0, buffers);
    if survivors.best == f32::NEG_INFINITY {
        return Err(Lack::Width);
    }
    Ok(TopTokens::new(
        survivors,
        Rest { ceiling: fetched.ceiling, is_unadjusted, mass: fetched.mass },
    ))
}

/// The winner of the whole row, from a head that has been through all the stages.
///
/// The noise is known before the logits, so only a few tokens of the rest can beat the head's leader
/// with a logit up to the ceiling. This is the lazy Gumbel draw of Mussmann, Levy and Ermon (2017).
///
/// Where top_p is the first cut, `scale` is one over its temperature. The rest is weighed only if its verdict
/// takes that.
pub fn winner(
    head: &mut TopTokens,
    fetched: &Arc<Fetched>,
    noise: Noise,
    scale: Option<f64>,
) -> Result<Candidate, Lack> {
    let (level, final_scale) = (head.survivors.view().level, head.survivors.scale);
    let probed = |winner: Candidate| {
        let is_its =
            |probed: &&(u32, f32, f64)| (probed.0, probed.1) == (winner.token, winner.logit);
        fetched.probed.iter().find(is_its).map(|probed| probed.2)
    };
    let is_unbeaten = |&winner: &Candidate| {
        Bar::new(winner, noise, final_scale).most_noise(fetched.ceiling) <= fetched.noise_bound
    };
    if fetched.noise_bound > 0.0
        && let Some(winner) = head.winner(noise, probed).filter(is_unbeaten)
    {
        return Ok(winner);
    }
    let can_weigh = scale.is_some() && scale != fetched.mass.map(|mass| mass.scale);
    let settled = head.leader(noise);
    let leader = settled.or_else(|| can_weigh.then(|| head.surely_kept_leader(noise))?);
    let leader = leader.ok_or(Lack::Width)?;
    if settled.is_some() && head.is_closed() {
        return Ok(leader);
    }
    let bar = Bar::new(leader, noise, final_scale);
    let noise_bound = if head.is_closed() { 0.0 } else { bar.most_noise(fetched.ceiling) };
    let challengers = challengers(level, fetched, noise, noise_bound).ok_or(Lack::Width)?;
    if settled.is_some()
        && challengers.is_empty()
        && let Some(winner) = head.winner(noise, probed)
    {
        return Ok(winner);
    }
    let (probes, expected_winners) = match scale.is_some() && !head.is_closed() {
        true => probes(head, fetched, &challengers, bar, noise_bound),
        false => (Vec::new(), 0.0),
    };
    // With no probe that is new, another follow-up would tell nothing more.
    if settled.is_some() && challengers.is_empty() && probes.is_empty() {
        return Err(Lack::Width);
    }
    Err(Lack::Details(Box::new(FollowUp {
        earlier: fetched.clone(),
        noise_key: 0,
        noise_bound,
        challengers,
        scale: scale.unwrap_or(1.0),
        needs_mass: settled.is_none(),
        probes,
        expected_winners,
    })))
}

/// The tokens of the rest whose noise may be `noise_bound` or less, unless there are too many.
fn challengers(
    level: SimdLevel,
    fetched: &Fetched,
    noise: Noise,
    noise_bound: f64,
) -> Option<Vec<u32>> {
    if noise_bound <= fetched.noise_bound {
        return Some(Vec::new());
    }
    let (query, most) = (&fetched.query, fetched.query.len / LARGEST_SHARE / 4);
    let is_of_the_rest = |&token: &u32| query.allows(token) && fetched.logit(token).is_none();
    let lucky = noise.luckier_than(level, noise_bound, query.len).filter(is_of_the_rest);
    Some(lucky.take(most + 1).collect()).filter(|found: &Vec<_>| found.len() <= most)
}

/// The tokens up to the ceiling that may pass the `bar` and have not been measured, and about how many will.
fn probes(
    head: &TopTokens,
    fetched: &Fetched,
    challengers: &[u32],
    bar: Bar,
    noise_bound: f64,
) -> (Vec<Probe>, f64) {
    let probe = |token, logit| Probe { token, logit, bar: bar.least_logit(token) };
    let is_measured =
        |token| challengers.is_empty() && fetched.probed.iter().any(|probed| probed.0 == token);
    let margin = |probe: &Probe| probe.logit.map_or(0.0, |logit| logit - probe.bar);
    let sent = head.survivors.list().into_iter().flat_map(|list| list.iter());
    let mut probes: Vec<_> = sent
        .filter(|&(token, logit)| logit <= fetched.ceiling && !is_measured(token))
        .map(|(token, logit)| probe(token, Some(logit)))
        .filter(|probe| margin(probe) >= 0.0)
        .collect();
    probes.sort_by(|first, second| margin(second).total_cmp(&margin(first)));
    probes.truncate(MOST_MEASURED);
    // A token wins by its share of the mass, and the bound is about the share of one at the ceiling.
    let unseen = (HEADS_IN_A_TAIL * fetched.query.top as f64 * noise_bound).min(1.0);
    let expected = probes.len() as f64 + if challengers.is_empty() { 0.0 } else { unseen };
    probes.extend(challengers.iter().map(|&token| probe(token, None)));
    (probes, expected)
}
