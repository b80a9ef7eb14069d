//! How far a guide's guesses are to be believed, beside the drafter's own forecast.
//!
//! This is a softmax regression over the guessed tokens and "none of them". A guess is scored by what its guide
//! claims, by its place, and by what the drafter thinks: a token that both expect is nearly sure, and one
//! that contradicts a confident drafter is not. The drafter's other candidates share what is left.

use crate::speculation::draft::Source;
use crate::speculation::salted::Statistics;

/// A token that may come next, with its chance of doing so.
#[derive(Clone, Copy)]
pub struct NextToken {
    pub token: u32,
    pub chance: f32,
    pub source: Source,
}

pub(super) struct Guess {
    pub token: u32,
    /// How many of its guide's guesses lead to it.
    pub depth: usize,
    /// The guide's own chance for it: given those, and together with those.
    pub claim: Option<f32>,
    pub path_claim: Option<f32>,
}

// The places of the weights. Guesses with a claim have one set, and those without have another.
const BIAS: usize = 0;
const CLAIM: usize = 1;
const PATH_CLAIM: usize = 2;
const DRAFTERS_ODDS: usize = 3;
/// Two: for a token that the drafter has not thought of, and for one that it has.
const AGREEMENT: usize = 4;
const DRAFTERS_BAND: usize = AGREEMENT + 2;
const BANDS: [f32; 6] = [1e-9, 0.01, 0.05, 0.2, 0.5, 0.8];
const PLACE: usize = DRAFTERS_BAND + BANDS.len() + 1;
const DEPTHS: usize = 4;
const RANKS: usize = 3;
const WEIGHTS: usize = PLACE + DEPTHS * RANKS;

/// AdaGrad's step size, and the cap on its sum of squares, by which learning slows but never stops.
const LEARNING_RATE: f32 = 0.4;
const SETTLED: f32 = 100.0;
/// Log odds are cut to this size, and divided by it, so that they learn as fast as the other features.
const LOG_ODDS_UNIT: f32 = 5.0;

/// Each is a weight's place and its factor.
type Features = [(usize, f32); 7];

#[derive(Clone)]
pub struct Trust {
    /// Each weight with the sum of its squared gradients.
    weights: [[f32; 2]; 2 * WEIGHTS],
}

/// At first a claim is taken at its word, and a guess with none is as good as the drafter's doubt.
impl Default for Trust {
    fn default() -> Self {
        let mut weights = [[0.0; 2]; 2 * WEIGHTS];
        weights[DRAFTERS_ODDS][0] = LOG_ODDS_UNIT;
        weights[AGREEMENT + 1][0] = 1.0;
        weights[WEIGHTS + CLAIM][0] = LOG_ODDS_UNIT;
        weights[WEIGHTS + DRAFTERS_ODDS][0] = LOG_ODDS_UNIT / 3.0;
        Self { weights }
    }
}

impl Statistics for Trust {}

fn log_odds(in_favour: f32, against: f32) -> f32 {
    ((in_favour.max(1e-6) / against.max(1e-6)).ln() / LOG_ODDS_UNIT).clamp(-1.0, 1.0)
}

fn drafters_chance(forecast: &[NextToken], token: u32) -> f32 {
    forecast.iter().find(|next| next.token == token).map_or(0.0, |next| next.chance)
}

/// The drafter's chance that none of the guesses comes.
fn unguessed(guesses: &[Guess], forecast: &[NextToken]) -> f32 {
    (1.0 - guesses.iter().map(|guess| drafters_chance(forecast, guess.token)).sum::<f32>())
        .max(1e-6)
}

impl Trust {
    /// Each guess's features and its chance.
    fn rate(&self, guesses: &[Guess], forecast: &[NextToken]) -> Vec<(Features, f32)> {
        let unforeseen = (1.0 - forecast.iter().map(|next| next.chance).sum::<f32>()).max(0.0);
        let unclaimed = 1.0 - guesses.iter().filter_map(|guess| guess.claim).sum::<f32>();
        let unguessed = unguessed(guesses, forecast);
        let rate = |(rank, guess): (usize, &Guess)| {
            let own = drafters_chance(forecast, guess.token);
            let band = BANDS.partition_point(|&least| least <= own);
            let features = [
                (BIAS, 1.0),
                (CLAIM, guess.claim.map_or(0.0, |claim| log_odds(claim, unclaimed))),
                (PATH_CLAIM, guess.path_claim.map_or(0.0, |claim| log_odds(claim, 1.0 - claim))),
                (DRAFTERS_ODDS, log_odds(own + unforeseen / (rank + 1) as f32, unguessed)),
                (AGREEMENT + usize::from(band > 0), 1.0),
                (DRAFTERS_BAND + band, 1.0),
                (PLACE + guess.depth.min(DEPTHS - 1) * RANKS + rank.min(RANKS - 1), 1.0),
            ];
            let set = if guess.claim.is_some() { WEIGHTS } else { 0 };
            let features = features.map(|(place, factor)| (set + place, factor));
            let logit: f32 =
                features.iter().map(|&(place, factor)| self.weights[place][0] * factor).sum();
            (features, logit.clamp(-30.0, 30.0).exp())
        };
        let mut rated: Vec<_> = guesses.iter().enumerate().map(rate).collect();
        let total = 1.0 + rated.iter().map(|entry| entry.1).sum::<f32>();
        rated.iter_mut().for_each(|entry| entry.1 /= total);
        rated
    }

    /// Puts the guesses into the forecast, under `source`.
    pub(super) fn blend(&self, guesses: &[Guess], source: Source, forecast: &mut Vec<NextToken>) {
        let rated = self.rate(guesses, forecast);
        let left = (1.0 - rated.iter().map(|entry| entry.1).sum::<f32>()).max(0.0);
        let factor = left / unguessed(guesses, forecast);
        forecast.retain(|next| guesses.iter().all(|guess| guess.token != next.token));
        forecast.iter_mut().for_each(|next| next.chance = (next.chance * factor).min(left));
        let next =
            |(guess, (_, chance)): (&Guess, _)| NextToken { token: guess.token, chance, source };
        forecast.extend(guesses.iter().zip(rated).map(next));
    }

    /// One step towards the token that really came.
    pub(super) fn learn(&mut self, guesses: &[Guess], forecast: &[NextToken], token: u32) {
        for (guess, (features, chance)) in guesses.iter().zip(self.rate(guesses, forecast)) {
            for (place, factor) in features {
                let gradient = (f32::from(guess.token == token) - chance) * factor;
                let [weight, squares] = &mut self.weights[place];
                *squares = (*squares + gradient * gradient).min(SETTLED);
                *weight += LEARNING_RATE * gradient / (*squares + 1.0).sqrt();
            }
        }
    }
}
