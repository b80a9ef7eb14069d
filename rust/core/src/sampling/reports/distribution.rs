//! Tokens with their probabilities. They are weighed, and then sorted, only for a caller that needs that.

use std::sync::OnceLock;

use foldhash::HashSet;

use super::lazy_softmax::LazySoftmax;
use super::spare::Spare;
use crate::error::{Result, ensure};
use crate::limits::{MAX_VOCABULARY, check_ids};
use crate::math::Bounds;
use crate::sampling::candidates::buffers::Buffers;
use crate::sampling::candidates::survivors::Survivors;

/// Tokens with their probabilities. The likeliest comes first, and ties go to the lower id.
///
/// One that a sampler made holds its own copy of the logits.
#[derive(Clone, Debug)]
pub struct Distribution {
    softmax: Option<LazySoftmax>,
    /// Set from the start if there is no `softmax`.
    table: OnceLock<Table>,
    sorted: OnceLock<Sorted>,
}

#[derive(Clone, Debug)]
struct Table {
    /// Ascending. Without them `probs` is a whole row, in which 0 marks a token that is not listed.
    ids: Option<Vec<u32>>,
    probs: Spare<f64>,
    count: usize,
}

#[derive(Clone, Debug)]
struct Sorted {
    /// Places in `probs`.
    order: Vec<u32>,
    tokens: Vec<u32>,
    probs: Vec<f64>,
}

impl PartialEq for Distribution {
    fn eq(&self, other: &Self) -> bool {
        self.entries().eq(other.entries())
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
        let table = Table { ids: Some(ids), probs: Spare(probs), count: tokens.len() };
        Ok(Self { softmax: None, table: table.into(), sorted: OnceLock::new() })
    }

    /// The survivors' softmax, without the tokens whose probability rounds to 0.
    pub(crate) fn of(survivors: &mut Survivors) -> Self {
        let softmax = Some(LazySoftmax::of(survivors));
        Self { softmax, table: OnceLock::new(), sorted: OnceLock::new() }
    }

    /// The survivors of which a sampler made it.
    pub(crate) fn survivors<'a>(&self, buffers: &'a mut Buffers) -> Option<Survivors<'a>> {
        self.softmax.as_ref().map(|softmax| softmax.survivors(buffers))
    }

    fn table(&self) -> &Table {
        self.table.get_or_init(|| {
            let (ids, probs, count) = self.softmax.as_ref().expect("one of them is set").weigh();
            Table { ids, probs, count }
        })
    }

    /// The probabilities in the order of ids, perhaps with zeros between them.
    pub(super) fn by_id(&self) -> &[f64] {
        &self.table().probs
    }

    /// The token at a place of `by_id`.
    pub(super) fn token(&self, place: usize) -> u32 {
        self.table().ids.as_ref().map_or(place as u32, |ids| ids[place])
    }

    /// Whether the same token is at each place of the two.
    pub(super) fn is_aligned_with(&self, other: &Self) -> bool {
        self.by_id().len() == other.by_id().len() && self.table().ids == other.table().ids
    }

    fn places(&self) -> impl Iterator<Item = usize> {
        let Table { ids, probs, .. } = self.table();
        (0..probs.len()).filter(|&place| ids.is_some() || probs[place] > 0.0)
    }

    /// In the order of ids.
    pub(crate) fn entries(&self) -> impl Iterator<Item = (u32, f64)> {
        self.places().map(|place| (self.token(place), self.by_id()[place]))
    }

    fn sorted(&self) -> &Sorted {
        self.sorted.get_or_init(|| {
            let mut keys: Vec<_> =
                self.places().map(|place| rank(self.by_id()[place], place as u32)).collect();
            keys.sort_unstable();
            let order: Vec<_> = keys.into_iter().map(|key| key as u32).collect();
            Sorted {
                tokens: order.iter().map(|&place| self.token(place as usize)).collect(),
                probs: order.iter().map(|&place| self.by_id()[place as usize]).collect(),
                order,
            }
        })
    }

    pub(super) fn order(&self) -> &[u32] {
        &self.sorted().order
    }

    /// How many tokens are listed, which is never 0.
    pub fn count(&self) -> usize {
        self.table().count
    }

    /// The tokens, the likeliest first. The first call of this or of `probs` sorts them.
    pub fn tokens(&self) -> &[u32] {
        &self.sorted().tokens
    }

    /// The probability of each of [`tokens`](Self::tokens).
    pub fn probs(&self) -> &[f64] {
        &self.sorted().probs
    }

    /// The probability of `token`, which is 0 if it is not listed.
    pub fn prob(&self, token: u32) -> f64 {
        let Table { ids, probs, .. } = self.table();
        let place = ids.as_ref().map_or(Some(token as usize), |ids| ids.binary_search(&token).ok());
        place.and_then(|place| probs.get(place)).map_or(0.0, |&prob| prob)
    }

    /// Bounds on that, which seldom take the weights of all tokens.
    pub(crate) fn bound_prob(&self, token: u32) -> Bounds {
        let quick = self.softmax.as_ref().and_then(|softmax| softmax.bound_prob(token));
        quick.unwrap_or_else(|| Bounds::exactly(self.prob(token)))
    }

    /// The token of a `draw`, if bounds tell it.
    pub(super) fn quick_draw(&self, u: f64) -> Option<u32> {
        self.softmax.as_ref()?.draw(u)
    }
}
