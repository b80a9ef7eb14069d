//! The final draws that steer by what they drew before: mirostat and the adaptive target.

use std::f64::consts::LN_2;

use crate::kernels::{self, to_float};
use crate::math::{exp, ln, pow};
use crate::sampling::Settings;
use crate::sampling::candidates::survivors::Survivors;

/// Mirostat's limit on surprise and an unused 0, or the adaptive target's weighted sum and weight.
pub type State = [f64; 2];

#[derive(Clone, Copy)]
pub enum Feedback {
    Mirostat { version: usize, tau: f64, eta: f64 },
    Adaptive { target: f64, decay: f64 },
}

impl Feedback {
    pub fn of(settings: &Settings) -> Option<Self> {
        if settings.mirostat > 0 {
            return Some(Self::Mirostat {
                version: settings.mirostat,
                tau: settings.mirostat_tau,
                eta: settings.mirostat_eta,
            });
        }
        settings
            .adaptive_target
            .map(|target| Self::Adaptive { target, decay: settings.adaptive_decay })
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Mirostat { .. } => "mirostat",
            Self::Adaptive { .. } => "adaptive",
        }
    }

    pub fn initial(self) -> State {
        match self {
            Self::Mirostat { tau, .. } => [finite(2.0 * tau), 0.0],
            Self::Adaptive { target, decay } => [target / (1.0 - decay), 1.0 / (1.0 - decay)],
        }
    }

    pub fn can_reach(self, state: State) -> bool {
        state.iter().all(|value| value.is_finite())
            && (matches!(self, Self::Mirostat { .. }) || state[1] >= 1.0)
    }

    /// Cuts or reshapes the survivors, and then runs `choose` to pick a token.
    /// Returns it with the state that committing it leads to.
    pub fn steer(
        self,
        state: State,
        vocab_size: usize,
        survivors: &mut Survivors,
        choose: impl FnOnce(&mut Survivors) -> u32,
    ) -> (u32, State) {
        let mut original = std::mem::take(&mut survivors.spare.probabilities);
        let known = self.reshape(state, vocab_size, survivors, &mut original);
        let token = choose(survivors);
        let next = match self {
            Self::Mirostat { tau, eta, .. } => {
                let log_mass = known.unwrap_or_else(|| ln(to_float(survivors.mass())));
                let surprise = (log_mass - survivors.log_weight(survivors.value(token))) / LN_2;
                [finite(state[0] - eta * finite(surprise - tau)), 0.0]
            }
            Self::Adaptive { decay, .. } => {
                let index = survivors
                    .split()
                    .0
                    .list
                    .and_then(|list| list.indices.binary_search(&token).ok());
                let probability = index.map_or(0.0, |index| f64::from(original[index]));
                [probability + decay * state[0], 1.0 + decay * state[1]]
            }
        };
        survivors.spare.probabilities = original;
        (token, next)
    }

    /// The adaptive target leaves each survivor's earlier probability in `original`. Returns the
    /// log of the mass that is left, if it is known.
    pub fn reshape(
        self,
        state: State,
        vocab_size: usize,
        survivors: &mut Survivors,
        original: &mut Vec<f32>,
    ) -> Option<f64> {
        match self {
            Self::Mirostat { version: 1, .. } => {
                let k = zipf_top_k(survivors, state[0], vocab_size as f64);
                survivors.keep_top(k);
                None
            }
            Self::Mirostat { .. } => {
                let log_mass = ln(to_float(survivors.mass()));
                let least = log_mass - state[0] * LN_2;
                survivors.keep_from(survivors.threshold(least), 1);
                // On easy text the limit drifts up, until all that it cuts had summed as 0.
                (least < kernels::LOG_UNSEEN).then_some(log_mass)
            }
            Self::Adaptive { target, .. } => {
                let aim = (2.0 * target - state[0] / state[1]).clamp(0.0, 1.0) as f32;
                let (softmax, mass) = (survivors.softmax(), to_float(survivors.mass()) as f32);
                let level = survivors.split().0.level;
                kernels::weights(level, &survivors.compact().values, softmax, original);
                original.iter_mut().for_each(|weight| *weight /= mass);
                survivors.scale = 1.0;
                survivors.replace(|index, _, _| {
                    let distance = ((original[index] - aim) / 0.3).abs();
                    5.0 - 10.0 * distance * distance / (1.0 + distance)
                });
                None
            }
        }
    }
}

fn finite(value: f64) -> f64 {
    value.clamp(f64::MIN, f64::MAX)
}

/// Fits Zipf's law to the 100 best tokens, and returns the k whose expected surprise is `mu`.
fn zipf_top_k(survivors: &mut Survivors, mu: f64, vocab_size: f64) -> usize {
    survivors.gather_top(100);
    let count = survivors.spare.list.len();
    let logits = &mut survivors.spare.list.values[..count];
    logits.sort_unstable_by(|a, b| b.total_cmp(a));
    let (mut products, mut squares) = (0.0, 0.0);
    for (pair, rank) in logits.windows(2).zip(1..) {
        let rank_step = ln(f64::from(rank + 1) / f64::from(rank));
        products += rank_step * (f64::from(pair[0]) - f64::from(pair[1])) * survivors.scale;
        squares += rank_step * rank_step;
    }
    let slope = products / squares;
    let excess = slope - 1.0;
    let ratio = if excess == 0.0 {
        1.0 / ln(vocab_size)
    } else {
        excess / (1.0 - pow(vocab_size, -excess))
    };
    // One survivor gives NaN, which the cast makes 0.
    (exp((ln(ratio) + mu * LN_2) / slope) as usize).max(1)
}
