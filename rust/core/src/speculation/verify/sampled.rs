//! The rules for a chain that was sampled from known distributions.

use super::inputs::{Rows, Rule, Verification};
use crate::Result;
use crate::sampling::noise::{Purpose, keyed_uniform};
use crate::sampling::{Distribution, Input, Residual, Sampler, check_uniform};

/// p / q, and 0 for a token that the draft could not have drawn.
fn ratio(prob: f64, draft: &Distribution, token: u32) -> f64 {
    let drafted = draft.prob(token);
    if drafted > 0.0 { prob / drafted } else { 0.0 }
}

/// A lower bound on that, which shows most acceptances without the target's distribution.
fn least_ratio(sampler: &Sampler, input: Input, draft: &Distribution, token: u32) -> Result<f64> {
    let bounds = sampler.bound_probability(input, token)?;
    Ok(bounds.map_or(0.0, |bounds| ratio(bounds.low, draft, token)))
}

/// One step of speculative sampling. Returns whether `token` is accepted, and the token to commit.
pub fn rejection_sample(
    target: &Distribution,
    draft: &Distribution,
    token: u32,
    u_accept: f64,
    u_resample: f64,
) -> Result<(bool, u32)> {
    check_uniform("u_accept", u_accept)?;
    check_uniform("u_resample", u_resample)?;
    if u_accept < ratio(target.prob(token), draft, token) {
        return Ok((true, token));
    }
    Ok((false, Residual::new(target, draft, 1.0).draw(u_resample)))
}

/// The first token of `draft` that would end the text.
fn first_ending(sampler: &mut Sampler, draft: &[u32]) -> Option<usize> {
    let (start, finds_loops) = (sampler.history().len(), sampler.settings().loop_repeats > 0);
    let end = draft.iter().position(|&token| {
        sampler.is_end(token)
            || (finds_loops && sampler.accept(&[token]).is_ok() && sampler.is_looping())
    });
    sampler.restore(start);
    end
}

/// Returns the tokens to commit, and leaves `sampler` somewhere along the draft.
pub fn decide(
    sampler: &mut Sampler,
    rows: &mut impl Rows,
    verification: Verification,
) -> Result<Vec<u32>> {
    let draft = verification.draft.tokens();
    let end = first_ending(sampler, draft);
    let last = end.map_or(usize::MAX, |end| end + 1).min(verification.max_tokens);
    let draft = &draft[..draft.len().min(last)];
    let rule = if verification.rule == Rule::Block { block } else { rejection };
    let (accepted, replacement) = rule(sampler, rows, draft, verification.distributions)?;
    let mut tokens = draft[..accepted].to_vec();
    if let Some(token) = replacement {
        tokens.push(token);
    } else if accepted < last {
        tokens.push(sampler.sample(rows.input(accepted, draft)?)?);
    }
    Ok(tokens)
}

/// How many tokens are accepted, and what replaces the next. With no replacement all are accepted,
/// and committed.
type Verdict = Result<(usize, Option<u32>)>;

fn rejection(
    sampler: &mut Sampler,
    rows: &mut dyn Rows,
    draft: &[u32],
    drawn_from: &[&Distribution],
) -> Verdict {
    for (index, &token) in draft.iter().enumerate() {
        let input = rows.input(index, &draft[..index])?;
        let [u_accept, u_resample] = [Purpose::Accept, Purpose::Resample]
            .map(|purpose| keyed_uniform(sampler.seed(), purpose, sampler.position(), 0));
        if u_accept >= least_ratio(sampler, input, drawn_from[index], token)? {
            let target = sampler.distribution(input)?;
            if let (false, other) =
                rejection_sample(&target, drawn_from[index], token, u_accept, u_resample)?
            {
                return Ok((index, Some(other)));
            }
        }
        sampler.advance(input, Some(token), None)?;
    }
    Ok((draft.len(), None))
}

fn block(
    sampler: &mut Sampler,
    rows: &mut dyn Rows,
    draft: &[u32],
    drawn_from: &[&Distribution],
) -> Verdict {
    // This rule looks past the point where it cuts, so the next step must not meet these uniforms
    // again: they are keyed by the step's first position, not by each token's own.
    let (seed, start) = (sampler.seed(), sampler.position());
    let uniform = |index: usize| keyed_uniform(seed, Purpose::BlockRule, start, index as u64);
    // Accepting the whole draft takes only the ratios.
    let mut least = 1.0;
    for (index, &token) in draft.iter().enumerate() {
        let input = rows.input(index, &draft[..index])?;
        least = f64::min(1.0, least * least_ratio(sampler, input, drawn_from[index], token)?);
        if least == 0.0 {
            break;
        }
        sampler.advance(input, Some(token), None)?;
    }
    if uniform(draft.len() + 1) < least {
        return Ok((draft.len(), None));
    }
    sampler.restore(start as usize);
    // The latest place at which it may cut. Only the last of them is resampled.
    let (mut cut, mut weight) = (None, 1.0);
    for (index, &token) in draft.iter().enumerate() {
        let input = rows.input(index, &draft[..index])?;
        let target = sampler.distribution(input)?;
        let chance = |mass| mass / (mass + (1.0 - weight));
        let next_weight =
            f64::min(1.0, weight * ratio(target.prob(token), drawn_from[index], token));
        if weight == 1.0
            || Residual::new(&target, drawn_from[index], weight).exceeds(uniform(index + 1), chance)
        {
            cut = Some((index, target, weight));
        }
        weight = next_weight;
        if weight == 0.0 {
            break;
        }
        sampler.advance(input, Some(token), None)?;
    }
    Ok(match cut.filter(|_| uniform(draft.len() + 1) >= weight) {
        Some((index, target, weight)) => {
            (index, Some(Residual::new(&target, drawn_from[index], weight).draw(uniform(0))))
        }
        None => (draft.len(), None),
    })
}
