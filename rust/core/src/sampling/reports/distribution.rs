//! Tokens with their probabilities. They are sorted only for a caller that wants them all in order.

use std::sync::OnceLock;

use foldhash::HashSet;

use crate::error::{Result, ensure};
use crate::kernels;
use crate::limits::{MAX_VOCABULARY, check_ids};
use crate::sampling::candidates::survivors::Survivors;

/// Its order is the likeliest first, and ties to the lower id.
#[derive(Clone, Debug)]
pub struct Distribution {
    /// Ascending.
    ids: Vec<u32>,
    probs: Vec<f64>,
    sorted: OnceLock<Sorted>,
}

#[derive(Clone, Debug)]
struct Sorted {
    /// Places in `ids`.
    order: Vec<u32>,
    tokens: Vec<u32>,
    probs: Vec<f64>,
}

impl PartialEq for Distribution {
    fn eq(&self, other: &Self) -> bool {
        self.by_id() == other.by_id()
    }
}

/// The key of that order. The bits of floats of one sign are in their order.
pub(super) fn rank(prob: f64, place: u32) -> u128 {
    u128::from(!(prob + 0.0).to_bits()) << 32 | u128::from(place)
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
        pairs.sort_unstable_by_key(|pair| pair.0);
        let (ids, probs) = pairs.into_iter().unzip();
        Ok(Self { ids, probs, sorted: OnceLock::new() })
    }

    /// The survivors' softmax, without the tokens whose probability rounds to 0.
    pub(crate) fn of(survivors: &mut Survivors) -> Self {
        let (level, best, scale) = (survivors.view().level, survivors.best, survivors.scale);
        let list = survivors.compact();
        let (mut ids, mut probs) = (list.tokens().to_vec(), Vec::new());
        if !kernels::probabilities(level, list.logits(), ids.len(), best, scale, &mut probs) {
            let mut is_possible = probs.iter().map(|&prob| prob > 0.0);
            ids.retain(|_| is_possible.next() == Some(true));
            probs.retain(|&prob| prob > 0.0);
        }
        Self { ids, probs, sorted: OnceLock::new() }
    }

    /// The tokens and their probabilities, in the order of ids.
    pub(crate) fn by_id(&self) -> (&[u32], &[f64]) {
        (&self.ids, &self.probs)
    }

    fn sorted(&self) -> &Sorted {
        self.sorted.get_or_init(|| {
            let mut keys: Vec<_> =
                self.probs.iter().zip(0..).map(|(&prob, place)| rank(prob, place)).collect();
            keys.sort_unstable();
            let order: Vec<_> = keys.into_iter().map(|key| key as u32).collect();
            Sorted {
                tokens: order.iter().map(|&place| self.ids[place as usize]).collect(),
                probs: order.iter().map(|&place| self.probs[place as usize]).collect(),
                order,
            }
        })
    }

    pub(super) fn order(&self) -> &[u32] {
        &self.sorted().order
    }

    /// How many tokens it lists, which is never 0.
    pub fn count(&self) -> usize {
        self.ids.len()
    }

    pub fn tokens(&self) -> &[u32] {
        &self.sorted().tokens
    }

    pub fn probs(&self) -> &[f64] {
        &self.sorted().probs
    }

    /// The probability of `token`, which is 0 if it is not listed.
    pub fn prob(&self, token: u32) -> f64 {
        self.ids.binary_search(&token).map_or(0.0, |place| self.probs[place])
    }
}
