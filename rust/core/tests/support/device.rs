//! A device by the plain definition of a summary, whose sums are off by their whole tolerance.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokendraw_core::device::{
    CopiedRow, Device, DeviceRows, MASS_TOLERANCE, PROBED, Query, Summary,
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
    fn answer(&self, query: &Query) -> Summary {
        let row = &self.rows[query.row][..query.len];
        let peak = if row.iter().any(|logit| logit.is_nan()) {
            f32::NAN
        } else {
            row.iter().copied().fold(f32::MIN, f32::max)
        };
        let logit = |token: u32| match &query.mask {
            Some(words) if words[token as usize / 32] >> (token % 32) & 1 == 0 => f32::NEG_INFINITY,
            _ => row[token as usize],
        };
        let others =
            (0..query.len as u32).filter(|token| query.named.binary_search(token).is_err());
        let mut rest: Vec<_> = others.map(|token| (token, logit(token))).collect();
        // Of equal logits a device may send any. These are the ones that the host ranks last.
        rest.sort_by(|a, b| (b.1 + 0.0).total_cmp(&(a.1 + 0.0)).then(b.0.cmp(&a.0)));
        let (top, rest) = rest.split_at(query.top);
        let mass = |counts: &dyn Fn(u32, f32) -> bool| {
            let weight = |logit: f32| {
                ((f64::from(logit) - f64::from(rest[0].1)) * query.scale.unwrap_or(0.0)).exp()
            };
            let weights =
                rest.iter().filter(|entry| counts(entry.0, entry.1)).map(|entry| weight(entry.1));
            (weights.sum::<f64>() * self.error) as f32
        };
        let mut probes: Vec<_> = (query.probes.iter().enumerate())
            .map(|(index, probe)| {
                let token = query.named[probe.place];
                (index, token, probe.logit.unwrap_or(logit(token)), probe.bar)
            })
            .collect();
        probes.sort_by(|a, b| (b.2 - b.3).total_cmp(&(a.2 - a.3)));
        self.traffic.probes.fetch_add(probes.len().min(1), Relaxed);
        let measure = |&(index, token, level, _): &(usize, u32, f32, f32)| {
            (index, mass(&|other, logit| logit > level || (logit == level && other < token)))
        };
        Summary {
            peak,
            named: query.named.iter().map(|&token| logit(token)).collect(),
            top: top.into(),
            ceiling: rest[0].1,
            mass: mass(&|_, _| true),
            probed: probes.iter().take(PROBED).map(measure).collect(),
        }
    }
}

impl Device for PlainDevice {
    fn summarize(&self, queries: &[Query]) -> Result<Vec<Summary>> {
        self.traffic.transfers.fetch_add(1, Relaxed);
        Ok(queries.iter().map(|query| self.answer(query)).collect())
    }

    fn copy(&self, rows: &[usize]) -> Result<Vec<Box<dyn CopiedRow>>> {
        self.traffic.transfers.fetch_add(1, Relaxed);
        self.traffic.whole_rows.fetch_add(rows.len(), Relaxed);
        Ok(rows.iter().map(|&row| Box::new(Copy(self.rows[row].clone())) as _).collect())
    }
}
