//! A device by the plain definition of a summary, whose sums are off by their whole tolerance.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokendraw_core::device::{
    CopiedRow, Device, DeviceRows, Findings, FollowUp, MASS_TOLERANCE, Query, Summary,
};
use tokendraw_core::{Result, Row};

#[derive(Default)]
pub struct Traffic {
    pub transfers: AtomicUsize,
    pub whole_rows: AtomicUsize,
    pub probes: AtomicUsize,
}

struct PlainDevice {
    rows: Vec<Vec<f32>>,
    error: f64,
    traffic: Arc<Traffic>,
}

/// Every mass is off by `skew`, from -1 to 1, times the tolerance.
pub fn on_device(rows: &[Vec<f32>], skew: f64, traffic: &Arc<Traffic>) -> DeviceRows {
    // Rounding the answer to `f32` takes the last thousandth.
    let error = 1.0 + 0.999 * skew * MASS_TOLERANCE;
    let device = PlainDevice { rows: rows.into(), error, traffic: traffic.clone() };
    DeviceRows::new(Box::new(device), rows.len(), rows[0].len())
}

struct Copy(Vec<f32>);

impl CopiedRow for Copy {
    fn row(&self) -> Result<Row<'_>> {
        Ok(self.0[..].into())
    }
}

impl PlainDevice {
    /// The tokens that the mask allows and that are not `sent`, the likeliest first.
    fn rest(&self, query: &Query, sent: &HashSet<u32>) -> Vec<(u32, f32)> {
        let allows = |token: u32| {
            query
                .mask
                .as_ref()
                .is_none_or(|words| words[token as usize / 32] >> (token % 32) & 1 == 1)
        };
        let row = (0..).zip(self.rows[query.row][..query.len].iter().copied());
        let mut rest: Vec<_> =
            row.filter(|entry| allows(entry.0) && !sent.contains(&entry.0)).collect();
        // Of equal logits a device may send any. These are the ones that the host ranks last.
        rest.sort_by(|a, b| (b.1 + 0.0).total_cmp(&(a.1 + 0.0)).then(b.0.cmp(&a.0)));
        rest
    }

    fn mass<'a>(
        &self,
        tokens: impl Iterator<Item = &'a (u32, f32)>,
        ceiling: f32,
        scale: f64,
    ) -> f32 {
        let weights = tokens.map(|entry| ((f64::from(entry.1) - f64::from(ceiling)) * scale).exp());
        (weights.sum::<f64>() * self.error) as f32
    }

    fn answer(&self, query: &Query) -> Summary {
        let row = &self.rows[query.row][..query.len];
        let peak = if row.iter().any(|logit| logit.is_nan()) {
            f32::NAN
        } else {
            row.iter().copied().fold(f32::MIN, f32::max)
        };
        let all = self.rest(query, &HashSet::new());
        let (top, others) = all.split_at(query.top.min(all.len()));
        let ceiling = others.first().map_or(f32::NEG_INFINITY, |entry| entry.1);
        let rest = others.iter().filter(|entry| query.named.binary_search(&entry.0).is_err());
        Summary {
            peak,
            named: query.named.iter().map(|&token| row[token as usize]).collect(),
            top: top.into(),
            ceiling,
            mass: query.scale.map_or(f32::NAN, |scale| self.mass(rest, ceiling, scale)),
        }
    }

    /// It measures only as many probes as are expected to win, so that some winners are missed.
    fn look_into(&self, asked: &FollowUp) -> Findings {
        let (row, ceiling) = (&self.rows[asked.query().row], asked.ceiling());
        let rest = self.rest(asked.query(), &asked.sent().collect());
        let mut probes: Vec<_> = (asked.probes.iter().enumerate())
            .map(|(place, probe)| {
                (place, probe.token, probe.logit.unwrap_or(row[probe.token as usize]), probe.bar)
            })
            .collect();
        probes.sort_by(|a, b| (b.2 - b.3).total_cmp(&(a.2 - a.3)));
        probes.truncate(asked.expected_winners.round() as usize);
        self.traffic.probes.fetch_add(probes.len().min(1), Relaxed);
        let measure = |&(place, token, level, _): &(usize, u32, f32, f32)| {
            let is_before =
                |other: &&(u32, f32)| other.1 > level || (other.1 == level && other.0 < token);
            (place, self.mass(rest.iter().filter(is_before), ceiling, asked.scale))
        };
        let is_weighed = asked.needs_mass || !probes.is_empty();
        Findings {
            logits: asked.challengers.iter().map(|&token| row[token as usize]).collect(),
            mass: is_weighed.then(|| self.mass(rest.iter(), ceiling, asked.scale)),
            probed: probes.iter().map(measure).collect(),
        }
    }
}

impl Device for PlainDevice {
    fn summarize(
        &self,
        queries: &[Query],
        follow_ups: &[FollowUp],
    ) -> Result<(Vec<Summary>, Vec<Findings>)> {
        self.traffic.transfers.fetch_add(1, Relaxed);
        let summaries = queries.iter().map(|query| self.answer(query)).collect();
        Ok((summaries, follow_ups.iter().map(|asked| self.look_into(asked)).collect()))
    }

    fn copy(&self, rows: &[usize]) -> Result<Vec<Box<dyn CopiedRow>>> {
        self.traffic.transfers.fetch_add(1, Relaxed);
        self.traffic.whole_rows.fetch_add(rows.len(), Relaxed);
        Ok(rows.iter().map(|&row| Box::new(Copy(self.rows[row].clone())) as _).collect())
    }
}
