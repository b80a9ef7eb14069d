//! Whether a draft model pays, and for how many tokens.

use crate::speculation::{CostModel, WIDTHS};

const BANDS: usize = 8;

/// What has been learnt about one draft model.
#[derive(Clone, Debug)]
pub struct Payoff {
    /// Accepted and judged tokens, in each band of the draft model's own probability.
    bands: [[f64; 2]; BANDS],
    /// The same for the pool's tokens, by their overlap with the text.
    phrases: [[f64; 2]; BANDS],
    /// The draft model's over all bands, with a shorter memory.
    overall: [f64; 2],
    /// The seconds, tokens and passes of its latest passes, fading.
    work: [f64; 3],
    /// Steps since it last ran, and how many may go by before it is tried again.
    idle: u32,
    patience: u32,
    /// Tokens accepted since the last trial began.
    accepted: usize,
    /// Drafts in a row of which nothing was accepted.
    misses: u32,
    /// Whether any token of this request was rejected.
    has_erred: bool,
}

impl Default for Payoff {
    /// Starts from a few made-up trials in which a token is accepted somewhat more often than its
    /// probability says, as holds for models of one family.
    fn default() -> Self {
        let bands = std::array::from_fn(|band| {
            [4.0 * (0.3 + 0.65 * (band as f64 + 0.5) / BANDS as f64), 4.0]
        });
        Self {
            bands,
            phrases: [0.08, 0.2, 0.4, 0.55, 0.7, 0.8, 0.88, 0.9].map(|chance| [6.0 * chance, 6.0]),
            overall: [Self::HOPE, 1.0],
            work: [0.0; 3],
            idle: 0,
            patience: Self::LEAST_PATIENCE,
            accepted: 0,
            misses: 0,
            has_erred: false,
        }
    }
}

fn band(probability: f64) -> usize {
    ((probability * BANDS as f64) as usize).min(BANDS - 1)
}

fn fade([hits, trials]: [f64; 2], kept: f64, hit: bool) -> [f64; 2] {
    [hits * kept + f64::from(hit), trials * kept + 1.0]
}

impl Payoff {
    const LEAST_PATIENCE: u32 = 4;
    /// The share of accepted tokens that a trial starts by assuming.
    const HOPE: f64 = 0.85;
    const MOST_PATIENCE: u32 = 256;
    /// In seconds. A step of the target that takes longer is one that its caller waits for.
    const SLOW_STEP: f64 = 0.02;

    /// Notes one forward pass of the draft model.
    pub fn record_pass(&mut self, seconds: f64, tokens: usize) {
        let new = [seconds.max(0.0), tokens as f64, 1.0];
        self.work = std::array::from_fn(|place| self.work[place] * 0.95 + new[place]);
    }

    /// Notes that the first `accepted` tokens of a draft with these own probabilities were right.
    pub fn record_draft(&mut self, own: &[f64], accepted: usize) {
        for (place, &probability) in own.iter().enumerate().take(accepted.saturating_add(1)) {
            let band = &mut self.bands[band(probability)];
            *band = fade(*band, 0.98, place < accepted);
            self.overall = fade(self.overall, 0.95, place < accepted);
        }
        if !own.is_empty() {
            self.misses = if accepted == 0 { self.misses.saturating_add(1) } else { 0 };
        }
        self.has_erred |= accepted < own.len();
        self.accepted += accepted.min(own.len());
        if self.accepted >= 16 {
            self.patience = Self::LEAST_PATIENCE;
        }
    }

    fn average(&self) -> f64 {
        self.overall[0] / self.overall[1]
    }

    /// The chance that each token of a draft is accepted.
    pub(crate) fn reach<'a>(&'a self, own: &'a [f64]) -> impl Iterator<Item = f64> + 'a {
        own.iter().scan(1.0, |reach, &probability| {
            let [accepted, judged] = self.bands[band(probability)];
            *reach *= accepted / judged;
            Some(*reach)
        })
    }

    /// The draft model's time for a token, once there are enough passes to trust.
    fn token_seconds(&self) -> Option<f64> {
        (self.work[2] > 1.5 && self.work[1] > 0.0).then(|| self.work[0] / self.work[1])
    }

    /// The tokens a second from drafts of the best fixed length.
    fn rate(&self, target: &CostModel) -> Option<f64> {
        let (average, token_seconds) = (self.average(), self.token_seconds()?);
        let rate = |width: usize| {
            let tokens: f64 = (0..=width).map(|depth| average.powi(depth as i32)).sum();
            Some(tokens / (width as f64 * token_seconds + target.seconds(width)?))
        };
        WIDTHS[1..].iter().filter_map(|&width| rate(width)).reduce(f64::max)
    }

    /// Whether to draft this step: if that beats plain decoding and `rival_rate`, if a token's
    /// chance reaches `bar`, or ever more seldom to see whether things have changed.
    pub fn should_run(&mut self, target: &CostModel, rival_rate: f64, bar: f64) -> bool {
        if target.lacks_plain_step() && self.average() < bar {
            return false;
        }
        let plain = target.seconds(0).map_or(0.0, f64::recip);
        let pays = self.rate(target).is_none_or(|rate| rate > rival_rate.max(plain));
        if self.misses < 4 && (pays || self.average() >= bar) {
            return true;
        }
        self.idle += 1;
        let is_due = self.idle > self.patience;
        if is_due {
            // The lighter the hope, the sooner a miss ends the trial.
            self.hope_again(2.0, (self.patience * 4).min(Self::MOST_PATIENCE));
        }
        is_due
    }

    /// A new text may suit the draft model, whatever the last one did.
    pub fn start_request(&mut self) {
        (self.misses, self.has_erred) = (0, false);
        self.hope_again(5.0, Self::LEAST_PATIENCE);
    }

    fn hope_again(&mut self, trials: f64, patience: u32) {
        self.overall = [Self::HOPE * trials, trials];
        (self.idle, self.accepted, self.patience) = (0, 0, patience);
    }

    /// Whether to draw one more token after those with these own probabilities. The answer never
    /// depends on that token, which would bias the rules for sampled drafts.
    pub fn should_extend(&self, target: &CostModel, own: &[f64], bar: f64) -> bool {
        let (len, gain) = (own.len(), self.reach(own).last().unwrap_or(1.0) * self.average());
        let break_even = || {
            // Measured times are bumpy, so one more node costs the slope over the next several.
            let node_seconds =
                (target.seconds(2 * len + 2)? - target.seconds(len)?).max(0.0) / (len + 2) as f64;
            Some(
                (self.token_seconds()? + node_seconds)
                    * self.rate(target)?.max(target.seconds(0)?.recip()),
            )
        };
        let break_even = break_even().unwrap_or(0.3);
        // The caller's `bar` keeps the steps few, but not once wasted nodes cost time that is felt.
        let wastes_time = self.has_erred && target.seconds(0) > Some(Self::SLOW_STEP);
        gain >= if wastes_time { break_even } else { break_even.min(bar) }
    }

    /// The chance of a pool's token, given its parent, by how many tokens lead to it.
    pub(crate) fn phrase_chance(&self, overlap: usize) -> f64 {
        let [accepted, judged] = self.phrases[overlap.min(BANDS - 1)];
        accepted / judged
    }

    pub(crate) fn record_phrase(&mut self, overlap: usize, accepted: bool) {
        let band = &mut self.phrases[overlap.min(BANDS - 1)];
        *band = fade(*band, 0.98, accepted);
    }
}
