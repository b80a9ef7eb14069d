//! The model's own softmax of a row, with no sampler.

use super::logprobs::{LogSoftmax, Logprobs};
use crate::device::{AnyRow, DeviceRow, Query};
use crate::error::{Error, Result, ensure};
use crate::limits::check_ids;
use crate::math::ln;
use crate::sampling::candidates::input::HostInput;
use crate::sampling::candidates::survivors::Survivors;
use crate::sampling::draw::summary::{self, Lack};
use crate::sampling::stages::scale_of;
use crate::sampling::workspace::Workspace;

/// Who asks again for a report. They all want the same, a wider head.
pub const REPORTER: u64 = 0;

/// A query for the `top` likeliest of `len` tokens, with room for ties.
pub fn query(len: usize, top: usize, named: &[u32], wants_mass: bool) -> Query {
    let mut named = named.to_vec();
    named.sort_unstable();
    named.dedup();
    let (top, scale) = (top.saturating_mul(2).saturating_add(4), wants_mass.then_some(1.0));
    Query { len, named, top, scale, ..Query::default() }
}

/// Runs `work` on a summary that holds the `top` likeliest tokens, and on the log of the row's mass
/// beside the best token's, which is 0 if `query` does not ask for it.
pub fn from_summary<T>(
    row: DeviceRow,
    query: &Query,
    top: usize,
    work: impl Fn(&mut Survivors, f64) -> T,
) -> Result<Option<T>> {
    summary::prove(row, query, REPORTER, |fetched, level| {
        Workspace::with(|workspace| {
            let mut head = summary::head_of(fetched, level, true, &mut workspace.head)?;
            head.survivors.scale = query.scale.unwrap_or(1.0);
            let mass = if query.scale.is_some() { head.reported_mass() } else { Some(1.0) };
            let mass = mass.filter(|_| head.has_sure(top)).ok_or(Lack::Width)?;
            Ok(work(&mut head.survivors, ln(mass)))
        })
    })
}

/// The same on any row, by a summary where that will do. Each of `named` is there to be read. With a
/// `scale`, which is one over the temperature, the mass is wanted.
fn read<T>(
    row: AnyRow,
    top: usize,
    named: &[u32],
    scale: Option<f64>,
    work: impl Fn(&mut Survivors, f64) -> T,
) -> Result<T> {
    check_ids("tokens", named, row.len())?;
    if let Some(remote) = row.remote()
        && let Some(found) = from_summary(
            remote,
            &Query { scale, ..query(row.len(), top, named, false) },
            top,
            &work,
        )?
    {
        return Ok(found);
    }
    let input = HostInput { row: row.whole()?, mask: None, ids: None };
    Workspace::with(|workspace| {
        let survivors = &mut Survivors::read(input, None, &mut workspace.candidates)?;
        survivors.scale = scale.unwrap_or(1.0);
        let log_mass = if scale.is_some() { ln(survivors.reported_mass()) } else { 0.0 };
        Ok(work(survivors, log_mass))
    })
}

pub(crate) fn check_temperature(temperature: f64) -> Result<()> {
    ensure!(
        temperature > 0.0 && temperature.is_finite(),
        "temperature must be finite and above 0, got {temperature}"
    );
    Ok(())
}

/// The log-softmax of `row` at each of `tokens`, and the row's best token.
pub(crate) fn log_softmax(
    row: AnyRow,
    tokens: &[u32],
    temperature: f64,
) -> Result<(Vec<f64>, u32)> {
    read(row, 1, tokens, Some(scale_of(temperature)), |survivors, log_mass| {
        let softmax = LogSoftmax::new(survivors, 1, log_mass);
        let logprobs = tokens.iter().map(|&token| softmax.logprob(survivors.logit(token)));
        (logprobs.collect(), softmax.top().next().map_or(0, |best| best.0))
    })
}

/// The logprobs of `token` and of the `top` likeliest tokens, under the row's own softmax.
pub fn raw_logprobs(row: AnyRow, token: u32, top: usize) -> Result<Logprobs> {
    read(row, top, &[token], Some(1.0), |survivors, log_mass| {
        LogSoftmax::new(survivors, top, log_mass).report(token, survivors.logit(token))
    })
}

/// `job(index, row)` for each row. Rows on a device share their transfers.
pub(crate) fn each_row<T>(
    rows: &[AnyRow],
    job: impl Fn(usize, AnyRow) -> Result<T>,
) -> Result<Vec<Result<T>>> {
    let mut results: Vec<_> = rows.iter().map(|_| Err(Error::Deferred)).collect();
    let is_deferred = |result: &Result<T>| matches!(result, Err(Error::Deferred));
    let mut round = || {
        for (index, result) in results.iter_mut().enumerate().filter(|entry| is_deferred(entry.1)) {
            *result = job(index, rows[index]);
        }
        !results.iter().any(is_deferred)
    };
    match rows.first().and_then(|row| row.device()) {
        Some(device) => device.in_rounds(round)?,
        None => _ = round(),
    }
    Ok(results)
}

/// The log-softmax of each row at its own token, after the logits are divided by `temperature`.
pub fn logprobs(rows: &[AnyRow], tokens: &[u32], temperature: f64) -> Result<Vec<f64>> {
    check_temperature(temperature)?;
    ensure!(
        rows.len() == tokens.len(),
        "logits must have one row for each of the {} tokens, got {}",
        tokens.len(),
        rows.len()
    );
    let results =
        each_row(rows, |index, row| Ok(log_softmax(row, &[tokens[index]], temperature)?.0[0]))?;
    let (values, failure) = Error::partition(results.into_iter());
    failure.map_or_else(|| Ok(values.into_iter().flatten().collect()), Err)
}

/// The `k` likeliest tokens among the first `vocab_size` of `row`, each with its logit less the best.
pub fn top_tokens(row: AnyRow, vocab_size: usize, k: usize) -> Result<Vec<(u32, f64)>> {
    read(row.truncated(vocab_size), k, &[], None, |survivors, _| {
        LogSoftmax::new(survivors, k, 0.0).top().collect()
    })
}
