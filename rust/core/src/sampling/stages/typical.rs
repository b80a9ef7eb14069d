//! Typical sampling (Meister et al. 2023): keep a share of the mass, nearest to the entropy first.

use super::rule::{Built, Context, Effect, Rule, built};
use crate::sampling::candidates::nucleus::{MassCut, Nucleus, Ranking};
use crate::sampling::candidates::survivors::Survivors;
use crate::sampling::settings::Settings;

#[derive(Debug)]
struct Typical(MassCut);

pub fn build(settings: &Settings) -> Built {
    let (share, min_keep) = (settings.typical_p, settings.min_keep);
    built(share < 1.0, Typical(MassCut { ranking: Ranking::Typicality, share, min_keep }))
}

impl Rule for Typical {
    fn effect(&self) -> Effect<'_> {
        Effect::KeepsMass(self.0)
    }

    fn apply(&self, _: Context, survivors: &mut Survivors) {
        Nucleus::new(self.0, survivors).apply(survivors);
    }
}
