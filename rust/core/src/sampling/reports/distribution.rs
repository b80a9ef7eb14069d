use foldhash::{HashMap, HashSet};

use crate::error::{Result, ensure};
use crate::limits::{MAX_VOCABULARY, check_ids};

/// Tokens and their probabilities, the likeliest first and ties to the lower id.
#[derive(Clone, Debug, PartialEq)]
pub struct Distribution {
    tokens: Vec<u32>,
    probs: Vec<f64>,
}

fn sort(pairs: &mut [(u32, f64)]) {
    // The bits of floats of one sign are in their order.
    pairs.sort_unstable_by_key(|&(token, prob)| {
        u128::from(!(prob + 0.0).to_bits()) << 32 | u128::from(token)
    });
}

impl Distribution {
    /// A sum further from 1 than a 16-bit softmax can be is a mistake, such as passing logits.
    const TOLERANCE: f64 = 1e-2;

    /// Takes probabilities in any order. A sum that rounding has moved from 1 is put right.
    pub fn new(tokens: &[u32], probs: &[f64]) -> Result<Self> {
        ensure!(
            tokens.len() == probs.len(),
            "probs must have one entry for each of the {} tokens, got {}",
            tokens.len(),
            probs.len()
        );
        check_ids("tokens", tokens, MAX_VOCABULARY)?;
        let mut seen = HashSet::default();
        for (token, prob) in tokens.iter().zip(probs) {
            ensure!(seen.insert(token), "tokens must all differ, got {token} twice");
            ensure!(
                (0.0..=1.0 + Self::TOLERANCE).contains(prob),
                "probs must be from 0 to 1, got {prob} for token {token}"
            );
        }
        let sum: f64 = probs.iter().sum();
        ensure!((sum - 1.0).abs() <= Self::TOLERANCE, "probs must add up to 1, got {}", sum + 0.0);
        let divisor = if (sum - 1.0).abs() < 1e-9 { 1.0 } else { sum };
        let mut pairs: Vec<_> =
            tokens.iter().zip(probs).map(|(&token, prob)| (token, prob / divisor)).collect();
        sort(&mut pairs);
        let (tokens, probs) = pairs.into_iter().unzip();
        Ok(Self { tokens, probs })
    }

    /// Normalises weights, of which at least one is above 0, and leaves out the zeros.
    pub(crate) fn from_weights(mut pairs: Vec<(u32, f64)>) -> Self {
        let sum: f64 = pairs.iter().map(|pair| pair.1).sum();
        pairs.iter_mut().for_each(|pair| pair.1 /= sum);
        pairs.retain(|pair| pair.1 > 0.0);
        sort(&mut pairs);
        let (tokens, probs) = pairs.into_iter().unzip();
        Self { tokens, probs }
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub fn probs(&self) -> &[f64] {
        &self.probs
    }

    /// The probability of `token`, which is 0 if it is not listed.
    pub fn prob(&self, token: u32) -> f64 {
        self.tokens.iter().position(|&other| other == token).map_or(0.0, |place| self.probs[place])
    }

    /// The first token whose running sum exceeds `u`.
    pub fn draw(&self, u: f64) -> Result<u32> {
        check_uniform("u", u)?;
        Ok(self.walk(&self.probs, u))
    }

    /// The first token at which the running sum of `weights` exceeds `mark`, or else the last that
    /// has any weight.
    pub(crate) fn walk(&self, weights: &[f64], mark: f64) -> u32 {
        let (mut sum, mut found) = (0.0, self.tokens[0]);
        for (&token, weight) in self.tokens.iter().zip(weights).filter(|(_, weight)| **weight > 0.0)
        {
            (sum, found) = (sum + weight, token);
            if sum > mark {
                break;
            }
        }
        found
    }

    /// max(`scale` * self - `other`, 0), in this distribution's order.
    pub(crate) fn excess_over(&self, other: &Self, scale: f64) -> Vec<f64> {
        let theirs: HashMap<_, _> = other.tokens.iter().zip(&other.probs).collect();
        let excess = |(token, prob)| {
            f64::max(scale * prob - theirs.get(token).map_or(0.0, |prob| **prob), 0.0)
        };
        self.tokens.iter().zip(&self.probs).map(excess).collect()
    }
}

pub(crate) fn check_uniform(name: &str, u: f64) -> Result<()> {
    ensure!((0.0..=1.0).contains(&u), "{name} must be from 0 to 1, got {u}");
    Ok(())
}
