//! The sampler by its plain definition: whole rows, sorts, and the platform's own exp and ln.

use tokendraw_core::sampling::noise::Noise;
use tokendraw_core::sampling::{Breaker, Settings, Stage};

/// The fast path sums `f32` weights, so a cut this near to its boundary may fall either way.
const NEAR: f64 = 3e-6;

fn rounded(logit: f64) -> f64 {
    (logit as f32).clamp(f32::MIN, f32::MAX).into()
}

/// One step. Logits are kept before the temperature.
pub struct Oracle<'a> {
    settings: &'a Settings,
    history: &'a [u32],
    prompt_len: usize,
    /// The survivors, the likeliest first.
    pub tokens: Vec<(u32, f64)>,
    temperature: f64,
    /// Whether some cut was too near to call.
    pub near: bool,
}

impl<'a> Oracle<'a> {
    /// `row` has -inf for tokens that are masked or absent.
    pub fn new(settings: &'a Settings, history: &'a [u32], prompt_len: usize, row: &[f32]) -> Self {
        let n = settings.no_repeat_ngram;
        let banned = |token: u32| {
            let text = [history, &[token]].concat();
            settings.banned_sequences.iter().any(|sequence| text.ends_with(sequence))
                || (n > 0 && history.windows(n).any(|gram| text.ends_with(gram)))
                || (history.len() - prompt_len < settings.min_tokens
                    && settings.end_tokens().contains(&token))
        };
        let mut logits: Vec<f64> = row
            .iter()
            .take(settings.vocab_size.unwrap_or(usize::MAX))
            .map(|&logit| logit.into())
            .collect();
        for &(token, bias) in &settings.logit_bias {
            let sum = logits[token as usize] + bias;
            logits[token as usize] = if sum.is_finite() { rounded(sum) } else { sum };
        }
        let tokens = (0..)
            .zip(logits)
            .filter(|&(token, logit)| logit.is_finite() && !banned(token))
            .collect();
        let mut oracle =
            Self { settings, history, prompt_len, tokens, temperature: 1.0, near: false };
        oracle.sort();
        oracle
    }

    fn sort(&mut self) {
        self.tokens.sort_by(|a, b| b.1.partial_cmp(&a.1).unwrap().then(a.0.cmp(&b.0)));
    }

    fn log_weights(&self) -> Vec<f64> {
        self.tokens.iter().map(|token| (token.1 - self.tokens[0].1) / self.temperature).collect()
    }

    pub fn logprobs(&self) -> Vec<f64> {
        let log_mass = self.log_weights().iter().map(|weight| weight.exp()).sum::<f64>().ln();
        self.log_weights().iter().map(|weight| weight - log_mass).collect()
    }

    pub fn probs(&self) -> Vec<f64> {
        self.logprobs().into_iter().map(f64::exp).collect()
    }

    fn entropy(&self) -> f64 {
        self.logprobs().iter().map(|logprob| -logprob * logprob.exp()).sum()
    }

    fn count_reaching(&mut self, values: &[f64], threshold: f64, near: f64) -> usize {
        self.near |= values.iter().any(|value| (value - threshold).abs() <= near);
        values.iter().filter(|&&value| value >= threshold).count()
    }

    fn keep_reaching(&mut self, values: &[f64], threshold: f64, min_keep: usize) {
        let count = self.count_reaching(values, threshold, NEAR * (1.0 + threshold.abs()));
        self.tokens.truncate(count.max(min_keep).max(1));
    }

    /// Keeps the shortest prefix of the present order with that much mass.
    fn keep_mass(&mut self, probs: &[f64], share: f64) {
        let before: Vec<_> = probs
            .iter()
            .scan(0.0, |sum, prob| Some(-std::mem::replace(sum, *sum + prob)))
            .collect();
        let count = 1 + self.count_reaching(&before[1..], -share, NEAR);
        self.tokens.truncate(count.max(self.settings.min_keep));
    }

    fn window(&self, window: Option<usize>, with_prompt: bool) -> &'a [u32] {
        let start = self.history.len().saturating_sub(window.unwrap_or(usize::MAX));
        &self.history[start.max(if with_prompt { 0 } else { self.prompt_len })..]
    }

    fn penalised(&self, token: u32, logit: f64) -> f64 {
        let (settings, scope) = (self.settings, self.settings.prompt_counts_for);
        let count = |with_prompt| {
            self.window(settings.penalty_window, with_prompt)
                .iter()
                .filter(|&&seen| seen == token)
                .count() as f64
        };
        let repeat = if count(scope.repeat) > 0.0 { settings.repeat_penalty } else { 1.0 };
        let loss = count(scope.frequency) * settings.frequency_penalty
            + count(scope.presence).min(1.0) * settings.presence_penalty;
        rounded(if logit > 0.0 { logit / repeat } else { logit * repeat }) - loss * self.temperature
    }

    fn dry_loss(&self, token: u32) -> f64 {
        let settings = self.settings;
        let text = self.window(settings.dry_window, settings.prompt_counts_for.dry);
        let breakers = || {
            settings.dry_breakers.iter().filter_map(|breaker| {
                if let Breaker::Tokens(ids) = breaker { Some(ids) } else { None }
            })
        };
        let end_of_breaker = |start: usize| {
            breakers()
                .filter(|ids| text[start..].starts_with(ids))
                .map(|ids| start + ids.len())
                .max()
        };
        let matched = |place: usize| {
            text[..place].iter().rev().zip(text.iter().rev()).take_while(|(a, b)| a == b).count()
        };
        let Some(longest) =
            (0..text.len()).filter(|&place| text[place] == token).map(matched).max()
        else {
            return 0.0;
        };
        let length =
            longest.min(text.len() - (0..text.len()).rev().find_map(end_of_breaker).unwrap_or(0));
        if length < settings.dry_allowed_length || breakers().any(|ids| ids[..] == [token]) {
            return 0.0;
        }
        settings.dry_multiplier
            * settings.dry_base.powf((length - settings.dry_allowed_length) as f64)
    }

    /// XTC's coin must be certain to land one way.
    pub fn apply(&mut self, stage: Stage) {
        let settings = self.settings;
        let (logprobs, entropy, count) = (self.logprobs(), self.entropy(), self.tokens.len());
        let before = self.tokens.clone();
        match stage {
            Stage::Penalties => {
                self.tokens = self
                    .tokens
                    .iter()
                    .map(|&(token, logit)| (token, rounded(self.penalised(token, logit))))
                    .collect()
            }
            Stage::Dry if settings.dry_multiplier != 0.0 => {
                self.tokens = self
                    .tokens
                    .iter()
                    .map(|&(token, logit)| {
                        (token, rounded(logit - self.dry_loss(token) * self.temperature))
                    })
                    .collect();
            }
            Stage::Temperature => {
                let (mut temperature, range) = (settings.temperature, settings.dynatemp_range);
                if range > 0.0 && count > 1 {
                    let low = (temperature - range).max(0.0);
                    temperature = low
                        + (temperature + range - low)
                            * (entropy / (count as f64).ln()).powf(settings.dynatemp_exponent);
                    self.near |= entropy < 1e-6;
                }
                if temperature > 0.0 {
                    self.temperature = temperature
                } else {
                    self.tokens.truncate(1)
                }
            }
            Stage::TopNSigma if settings.top_n_sigma > 0.0 => {
                let gaps = self.log_weights();
                let mean = gaps.iter().sum::<f64>() / count as f64;
                let reach = settings.top_n_sigma
                    * (gaps.iter().map(|gap| (gap - mean).powi(2)).sum::<f64>() / count as f64)
                        .sqrt();
                let kept = self.count_reaching(&gaps, -reach, NEAR * reach - f64::MIN_POSITIVE);
                self.tokens.truncate(kept);
            }
            Stage::TopK if settings.top_k > 0 => self.tokens.truncate(settings.top_k),
            Stage::TopP if settings.top_p < 1.0 => self.keep_mass(&self.probs(), settings.top_p),
            Stage::MinP if settings.min_p > 0.0 => {
                self.keep_reaching(&self.log_weights(), settings.min_p.ln(), settings.min_keep)
            }
            Stage::Typical if settings.typical_p < 1.0 => self.typical(&logprobs, entropy),
            Stage::Epsilon if settings.epsilon_cutoff > 0.0 => {
                self.keep_reaching(&logprobs, settings.epsilon_cutoff.ln(), settings.min_keep)
            }
            Stage::Eta if settings.eta_cutoff > 0.0 => {
                let cutoff = settings.eta_cutoff.min(settings.eta_cutoff.sqrt() * (-entropy).exp());
                self.keep_reaching(&logprobs, cutoff.ln(), settings.min_keep);
            }
            Stage::Xtc if settings.xtc_probability == 1.0 => {
                let dropped = self
                    .count_reaching(&logprobs, settings.xtc_threshold.ln(), NEAR)
                    .saturating_sub(1);
                if count - dropped >= settings.min_keep {
                    self.tokens.drain(..dropped);
                }
            }
            Stage::TopA if settings.top_a > 0.0 => {
                let cutoff = settings.top_a.ln() + 2.0 * logprobs[0];
                self.keep_reaching(&logprobs, cutoff, settings.min_keep);
            }
            Stage::TailFree if settings.tail_free < 1.0 => self.tail_free(),
            Stage::TopH if settings.top_h.is_some() => self.top_h(),
            Stage::Smoothing if settings.smoothing_factor > 0.0 => self.smooth(),
            _ => {}
        }
        self.sort();
        // A dynamic temperature is known only to rounding, and so is a loss that it scales.
        if settings.dynatemp_range > 0.0
            && self.temperature != 1.0
            && matches!(stage, Stage::Penalties | Stage::Dry)
        {
            let close = |pair: &&[(u32, f64)]| {
                pair[0].1 - pair[1].1 <= NEAR * (self.temperature + pair[0].1.abs())
            };
            let before: std::collections::HashMap<_, _> = before.into_iter().collect();
            let has_moved = |&(token, logit): &(u32, f64)| before[&token] != logit;
            self.near |= self.tokens.windows(2).filter(close).flatten().any(has_moved);
        }
    }

    /// How many of `terms` can be summed within a `share` of them all, each known to within `error`.
    fn count_within(&mut self, terms: &[f64], share: f64, error: f64) -> usize {
        let (total, mut sum): (f64, f64) = (terms.iter().sum(), 0.0);
        let within = |term: &&f64| {
            sum += *term;
            self.near |= (sum - share * total).abs() < NEAR * total + error;
            sum <= share * total
        };
        terms.iter().take_while(within).count()
    }

    fn tail_free(&mut self) {
        let probs = self.probs();
        let bends: Vec<_> =
            probs.windows(3).map(|p| ((p[0] - p[1]) - (p[1] - p[2])).abs()).collect();
        let is_flat = self.tokens[0].1 == self.tokens[probs.len() - 1].1;
        let error = if is_flat { 0.0 } else { 1e-12 };
        let count = 1 + self.count_within(&bends, self.settings.tail_free, error);
        self.tokens.truncate(count.max(self.settings.min_keep));
    }

    fn top_h(&mut self) {
        self.tokens.truncate(100);
        let terms: Vec<_> = self.logprobs().iter().map(|log| -log * log.exp()).collect();
        if let Some(share) = self.settings.top_h.filter(|&share| share < 1.0 && terms.len() > 1) {
            let count = self.count_within(&terms, share, 1e-12);
            self.tokens.truncate(count.max(1));
        }
    }

    fn smooth(&mut self) {
        let Settings { smoothing_factor: f, smoothing_curve: c, .. } = *self.settings;
        let (best, gaps) = (self.tokens[0].1, self.log_weights());
        for (token, d) in self.tokens.iter_mut().zip(gaps) {
            let new = -f * (3.0 - c) / 2.0 * d.powi(2) + f * (c - 1.0) / 2.0 * d.powi(3);
            token.1 = rounded(best + new * self.temperature);
        }
        // A dynamic temperature is known only to rounding, and so then is every logit.
        self.near |= self.settings.dynatemp_range > 0.0 && self.temperature != 1.0;
    }

    fn typical(&mut self, logprobs: &[f64], entropy: f64) {
        let distance = |logprob: f64| (-logprob - entropy).abs();
        let mut ranked: Vec<_> =
            self.tokens.iter().copied().zip(logprobs.iter().copied()).collect();
        ranked.sort_by(|a, b| distance(a.1).total_cmp(&distance(b.1)).then(a.0.0.cmp(&b.0.0)));
        self.tokens = ranked.iter().map(|entry| entry.0).collect();
        self.keep_mass(
            &ranked.iter().map(|entry| entry.1.exp()).collect::<Vec<_>>(),
            self.settings.typical_p,
        );
        let ((_, logit), edge) = ranked[self.tokens.len() - 1];
        let rival = |other: &((u32, f64), f64)| {
            other.0.1 != logit
                && (distance(other.1) - distance(edge)).abs() <= NEAR * (1.0 + edge.abs())
        };
        self.near |= self.tokens.len() < ranked.len() && ranked.iter().any(rival);
    }

    /// The cut or reshaping of mirostat or the adaptive target, by llama.cpp's rules. Returns the
    /// probabilities by which each token would move the state.
    pub fn steer(&mut self, state: [f64; 2], vocab_size: usize) -> Vec<(u32, f64)> {
        let by_token = |oracle: &Self| {
            oracle.tokens.iter().map(|token| token.0).zip(oracle.probs()).collect::<Vec<_>>()
        };
        if let Some(target) = self.settings.adaptive_target {
            let (aim, original) =
                ((2.0 * target - state[0] / state[1]).clamp(0.0, 1.0), by_token(self));
            let reshaped = |distance: f64| 5.0 - 10.0 * distance * distance / (1.0 + distance);
            self.tokens = original
                .iter()
                .map(|&(token, prob)| (token, reshaped((prob - aim).abs() / 0.3)))
                .collect();
            self.temperature = 1.0;
            self.sort();
            return original;
        } else if self.settings.mirostat == 2 {
            self.keep_reaching(&self.logprobs(), -state[0] * 2f64.ln(), 1);
        } else if self.settings.mirostat == 1 {
            let weights = self.log_weights();
            let steps = || {
                weights
                    .windows(2)
                    .zip(1..100)
                    .map(|(pair, rank)| ((1.0 + 1.0 / f64::from(rank)).ln(), pair[0] - pair[1]))
            };
            let slope =
                steps().map(|(t, b)| t * b).sum::<f64>() / steps().map(|(t, _)| t * t).sum::<f64>();
            let k = ((slope - 1.0) * state[0].exp2()
                / (1.0 - (vocab_size as f64).powf(1.0 - slope)))
            .powf(1.0 / slope);
            self.near |= k > 1.5
                && k < self.tokens.len() as f64 + 1.0
                && (k - k.round()).abs() < 1e-4 * k / slope.min(1.0);
            self.tokens.truncate((k as usize).max(1));
        }
        by_token(self)
    }

    /// The largest logit - ln E.
    pub fn draw(&self, seed: u64) -> u32 {
        let noise = Noise::new(seed, self.history.len() as u64);
        let scores = self
            .tokens
            .iter()
            .zip(self.log_weights())
            .map(|(token, weight)| (token.0, weight - noise.exponential(token.0).ln()));
        scores.max_by(|a, b| a.1.total_cmp(&b.1)).unwrap().0
    }
}

pub fn initial_state(settings: &Settings) -> [f64; 2] {
    let weight = 1.0 / (1.0 - settings.adaptive_decay);
    settings
        .adaptive_target
        .map_or([2.0 * settings.mirostat_tau, 0.0], |target| [target * weight, weight])
}

pub fn next_state(settings: &Settings, state: [f64; 2], prob: f64) -> [f64; 2] {
    match settings.adaptive_target {
        Some(_) => {
            [prob + settings.adaptive_decay * state[0], 1.0 + settings.adaptive_decay * state[1]]
        }
        None => [state[0] - settings.mirostat_eta * (-prob.log2() - settings.mirostat_tau), 0.0],
    }
}
