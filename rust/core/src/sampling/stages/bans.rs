//! The bias and the bans, which come before every stage in the order.

use crate::Result;
use crate::math::saturate;
use crate::sampling::candidates::survivors::Survivors;
use crate::sampling::history::History;
use crate::sampling::plan::Plan;

/// Each token with what is added to it. A ban comes after any bias on its token, and so overrides it.
pub fn biases<'a>(
    plan: &'a Plan,
    history: &'a History,
) -> impl Iterator<Item = (u32, f64)> + Clone {
    let bans =
        history.banned(&plan.settings, &plan.banned_early).map(|token| (token, f64::NEG_INFINITY));
    plan.settings.logit_bias.iter().copied().chain(bans)
}

pub fn apply(plan: &Plan, history: &History, survivors: &mut Survivors) -> Result<()> {
    survivors.edit(biases(plan, history), |logit, bias| {
        if bias == f64::NEG_INFINITY {
            f32::NEG_INFINITY
        } else {
            saturate(f64::from(logit) + bias)
        }
    });
    survivors.ensure_any("every token with a finite logit is banned or masked")
}
