//! A plan at work on a device's summaries of a row. The token is always that of the whole row.

use std::sync::Arc;

use super::candidates::input::{Input, pack_mask};
use super::draw::head::TopTokens;
use super::draw::opening::{FirstCut, FirstTruncation, head_for};
use super::draw::summary::{self, Lack};
use super::pipeline::{Choice, Pipeline, Wanted};
use super::reports::logprobs::{LogSoftmax, LogprobMode, LogprobRequest, Logprobs};
use super::reports::raw;
use super::stages::rule::Context;
use super::stages::{Active, bans};
use super::workspace::Workspace;
use crate::device::{DeviceRow, Fetched, Query};
use crate::error::Result;
use crate::kernels::{SimdLevel, set_bits};
use crate::math::ln;

/// The head for a draw that may fall in the tail. A wider one leaves fewer challengers to hash and
/// fetch, and costs more to send and to read.
const OPEN_HEAD: usize = 192;
/// Under top_p, a winner in the tail also costs passes over its row.
const TOP_P_HEAD: usize = 256;
/// min_p seldom keeps so many.
const MIN_P_HEAD: usize = 128;
/// Where a mask allows no more than one token in so many, they are all fetched by name.
const LISTED_SHARE: usize = 128;

/// `None` if the row is on the host, or if the choice takes all of it.
#[inline]
pub fn choose(pipeline: Pipeline, input: Input, wanted: Wanted) -> Result<Option<Choice>> {
    let row = input.row.remote().filter(|_| input.ids.is_none());
    row.map_or(Ok(None), |row| choose_remotely(pipeline, row, input, wanted))
}

#[inline(never)]
fn choose_remotely(
    pipeline: Pipeline,
    row: DeviceRow,
    input: Input,
    wanted: Wanted,
) -> Result<Option<Choice>> {
    let Some(opening) = pipeline.plan.opening else { return Ok(None) };
    let (width, mut allowed) = (input.row.len(), Vec::new());
    pipeline.check_width(width, false)?;
    let len = pack_mask(width, input.mask, pipeline.plan.settings.vocab_size, &mut allowed)?;
    let count: usize = allowed.iter().map(|word| word.count_ones() as usize).sum();
    let listed = (input.mask.is_some() && count <= len / LISTED_SHARE).then(|| ids_in(&allowed));
    let (mask, is_mask_sparse) = (input.mask.map(|_| allowed.into()), 2 * count < len);
    let masked = Query { len, mask, is_mask_sparse, ..Query::default() };
    Summarized { pipeline, row, masked, listed, wanted }.choose(opening)
}

fn ids_in(mask: &[u32]) -> Vec<u32> {
    let of_word =
        |(first, &word): (u32, &u32)| set_bits(word.into()).map(move |bit| first + bit as u32);
    (0..).step_by(32).zip(mask).flat_map(of_word).collect()
}

struct Summarized<'a> {
    pipeline: Pipeline<'a>,
    row: DeviceRow<'a>,
    /// The row's length and its mask, which all queries but that for raw logprobs share.
    masked: Query,
    /// All that the mask allows, if that is few.
    listed: Option<Vec<u32>>,
    wanted: Wanted,
}

impl Summarized<'_> {
    fn choose(&self, opening: FirstTruncation) -> Result<Option<Choice>> {
        let (pipeline, wanted) = (self.pipeline, self.wanted);
        let needs_all = pipeline.adaptive.is_some() || wanted.distribution;
        if needs_all && opening.cut == FirstCut::None {
            return Ok(None);
        }
        let may_weigh = match opening.cut {
            FirstCut::None => wanted.report(LogprobMode::Final).is_some(),
            FirstCut::Top(_) | FirstCut::Near(_) => false,
            FirstCut::Mass(_) => true,
        };
        // A token alone seldom takes the rest's mass, since the head is a bound on the total.
        let needs_mass = may_weigh && pipeline.needs_survivors(wanted);
        // A logit of the rest that can only fall is still below the ceiling, but its weight is unknown.
        let raises = pipeline.plan.settings.logit_bias.iter().any(|entry| entry.1 > 0.0);
        let names_adjusted = may_weigh || raises || !opening.only_lowers;
        let is_plain = self.masked.mask.is_none() && pipeline.plan.adjusting.is_empty();
        let top = match opening.cut {
            // Only ties and a few bans narrow such a head.
            FirstCut::Top(k) if is_plain => k.saturating_add(k / 2).saturating_add(8),
            FirstCut::Top(k) => head_for(k),
            FirstCut::Near(k) => head_for(k).max(MIN_P_HEAD),
            FirstCut::Mass(k) => head_for(k).max(TOP_P_HEAD),
            FirstCut::None => OPEN_HEAD,
        };
        let draw = self.query(top, names_adjusted, needs_mass.then_some(opening.scale));
        let report = wanted.logprobs.and_then(|request| self.report_query(request));
        let joined = report.as_ref().and_then(|report| draw.joined(report));
        let queries = || joined.iter().chain([&draw]).chain(&report);
        if !queries().all(summary::is_worth_asking)
            || (may_weigh && !summary::can_weigh_at(opening.scale))
        {
            return Ok(None);
        }
        queries().for_each(|query| self.row.announce(query));

        let top_p_scale = matches!(opening.cut, FirstCut::Mass(_)).then_some(opening.scale);
        // Requests that share a row and a seed may still weigh it at different temperatures.
        let noise_key = pipeline.noise().key() ^ opening.scale.to_bits();
        let drawn = summary::prove(self.row, &draw, noise_key, |fetched, level| {
            let choice =
                self.with_head(fetched, level, names_adjusted, &pipeline.plan.needed, |head| {
                    self.pick(head, fetched, top_p_scale)
                })?;
            let logit = fetched.logit(choice.token).ok_or(Lack::Width)?;
            Ok((choice, logit))
        })?;
        let Some((mut choice, logit)) = drawn else { return Ok(None) };
        if let Some((query, request)) = report.zip(wanted.logprobs) {
            let Some(logprobs) = self.report(&query, request, choice.token, logit)? else {
                return Ok(None);
            };
            choice.logprobs = Some(logprobs);
        }
        Ok(Some(choice))
    }

    fn query(&self, top: usize, names_adjusted: bool, scale: Option<f64>) -> Query {
        let (mut named, top, scale) = match &self.listed {
            Some(allowed) => (allowed.clone(), 0, None),
            None if names_adjusted => (self.pipeline.adjusted_ids(), top, scale),
            None => (Vec::new(), top, scale),
        };
        if let Some(given) = self.wanted.given
            && let Err(place) = named.binary_search(&given)
        {
            named.insert(place, given);
        }
        named.retain(|&token| (token as usize) < self.masked.len);
        Query { named, top, scale, ..self.masked.clone() }
    }

    /// Final logprobs need none of their own.
    fn report_query(&self, request: LogprobRequest) -> Option<Query> {
        let raw = raw::query(self.masked.len, request.top, &[], true);
        match request.mode {
            LogprobMode::Raw => Some(raw),
            LogprobMode::Adjusted => Some(self.query(raw.top, true, raw.scale)),
            LogprobMode::Final => None,
        }
    }

    /// Runs `work` on the summary's head, after the bans and `stages`.
    fn with_head<T>(
        &self,
        fetched: &Fetched,
        level: SimdLevel,
        is_unadjusted: bool,
        stages: &[Active],
        work: impl FnOnce(&mut TopTokens) -> Result<T, Lack>,
    ) -> Result<T, Lack> {
        let Pipeline { plan, history, seed, .. } = self.pipeline;
        Workspace::with(|Workspace { head, repeats, .. }| {
            history.find_repeats(&plan.settings, repeats);
            let mut head = summary::head_of(fetched, level, is_unadjusted, head)?;
            bans::apply(plan, history, &mut head.survivors).map_err(|_| Lack::Width)?;
            head.run(stages, Context { history, repeats, seed }).ok_or(Lack::Width)?;
            work(&mut head)
        })
    }

    fn pick(
        &self,
        head: &mut TopTokens,
        fetched: &Arc<Fetched>,
        top_p_scale: Option<f64>,
    ) -> Result<Choice, Lack> {
        let (pipeline, wanted) = (self.pipeline, self.wanted);
        let needs_all = pipeline.adaptive.is_some() || wanted.distribution;
        if needs_all || (head.is_closed() && pipeline.needs_survivors(wanted)) {
            return pipeline.pick_in(head, self.masked.len, wanted).ok_or(Lack::Width);
        }
        let report = wanted.report(LogprobMode::Final).map(|request| log_softmax(head, request));
        let (report, token) = match (report.transpose()?, wanted.given) {
            (report, Some(token)) => (report, token),
            (report, None) => {
                (report, summary::winner(head, fetched, pipeline.noise(), top_p_scale)?.token)
            }
        };
        let logprobs = report.map(|report| report.report(token, head.survivors.logit(token)));
        Ok(Choice { logprobs, ..token.into() })
    }

    /// Raw or adjusted logprobs of `token`, whose own `logit` the draw has fetched.
    fn report(
        &self,
        query: &Query,
        request: LogprobRequest,
        token: u32,
        logit: f32,
    ) -> Result<Option<Logprobs>> {
        if request.mode == LogprobMode::Raw {
            let report = raw::from_summary(self.row, query, request.top, |head, log_mass| {
                let softmax = match request.logsumexp {
                    Some(_) => LogSoftmax::raw(head, request.top, request.logsumexp)?,
                    None => LogSoftmax::new(head, request.top, log_mass),
                };
                Ok(softmax.report(token, logit))
            });
            return report?.transpose();
        }
        summary::prove(self.row, query, raw::REPORTER, |fetched, level| {
            self.with_head(fetched, level, true, &self.pipeline.plan.adjusting, |head| {
                // Every token that is adjusted was sent.
                let logit = fetched.logit(token).map_or(logit, |_| head.survivors.logit(token));
                Ok(log_softmax(head, request)?.report(token, logit))
            })
        })
    }
}

fn log_softmax(head: &mut TopTokens, request: LogprobRequest) -> Result<LogSoftmax, Lack> {
    let mass = head.reported_mass().filter(|_| head.has_sure(request.top)).ok_or(Lack::Width)?;
    Ok(LogSoftmax::new(&mut head.survivors, request.top, ln(mass)))
}
