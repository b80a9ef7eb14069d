//! The survivors of a row, copied out and not yet weighed.
//!
//! A softmax in `f64` takes twenty times as long as a read of the row, and most uses of a distribution
//! need only a few tokens' probabilities, within bounds. One quick sum gives those.

use super::spare::Spare;
use crate::kernels::{self, Blocks, Cut, List, SimdLevel};
use crate::math::{Bounds, exp, round_up};
use crate::sampling::candidates::buffers::Buffers;
use crate::sampling::candidates::survivors::Survivors;

/// The log weights down to which a draw looks, in turn. Below the last, a token is about as likely as
/// the bounds are wide.
const DEPTHS: [f64; 3] = [-3.0, -7.0, -11.0];
/// More tokens than this take longer to sort than all of them take to weigh.
const MOST_SORTED: usize = 4096;
/// Log weights that differ by more than this are sure to give different probabilities.
const DISTINCT: f64 = 1e-9;

#[derive(Clone, Debug)]
pub(super) struct LazySoftmax {
    level: SimdLevel,
    /// Ascending. Without them, `logits` is a whole row.
    ids: Option<Vec<u32>>,
    /// Padded with -inf to whole blocks.
    logits: Spare<f32>,
    len: usize,
    maxima: Vec<f32>,
    /// Logits below this are out.
    floor: f32,
    best: f32,
    scale: f64,
    /// Bounds on the sum of the weights, where a quick sum gives any.
    mass: Option<Bounds>,
}

impl LazySoftmax {
    pub fn of(survivors: &mut Survivors) -> Self {
        // A row is copied as it lies, unless most of it is out.
        if survivors.list().is_some() || survivors.count() < survivors.width() / 2 {
            survivors.compact();
        }
        let (view, len, mass) = (survivors.view(), survivors.width(), survivors.bound_mass());
        let mut logits = Spare::with_room(len);
        kernels::copy_out(view.level, &view.blocks, &mut logits);
        Self {
            level: view.level,
            ids: view.list.map(|list| list.iter().map(|entry| entry.0).collect()),
            logits,
            len,
            maxima: view.maxima.into(),
            floor: view.floor,
            best: survivors.best,
            scale: survivors.scale,
            mass,
        }
    }

    fn blocks(&self) -> Blocks<'_> {
        self.logits[..self.len].into()
    }

    fn token(&self, index: u32) -> u32 {
        self.ids.as_ref().map_or(index, |ids| ids[index as usize])
    }

    fn weight(&self, logit: f32) -> f64 {
        exp((f64::from(logit) - f64::from(self.best)) * self.scale)
    }

    /// The same survivors again, for a draw.
    pub fn survivors<'a>(&self, buffers: &'a mut Buffers) -> Survivors<'a> {
        let entries = (0..self.len).map(|index| (self.token(index as u32), self.logits[index]));
        Survivors::of_list(
            self.level,
            entries.filter(|entry| entry.1 >= self.floor),
            self.scale,
            buffers,
        )
    }

    /// The ids, the probabilities and the number of those above 0. A row keeps its zeros, and a list does not.
    pub fn weigh(&self) -> (Option<Vec<u32>>, Spare<f64>, usize) {
        let Self { level, floor, best, scale, .. } = *self;
        let mut probs = Spare::with_room(self.len);
        let count = kernels::probabilities(level, &self.blocks(), floor, best, scale, &mut probs);
        let ids = self.ids.as_ref().map(|ids| {
            let possible = ids.iter().zip(probs.iter()).filter(|entry| *entry.1 > 0.0);
            let ids = possible.map(|entry| *entry.0).collect();
            probs.retain(|&prob| prob > 0.0);
            ids
        });
        (ids, probs, count)
    }

    pub fn bound_prob(&self, token: u32) -> Option<Bounds> {
        let index =
            self.ids.as_ref().map_or(Some(token as usize), |ids| ids.binary_search(&token).ok());
        let logit =
            index.and_then(|index| self.logits.get(index)).filter(|&&logit| logit >= self.floor);
        let weight = logit.map_or(0.0, |&logit| self.weight(logit));
        Some(self.mass?.map(|mass| weight / mass))
    }

    /// The first token, from the likeliest on, whose running sum exceeds `u`. `None` if the bounds do not tell.
    pub fn draw(&self, u: f64) -> Option<u32> {
        let (mark, mut head) = (self.mass?.map(|mass| u * mass), List::default());
        let (mut sum, mut walked_from) = (0.0, f32::INFINITY);
        for depth in DEPTHS {
            let least = round_up(f64::from(self.best) + depth / self.scale).max(self.floor);
            let (blocks, cut) = (self.blocks(), Cut::at_least(least));
            kernels::gather(self.level, &blocks, &self.maxima, least, cut, MOST_SORTED, &mut head);
            (head.len() <= MOST_SORTED).then_some(())?;
            let mut band: Vec<_> = head.iter().filter(|entry| entry.1 < walked_from).collect();
            band.sort_by(|first, second| {
                second.1.partial_cmp(&first.1).expect("logits are finite")
            });
            for (index, logit) in band {
                let before = sum;
                sum += self.weight(logit);
                if sum > mark.high {
                    // Tokens whose probabilities round to the same number rank by id, and not by logit.
                    let is_apart = |other: f32| {
                        other == logit
                            || (f64::from(other) - f64::from(logit)).abs() * self.scale > DISTINCT
                    };
                    let is_ranked =
                        is_apart(least.next_down()) && head.iter().all(|other| is_apart(other.1));
                    return (before <= mark.low && is_ranked).then(|| self.token(index));
                }
            }
            walked_from = least;
        }
        None
    }
}
