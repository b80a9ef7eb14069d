//! The distribution of the next token, as the rules for a sampled draft read it.

use std::cell::OnceCell;

use super::candidates::survivors::Survivors;
use super::draw::race;
use super::noise::Noise;
use super::reports::distribution::Distribution;
use crate::math::{Bounds, exp};

/// Whether probabilities may be bounds, which are much quicker to find and nearly always enough.
#[derive(Clone, Copy, PartialEq)]
pub enum Precision {
    Bounded,
    Exact,
}

impl Precision {
    pub fn prob(self, distribution: &Distribution, token: u32) -> Bounds {
        match self {
            Self::Bounded => distribution.bound_prob(token),
            Self::Exact => Bounds::exactly(distribution.prob(token)),
        }
    }
}

pub struct Target<'a, 'row> {
    survivors: &'a mut Survivors<'row>,
    mass: Option<Bounds>,
    exact: OnceCell<Distribution>,
}

impl<'a, 'row> Target<'a, 'row> {
    pub(super) fn new(survivors: &'a mut Survivors<'row>, precision: Precision) -> Self {
        let mass = (precision == Precision::Bounded).then(|| survivors.bound_mass()).flatten();
        Self { survivors, mass, exact: OnceCell::new() }
    }

    pub fn prob(&mut self, token: u32) -> Bounds {
        let Some(mass) = self.mass else { return Bounds::exactly(self.exact().prob(token)) };
        let weight = exp(self.survivors.log_weight(self.survivors.logit(token)));
        mass.map(|mass| weight / mass)
    }

    pub fn draw(&mut self, noise: Noise) -> u32 {
        race::run(self.survivors, noise).token
    }

    pub fn exact(&mut self) -> &Distribution {
        self.exact.get_or_init(|| Distribution::of(self.survivors))
    }
}
