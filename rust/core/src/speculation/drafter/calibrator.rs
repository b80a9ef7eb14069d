//! Turns evidence from several sources into calibrated chances for the next token.
//!
//! A fixed back-off rule gives a first estimate, so a new drafter is useful at once. A softmax
//! regression then corrects it. That starts at zero and learns from every accepted token.

use super::evidence::{Context, Evidence, KINDS, LEVELS};
use super::recycled::DEPTH;
use crate::error::{Result, ensure};
use crate::speculation::draft::Source;
use crate::speculation::guides::NextToken;
use crate::speculation::tuning;
use crate::storage::{Reader, Writer};

// The weights are several tables. A token that a kind of evidence holds: by its count, its share and
// whether it came last. A token: by the longest context in which each source holds it. Any token
// that none holds: by how much each kind of evidence has seen, and how varied that was.
const HELD: usize = 4 * 6 * 2;
const LONGEST_START: usize = KINDS * HELD;
const OTHER_START: usize = LONGEST_START + (LEVELS + 1) * (LEVELS + 1) * (DEPTH + 1);
const OTHER: usize = 6 * 4;
// The rest came with version 2 of the file. A token: by how long ago this request had it, with its
// longest context and with its rarity; by its rarity and the last token's; and by its own id.
const AGES: usize = 12;
const RARITIES: usize = 6;
const AGE_START: usize = OTHER_START + KINDS * OTHER;
const AGE_RARITY_START: usize = AGE_START + AGES * 4;
const RARITY_START: usize = AGE_RARITY_START + AGES * RARITIES;
const ID_START: usize = RARITY_START + RARITIES * RARITIES * 9;
const IDS: usize = 1021;
const WEIGHTS: usize = ID_START + IDS;

/// Most tokenizers number their tokens from the commonest. With any other, this is learnt to be no help.
fn rarity(token: u32) -> usize {
    bucket(token, &[256, 512, 1024, 4096, 16384])
}

fn bucket(count: u32, steps: &[u32]) -> usize {
    steps.iter().filter(|&&step| count >= step).count()
}

#[derive(Clone, Copy)]
struct Candidate {
    token: u32,
    chance: f32,
    /// The source that gave it the most, and how much.
    source: Source,
    most: f32,
    logit: f32,
    /// For each source, the longest context in which it holds the token.
    longest: [u8; 4],
}

/// The candidates at one place. Its buffers are reused from one place to the next.
#[derive(Clone)]
pub struct Forecast {
    candidates: Vec<Candidate>,
    /// A hash table from a token to one more than its place. The evidence cannot fill it.
    places: [u8; 256],
    /// Each weight in use, with its candidate. `None` stands for all other tokens.
    features: Vec<(Option<u8>, u16)>,
    other: f32,
}

impl Default for Forecast {
    fn default() -> Self {
        Self { candidates: Vec::new(), places: [0; 256], features: Vec::new(), other: 0.0 }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Calibrator {
    /// Each weight with the sum of its squared gradients.
    weights: Vec<[f32; 2]>,
    /// How much more often than expected the text has lately gone its own way, as a logit. It moves
    /// fast, and stays with one request.
    novelty: f32,
}

impl Calibrator {
    pub const BYTES: usize = WEIGHTS * size_of::<[f32; 2]>();
    /// What version 1 of the file had, by which a drafter's other parts are still sized.
    pub const FIRST_BYTES: usize = AGE_START * size_of::<[f32; 2]>();
    const LIMIT: f32 = 4.0;
    /// Caps the sum of squared gradients, so that learning slows but never stops.
    const SETTLED: f32 = 400.0;

    pub fn new() -> Self {
        Self { weights: vec![[0.0; 2]; WEIGHTS], novelty: 0.0 }
    }

    /// `age` gives how many tokens ago the text last had a token. Evidence that would give a token less
    /// than `negligible` is passed over. With none passed over, the forecast can be learnt from.
    pub fn forecast(
        &self,
        evidence: &Evidence,
        age: impl Fn(u32) -> Option<usize>,
        negligible: f32,
        out: &mut Forecast,
    ) {
        out.candidates.clear();
        out.places.fill(0);
        let mut features = std::mem::take(&mut out.features);
        features.clear();
        let mut weigh = |place: Option<usize>, feature: usize| {
            if negligible == 0.0 {
                features.push((place.map(|place| place as u8), feature as u16));
            }
            self.weights[feature][0]
        };
        let (mut left, mut passed_over, mut other_logit) = (1.0, 0.0, self.novelty);
        for (kind, tally) in evidence.in_order() {
            let (number, total, distinct) = (kind.number(), tally.total, tally.distinct());
            let other = bucket(total, &[2, 3, 5, 10, 30]) * 4 + bucket(distinct, &[2, 3, 7]);
            other_logit += weigh(None, OTHER_START + number * OTHER + other);
            let unit = left / (total as f32 + kind.escape_count(total, distinct));
            let shares = [total, total * 4, total * 10, total * 20, total * 30];
            for (rank, (token, count)) in tally.iter().enumerate() {
                let gain = unit * count as f32;
                left -= gain;
                let entry = out.entry(token);
                if out.places[entry] == 0 && gain < negligible {
                    passed_over += gain;
                    continue;
                }
                let place = out.place(entry, token);
                let held = (bucket(count, &[2, 3, 6]) * 6 + bucket(count * 32, &shares)) * 2;
                let candidate = &mut out.candidates[place];
                candidate.chance += gain;
                candidate.logit +=
                    weigh(Some(place), number * HELD + held + usize::from(rank == 0));
                if let Context::Suffix(level) = kind.context {
                    let longest = &mut candidate.longest[kind.source as usize];
                    *longest = (*longest).max(level as u8 + 1);
                }
                if gain > candidate.most {
                    (candidate.most, candidate.source) = (gain, kind.source);
                }
            }
            left = left.max(1e-6);
        }
        let corrected = |chance: f32, logit: f32| chance * logit.clamp(-30.0, 30.0).exp();
        out.other = corrected(left, other_logit) + passed_over;
        let (mut total, last_rarity) = (out.other, rarity(evidence.last_token));
        for (place, candidate) in out.candidates.iter_mut().enumerate() {
            let [request, memory, recycled, _] = candidate.longest.map(usize::from);
            let longest = (request * (LEVELS + 1) + memory) * (DEPTH + 1) + recycled;
            let age =
                age(candidate.token).map_or(0, |age| 1 + (age.ilog2() as usize).min(AGES - 2));
            let own = rarity(candidate.token);
            let pair = (last_rarity * RARITIES + own) * 9;
            let [near, far] =
                [request, memory.max(recycled)].map(|longest| longest.clamp(1, 3) - 1);
            for feature in [
                LONGEST_START + longest,
                AGE_START + age * 4 + request.max(memory).min(3),
                AGE_RARITY_START + age * RARITIES + own,
                RARITY_START + pair + near * 3 + far,
                ID_START + candidate.token as usize % IDS,
            ] {
                candidate.logit += weigh(Some(place), feature);
            }
            candidate.chance = corrected(candidate.chance, candidate.logit);
            total += candidate.chance;
        }
        out.other /= total;
        out.candidates.iter_mut().for_each(|candidate| candidate.chance /= total);
        out.features = features;
    }

    /// One AdaGrad step towards the token that really came.
    pub fn learn(&mut self, forecast: &Forecast, token: u32) {
        let right = forecast.places[forecast.entry(token)].checked_sub(1);
        self.novelty = tuning::NOVELTY_MEMORY * self.novelty
            + tuning::NOVELTY_RATE * (f32::from(right.is_none()) - forecast.other);
        for &(place, feature) in &forecast.features {
            let chance = place
                .map_or(forecast.other, |place| forecast.candidates[usize::from(place)].chance);
            let gradient = f32::from(place == right) - chance;
            let [weight, squares] = &mut self.weights[usize::from(feature)];
            *squares = (*squares + gradient * gradient).min(Self::SETTLED);
            *weight = (*weight + tuning::LEARNING_RATE * gradient / (*squares + 1.0).sqrt())
                .clamp(-Self::LIMIT, Self::LIMIT);
        }
    }

    /// Takes over what a request learnt. Where others have learnt too since `start`, they share.
    pub fn merge(&mut self, start: &Self, end: &Self) {
        for ((own, start), end) in self.weights.iter_mut().zip(&start.weights).zip(&end.weights) {
            if own == start {
                *own = *end;
            } else if end != start {
                *own = [(own[0] + end[0]) / 2.0, own[1].max(end[1])];
            }
        }
    }

    pub fn write(&self, writer: &mut Writer) {
        writer.list(
            &self.weights.as_flattened().iter().map(|value| value.to_bits()).collect::<Vec<_>>(),
        );
    }

    pub fn read(reader: &mut Reader) -> Result<Self> {
        let bits = reader.list()?;
        let count = if reader.version() == 1 { AGE_START } else { WEIGHTS };
        let mut weights: Vec<_> =
            bits.as_chunks().0.iter().map(|pair: &[u32; 2]| pair.map(f32::from_bits)).collect();
        let fits = |[weight, squares]: &[f32; 2]| {
            weight.abs() <= Self::LIMIT && (0.0..=Self::SETTLED).contains(squares)
        };
        ensure!(
            bits.len() == 2 * count && weights.iter().all(fits),
            "its calibration is not well formed"
        );
        weights.resize(WEIGHTS, [0.0; 2]);
        Ok(Self { weights, novelty: 0.0 })
    }
}

impl Forecast {
    pub fn next_tokens(&self) -> impl Iterator<Item = NextToken> {
        let candidates = self.candidates.iter();
        candidates.map(|&Candidate { token, chance, source, .. }| NextToken {
            token,
            chance,
            source,
        })
    }

    /// Where in `places` the token is, or would go.
    fn entry(&self, token: u32) -> usize {
        let mut entry = (token.wrapping_mul(0x9e37_79b9) >> 24) as u8;
        while let Some(place) = self.places[usize::from(entry)].checked_sub(1)
            && self.candidates[usize::from(place)].token != token
        {
            entry = entry.wrapping_add(1);
        }
        entry.into()
    }

    fn place(&mut self, entry: usize, token: u32) -> usize {
        if self.places[entry] == 0 {
            let (source, longest) = (Source::Request, [0; 4]);
            self.candidates.push(Candidate {
                token,
                chance: 0.0,
                source,
                most: 0.0,
                logit: 0.0,
                longest,
            });
            self.places[entry] = self.candidates.len() as u8;
        }
        usize::from(self.places[entry] - 1)
    }
}
