//! The time of a step by its rows, for one number of sequences.

use crate::error::{Result, ensure};
use crate::speculation::tuning::{self, WIDTHS};
use crate::storage::{Reader, Writer};

#[derive(Clone, Copy, Debug)]
pub struct Point {
    pub rows: f64,
    pub seconds: f64,
}

impl Point {
    pub fn write(self, writer: &mut Writer) {
        writer.f64(self.rows);
        writer.f64(self.seconds);
    }

    pub fn read(reader: &mut Reader) -> Result<Self> {
        let (rows, seconds) = (reader.amount()?, reader.amount()?);
        ensure!(rows >= 1.0 && seconds > 0.0, "it has a pass of {rows} rows in {seconds} seconds");
        Ok(Self { rows, seconds })
    }
}

#[derive(Clone, Copy)]
pub struct Estimate {
    pub expected: f64,
    /// The least that it might plausibly be.
    pub least: f64,
}

/// The steps whose widths are up to one of `WIDTHS`, and above the one before.
#[derive(Clone, Default)]
struct Timings {
    recent: Vec<Point>,
    /// Their lower median, since noise and a first call at a new shape only ever add time.
    typical: Option<Point>,
    last_step: u64,
}

#[derive(Clone, Default)]
pub struct Curve {
    timings: [Timings; WIDTHS.len()],
    steps: u64,
}

pub fn width_index(width: usize) -> usize {
    WIDTHS.partition_point(|&other| other < width).min(WIDTHS.len() - 1)
}

impl Curve {
    fn is_fresh(&self, timings: &Timings) -> bool {
        timings.recent.len() >= tuning::DRIFT_SAMPLES
            && timings.last_step + tuning::DRIFT_STEPS > self.steps + 1
    }

    /// The time of this very step, if it was measured lately and often enough to show drift.
    pub fn usual(&self, width: usize, rows: f64) -> Option<f64> {
        let timings = &self.timings[width_index(width)];
        let typical = timings.typical.filter(|point| self.is_fresh(timings) && point.rows == rows);
        typical.map(|point| point.seconds)
    }

    pub fn record(&mut self, width: usize, point: Point) {
        // The narrowest width in use is the yardstick of the drift, and keeps its time. If both could
        // move, noise would carry them ever further apart, and with them the price of every other width.
        let index = width_index(width);
        let is_yardstick = self.usual(width, point.rows).is_some()
            && self.timings[index].recent.len() == tuning::TIMES_KEPT
            && !self.timings[..index].iter().any(|timings| self.is_fresh(timings));
        self.steps += 1;
        let timings = &mut self.timings[index];
        if is_yardstick {
            return timings.last_step = self.steps;
        }
        // After a long gap, old times must not outvote the new one.
        let is_stale = timings.last_step + tuning::STALE_STEPS < self.steps;
        let kept = if is_stale { 1 } else { tuning::TIMES_KEPT - 1 };
        timings.recent.drain(..timings.recent.len().saturating_sub(kept));
        timings.recent.push(point);
        let mut sorted = timings.recent.clone();
        sorted.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        (timings.typical, timings.last_step) = (Some(sorted[(sorted.len() - 1) / 2]), self.steps);
    }

    /// The times that it goes by.
    pub fn points(&self) -> impl Iterator<Item = Point> {
        self.timings.iter().flat_map(|timings| timings.recent.iter().copied())
    }

    /// The time of a step with no draft, if one was measured.
    pub fn plain(&self) -> Option<f64> {
        self.timings[0].typical.map(|point| point.seconds)
    }

    /// Whether several steps were measured, and none without a draft to compare them with.
    pub fn lacks_plain_step(&self) -> bool {
        self.steps >= tuning::STEPS_BEFORE_PLAIN && self.timings[0].recent.is_empty()
    }

    /// A width's time. One that was taken only once may have been a stall, and is soon set aside.
    fn trusted(&self, index: usize) -> Option<Point> {
        let Timings { recent, typical, last_step } = &self.timings[index];
        let is_old = last_step + tuning::LONE_TIME_STEPS < self.steps;
        typical.filter(|_| index == 0 || recent.len() > 1 || !is_old)
    }

    /// A function from a width and its rows to their time. A `prefill` stands for very wide steps.
    pub fn estimator(&self, prefill: Option<Point>) -> impl Fn(usize, f64) -> Estimate {
        let mut known: Vec<_> = (0..WIDTHS.len()).filter_map(|index| self.trusted(index)).collect();
        let widest = known.last().map_or(0.0, |point| point.rows);
        known.extend(prefill.filter(|prefill| prefill.rows >= 2.0 * widest));
        move |width, rows| {
            let index = width_index(width);
            let Some(typical) = self.trusted(index) else { return interpolate(&known, rows) };
            let Timings { recent, last_step, .. } = &self.timings[index];
            let uncertainty = tuning::FIRST_UNCERTAINTY / recent.len().pow(2) as f64
                + (self.steps - last_step) as f64 / tuning::UNCERTAINTY_STEPS;
            let Estimate { expected, least } = if typical.rows == rows {
                Estimate { expected: typical.seconds, least: typical.seconds }
            } else {
                interpolate(&known, rows)
            };
            // Where drafts seem free, the plain step's time is likelier to be out of date.
            let is_due = index == 0 && last_step + tuning::PLAIN_CHECK.0 <= self.steps;
            let wider = known.iter().skip(1).filter(|_| is_due);
            let least =
                wider.fold(least, |least, point| least.min(point.seconds * tuning::PLAIN_CHECK.1));
            Estimate {
                expected,
                least: least.min(expected * (1.0 - uncertainty.min(tuning::MOST_UNCERTAINTY))),
            }
        }
    }
}

/// The time for a number of rows that has not been measured.
///
/// One row often has a kernel of its own, so the step from there says little about wider ones.
fn interpolate(known: &[Point], rows: f64) -> Estimate {
    let Some(place) = known.iter().rposition(|point| point.rows < rows) else {
        return Estimate { expected: known[0].seconds, least: known[0].seconds / 2.0 };
    };
    let below = known[place];
    let power =
        |low: Point, high: Point| (high.seconds / low.seconds).ln() / (high.rows / low.rows).ln();
    let rising = |power: f64| below.seconds * (rows / below.rows).powf(power);
    let (least_power, most_power) = tuning::POWER_BOUNDS;
    let beyond =
        |first, most| rising((power(first, below) + tuning::POWER_MARGIN).clamp(least_power, most));
    let expected =
        match (known.get(place + 1), known[..place].iter().find(|point| point.rows > 1.0)) {
            (Some(&above), _) if below.rows == 1.0 => rising(power(below, above)),
            (Some(above), _) => {
                below.seconds
                    + (above.seconds - below.seconds) * (rows - below.rows)
                        / (above.rows - below.rows)
            }
            (None, Some(&first)) => beyond(first, most_power),
            (None, None) if place > 0 => beyond(known[0], tuning::MOST_POWER_FROM_ONE_ROW),
            (None, None) => rising(tuning::UNKNOWN_POWER),
        };
    Estimate {
        expected,
        least: expected.min(below.seconds * (expected / below.seconds).powf(tuning::OPTIMISM)),
    }
}
