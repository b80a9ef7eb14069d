//! The final draws that steer by what they drew before: mirostat and the adaptive target.

use std::f64::consts::LN_2;

use crate::kernels::{self, Softmax};
use crate::math::{exp, ln, pow};
use crate::sampling::candidates::selection::Selection;
use crate::sampling::candidates::survivors::Survivors;
use crate::sampling::settings::Settings;

/// What `reshape` found that `after` needs.
#[derive(Clone, Copy)]
pub struct Reshaped {
    /// The softmax before it, and its mass if `after` can use that.
    softmax: Softmax,
    mass: Option<f64>,
}

/// One such draw, with the state that it has reached.
#[derive(Clone, Copy, Debug)]
pub enum AdaptiveDraw {
    Mirostat {
        version: usize,
        tau: f64,
        eta: f64,
        /// The limit on surprise, in bits.
        mu: f64,
    },
    Target {
        target: f64,
        decay: f64,
        /// The fading sum of the probabilities of the tokens drawn, and that of their weights.
        sum: f64,
        weight: f64,
    },
}

impl AdaptiveDraw {
    /// The one that the settings ask for, at its start.
    pub fn new(settings: &Settings) -> Option<Self> {
        let Settings {
            mirostat: version,
            mirostat_tau: tau,
            mirostat_eta: eta,
            adaptive_decay: decay,
            ..
        } = *settings;
        if version > 0 {
            return Some(Self::Mirostat { version, tau, eta, mu: finite(2.0 * tau) });
        }
        let target = settings.adaptive_target?;
        Some(Self::Target {
            target,
            decay,
            sum: target / (1.0 - decay),
            weight: 1.0 / (1.0 - decay),
        })
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Mirostat { .. } => "mirostat",
            Self::Target { .. } => "adaptive",
        }
    }

    /// The state as a file holds it.
    pub fn saved(self) -> [f64; 2] {
        match self {
            Self::Mirostat { mu, .. } => [mu, 0.0],
            Self::Target { sum, weight, .. } => [sum, weight],
        }
    }

    /// The same draw in a saved state, if it could have reached that.
    pub fn restored(self, saved: [f64; 2]) -> Option<Self> {
        let draw = match (self, saved) {
            (Self::Mirostat { version, tau, eta, .. }, [mu, _]) => {
                Self::Mirostat { version, tau, eta, mu }
            }
            (Self::Target { target, decay, .. }, [sum, weight]) if weight >= 1.0 => {
                Self::Target { target, decay, sum, weight }
            }
            _ => return None,
        };
        saved.iter().all(|value| value.is_finite()).then_some(draw)
    }

    /// Cuts or reshapes the survivors.
    pub fn reshape(self, vocab_size: usize, survivors: &mut Survivors) -> Reshaped {
        let (softmax, mut mass) = (survivors.softmax(), None);
        match self {
            Self::Mirostat { version: 1, mu, .. } => {
                let k = zipf_top_k(survivors, mu, vocab_size as f64);
                survivors.keep_top(k);
            }
            Self::Mirostat { mu, .. } => {
                let least = |mass: f64| ln(mass) - mu * LN_2;
                // On easy text the limit drifts up, until all that it cuts had summed as 0.
                if least(1.0) < kernels::LOG_UNSEEN {
                    let total = survivors.mass();
                    mass = (least(total) < kernels::LOG_UNSEEN).then_some(total);
                    survivors.keep_from(survivors.threshold(least(total)), 1);
                } else if survivors.surely_keeps_most_blocks(least) {
                    survivors.keep_most_by_mass(least);
                } else {
                    survivors.keep_from(survivors.threshold_by_mass(least), 1);
                }
            }
            Self::Target { target, sum, weight, .. } => {
                let aim = (2.0 * target - sum / weight).clamp(0.0, 1.0) as f32;
                let total = *mass.insert(survivors.mass()) as f32;
                survivors.rewrite(
                    #[inline(always)]
                    move |weight| {
                        let distance = ((weight / total - aim) / 0.3).abs();
                        5.0 - 10.0 * distance * distance / (1.0 + distance)
                    },
                );
            }
        }
        Reshaped { softmax, mass }
    }

    /// The state after `token`, from the survivors as `reshape` left them.
    pub fn after(mut self, token: u32, survivors: &Survivors, reshaped: Reshaped) -> Self {
        let mass = reshaped.mass.unwrap_or_else(|| survivors.mass());
        match &mut self {
            Self::Mirostat { tau, eta, mu, .. } => {
                let surprise = (ln(mass) - survivors.log_weight(survivors.logit(token))) / LN_2;
                *mu = finite(*mu - *eta * finite(surprise - *tau));
            }
            Self::Target { decay, sum, weight, .. } => {
                let (level, logit) =
                    (survivors.view().level, survivors.logit_before_rewrite(token));
                let earlier = kernels::weight(level, logit, reshaped.softmax) / mass as f32;
                *sum = f64::from(earlier) + *decay * *sum;
                *weight = 1.0 + *decay * *weight;
            }
        }
        self
    }
}

fn finite(value: f64) -> f64 {
    value.clamp(f64::MIN, f64::MAX)
}

/// Fits Zipf's law to the 100 best tokens, and returns the k whose expected surprise is `mu`.
fn zipf_top_k(survivors: &mut Survivors, mu: f64, vocab_size: f64) -> usize {
    let scale = survivors.scale;
    let logits = Selection::top(survivors, 100).into_sorted_logits();
    let (mut products, mut squares) = (0.0, 0.0);
    for (pair, rank) in logits.windows(2).zip(1..) {
        let rank_step = ln(f64::from(rank + 1) / f64::from(rank));
        products += rank_step * (f64::from(pair[0]) - f64::from(pair[1])) * scale;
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
