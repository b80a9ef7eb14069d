//! Log-probabilities of a drawn token and of the likeliest ones.

use std::str::FromStr;

use crate::error::{Error, Result, ensure};
use crate::limits::MAX_VOCABULARY;
use crate::math::{ln, ordinal};
use crate::sampling::candidates::selection::Selection;
use crate::sampling::candidates::survivors::Survivors;
use crate::storage::{Reader, Writer};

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

impl LogprobMode {
    /// The name that [`str::parse`] takes.
    pub fn name(self) -> &'static str {
        ["raw", "adjusted", "final"][self as usize]
    }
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

/// Which log-probabilities to report with a token.
#[derive(Clone, Copy, Debug)]
pub struct LogprobRequest {
    /// How many of the likeliest tokens to report.
    pub top: usize,
    /// Which distribution is reported.
    pub mode: LogprobMode,
    /// The logsumexp of the whole row. Raw logprobs need this when the input holds only some ids.
    pub logsumexp: Option<f64>,
    /// Whether to list the tokens that the draw came from.
    pub survivors: bool,
}

impl LogprobRequest {
    /// Asks for the token's logprob and the `top` likeliest tokens, with no list of survivors.
    pub fn new(top: usize, mode: LogprobMode) -> Self {
        Self { top, mode, logsumexp: None, survivors: false }
    }
}

/// A token with its log-probability, and the likeliest tokens with theirs.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    /// The token that the report is about.
    pub token: u32,
    /// The natural logarithm of the token's probability.
    pub logprob: f64,
    /// The likeliest tokens, the best first.
    pub top_tokens: Vec<u32>,
    /// The logprob of each of `top_tokens`.
    pub top_logprobs: Vec<f64>,
    /// The tokens that the draw came from, ascending, if they were asked for.
    pub survivors: Option<Vec<u32>>,
}

impl Logprobs {
    pub(crate) fn write(&self, writer: &mut Writer) {
        writer.u32(self.token);
        writer.list(&self.top_tokens);
        [self.logprob].iter().chain(&self.top_logprobs).for_each(|&logprob| writer.f64(logprob));
        writer.optional(self.survivors.as_ref(), |survivors, writer| writer.list(survivors));
    }

    pub(crate) fn read(reader: &mut Reader) -> Result<Self> {
        let (token, top_tokens, logprob) = (reader.u32()?, reader.list()?, reader.f64()?);
        let top_logprobs = top_tokens.iter().map(|_| reader.f64()).collect::<Result<_>>()?;
        Ok(Self {
            token,
            logprob,
            top_tokens,
            top_logprobs,
            survivors: reader.optional(Reader::list)?,
        })
    }
}

/// All of a report that does not depend on the token drawn.
pub(crate) struct LogSoftmax {
    best: f64,
    scale: f64,
    log_mass: f64,
    top: Vec<(u32, f32)>,
}

impl LogSoftmax {
    /// Of the model's own softmax. The survivors must be the whole row, unless `logsumexp` is given.
    pub fn raw(survivors: &mut Survivors, count: usize, logsumexp: Option<f64>) -> Result<Self> {
        let best = survivors.best;
        let log_mass = match logsumexp {
            Some(logsumexp) => logsumexp - f64::from(best),
            None => ln(survivors.reported_mass()),
        };
        ensure!(log_mass.is_finite(), "logsumexp must be finite, got {log_mass}");
        // A host may have rounded it to bfloat16, which has eight bits.
        let rounding = f64::from(best.abs().max(1.0)) / 128.0;
        ensure!(
            log_mass >= -rounding,
            "logsumexp must be at least the best logit {best}, got {}",
            logsumexp.unwrap_or_default()
        );
        Ok(Self::new(
            survivors,
            count,
            if logsumexp.is_some() { log_mass.max(0.0) } else { log_mass },
        ))
    }

    /// Of the survivors' softmax.
    pub fn of(survivors: &mut Survivors, count: usize) -> Self {
        Self::new(survivors, count, ln(survivors.reported_mass()))
    }

    pub fn new(survivors: &mut Survivors, count: usize, log_mass: f64) -> Self {
        let (best, scale) = (f64::from(survivors.best), survivors.scale);
        let mut top = Vec::new();
        if count > 0 {
            let likeliest = Selection::top(survivors, count.min(MAX_VOCABULARY));
            top.extend(likeliest.iter().map(|candidate| (candidate.token, candidate.logit)));
            top.sort_unstable_by_key(|&(token, value)| (!ordinal(value), token));
        }
        Self { best, scale, log_mass, top }
    }

    pub fn logprob(&self, logit: f32) -> f64 {
        (f64::from(logit) - self.best) * self.scale - self.log_mass
    }

    pub fn top(&self) -> impl Iterator<Item = (u32, f64)> {
        self.top.iter().map(|&(token, logit)| (token, self.logprob(logit)))
    }

    pub fn report(&self, token: u32, logit: f32) -> Logprobs {
        let (top_tokens, top_logprobs) = self.top().unzip();
        Logprobs { token, logprob: self.logprob(logit), top_tokens, top_logprobs, survivors: None }
    }
}
