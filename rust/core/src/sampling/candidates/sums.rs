//! Sums over the survivors: bounded first, and exact only when the bounds leave a cut in doubt.

use std::f64::consts::LN_2;

use super::survivors::Survivors;
use crate::kernels::{self, BLOCK, Order, Softmax, estimate, to_float};
use crate::math::{Bounds, ln};

impl Survivors<'_> {
    /// Whether an exact sum is as quick as bounds on it.
    pub fn is_small(&self) -> bool {
        self.width() <= BLOCK
    }

    /// The sum of the weights, of which the best token's is 1.
    pub fn mass(&self) -> f64 {
        self.noted_mass().unwrap_or_else(|| self.mass_from(f32::MIN))
    }

    /// Keeps the exact mass until the survivors change.
    pub(super) fn note_mass(&mut self, softmax: Softmax, mass: f64) {
        self.known_mass = Some((softmax.rate(), mass));
    }

    fn noted_mass(&self) -> Option<f64> {
        self.known_mass.filter(|known| known.0 == self.softmax().rate()).map(|known| known.1)
    }

    pub fn mass_from(&self, least: f32) -> f64 {
        let (view, softmax) = (self.view(), self.softmax());
        to_float(kernels::mass(
            view.level,
            &view.blocks,
            view.maxima,
            view.floor.max(least),
            softmax,
        ))
    }

    fn estimate_mass(&self) -> Option<estimate::Estimate> {
        let view = Some(self.view()).filter(|_| !self.is_small())?;
        estimate::mass(view.level, &view.blocks, view.maxima, view.floor, self.softmax())
    }

    /// The mass to about 1e-6, for reports. It must never decide a cut.
    pub fn reported_mass(&self) -> f64 {
        let estimate = || Some(self.estimate_mass()?.value.max(1.0));
        self.noted_mass().or_else(estimate).unwrap_or_else(|| self.mass())
    }

    /// Bounds on the sum in `f64` by which their distribution divides, if that is slow to find.
    pub fn bound_mass(&self) -> Option<Bounds> {
        let is_quicker = !self.view().level.is_scalar();
        is_quicker.then(|| self.estimate_mass())?.map(estimate::Estimate::bounds)
    }

    pub fn mass_and_entropy(&self) -> (f64, f64) {
        let (view, softmax) = (self.view(), self.softmax());
        let [mass, gap] =
            kernels::mass_and_gap(view.level, &view.blocks, view.maxima, view.floor, softmax)
                .map(to_float);
        (mass, entropy(mass, gap, mass))
    }

    pub fn bound_mass_and_entropy(&self) -> Option<(Bounds, Bounds)> {
        let (view, softmax) = (Some(self.view()).filter(|_| !self.is_small())?, self.softmax());
        let [mass, gap] =
            estimate::mass_and_gap(view.level, &view.blocks, view.maxima, view.floor, softmax)?
                .map(estimate::Estimate::bounds);
        let low = entropy(mass.low, gap.low, mass.high);
        Some((mass, Bounds { low, high: entropy(mass.high, gap.high, mass.low) }))
    }

    /// A threshold that the same survivors reach as any from `low` to `high`, if there is one.
    pub fn settle(&self, [low, high]: [f32; 2]) -> Option<f32> {
        let (view, between) = (self.view(), (Order::Likely, [-high.next_down(), -low]));
        let in_doubt = || {
            kernels::count_between(view.level, &view.blocks, view.maxima, view.floor, between, high)
        };
        (low >= high || in_doubt() == 0).then_some(low)
    }

    /// The same for bounds on a log weight.
    pub fn settle_log_weight(&self, bounds: Bounds) -> Option<f32> {
        self.settle([self.threshold(bounds.low), self.threshold(bounds.high)])
    }

    /// Whether most blocks hold a log weight that reaches `least(their mass)`, going by their maxima.
    pub fn surely_keeps_most_blocks(&self, least: impl Fn(f64) -> f64) -> bool {
        let view = self.view();
        let of_maxima =
            to_float(kernels::mass_of(view.level, view.maxima, view.floor, self.softmax()));
        let threshold = self.threshold(least(BLOCK as f64 * of_maxima));
        2 * BLOCK * self.blocks_from(threshold) > self.width()
    }

    /// Keeps the survivors whose log weight reaches `least(their mass)`, for a caller that needs the
    /// exact mass of what is left. Where most are left, weighing all of them once is the quickest way.
    pub fn keep_most_by_mass(&mut self, least: impl Fn(f64) -> f64) {
        let (softmax, mut weights) =
            (self.softmax(), std::mem::take(&mut self.selected_mut().1.weights));
        let view = self.view();
        let (threshold, mass) = kernels::mass_after_cut(
            view.level,
            &view.blocks,
            (view.floor, softmax),
            &mut weights,
            |mass| self.threshold(least(to_float(mass))),
        );
        self.selected_mut().1.weights = weights;
        self.keep_from(threshold, 1);
        if threshold <= self.best {
            self.note_mass(softmax, to_float(mass));
        }
    }

    /// A threshold that the survivors reach whose log weight reaches `least(their mass)`.
    pub fn threshold_by_mass(&self, least: impl Fn(f64) -> f64) -> f32 {
        let estimate = self.noted_mass().is_none().then(|| self.estimate_mass()).flatten();
        estimate
            .and_then(|mass| self.settle_log_weight(mass.bounds().map(&least)))
            .unwrap_or_else(|| self.threshold(least(self.mass())))
    }
}

/// The mass comes twice, since the entropy rises with the one and falls with the other.
fn entropy(mass: f64, gap: f64, divisor: f64) -> f64 {
    ln(mass) + LN_2 * gap / divisor
}
