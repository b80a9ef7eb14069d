//! Turns evidence from several sources into calibrated chances for the next token.
//!
//! A fixed back-off rule gives a first estimate, so a new drafter is useful at once. A softmax
//! regression then corrects it. That starts at zero and learns from every accepted token.

use super::ngrams::ORDERS;
use super::recycled::DEPTH;
use super::successors::Successors;
use crate::error::{Result, ensure};
use crate::speculation::draft::Source;
use crate::speculation::tuning::{self, EMPTY_CONTEXT_DOUBT, RECYCLED_DOUBT};
use crate::storage::{Reader, Writer};

/// What each source knows at one place, by its length of context, the shortest first.
pub type Evidence<'a> = [[Option<&'a Successors>; LEVELS]; SOURCES];

const SOURCES: usize = 4;
const LEVELS: usize = ORDERS.len();
const KINDS: usize = SOURCES * LEVELS;

/// The back-off order: longer contexts first, and this request before the memory.
const BACK_OFF: [(Source, usize); 2 * LEVELS + DEPTH + 1] = {
    use Source::*;
    [
        (Request, 7),
        (Memory, 7),
        (Request, 6),
        (Memory, 6),
        (Request, 5),
        (Memory, 5),
        (Request, 4),
        (Memory, 4),
        (Request, 3),
        (Recycled, 2),
        (Memory, 3),
        (Pool, 0),
        (Request, 2),
        (Recycled, 1),
        (Memory, 2),
        (Request, 1),
        (Recycled, 0),
        (Memory, 1),
        (Request, 0),
        (Memory, 0),
    ]
};

// The weights are three tables. A token that a kind of evidence holds: by its count, its share and
// whether it came last. A token: by the longest context in which each source holds it. Any token
// that none holds: by how much each kind of evidence has seen, and how varied that was.
const HELD: usize = 4 * 6 * 2;
const LONGEST_START: usize = KINDS * HELD;
const OTHER_START: usize = LONGEST_START + (LEVELS + 1) * (LEVELS + 1) * (DEPTH + 1);
const OTHER: usize = 6 * 4;
const WEIGHTS: usize = OTHER_START + KINDS * OTHER;

fn bucket(count: u32, steps: &[u32]) -> usize {
    steps.iter().filter(|&&step| count >= step).count()
}

#[derive(Clone, Copy)]
pub struct Candidate {
    pub token: u32,
    pub chance: f32,
    /// The source that gave it the most, and how much.
    pub source: Source,
    most: f32,
    /// For each source, the longest context in which it holds the token.
    longest: [u8; SOURCES],
}

/// The candidates at one place. Its buffers are reused from one place to the next.
#[derive(Clone, Default)]
pub struct Forecast {
    pub candidates: Vec<Candidate>,
    tokens: Vec<u32>,
    logits: Vec<f32>,
    /// Each weight in use, with its candidate. `None` stands for all other tokens.
    features: Vec<(Option<u8>, u16)>,
    other: f32,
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
    const LIMIT: f32 = 4.0;
    /// Caps the sum of squared gradients, so that learning slows but never stops.
    const SETTLED: f32 = 400.0;

    pub fn new() -> Self {
        Self { weights: vec![[0.0; 2]; WEIGHTS], novelty: 0.0 }
    }

    pub fn forecast(&self, evidence: &Evidence, out: &mut Forecast) {
        let unexplained = out.back_off(evidence);
        for (place, candidate) in out.candidates.iter().enumerate() {
            let [request, memory, recycled, _] = candidate.longest.map(usize::from);
            let longest = (request * (LEVELS + 1) + memory) * (DEPTH + 1) + recycled;
            out.features.push((Some(place as u8), (LONGEST_START + longest) as u16));
        }
        out.logits.clear();
        out.logits.resize(out.candidates.len() + 1, 0.0);
        for &(place, feature) in &out.features {
            out.logits[place.map_or(out.candidates.len(), usize::from)] +=
                self.weights[usize::from(feature)][0];
        }
        let corrected = |chance: f32, logit: f32| chance * logit.clamp(-30.0, 30.0).exp();
        out.other = corrected(unexplained, out.logits[out.candidates.len()] + self.novelty);
        let mut total = out.other;
        for (candidate, &logit) in out.candidates.iter_mut().zip(&out.logits) {
            candidate.chance = corrected(candidate.chance, logit);
            total += candidate.chance;
        }
        out.other /= total;
        out.candidates.iter_mut().for_each(|candidate| candidate.chance /= total);
    }

    /// One AdaGrad step towards the token that really came.
    pub fn learn(&mut self, forecast: &Forecast, token: u32) {
        let right =
            forecast.tokens.iter().position(|&other| other == token).map(|place| place as u8);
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
        let weights: Vec<_> =
            bits.as_chunks().0.iter().map(|pair: &[u32; 2]| pair.map(f32::from_bits)).collect();
        let fits = |[weight, squares]: &[f32; 2]| {
            weight.abs() <= Self::LIMIT && (0.0..=Self::SETTLED).contains(squares)
        };
        ensure!(
            bits.len() == 2 * WEIGHTS && weights.iter().all(fits),
            "its calibration is not well formed"
        );
        Ok(Self { weights, novelty: 0.0 })
    }
}

impl Forecast {
    /// Gives each candidate its first estimate, and returns the chance that is left over.
    fn back_off(&mut self, evidence: &Evidence) -> f32 {
        self.candidates.clear();
        self.tokens.clear();
        self.features.clear();
        let mut left = 1.0;
        for (source, level) in BACK_OFF {
            let Some(successors) = evidence[source as usize][level] else { continue };
            let (kind, total, distinct) =
                (source as usize * LEVELS + level, successors.total, successors.iter().count());
            // Room is left for a new token: the more, the shorter the context and the more varied.
            let doubt = match (source, level) {
                (Source::Recycled, _) => total as f32 * RECYCLED_DOUBT[level],
                (_, 0) => EMPTY_CONTEXT_DOUBT,
                (Source::Request, 2..) => tuning::REQUEST_DOUBT + distinct as f32,
                _ => tuning::OTHER_DOUBT + distinct as f32,
            };
            let unit = left / (total as f32 + doubt);
            for (rank, (token, count)) in successors.iter().enumerate() {
                let (gain, place) = (unit * count as f32, self.place(token, source));
                left -= gain;
                let candidate = &mut self.candidates[place];
                candidate.chance += gain;
                candidate.longest[source as usize] =
                    candidate.longest[source as usize].max(level as u8 + 1);
                if gain > candidate.most {
                    (candidate.most, candidate.source) = (gain, source);
                }
                let share =
                    bucket(count * 32, &[total, total * 4, total * 10, total * 20, total * 30]);
                let held = (bucket(count, &[2, 3, 6]) * 6 + share) * 2 + usize::from(rank == 0);
                self.features.push((Some(place as u8), (kind * HELD + held) as u16));
            }
            left = left.max(1e-6);
            let other = bucket(total, &[2, 3, 5, 10, 30]) * 4 + bucket(distinct as u32, &[2, 3, 7]);
            self.features.push((None, (OTHER_START + kind * OTHER + other) as u16));
        }
        left
    }

    fn place(&mut self, token: u32, source: Source) -> usize {
        self.tokens.iter().position(|&other| other == token).unwrap_or_else(|| {
            self.tokens.push(token);
            self.candidates.push(Candidate {
                token,
                chance: 0.0,
                source,
                most: 0.0,
                longest: [0; SOURCES],
            });
            self.tokens.len() - 1
        })
    }
}
