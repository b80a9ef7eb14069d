//! Log-probabilities of a drawn token and of the likeliest ones.

use std::str::FromStr;

use super::survivors::Survivors;
use super::{Input, Sampler, Stage};
use crate::error::{Error, Result, ensure};
use crate::kernels::{Row, to_float};
use crate::limits::check_ids;
use crate::math::{ln, ordinal};

/// Which distribution is reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogprobMode {
    /// The model's own softmax.
    Raw,
    /// The softmax after the mask, bias, bans, penalties and DRY.
    Adjusted,
    /// The distribution that was drawn from.
    Final,
}

impl FromStr for LogprobMode {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "raw" => Ok(Self::Raw),
            "adjusted" => Ok(Self::Adjusted),
            "final" => Ok(Self::Final),
            _ => Err(Error::Invalid(format!(
                "mode must be \"raw\", \"adjusted\" or \"final\", got {name:?}"
            ))),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct LogprobRequest {
    /// How many of the likeliest tokens to report.
    pub top: usize,
    pub mode: LogprobMode,
    /// That of the whole row. Raw logprobs need it when the input holds only some ids.
    pub logsumexp: Option<f64>,
}

/// A token with its log-probability, and the likeliest tokens with theirs.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    pub token: u32,
    pub logprob: f64,
    pub top_tokens: Vec<u32>,
    pub top_logprobs: Vec<f64>,
}

fn report(survivors: &mut Survivors, token: u32, top: usize, logsumexp: Option<f64>) -> Logprobs {
    let log_mass = match logsumexp {
        Some(logsumexp) => logsumexp - f64::from(survivors.best),
        None => ln(to_float(survivors.mass())),
    };
    let mut best = Vec::new();
    if top > 0 {
        survivors.gather_top(top.min(crate::limits::MAX_VOCABULARY));
        let (view, spare) = survivors.split();
        best.extend(spare.list.iter().map(|(index, value)| (view.token(index), value)));
        best.sort_unstable_by_key(|&(token, value)| (!ordinal(value), token));
    }
    let logprob = |value| survivors.log_weight(value) - log_mass;
    let (top_tokens, top_logprobs) =
        best.into_iter().map(|(token, value)| (token, logprob(value))).unzip();
    Logprobs { token, logprob: logprob(survivors.value(token)), top_tokens, top_logprobs }
}

/// The log-softmax of `row` at each of `tokens`, and the row's best token.
pub(crate) fn log_softmax(row: Row, tokens: &[u32]) -> Result<(Vec<f64>, u32)> {
    check_ids("tokens", tokens, row.len())?;
    Survivors::with(row.into(), None, |survivors| {
        let log_mass = ln(to_float(survivors.mass()));
        let logprob = |&token| survivors.log_weight(survivors.value(token)) - log_mass;
        let logprobs = tokens.iter().map(logprob).collect();
        survivors.gather_top(1);
        Ok((logprobs, survivors.spare.list.indices[0]))
    })
}

/// The log-softmax of each row at its own token.
pub fn logprobs(rows: &[Row], tokens: &[u32]) -> Result<Vec<f64>> {
    ensure!(
        rows.len() == tokens.len(),
        "logits must have one row for each of the {} tokens, got {}",
        tokens.len(),
        rows.len()
    );
    let results =
        rows.iter().zip(tokens).map(|(&row, &token)| Ok(log_softmax(row, &[token])?.0[0]));
    let (values, failure) = Error::partition(results);
    failure.map_or_else(|| Ok(values.into_iter().flatten().collect()), Err)
}

/// The `k` likeliest tokens among the first `vocab_size` of `row`, each with its logit less the best.
pub fn top_tokens(row: Row, vocab_size: usize, k: usize) -> Result<Vec<(u32, f64)>> {
    Survivors::with(row.truncated(vocab_size).into(), None, |survivors| {
        let found = report(survivors, 0, k, Some(survivors.best.into()));
        Ok(found.top_tokens.into_iter().zip(found.top_logprobs).collect())
    })
}

impl Sampler {
    /// Reports on `token` as the next one.
    pub(crate) fn logprobs(
        &self,
        input: Input,
        token: u32,
        request: LogprobRequest,
    ) -> Result<Logprobs> {
        let LogprobRequest { top, mode, logsumexp } = request;
        match mode {
            LogprobMode::Raw => {
                ensure!(
                    input.ids.is_none() || logsumexp.is_some(),
                    "raw logprobs over ids need the whole row's logsumexp: pass it, or choose the mode \"adjusted\" or \"final\""
                );
                if let Some(logsumexp) = logsumexp {
                    ensure!(logsumexp.is_finite(), "logsumexp must be finite, got {logsumexp}");
                }
                let unmasked = Input { mask: None, ..input };
                Survivors::with(unmasked, self.settings().vocab_size, |survivors| {
                    Ok(report(survivors, token, top, logsumexp))
                })
            }
            LogprobMode::Adjusted => self.with_allowed(input, |survivors| {
                let adjusting = self
                    .chain
                    .stages
                    .iter()
                    .filter(|stage| matches!(stage, Stage::Penalties | Stage::Dry));
                adjusting.for_each(|&stage| self.apply(stage, survivors));
                report(survivors, token, top, None)
            }),
            LogprobMode::Final => {
                self.with_final(input, |survivors| report(survivors, token, top, None))
            }
        }
    }
}
