//! Tokens with their probabilities. They are sorted only for a caller that wants them all in order.

use std::cell::RefCell;
use std::sync::OnceLock;

use foldhash::HashSet;

use crate::error::{Result, ensure};
use crate::kernels;
use crate::limits::{MAX_VOCABULARY, check_ids};
use crate::sampling::candidates::survivors::Survivors;

/// Tokens with their probabilities. The likeliest comes first, and ties go to the lower id.
#[derive(Clone, Debug)]
pub struct Distribution {
    /// Ascending. Without them `probs` is a whole row, in which 0 marks a token that is not listed.
    ids: Option<Vec<u32>>,
    probs: Vec<f64>,
    count: usize,
    sorted: OnceLock<Sorted>,
}

#[derive(Clone, Debug)]
struct Sorted {
    /// Places in `probs`.
    order: Vec<u32>,
    tokens: Vec<u32>,
    probs: Vec<f64>,
}

/// New memory for a row of probabilities takes longer to get from the system than to fill. So each
/// thread keeps that of a few distributions that were dropped.
const MOST_SPARE: usize = 4;
thread_local!(static SPARE: RefCell<Vec<Vec<f64>>> = RefCell::default());

impl Drop for Distribution {
    fn drop(&mut self) {
        if self.ids.is_none() {
            let probs = std::mem::take(&mut self.probs);
            _ = SPARE.try_with(|spare| {
                let mut spare = spare.borrow_mut();
                if spare.len() < MOST_SPARE {
                    spare.push(probs);
                }
            });
        }
    }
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
        Ok(Self { ids: Some(ids), probs, count: tokens.len(), sorted: OnceLock::new() })
    }

    /// The survivors' softmax, without the tokens whose probability rounds to 0.
    pub(crate) fn of(survivors: &mut Survivors) -> Self {
        // A row is weighed where it lies, unless most of it is out.
        if survivors.list().is_some() || survivors.count() < survivors.width() / 2 {
            survivors.compact();
        }
        let view = survivors.view();
        let spare = view.list.is_none().then(|| SPARE.with_borrow_mut(Vec::pop));
        let mut probs = spare.flatten().unwrap_or_default();
        let count = kernels::probabilities(
            view.level,
            &view.blocks,
            view.floor,
            survivors.best,
            survivors.scale,
            &mut probs,
        );
        let ids = view.list.map(|list| {
            let possible = list.iter().zip(&probs).filter(|entry| *entry.1 > 0.0);
            let ids = possible.map(|((token, _), _)| token).collect();
            probs.retain(|&prob| prob > 0.0);
            ids
        });
        Self { ids, probs, count, sorted: OnceLock::new() }
    }

    /// The probabilities in the order of ids, perhaps with zeros between them.
    pub(super) fn by_id(&self) -> &[f64] {
        &self.probs
    }

    /// The token at a place of `by_id`.
    pub(super) fn token(&self, place: usize) -> u32 {
        self.ids.as_ref().map_or(place as u32, |ids| ids[place])
    }

    /// Whether the same token is at each place of the two.
    pub(super) fn is_aligned_with(&self, other: &Self) -> bool {
        self.probs.len() == other.probs.len() && self.ids == other.ids
    }

    fn places(&self) -> impl Iterator<Item = usize> {
        (0..self.probs.len()).filter(|&place| self.ids.is_some() || self.probs[place] > 0.0)
    }

    /// In the order of ids.
    pub(crate) fn entries(&self) -> impl Iterator<Item = (u32, f64)> {
        self.places().map(|place| (self.token(place), self.probs[place]))
    }

    fn sorted(&self) -> &Sorted {
        self.sorted.get_or_init(|| {
            let mut keys: Vec<_> =
                self.places().map(|place| rank(self.probs[place], place as u32)).collect();
            keys.sort_unstable();
            let order: Vec<_> = keys.into_iter().map(|key| key as u32).collect();
            Sorted {
                tokens: order.iter().map(|&place| self.token(place as usize)).collect(),
                probs: order.iter().map(|&place| self.probs[place as usize]).collect(),
                order,
            }
        })
    }

    pub(super) fn order(&self) -> &[u32] {
        &self.sorted().order
    }

    /// How many tokens are listed, which is never 0.
    pub fn count(&self) -> usize {
        self.count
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
        let place =
            self.ids.as_ref().map_or(Some(token as usize), |ids| ids.binary_search(&token).ok());
        place.and_then(|place| self.probs.get(place)).map_or(0.0, |&prob| prob)
    }
}
