//! top_p: keep the likeliest tokens that hold a share of the mass.

use super::rule::{Built, Context, Effect, Rule, built};
use crate::sampling::candidates::nucleus::{MassCut, Nucleus, Ranking};
use crate::sampling::candidates::survivors::Survivors;
use crate::sampling::settings::Settings;

#[derive(Debug)]
struct TopP(MassCut);

pub fn build(settings: &Settings) -> Built {
    let (share, min_keep) = (settings.top_p, settings.min_keep);
    built(share < 1.0, TopP(MassCut { ranking: Ranking::Likelihood, share, min_keep }))
}

impl Rule for TopP {
    fn effect(&self) -> Effect<'_> {
        Effect::KeepsMass(self.0)
    }

    fn apply(&self, _: Context, survivors: &mut Survivors) {
        Nucleus::new(self.0, survivors).apply(survivors);
    }
}
