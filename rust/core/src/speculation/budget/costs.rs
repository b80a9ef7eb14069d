//! What a step costs on one backend, from the times that its steps have taken.
//!
//! For each batch size and width it keeps the latest times. A width with none is priced hopefully, so it is tried
//! as soon as a draft would pay at that price. Times expire, and the width is then tried again. One factor follows
//! what slows all steps alike, such as a growing context or a busy machine.

use std::collections::BTreeMap;
use std::f64::consts::LN_2;

use crate::error::{Result, ensure};
use crate::limits::MAX_SEQUENCES;
use crate::speculation::tuning::{self, WIDTHS};
use crate::storage::{Reader, Writer};

#[derive(Clone, Copy)]
struct Pass {
    rows: f64,
    /// Relative to the slowdown when it was timed.
    seconds: f64,
}

/// The steps whose widths are up to one of `WIDTHS`, and above the one before.
#[derive(Clone, Default)]
struct Timings {
    recent: Vec<Pass>,
    /// Their lower median, since noise and a first call at a new shape only ever add time.
    typical: Option<Pass>,
    count: u32,
    last_step: u64,
}

impl Timings {
    fn push(&mut self, pass: Pass) {
        self.recent.drain(..(self.recent.len() + 1).saturating_sub(tuning::TIMES_KEPT));
        self.recent.push(pass);
        let mut sorted = self.recent.clone();
        sorted.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        (self.typical, self.count) =
            (Some(sorted[(sorted.len() - 1) / 2]), self.count.saturating_add(1));
    }
}

/// The steps of one batch size.
#[derive(Clone, Default)]
struct Curve {
    timings: [Timings; WIDTHS.len()],
    steps: u64,
}

fn width_index(width: usize) -> usize {
    WIDTHS.partition_point(|&other| other < width).min(WIDTHS.len() - 1)
}

impl Curve {
    /// A time that was taken once may have been a stall, so it expires soonest.
    fn known(&self, index: usize) -> Option<Pass> {
        let Timings { typical, count, last_step, .. } = self.timings[index];
        typical.filter(|_| self.steps - last_step <= tuning::SHELF_LIFE << count.min(6))
    }

    fn seconds(&self, rows: f64, is_hopeful: bool) -> Option<f64> {
        let known = || (0..WIDTHS.len()).filter_map(|index| self.known(index));
        let (first, above) = (known().next()?, known().find(|pass| pass.rows > rows));
        let Some(below) = known().take_while(|pass| pass.rows <= rows).last() else {
            return Some(first.seconds * rows / first.rows);
        };
        let spans = |low: Pass, high: Pass| {
            ((high.seconds / low.seconds).ln(), (high.rows / low.rows).ln())
        };
        let hope = tuning::HOPEFUL_POWER;
        let power = match above.map(|above| spans(below, above)) {
            Some((rise, run)) if !is_hopeful => rise / run,
            Some((rise, run)) => (rise / run).clamp(0.0, hope),
            // Two times that lie close say little of the slope, so it leans on the hope.
            None => {
                let (rise, run) = spans(first, below);
                ((rise + hope) / (run + 1.0)).clamp(0.0, hope)
            }
        };
        Some(below.seconds * (rows / below.rows).powf(power))
    }
}

#[derive(Clone, Default)]
pub struct CostModel {
    curves: BTreeMap<usize, Curve>,
    log_slowdown: f64,
    /// Whether its times were loaded, perhaps from another machine, and no step has been timed since.
    is_loaded: bool,
    /// The quickest for each row.
    prefill: Option<Pass>,
}

/// Large batches within an eighth of each other share a curve.
fn rounded(batch_size: usize) -> usize {
    let dropped = batch_size.max(1).ilog2().saturating_sub(3);
    batch_size >> dropped << dropped
}

impl CostModel {
    /// Notes a pass as a step or as a prefill, by how many tokens it fed each sequence before its draft.
    pub fn record_pass(&mut self, feeds: &[usize], nodes: usize, seconds: f64) {
        let rows = feeds.iter().sum::<usize>() + nodes;
        if !(1e-90..1e90).contains(&seconds) {
            return;
        }
        let pass = Pass { rows: rows as f64, seconds: seconds / self.log_slowdown.exp() };
        if feeds.iter().all(|fed| (1..=tuning::LONGEST_DECODE_FEED).contains(fed)) {
            self.record_step(feeds.len(), rows - feeds.len(), seconds);
        } else if !self.is_loaded
            && self.prefill.is_none_or(|old| pass.seconds / pass.rows < old.seconds / old.rows)
        {
            self.prefill = Some(pass);
        }
    }

    /// A step that repeats a well-known width shows the slowdown, and any other shows its own price.
    fn record_step(&mut self, batch_size: usize, width: usize, seconds: f64) {
        let surprise = self.seconds(batch_size, width).map_or(0.0, |usual| (seconds / usual).ln());
        let (curve, index) =
            (self.curves.entry(rounded(batch_size)).or_default(), width_index(width));
        if curve.known(index).is_none() {
            curve.timings[index].recent.clear();
        }
        let timings = &mut curve.timings[index];
        let is_repeat =
            timings.last_step == curve.steps && 2 * timings.recent.len() > tuning::TIMES_KEPT;
        if std::mem::take(&mut self.is_loaded) && !timings.recent.is_empty() {
            self.log_slowdown += surprise;
        } else if is_repeat {
            self.log_slowdown += tuning::DRIFT_RATE * surprise.clamp(-LN_2, LN_2);
        } else {
            let rows = (rounded(batch_size) + width) as f64;
            timings.push(Pass { rows, seconds: seconds / self.log_slowdown.exp() });
        }
        curve.steps += 1;
        (timings.last_step, self.log_slowdown) =
            (curve.steps, self.log_slowdown.clamp(-20.0, 20.0));
    }

    /// The expected time of a step, once any with that many sequences has been measured.
    pub fn seconds(&self, batch_size: usize, width: usize) -> Option<f64> {
        let (curve, rows) = (self.curves.get(&rounded(batch_size))?, rounded(batch_size) + width);
        let is_untried = curve.known(width_index(width)).is_none();
        Some(curve.seconds(rows as f64, is_untried)? * self.log_slowdown.exp())
    }

    /// The same with no hope in it, up to the widest step that has been timed.
    pub fn sober_seconds(&self, batch_size: usize, width: usize) -> Option<f64> {
        let (curve, rows) = (self.curves.get(&rounded(batch_size))?, rounded(batch_size) + width);
        (width_index(width)..WIDTHS.len()).find_map(|index| curve.known(index))?;
        Some(curve.seconds(rows as f64, false)? * self.log_slowdown.exp())
    }

    /// The time that feeding this many tokens takes, if any prefill was timed.
    pub fn prefill_seconds(&self, tokens: usize) -> Option<f64> {
        self.prefill.map(|pass| tokens as f64 * pass.seconds / pass.rows * self.log_slowdown.exp())
    }

    /// A prefill is filed under no sequences.
    pub(crate) fn write(&self, writer: &mut Writer) {
        let mut passes = Vec::from_iter(self.prefill.map(|pass| (0, pass)));
        for (&batch_size, curve) in &self.curves {
            let own = curve.timings.iter().flat_map(|timings| &timings.recent);
            passes.extend(own.map(|&pass| (batch_size, pass)));
        }
        writer.size(passes.len());
        for (batch_size, Pass { rows, seconds }) in passes {
            writer.size(batch_size);
            writer.f64(rows);
            writer.f64((seconds * self.log_slowdown.exp()).clamp(1e-100, 1e100));
        }
    }

    pub(crate) fn read(reader: &mut Reader) -> Result<Self> {
        let mut costs = Self::default();
        for _ in 0..reader.count()? {
            let (batch_size, rows, seconds) = (reader.size()?, reader.amount()?, reader.amount()?);
            ensure!(
                rows >= 1.0 && seconds > 0.0,
                "it has a pass of {rows} rows in {seconds} seconds"
            );
            let fits = batch_size <= MAX_SEQUENCES.min(rows as usize);
            ensure!(fits, "it has a step of {batch_size} texts in {rows} rows");
            let pass = Pass { rows, seconds };
            if batch_size == 0 {
                costs.prefill = Some(pass);
            } else {
                let curve = costs.curves.entry(rounded(batch_size)).or_default();
                curve.timings[width_index(rows as usize - batch_size)].push(pass);
                costs.is_loaded = true;
            }
        }
        Ok(costs)
    }
}
