//! top_k: keep exactly the k likeliest.

use super::rule::{Built, Context, Effect, Rule, built};
use crate::sampling::candidates::survivors::Survivors;
use crate::sampling::settings::Settings;

#[derive(Debug)]
pub struct TopK(pub usize);

pub fn build(settings: &Settings) -> Built {
    built(settings.top_k > 0, TopK(settings.top_k))
}

impl Rule for TopK {
    fn effect(&self) -> Effect<'_> {
        Effect::KeepsTop(self.0)
    }

    fn apply(&self, _: Context, survivors: &mut Survivors) {
        survivors.keep_top(self.0);
    }
}
