//! The test for a watermark. In text that was written without the key, each scored token's noise is an
//! independent Exp(1). So is its score, and the sum of the scores has a gamma distribution.

use super::contexts::Contexts;
use super::key::Watermark;
use crate::error::{Result, ensure};
use crate::limits::{MAX_HISTORY, MAX_VOCABULARY, check_ids};
use crate::math::{exp, ln};
use crate::sampling::noise::Noise;

/// What [`Watermark::detect`] found.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Detection {
    /// The chance that text written without the key looks at least this marked. It is never below
    /// `f64::MIN_POSITIVE`, and it is 1 if no token was scored.
    pub p_value: f64,
    /// The base-10 logarithm of that chance, with no lower limit.
    pub log10_p_value: f64,
    /// How many tokens follow a context that had not occurred before.
    pub scored_tokens: usize,
}

impl Watermark {
    /// Tests a text's `tokens` for this watermark. It needs no model and no prompt.
    pub fn detect(&self, tokens: &[u32]) -> Result<Detection> {
        ensure!(
            tokens.len() <= MAX_HISTORY,
            "tokens may hold {MAX_HISTORY} ids, got {}",
            tokens.len()
        );
        check_ids("tokens", tokens, MAX_VOCABULARY)?;
        let mut contexts = Contexts::new(self.clone());
        contexts.extend(&tokens[..tokens.len().saturating_sub(1)]);
        let (mut scored_tokens, mut sum) = (0, 0.0);
        for (seed, place) in contexts.iter() {
            let noise = Noise::new(seed, 0).exponential(tokens[place]);
            (scored_tokens, sum) = (scored_tokens + 1, sum - ln(-(-noise).exp_m1()));
        }
        let ln_p = ln_gamma_tail(scored_tokens, sum);
        let (p_value, log10_p_value) =
            (exp(ln_p).max(f64::MIN_POSITIVE), ln_p / std::f64::consts::LN_10);
        Ok(Detection { p_value, log10_p_value, scored_tokens })
    }
}

/// The log of the chance that `count` values of Exp(1) add up to `sum` or more. That is the chance of fewer than
/// `count` events in a Poisson process of that length.
fn ln_gamma_tail(count: usize, sum: f64) -> f64 {
    const LARGE: f64 = 1e200;
    let (mut term, mut total, mut ln_unit) = (1.0, 1.0, -sum);
    for events in 1..count {
        term *= sum / events as f64;
        total += term;
        if total > LARGE {
            (term, total, ln_unit) = (term / LARGE, total / LARGE, ln_unit + ln(LARGE));
        }
    }
    (ln(total) + ln_unit).min(0.0)
}
