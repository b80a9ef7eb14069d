//! Whether a draft model saves time, and for how many tokens.
//!
//! It runs while its best fixed chain length, at its running acceptance rate, beats both plain decoding and the
//! drafter in tokens a second. While it rests, its record slowly recovers, so in time it is tried again.

use super::source::Costs;
use crate::error::{Result, ensure};
use crate::speculation::salted::Statistics;
use crate::speculation::tuning::{self, WIDEST_DRAFT, WIDTHS};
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

    fn add(&mut self, hit: bool) {
        self.hits = self.hits * tuning::MEMORY + f64::from(hit);
        self.trials = self.trials * tuning::MEMORY + 1.0;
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
    /// The draft model's over all bands.
    overall: Average,
    /// Its latest passes, fading.
    seconds: f64,
    tokens: f64,
    passes: f64,
}

impl Default for DraftModelStats {
    fn default() -> Self {
        let assumed = |chance| Average::assumed(chance, tuning::FIRST_RECORD.1);
        // With the target's own noise, even an unsure token is often right.
        let middle = |band: usize| 0.3 + 0.65 * (band as f64 + 0.5) / BANDS as f64;
        Self {
            bands: std::array::from_fn(|band| assumed(middle(band))),
            phrases: tuning::PHRASE_PRIOR.map(assumed),
            overall: assumed(tuning::FIRST_RECORD.0),
            seconds: 0.0,
            tokens: 0.0,
            passes: 0.0,
        }
    }
}

impl Statistics for DraftModelStats {}

fn lengths() -> impl Iterator<Item = usize> {
    WIDTHS.into_iter().filter(|length| (1..=WIDEST_DRAFT).contains(length))
}

fn band(probability: f64) -> usize {
    ((probability * BANDS as f64) as usize).min(BANDS - 1)
}

impl DraftModelStats {
    /// Notes one forward pass of the draft model, and the tokens that it gave.
    pub fn record_pass(&mut self, seconds: f64, tokens: usize) {
        self.seconds = self.seconds * tuning::MEMORY + seconds.max(0.0);
        self.tokens = self.tokens * tuning::MEMORY + tokens as f64;
        self.passes = self.passes * tuning::MEMORY + 1.0;
    }

    /// Notes that the first `accepted` tokens of a chain with these own probabilities were right.
    pub fn record_chain(&mut self, own: &[f64], accepted: usize) {
        for (place, &probability) in own.iter().enumerate().take(accepted.saturating_add(1)) {
            self.bands[band(probability)].add(place < accepted);
            self.overall.add(place < accepted);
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

    /// What a step gives with a chain of this length.
    fn expected_tokens(&self, length: usize) -> f64 {
        (0..=length).map(|depth| self.overall.share().powi(depth as i32)).sum()
    }

    /// The tokens a second from chains of the best fixed length whose cost is known.
    fn rate(&self, target: Costs, batch_size: usize) -> Option<f64> {
        let rate = |length: usize| {
            let nodes = batch_size * length;
            let seconds =
                nodes as f64 * self.token_seconds()? + target.sober_seconds(batch_size, nodes)?;
            Some(batch_size as f64 * self.expected_tokens(length) / seconds)
        };
        lengths().filter_map(rate).reduce(f64::max)
    }

    /// Whether drafting this step beats plain decoding and `rival_rate`. `catch_up` is the time that the draft model
    /// first needs for tokens that it has not seen, for each token that is likely still to come.
    pub fn should_run(
        &mut self,
        target: Costs,
        batch_size: usize,
        rival_rate: f64,
        catch_up: f64,
    ) -> bool {
        let Some(rate) = self.rate(target, batch_size) else { return true };
        let plain =
            target.seconds(batch_size, 0).map_or(0.0, |seconds| batch_size as f64 / seconds);
        let pays = 1.0 / (1.0 / rate + catch_up) > rival_rate.max(plain);
        if !pays {
            self.overall.hits += tuning::RECOVERY;
            self.overall.trials += tuning::RECOVERY;
            self.tokens += tuning::RECOVERY;
        }
        pays
    }

    /// The chance at which one more token pays for its time, when the step has `nodes` so far.
    pub fn break_even(&self, target: Costs, batch_size: usize, nodes: usize) -> f64 {
        let (Some(token_seconds), Some(plain)) =
            (self.token_seconds(), target.seconds(batch_size, 0))
        else {
            return tuning::UNTIMED_BREAK_EVEN;
        };
        // A chain goes only one token past the widths that have been timed.
        let Some(now) = target.sober_seconds(batch_size, nodes) else { return f64::INFINITY };
        let plain = batch_size as f64 / plain;
        let rate = self.rate(target, batch_size).unwrap_or(0.0).max(plain);
        // Costs are bumpy, so several more tokens may pay where one would not.
        let least = |length: usize| {
            let more = batch_size * length;
            let hoped = || target.seconds(batch_size, nodes + more).filter(|_| length == 1);
            let later = target.sober_seconds(batch_size, nodes + more).or_else(hoped)?;
            let seconds = more as f64 * token_seconds + (later - now).max(0.0);
            Some(seconds * rate / (batch_size as f64 * self.expected_tokens(length - 1)))
        };
        lengths().filter_map(least).fold(f64::INFINITY, f64::min)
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
        self.phrases[overlap.min(BANDS - 1)].add(accepted);
    }
}
