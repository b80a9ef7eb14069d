//! The rules for a chain that was sampled from known distributions.
//!
//! Each decision compares a uniform with a ratio of probabilities, so bounds on them nearly always settle it.
//! Where they do not, the rule runs again with exact probabilities. The tokens are the same either way.

use super::inputs::{Rows, Rule, Verification};
use crate::Result;
use crate::math::Bounds;
use crate::sampling::noise::{Noise, Purpose, keyed_bits, keyed_uniform};
use crate::sampling::{Distribution, Precision, Residual, Sampler, Target, check_uniform};

/// After so many draws from the target that were not kept, the residual is worked out. That takes about as long.
const TRIES: u64 = 128;

/// p / q, and 0 for a token that the draft could not have drawn.
fn ratio(target: Bounds, draft: Bounds) -> Bounds {
    let divide = |p: f64, q: f64| if q > 0.0 { p / q } else { 0.0 };
    let is_maybe_drafted = draft.low == 0.0 && draft.high > 0.0;
    let [low, high] = [divide(target.low, draft.high), divide(target.high, draft.low)];
    if is_maybe_drafted { Bounds::ANY } else { Bounds { low, high } }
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
    let accepts = |precision: Precision| {
        ratio(precision.prob(target, token), precision.prob(draft, token)).exceeds(u_accept)
    };
    if accepts(Precision::Bounded).or_else(|| accepts(Precision::Exact)) == Some(true) {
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
    let (start, drawn_from) = (sampler.history().len(), verification.distributions);
    let mut judge = |precision| {
        sampler.restore(start);
        rule(sampler, rows, Chain { draft, drawn_from, precision })
    };
    let (accepted, replacement) = match judge(Precision::Bounded)? {
        Some(verdict) => verdict,
        None => judge(Precision::Exact)?.expect("exact numbers leave no doubt"),
    };
    let mut tokens = draft[..accepted].to_vec();
    if let Some(token) = replacement {
        tokens.push(token);
    } else if accepted < last {
        tokens.push(sampler.sample(rows.input(accepted, draft)?)?);
    }
    Ok(tokens)
}

/// How many tokens are accepted, and what replaces the next. With no replacement all are accepted,
/// and committed. `None` if bounds leave it in doubt.
type Verdict = Result<Option<(usize, Option<u32>)>>;

#[derive(Clone, Copy)]
struct Chain<'a> {
    draft: &'a [u32],
    drawn_from: &'a [&'a Distribution],
    precision: Precision,
}

impl Chain<'_> {
    fn ratio(self, index: usize, target: &mut Target) -> Bounds {
        let token = self.draft[index];
        ratio(target.prob(token), self.precision.prob(self.drawn_from[index], token))
    }

    /// With M the mass of max(weight * p - q, 0): a draw from that residual with probability
    /// M / (M + 1 - weight), and else no token. `None` if bounds leave it in doubt.
    ///
    /// A try takes y from p and a uniform u. It ends with no token if u is not below `weight`, and with y
    /// if u * p(y) exceeds q(y). So it gives y with a probability of just that token's residual.
    fn resample(
        self,
        index: usize,
        target: &mut Target,
        weight: Bounds,
        seed: u64,
    ) -> Option<Option<u32>> {
        let uniform = |attempt| keyed_uniform(seed, Purpose::Resample, attempt, 0);
        let drawn_from = self.drawn_from[index];
        for attempt in 0..TRIES {
            let u = uniform(attempt);
            if !weight.exceeds(u)? {
                return Some(None);
            }
            let token = target.draw(Noise::new(seed, attempt));
            let (p, q) = (target.prob(token), self.precision.prob(drawn_from, token));
            if (Bounds { low: u * p.low - q.high, high: u * p.high - q.low }).exceeds(0.0)? {
                return Some(Some(token));
            }
        }
        let weight = weight.is_exact().then_some(weight.low)?;
        let residual = Residual::new(target.exact(), drawn_from, weight);
        let chance = |mass| mass / (mass + (1.0 - weight));
        let is_drawn = weight == 1.0 || residual.exceeds(uniform(TRIES), chance);
        Some(is_drawn.then(|| residual.draw(uniform(TRIES + 1))))
    }
}

fn rejection(sampler: &mut Sampler, rows: &mut dyn Rows, chain: Chain) -> Verdict {
    for (index, &token) in chain.draft.iter().enumerate() {
        let input = rows.input(index, &chain.draft[..index])?;
        let (seed, position) = (sampler.seed(), sampler.position());
        let replacement = sampler.with_target(input, chain.precision, |target| {
            let u = keyed_uniform(seed, Purpose::Accept, position, 0);
            if chain.ratio(index, target).exceeds(u)? {
                return Some(None);
            }
            let seed = keyed_bits(seed, Purpose::Resample, position, 0);
            chain.resample(index, target, Bounds::exactly(1.0), seed)
        })?;
        if replacement != Some(None) {
            return Ok(replacement.map(|replacement| (index, replacement)));
        }
        sampler.advance(input, Some(token), None)?;
    }
    Ok(Some((chain.draft.len(), None)))
}

fn block(sampler: &mut Sampler, rows: &mut dyn Rows, chain: Chain) -> Verdict {
    // This rule looks past the point where it cuts, so the next step must not meet this randomness
    // again: it is keyed by the step's first position, not by each token's own.
    let (seed, start, draft) = (sampler.seed(), sampler.position(), chain.draft);
    let (mut weights, mut weight) = (Vec::new(), Bounds::exactly(1.0));
    for (index, &token) in draft.iter().enumerate() {
        let input = rows.input(index, &draft[..index])?;
        let ratio =
            sampler.with_target(input, chain.precision, |target| chain.ratio(index, target))?;
        weights.push(weight);
        let [low, high] = [weight.low * ratio.low, weight.high * ratio.high];
        if low == 0.0 && high > 0.0 {
            return Ok(None);
        }
        weight = Bounds { low: low.min(1.0), high: high.min(1.0) };
        if high == 0.0 {
            break;
        }
        sampler.advance(input, Some(token), None)?;
    }
    let u = keyed_uniform(seed, Purpose::BlockRule, start, draft.len() as u64 + 1);
    match weight.exceeds(u) {
        Some(false) => {}
        is_accepted => return Ok(is_accepted.map(|_| (draft.len(), None))),
    }
    // The cut falls at the latest place that draws a token. The first has a weight of 1, so it always does.
    for (index, &weight) in weights.iter().enumerate().rev() {
        sampler.restore(start as usize + index);
        let seed = keyed_bits(seed, Purpose::BlockRule, start, index as u64);
        let input = rows.input(index, &draft[..index])?;
        let replacement = sampler.with_target(input, chain.precision, |target| {
            chain.resample(index, target, weight, seed)
        })?;
        if replacement != Some(None) {
            return Ok(replacement.map(|replacement| (index, replacement)));
        }
    }
    unreachable!("the first place draws a token")
}
