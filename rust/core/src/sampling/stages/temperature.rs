//! The temperature: fixed, greedy, or following the row's entropy.

use super::rule::{Built, Context, Effect, Rule, ScaleByRow, built};
use super::top_k::TopK;
use crate::math::{Bounds, ln, pow};
use crate::sampling::candidates::survivors::Survivors;
use crate::sampling::settings::Settings;

pub fn build(settings: &Settings) -> Built {
    let Settings { temperature, dynatemp_range: range, dynatemp_exponent: exponent, .. } =
        *settings;
    if range > 0.0 && temperature.is_finite() {
        built(true, Dynamic { temperature, range, exponent })
    } else if temperature <= 0.0 {
        built(true, TopK(1))
    } else {
        built(temperature != 1.0, Fixed { scale: scale_of(temperature) })
    }
}

/// Past these bounds no difference of two logits can tell, and products would overflow.
pub fn scale_of(temperature: f64) -> f64 {
    1.0 / temperature.clamp(1e-70, 1e60)
}

#[derive(Debug)]
struct Fixed {
    scale: f64,
}

impl Rule for Fixed {
    fn effect(&self) -> Effect<'_> {
        Effect::Scales(self.scale)
    }

    fn apply(&self, _: Context, survivors: &mut Survivors) {
        survivors.scale = self.scale;
    }
}

#[derive(Debug)]
struct Dynamic {
    temperature: f64,
    range: f64,
    exponent: f64,
}

impl Dynamic {
    fn temperature(&self, entropy: f64, count: usize) -> f64 {
        let evenness = (entropy / ln(count as f64)).clamp(0.0, 1.0);
        let low = (self.temperature - self.range).max(0.0);
        low + (self.temperature + self.range - low) * pow(evenness, self.exponent)
    }
}

impl ScaleByRow for Dynamic {
    fn bound_scale(&self, survivors: &Survivors) -> Option<Bounds> {
        let (entropy, count) = (survivors.bound_mass_and_entropy()?.1, survivors.count());
        let [first, second] = [entropy.low, entropy.high].map(|end| self.temperature(end, count));
        // The extra covers `pow`, whose last bits need not rise with its argument.
        let (low, high) = (first.min(second) * (1.0 - 1e-9), first.max(second) * (1.0 + 1e-9));
        (count > 1 && first > 0.0 && second > 0.0).then(|| Bounds { low, high }.map(scale_of))
    }
}

impl Rule for Dynamic {
    fn effect(&self) -> Effect<'_> {
        Effect::ScalesByRow(self)
    }

    fn apply(&self, _: Context, survivors: &mut Survivors) {
        let count = survivors.count();
        if count == 1 {
            return;
        }
        let temperature = self.temperature(survivors.mass_and_entropy().1, count);
        if temperature > 0.0 {
            survivors.scale = scale_of(temperature);
        } else {
            survivors.keep_top(1);
        }
    }
}
