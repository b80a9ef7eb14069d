//! Whether a draft model saves time, and for how many tokens.
//!
//! It runs while its best fixed chain length, at its running acceptance rate, beats both plain decoding and the
//! drafter in tokens a second. Otherwise it gets a new trial now and then, with exponential back-off.

use super::source::Costs;
use crate::error::{Result, ensure};
use crate::speculation::salted::Store;
use crate::speculation::tuning::{self, ASSUMED_ACCEPTANCE, BACK_OFF, WIDEST_DRAFT, WIDTHS};
use crate::storage::{Reader, Writer};

const BANDS: usize = 8;

/// A share of hits, in which older trials count for less.
#[derive(Clone, Copy, Debug)]
struct Average {
    hits: f64,
    trials: f64,
}

impl Average {
    fn assumed(share: f64, trials: f64) -> Self {
        Self { hits: share * trials, trials }
    }

    fn add(&mut self, hit: bool, memory: f64) {
        *self =
            Self { hits: self.hits * memory + f64::from(hit), trials: self.trials * memory + 1.0 };
    }

    fn share(self) -> f64 {
        self.hits / self.trials
    }
}

/// What has been learnt about one draft model.
#[derive(Clone, Debug)]
pub struct DraftModelStats {
    /// How often a token is accepted, in each band of the draft model's own probability.
    bands: [Average; BANDS],
    /// The same for the pool's tokens, by their overlap with the sequence.
    phrases: [Average; BANDS],
    /// The draft model's over all bands, with a shorter memory.
    overall: Average,
    /// Its latest passes, fading.
    seconds: f64,
    tokens: f64,
    passes: f64,
    /// Steps since it last ran, and how many may go by before it is tried again.
    idle: u32,
    back_off: u32,
    /// Tokens accepted since the last trial began.
    accepted: usize,
    /// Drafts in a row of which nothing was accepted.
    misses: u32,
}

impl Default for DraftModelStats {
    fn default() -> Self {
        let ((base, slope, trials), (phrases, phrase_trials)) =
            (tuning::BAND_PRIOR, tuning::PHRASE_PRIOR);
        Self {
            bands: std::array::from_fn(|band| {
                Average::assumed(base + slope * (band as f64 + 0.5) / BANDS as f64, trials)
            }),
            phrases: phrases.map(|chance| Average::assumed(chance, phrase_trials)),
            overall: Average::assumed(ASSUMED_ACCEPTANCE, tuning::FIRST_TRIAL_WEIGHT),
            seconds: 0.0,
            tokens: 0.0,
            passes: 0.0,
            idle: 0,
            back_off: BACK_OFF.0,
            accepted: 0,
            misses: 0,
        }
    }
}

impl Store for DraftModelStats {
    fn empty(&self) -> Self {
        Self::default()
    }

    fn bytes(&self) -> usize {
        size_of::<Self>()
    }

    /// Room for some thousands of salts.
    fn max_bytes(&self) -> usize {
        4 << 20
    }
}

fn band(probability: f64) -> usize {
    ((probability * BANDS as f64) as usize).min(BANDS - 1)
}

impl DraftModelStats {
    /// Notes one forward pass of the draft model, and the tokens that it gave.
    pub fn record_pass(&mut self, seconds: f64, tokens: usize) {
        self.seconds = self.seconds * tuning::TIME_MEMORY + seconds.max(0.0);
        self.tokens = self.tokens * tuning::TIME_MEMORY + tokens as f64;
        self.passes = self.passes * tuning::TIME_MEMORY + 1.0;
    }

    /// Notes that the first `accepted` tokens of a chain with these own probabilities were right.
    pub fn record_chain(&mut self, own: &[f64], accepted: usize) {
        for (place, &probability) in own.iter().enumerate().take(accepted.saturating_add(1)) {
            self.bands[band(probability)].add(place < accepted, tuning::BAND_MEMORY);
            self.overall.add(place < accepted, tuning::OVERALL_MEMORY);
        }
        if !own.is_empty() {
            self.misses = if accepted == 0 { self.misses.saturating_add(1) } else { 0 };
        }
        self.accepted += accepted.min(own.len());
        if self.accepted >= tuning::CONVINCING_TOKENS {
            self.back_off = BACK_OFF.0;
        }
    }

    /// The chance that each token of a chain is accepted.
    pub(crate) fn chances<'a>(&'a self, own: &'a [f64]) -> impl Iterator<Item = f64> + 'a {
        own.iter().scan(1.0, |chance, &probability| {
            *chance *= self.bands[band(probability)].share();
            Some(*chance)
        })
    }

    /// The draft model's time for a token, once there are two passes to go by.
    fn token_seconds(&self) -> Option<f64> {
        (self.passes > 1.0 && self.tokens > 0.0).then(|| self.seconds / self.tokens)
    }

    /// The tokens a second from chains of the best fixed length.
    fn rate(&self, target: Costs, batch_size: usize) -> Option<f64> {
        let (acceptance, token_seconds) = (self.overall.share(), self.token_seconds()?);
        let rate = |&length: &usize| {
            let tokens: f64 = (0..=length).map(|depth| acceptance.powi(depth as i32)).sum();
            let nodes = batch_size * length;
            Some(
                batch_size as f64 * tokens
                    / (nodes as f64 * token_seconds + target.seconds(batch_size, nodes)?),
            )
        };
        WIDTHS[1..]
            .iter()
            .take_while(|&&length| length <= WIDEST_DRAFT)
            .filter_map(rate)
            .reduce(f64::max)
    }

    /// Whether to draft this step: if that beats plain decoding and `rival_rate`, or ever more seldom to
    /// see whether things have changed. `catch_up` is the time that the draft model first needs for sequence
    /// that it has not seen, for each token that is likely still to come.
    pub fn should_run(
        &mut self,
        target: Costs,
        batch_size: usize,
        rival_rate: f64,
        catch_up: f64,
    ) -> bool {
        if target.measured().is_some_and(|costs| costs.lock().lacks_plain_step(batch_size)) {
            return false;
        }
        let plain =
            target.seconds(batch_size, 0).map_or(0.0, |seconds| batch_size as f64 / seconds);
        let beats_rivals = |rate: f64| 1.0 / (1.0 / rate + catch_up) > rival_rate.max(plain);
        let pays = self.rate(target, batch_size).is_none_or(beats_rivals);
        if pays && self.misses < tuning::MOST_MISSES * batch_size as u32 {
            return true;
        }
        self.idle = self.idle.saturating_add(1);
        let is_due = self.idle > self.back_off && catch_up * plain <= tuning::TRIAL_CATCH_UP;
        if is_due {
            self.begin_trial(
                tuning::LATER_TRIAL_WEIGHT,
                (self.back_off * BACK_OFF.1).min(BACK_OFF.2),
            );
        }
        is_due
    }

    /// A new sequence may suit the draft model, whatever the last one did.
    pub fn start_afresh(&mut self) {
        self.misses = 0;
        self.begin_trial(tuning::FIRST_TRIAL_WEIGHT, BACK_OFF.0);
    }

    fn begin_trial(&mut self, weight: f64, back_off: u32) {
        self.overall = Average::assumed(ASSUMED_ACCEPTANCE, weight);
        (self.idle, self.accepted, self.back_off) = (0, 0, back_off);
    }

    /// The chance at which one more token pays for its time, when the step has `nodes` so far.
    pub fn break_even(&self, target: Costs, batch_size: usize, nodes: usize) -> f64 {
        let measured = || {
            // Measured times are bumpy, so one more node costs the slope over the next several.
            let more = nodes + 2 * batch_size;
            let node_seconds = (target.seconds(batch_size, nodes + more)?
                - target.seconds(batch_size, nodes)?)
            .max(0.0)
                / more as f64;
            let rate = self
                .rate(target, batch_size)?
                .max(batch_size as f64 / target.seconds(batch_size, 0)?);
            Some((self.token_seconds()? + node_seconds) * rate)
        };
        measured().unwrap_or(tuning::UNTIMED_BREAK_EVEN)
    }

    /// The chance of one more token after those with these own probabilities. It must not depend on that
    /// token, which would bias the rules for sampled drafts.
    pub fn next_chance(&self, own: &[f64]) -> f64 {
        self.chances(own).last().unwrap_or(1.0) * self.overall.share()
    }

    /// What outlasts a request: the shares of hits, and the time of a token.
    pub(crate) fn write(&self, writer: &mut Writer) {
        let averages = self.bands.iter().chain(&self.phrases);
        averages
            .flat_map(|average| [average.hits, average.trials])
            .chain([self.seconds, self.tokens, self.passes])
            .for_each(|value| writer.f64(if value < 1e-100 { 0.0 } else { value }));
    }

    pub(crate) fn read(reader: &mut Reader) -> Result<Self> {
        let mut stats = Self::default();
        for average in stats.bands.iter_mut().chain(&mut stats.phrases) {
            let (hits, trials) = (reader.amount()?, reader.amount()?);
            ensure!(trials > 0.0 && hits <= trials, "it has {hits} hits in {trials} trials");
            *average = Average { hits, trials };
        }
        (stats.seconds, stats.tokens, stats.passes) =
            (reader.amount()?, reader.amount()?, reader.amount()?);
        Ok(stats)
    }

    /// The chance of a pool's token, given its parent, by how many tokens lead to it.
    pub(crate) fn phrase_chance(&self, overlap: usize) -> f64 {
        self.phrases[overlap.min(BANDS - 1)].share()
    }

    pub(crate) fn record_phrase(&mut self, overlap: usize, accepted: bool) {
        self.phrases[overlap.min(BANDS - 1)].add(accepted, tuning::BAND_MEMORY);
    }
}
