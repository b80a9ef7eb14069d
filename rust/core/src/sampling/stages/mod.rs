//! The rule of each stage, in terms of the operations on [`Survivors`].

pub mod nucleus;

use std::f64::consts::LN_2;

use crate::Result;
use crate::kernels::{self, Cut, to_float};
use crate::math::{exp, ln, pow, round_up, saturate};
use crate::sampling::candidates::survivors::Survivors;
use crate::sampling::draw::noise::{Purpose, keyed_uniform};
use crate::sampling::history::counts::Penalties;
use crate::sampling::stages::nucleus::Nucleus;
use crate::sampling::{Sampler, Settings, Stage};

impl Sampler {
    pub(crate) fn apply_bias_and_bans(&self, survivors: &mut Survivors) -> Result<()> {
        let settings = self.settings();
        // A ban comes after any bias on the same token, and so overrides it.
        let bans = self.history.banned(settings).map(|token| (token, f64::NEG_INFINITY));
        survivors.edit(settings.logit_bias.iter().copied().chain(bans), |logit, bias| {
            if bias == f64::NEG_INFINITY {
                f32::NEG_INFINITY
            } else {
                saturate(f64::from(logit) + bias)
            }
        });
        survivors.ensure_any("every token with a finite logit is banned or masked")
    }

    pub(crate) fn nucleus(&self, stage: Stage, survivors: &mut Survivors) -> Nucleus {
        let settings = self.settings();
        match stage {
            Stage::Typical => Nucleus::typical(survivors, settings.typical_p, settings.min_keep),
            _ => Nucleus::top_p(survivors, settings.top_p, settings.min_keep),
        }
    }

    pub(crate) fn apply(&self, stage: Stage, survivors: &mut Survivors) {
        let settings = self.settings();
        let temperature = 1.0 / survivors.scale;
        match stage {
            Stage::Penalties => {
                let (history, penalties) = (&self.history, Penalties::of(settings));
                if survivors.split().0.list.is_some_and(|list| list.len() < history.counted().len())
                {
                    survivors.replace(|_, token, logit| {
                        penalties.apply(logit, history.count(token), temperature)
                    });
                } else {
                    survivors.edit(
                        history.penalised(penalties),
                        #[inline(always)]
                        move |logit, count| penalties.apply(logit, count, temperature),
                    );
                }
            }
            Stage::Dry => {
                let mut lengths = std::mem::take(&mut survivors.spare.lengths);
                let losses = self.history.dry_losses(settings, &mut lengths).iter();
                survivors
                    .edit(losses, |logit, loss| saturate(f64::from(logit) - loss * temperature));
                survivors.spare.lengths = lengths;
            }
            Stage::Temperature => apply_temperature(survivors, settings),
            Stage::TopNSigma => top_n_sigma(survivors, settings.top_n_sigma),
            Stage::TopK => survivors.keep_top(settings.top_k),
            Stage::TopP | Stage::Typical => self.nucleus(stage, survivors).apply(survivors),
            Stage::MinP => {
                survivors.keep_from(survivors.threshold(ln(settings.min_p)), settings.min_keep)
            }
            Stage::Epsilon => {
                let mass = to_float(survivors.mass());
                survivors.keep_from(
                    survivors.threshold(ln(settings.epsilon_cutoff * mass)),
                    settings.min_keep,
                );
            }
            Stage::Eta => {
                let (mass, entropy) = mass_and_entropy(survivors);
                let cutoff = settings.eta_cutoff.min(settings.eta_cutoff.sqrt() * exp(-entropy));
                survivors.keep_from(survivors.threshold(ln(cutoff * mass)), settings.min_keep);
            }
            Stage::Xtc => {
                if keyed_uniform(self.seed(), Purpose::Xtc, self.position(), 0)
                    < settings.xtc_probability
                {
                    exclude_top_choices(survivors, settings.xtc_threshold, settings.min_keep);
                }
            }
        }
    }
}

fn mass_and_entropy(survivors: &mut Survivors) -> (f64, f64) {
    let softmax = survivors.softmax();
    let (view, _) = survivors.split();
    let [mass, gap] =
        kernels::mass_and_gap(view.level, &view.blocks, view.maxima, view.floor, softmax)
            .map(to_float);
    (mass, ln(mass) + LN_2 * gap / mass)
}

/// Past these bounds no difference of two logits can tell, and products would overflow.
pub(crate) fn scale_of(temperature: f64) -> f64 {
    1.0 / temperature.clamp(1e-70, 1e60)
}

fn apply_temperature(survivors: &mut Survivors, settings: &Settings) {
    let (mut temperature, range) = (settings.temperature, settings.dynatemp_range);
    if range > 0.0 && temperature.is_finite() {
        let count = survivors.count_from(f32::MIN);
        if count == 1 {
            return;
        }
        let evenness = (mass_and_entropy(survivors).1 / ln(count as f64)).clamp(0.0, 1.0);
        let low = (temperature - range).max(0.0);
        temperature = low + (temperature + range - low) * pow(evenness, settings.dynatemp_exponent);
    }
    if temperature > 0.0 {
        survivors.scale = scale_of(temperature);
    } else {
        survivors.keep_top(1);
    }
}

fn top_n_sigma(survivors: &mut Survivors, sigmas: f64) {
    let (best, count) = (survivors.best, survivors.count_from(f32::MIN) as f64);
    let (view, _) = survivors.split();
    let range = f64::from(best)
        - f64::from(kernels::smallest(view.level, &view.blocks, view.maxima, view.floor));
    if range == 0.0 {
        return;
    }
    // Fixed point needs terms within 1. Scaling by a power of two rounds nothing.
    let exponent = ((range.to_bits() >> 52) as i64 - 1022).max(-126);
    let unit = f64::from_bits(((1023 - exponent) as u64) << 52) as f32;
    let mean_distances = |center| {
        kernels::deviation(view.level, &view.blocks, view.maxima, view.floor, unit, center)
            .map(|sum| to_float(sum) / count)
    };
    let mean = f64::from(best * unit) - mean_distances(best * unit)[0];
    let rounding = mean - f64::from(mean as f32);
    let variance = (mean_distances(mean as f32)[1] - rounding * rounding).max(f64::MIN_POSITIVE);
    survivors.keep_from(round_up(f64::from(best) - sigmas * variance.sqrt() / f64::from(unit)), 1);
}

fn exclude_top_choices(survivors: &mut Survivors, threshold: f64, min_keep: usize) {
    let mass = to_float(survivors.mass());
    survivors.gather(Cut::at_least(survivors.threshold(ln(threshold * mass))));
    let (view, spare) = survivors.split();
    // The least likely is the last in the order of likelihood, so of equals the highest id.
    let least =
        spare.list.iter().reduce(|least, other| if other.1 <= least.1 { other } else { least });
    let mut dropped = std::mem::take(&mut spare.ranks);
    dropped.clear();
    dropped.extend(
        spare
            .list
            .iter()
            .filter(|other| Some(*other) != least)
            .map(|(index, _)| u64::from(view.token(index))),
    );
    if min_keep <= 1 || survivors.count_from(f32::MIN) - dropped.len() >= min_keep {
        survivors.edit(dropped.iter().map(|&token| (token as u32, ())), |_, ()| f32::NEG_INFINITY);
    }
    survivors.spare.ranks = dropped;
}
