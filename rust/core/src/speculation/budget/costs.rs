//! What a step costs on one backend, and so which width gives the most tokens a second.
//!
//! A width's expected tokens are one for each sequence, plus the acceptance probabilities of its nodes. Its time
//! comes from the measured curve for that batch size. The best ratio wins, under a cap on the step's cost that
//! rises while drafts save time. A small budget of time goes to exploring widths whose cost is still uncertain.

use std::collections::BTreeMap;

use super::curve::{Curve, Estimate, Point, width_index};
use super::table::CostTable;
use crate::error::{Result, ensure};
use crate::limits::MAX_SEQUENCES;
use crate::speculation::tuning::{self, WIDTHS};
use crate::storage::{Reader, Writer};

/// A step that is wider than seems best, to find out.
#[derive(Clone, Copy)]
struct Probe {
    width: usize,
    /// How long it may take and lose nothing.
    break_even: f64,
}

/// The measured time of a step, by its number of sequences and its width: the draft nodes of them all.
#[derive(Clone)]
pub struct CostModel {
    /// Their times are relative to the slowdown when they were taken.
    curves: BTreeMap<usize, Curve>,
    /// Follows what slows all steps alike, such as a growing context or a busy machine.
    slowdown: f64,
    /// Whether its times were loaded, perhaps from another machine, and no step has been timed since.
    is_loaded: bool,
    prefill: Option<Point>,
    /// What a node has lately added to a batch's step, whatever the batch's size.
    node_seconds: Option<f64>,
    /// By what share the last choice might have been beaten, at best.
    possible_gain: f64,
    /// How much time probes may still waste, in plain steps.
    probe_budget: f64,
    probe: Option<Probe>,
    last_width: usize,
    /// The time that drafts have lately saved, in plain steps. Below 0, they have lost it.
    savings: f64,
    /// The same over the last few steps alone, and never below 0.
    streak: f64,
}

impl Default for CostModel {
    fn default() -> Self {
        Self {
            curves: BTreeMap::new(),
            slowdown: 1.0,
            is_loaded: false,
            prefill: None,
            node_seconds: None,
            possible_gain: 0.0,
            probe_budget: tuning::FIRST_PROBE_BUDGET,
            probe: None,
            last_width: 0,
            savings: 0.0,
            streak: 0.0,
        }
    }
}

/// Large batches within an eighth of each other share a curve.
fn rounded(batch_size: usize) -> usize {
    let dropped = batch_size.max(1).ilog2().saturating_sub(3);
    batch_size >> dropped << dropped
}

fn probe_price(batch_size: usize) -> f64 {
    batch_size.min(tuning::BATCH_PROBE_PRICE) as f64
}

/// Of equal rates, the first.
pub(super) fn fastest<T: Copy>(
    choices: impl Iterator<Item = T>,
    rate: impl Fn(T) -> f64,
) -> Option<T> {
    choices.reduce(|best, other| if rate(other) > rate(best) { other } else { best })
}

impl CostModel {
    /// Notes how long a step of `sequences` sequences took, with `width` draft nodes of which some were `accepted`.
    fn record(&mut self, batch_size: usize, width: usize, accepted: Option<usize>, seconds: f64) {
        if !(seconds > 0.0 && seconds.is_finite()) || width > WIDTHS[WIDTHS.len() - 1] {
            return;
        }
        let expected = self.seconds(batch_size, width);
        if let Some(expected) = expected.filter(|_| self.is_loaded) {
            (self.slowdown, self.is_loaded) = ((seconds / expected).clamp(1e-6, 1e6), false);
        }
        // A stall says nothing of the width, which at that price would never be tried again.
        let most = self.seconds(batch_size, 0).filter(|_| width > 0).map_or(seconds, |plain| {
            plain * (tuning::STALL_MARGIN + (batch_size + width) as f64 / batch_size as f64)
        });
        let seconds = seconds.min(most);
        let (curve, rows) = (
            self.curves.entry(rounded(batch_size)).or_default(),
            (rounded(batch_size) + width) as f64,
        );
        if let Some(usual) = curve.usual(width, rows) {
            let (least, most) = tuning::DRIFT_BOUNDS;
            let drift =
                (seconds / (usual * self.slowdown)).clamp(least, most).powf(tuning::DRIFT_POWER);
            self.slowdown = (self.slowdown * drift).clamp(1e-6, 1e6);
        }
        curve.record(width, Point { rows, seconds: seconds / self.slowdown });

        let (least_width, share) = tuning::NODE_TIMING;
        if let Some(plain) = curve.plain().filter(|_| batch_size > 1 && width >= least_width) {
            let new = (seconds / self.slowdown - plain) / width as f64;
            self.node_seconds =
                Some(self.node_seconds.map_or(new, |old| old + share * (new - old)));
        }

        if let (Some(plain), Some(accepted)) = (curve.plain(), accepted) {
            let saved = if width > 0 {
                (batch_size + accepted) as f64 / batch_size as f64 - seconds / self.slowdown / plain
            } else {
                0.0
            };
            self.streak = (self.streak * tuning::STREAK_MEMORY + saved).max(0.0);
            let forgiven = (-self.savings).clamp(0.0, tuning::PROBE_SHARE);
            self.savings = (self.savings + saved + forgiven)
                .clamp(-tuning::MOST_PROBE_BUDGET, tuning::MOST_PROBE_BUDGET);
        }
        let probe =
            self.probe.take().filter(|probe| width_index(probe.width) == width_index(width));
        let wasted = probe.map_or(0.0, |probe| (seconds - probe.break_even).max(0.0));
        let (slope, from, most) = tuning::PROBE_BONUS;
        let share = tuning::PROBE_SHARE + (slope * (self.possible_gain - from)).clamp(0.0, most);
        let earned = (share * seconds - wasted * probe_price(batch_size))
            / self.seconds(batch_size, 0).unwrap_or(seconds);
        self.probe_budget = (self.probe_budget + earned)
            .clamp(-tuning::MOST_PROBE_BUDGET, tuning::MOST_PROBE_BUDGET);
    }

    /// Notes the time of a prefill. It is no step, but it shows for free what a wide one may cost.
    pub fn record_prefill(&mut self, tokens: usize, seconds: f64) {
        let new = Point { rows: tokens as f64, seconds: seconds / self.slowdown };
        let is_quicker = |old: Point| new.seconds / new.rows < old.seconds / old.rows;
        let is_usable =
            tokens >= tuning::SHORTEST_TIMED_PREFILL && seconds > 0.0 && seconds.is_finite();
        if is_usable && !self.is_loaded && self.prefill.is_none_or(is_quicker) {
            self.prefill = Some(new);
        }
    }

    /// Notes a pass as a step or as a prefill, by how many tokens it fed each sequence before its draft.
    ///
    /// `accepted` is `None` where a salted request took part, whose sequence must not steer later drafts.
    pub fn record_pass(
        &mut self,
        feeds: &[usize],
        nodes: usize,
        accepted: Option<usize>,
        seconds: f64,
    ) {
        let rows = feeds.iter().sum::<usize>() + nodes;
        if Self::is_step(feeds) {
            self.record(feeds.len(), rows - feeds.len(), accepted, seconds);
        } else {
            self.record_prefill(rows, seconds);
        }
    }

    pub fn is_step(feeds: &[usize]) -> bool {
        feeds.iter().all(|fed| (1..=tuning::LONGEST_DECODE_FEED).contains(fed))
    }

    pub fn lacks_plain_step(&self, batch_size: usize) -> bool {
        self.curves.get(&rounded(batch_size)).is_some_and(Curve::lacks_plain_step)
    }

    /// Whether the last width that was chosen was above 0.
    pub fn is_drafting(&self) -> bool {
        self.last_width > 0
    }

    fn estimator(&self, batch_size: usize) -> Option<impl Fn(usize) -> Estimate> {
        // A prefill computes no logits, so its rows are cheaper than nodes.
        let node_seconds = self.node_seconds.filter(|_| batch_size > 1).unwrap_or(0.0);
        let prefill = self.prefill.map(|Point { rows, seconds }| Point {
            rows,
            seconds: seconds.max(rows * node_seconds),
        });
        let estimate = self.curves.get(&rounded(batch_size))?.estimator(prefill);
        Some(move |width| {
            let Estimate { expected, least } =
                estimate(width, (rounded(batch_size) + width) as f64);
            Estimate { expected: expected * self.slowdown, least: least * self.slowdown }
        })
    }

    /// The expected time of a step, once any with that many sequences has been measured.
    pub fn seconds(&self, batch_size: usize, width: usize) -> Option<f64> {
        Some(self.estimator(batch_size)?(width).expected)
    }

    /// How far chances should be doubted, from 0 to 1. It is more once drafts have lost time.
    pub fn caution(&self) -> f64 {
        (tuning::CAUTION - self.savings.min(0.0)).min(1.0)
    }

    /// What is known of steps of that many sequences, if any was measured.
    pub fn table(&self, batch_size: usize) -> Option<CostTable> {
        let estimate = self.estimator(batch_size)?;
        CostTable::new(batch_size, WIDTHS.map(|width| (width, estimate(width).expected)).into())
            .ok()
    }

    /// How many of the first nodes give the most tokens a second, and that rate.
    ///
    /// `probs` holds each node's chance of being accepted. With `may_probe`, now and then the answer is
    /// a width that only might be better.
    pub fn choose(&mut self, batch_size: usize, probs: &[f64], may_probe: bool) -> (usize, f64) {
        (self.probe, self.last_width) = (None, 0);
        let Some(estimate) = self.estimator(batch_size) else { return (0, 0.0) };
        let option = |&width: &usize| {
            let width = width.min(probs.len());
            (width, batch_size as f64 + probs[..width].iter().sum::<f64>(), estimate(width))
        };
        let options: Vec<_> = WIDTHS[..=width_index(probs.len())].iter().map(option).collect();
        // Chances err together, so a long draft is a large bet. It has to be earned by shorter ones,
        // or else be paid for as a probe.
        let cost_cap = tuning::FIRST_COST_CAP + tuning::COST_CAP_RAISE * self.streak;
        let most =
            estimate(1).expected.max(options[0].2.expected) + cost_cap * options[0].2.expected;
        drop(estimate);
        type Choice = (usize, f64, Estimate);
        let expected = |(_, tokens, time): Choice| tokens / time.expected;
        let at_best = |(_, tokens, time): Choice| tokens / time.least;
        let all = || options.iter().copied();
        let best = fastest(all().filter(|option| option.2.expected <= most), expected)
            .unwrap_or(options[0]);
        let rate = expected(best);
        // The more there is to gain, the sooner it is worth finding out.
        self.possible_gain = all().map(at_best).fold(rate, f64::max) / rate - 1.0;
        let loss = |(_, tokens, time): Choice| {
            (time.expected - most.min(tokens / rate)) / options[0].2.expected
                * probe_price(batch_size)
        };
        let affordable = all().filter(|&option| {
            may_probe && loss(option) <= (self.probe_budget + self.savings.min(0.0)).max(1e-9)
        });
        self.probe = fastest(affordable, at_best)
            .filter(|&option| at_best(option) >= tuning::WORTH_A_PROBE * at_best(best))
            .map(|(width, tokens, _)| Probe { width, break_even: tokens / rate });
        self.last_width = self.probe.map_or(best.0, |probe| probe.width);
        (self.last_width, rate)
    }

    /// The time that feeding this many tokens takes, if any prefill was timed.
    pub fn prefill_seconds(&self, tokens: usize) -> Option<f64> {
        self.prefill.map(|point| tokens as f64 * point.seconds / point.rows * self.slowdown)
    }

    /// Its measured times. A prefill is filed under no sequences.
    pub(crate) fn write(&self, writer: &mut Writer) {
        let steps = self
            .curves
            .iter()
            .flat_map(|(&batch_size, curve)| curve.points().map(move |point| (batch_size, point)));
        let passes: Vec<_> =
            self.prefill.map(|point| (0, point)).into_iter().chain(steps).collect();
        writer.size(passes.len());
        for (batch_size, point) in passes {
            writer.size(batch_size);
            Point { seconds: point.seconds * self.slowdown, ..point }.write(writer);
        }
    }

    pub(crate) fn read(reader: &mut Reader) -> Result<Self> {
        let mut costs = Self::default();
        for _ in 0..reader.count()? {
            let (batch_size, point) = (reader.size()?, Point::read(reader)?);
            if batch_size == 0 {
                costs.prefill = Some(point);
                continue;
            }
            let width = (point.rows as usize)
                .checked_sub(batch_size)
                .filter(|_| batch_size <= MAX_SEQUENCES);
            ensure!(width.is_some(), "it has a step of {batch_size} texts in {} rows", point.rows);
            costs.curves.entry(rounded(batch_size)).or_default().record(width.unwrap_or(0), point);
            costs.is_loaded = true;
        }
        Ok(costs)
    }
}
