//! DRY, don't repeat yourself: a token that would extend a repeat loses more, the longer that is.

use super::rule::{Adjustment, Built, Context, Effect, Rule, built};
use crate::math::saturate;
use crate::sampling::candidates::survivors::{Candidate, Survivors};
use crate::sampling::settings::Settings;

#[derive(Debug)]
struct Dry {
    multiplier: f64,
    base: f64,
    allowed_length: usize,
}

pub fn build(settings: &Settings) -> Built {
    let Settings {
        dry_multiplier: multiplier,
        dry_base: base,
        dry_allowed_length: allowed_length,
        ..
    } = *settings;
    built(settings.has_dry(), Dry { multiplier, base, allowed_length })
}

impl Dry {
    fn loss(&self, length: usize) -> f64 {
        self.multiplier * whole_power(self.base, length - self.allowed_length)
    }
}

/// `f64::powi` rounds differently from one platform to the next.
fn whole_power(mut base: f64, mut exponent: usize) -> f64 {
    let mut power = 1.0;
    while exponent > 0 {
        if exponent % 2 == 1 {
            power *= base;
        }
        base *= base;
        exponent /= 2;
    }
    power
}

impl Rule for Dry {
    fn effect(&self) -> Effect<'_> {
        Effect::Adjusts(self)
    }

    fn apply(&self, context: Context, survivors: &mut Survivors) {
        let temperature = 1.0 / survivors.scale;
        let lower = |logit, loss: f64| saturate(f64::from(logit) - loss * temperature);
        let Context { history, repeats, .. } = context;
        if survivors.list().is_some_and(|list| list.len() < history.most_repeats(repeats)) {
            survivors.replace(|Candidate { token, logit, .. }| {
                history
                    .repeat_length(repeats, token)
                    .map_or(logit, |length| lower(logit, self.loss(length)))
            });
        } else {
            survivors.edit(
                history.repeats(repeats).map(|(token, length)| (token, self.loss(length))),
                lower,
            );
        }
    }
}

impl Adjustment for Dry {
    fn only_lowers(&self) -> bool {
        self.multiplier >= 0.0
    }

    fn most_tokens(&self, context: Context) -> usize {
        context.history.most_repeats(context.repeats)
    }

    fn list_tokens(&self, context: Context, tokens: &mut Vec<u32>) {
        tokens.extend(context.history.repeats(context.repeats).map(|entry| entry.0));
    }

    fn adjusted(&self, context: Context, token: u32, logit: f32) -> f32 {
        let length = context.history.repeat_length(context.repeats, token);
        length.map_or(logit, |length| saturate(f64::from(logit) - self.loss(length)))
    }
}
