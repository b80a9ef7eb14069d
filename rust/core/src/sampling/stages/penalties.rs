//! The repeat, frequency and presence penalties.

use super::rule::{Adjustment, Built, Context, Effect, Rule, built};
use crate::math::saturate;
use crate::sampling::candidates::survivors::Survivors;
use crate::sampling::fields::PromptScope;
use crate::sampling::history::counts::Count;
use crate::sampling::settings::Settings;

#[derive(Clone, Copy, Debug)]
struct Penalties {
    scope: PromptScope,
    repeat: f64,
    frequency: f64,
    presence: f64,
}

pub fn build(settings: &Settings) -> Built {
    let penalties = Penalties {
        scope: settings.prompt_counts_for,
        repeat: settings.repeat_penalty,
        frequency: settings.frequency_penalty,
        presence: settings.presence_penalty,
    };
    built(settings.has_penalties(), penalties)
}

impl Penalties {
    #[inline(always)]
    fn penalised_tokens(self, context: Context) -> impl Iterator<Item = (u32, Count)> + Clone {
        let PromptScope { repeat, frequency, presence, .. } = self.scope;
        let sees_prompt = (repeat && self.repeat != 1.0)
            || (frequency && self.frequency != 0.0)
            || (presence && self.presence != 0.0);
        let counted = context.history.counted().iter().map(|(&token, &count)| (token, count));
        counted.filter(move |entry| sees_prompt || entry.1.after_prompt > 0)
    }

    /// Logits are stored before the temperature, so a loss that comes after one is scaled by it.
    #[inline(always)]
    fn penalise(self, logit: f32, count: Count, temperature: f64) -> f32 {
        let seen = |with_prompt: bool| if with_prompt { count.all } else { count.after_prompt };
        let repeat = if seen(self.scope.repeat) > 0 { self.repeat } else { 1.0 };
        let presence = if seen(self.scope.presence) > 0 { self.presence } else { 0.0 };
        let loss = f64::from(seen(self.scope.frequency)) * self.frequency + presence;
        // One of the two terms is 0. A branch on the sign would be mispredicted.
        let repeated = f64::from(logit.max(0.0)) / repeat + f64::from(logit.min(0.0)) * repeat;
        saturate(f64::from(saturate(repeated)) - loss * temperature)
    }
}

impl Rule for Penalties {
    fn effect(&self) -> Effect<'_> {
        Effect::Adjusts(self)
    }

    fn apply(&self, context: Context, survivors: &mut Survivors) {
        let (penalties, history, temperature) = (*self, context.history, 1.0 / survivors.scale);
        if survivors.list().is_some_and(|list| list.len() < history.counted().len()) {
            survivors.replace(|candidate| {
                penalties.penalise(candidate.logit, history.count(candidate.token), temperature)
            });
        } else {
            survivors.edit(
                penalties.penalised_tokens(context),
                #[inline(always)]
                move |logit, count| penalties.penalise(logit, count, temperature),
            );
        }
    }
}

impl Adjustment for Penalties {
    fn only_lowers(&self) -> bool {
        self.repeat >= 1.0 && self.frequency >= 0.0 && self.presence >= 0.0
    }

    fn most_tokens(&self, context: Context) -> usize {
        context.history.counted().len()
    }

    fn list_tokens(&self, context: Context, tokens: &mut Vec<u32>) {
        tokens.extend(self.penalised_tokens(context).map(|entry| entry.0));
    }

    fn adjusted(&self, context: Context, token: u32, logit: f32) -> f32 {
        self.penalise(logit, context.history.count(token), 1.0)
    }
}
