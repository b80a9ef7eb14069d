//! Sparing a long history's penalties for the tokens that the chain's first cut will drop.

use crate::math::ln;
use crate::sampling::candidates::survivors::Survivors;
use crate::sampling::history::counts::Penalties;
use crate::sampling::{Sampler, Settings, Stage};

/// A first cut that keeps only the `k` best tokens and those within `reach` of them, after
/// penalties that raise no logit.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FirstCut {
    k: usize,
    reach: f64,
}

impl FirstCut {
    pub fn find(settings: &Settings, stages: &[Stage]) -> Option<Self> {
        let [Stage::Penalties, rest @ ..] = stages else { return None };
        let mut temperature = 1.0;
        for stage in rest.iter().filter(|_| settings.only_lowers()) {
            match stage {
                Stage::Dry => {}
                Stage::Temperature if settings.dynatemp_range > 0.0 => break,
                Stage::Temperature if settings.temperature > 0.0 => {
                    temperature = settings.temperature.max(1e-70)
                }
                Stage::Temperature => return Some(Self { k: 1, reach: 0.0 }),
                Stage::TopK => return Some(Self { k: settings.top_k, reach: 0.0 }),
                // The extra covers the rounding of the threshold.
                Stage::MinP => {
                    return Some(Self {
                        k: settings.min_keep.max(1),
                        reach: -ln(settings.min_p) * temperature * 1.001,
                    });
                }
                _ => break,
            }
        }
        None
    }
}

impl Sampler {
    /// Drops tokens that the chain's first cut is sure to drop, so that a long history's penalties
    /// need only be looked up for the rest.
    pub(crate) fn shortlist(&self, survivors: &mut Survivors) {
        let Some(FirstCut { k, reach }) = self.chain.first_cut else { return };
        let penalties = Penalties::of(self.settings());
        let needed = k.saturating_add(self.history.dry_bound());
        let mut size = needed.saturating_mul(3).saturating_add(32);
        while size < self.history.counted().len() / 2 && survivors.split().0.list.is_none() {
            survivors.gather_top(size);
            // No token outside the list is above its last, and a penalty can only lower it.
            let list = &survivors.spare.list;
            let bar = list.iter().fold(f64::INFINITY, |least, (_, logit)| least.min(logit.into()))
                + reach;
            let penalised = |(token, logit)| penalties.apply(logit, self.history.count(token), 1.0);
            if list
                .iter()
                .map(penalised)
                .filter(|&logit| f64::from(logit) > bar)
                .nth(needed - 1)
                .is_some()
            {
                return survivors.adopt();
            }
            size *= 4;
        }
    }
}
