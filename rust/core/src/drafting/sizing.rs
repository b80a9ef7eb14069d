//! Choosing a draft's width by what a step of that width costs. Times are inputs, never read here.

/// The numbers of draft nodes that are tried. Each is one short of a round number of rows.
pub const WIDTHS: [usize; 12] = [0, 1, 2, 3, 5, 7, 11, 15, 23, 31, 47, 63];

const SAMPLES: usize = 5;

#[derive(Clone, Default)]
struct Timings {
    /// The latest times, relative to the model's pace when they were taken.
    recent: Vec<f64>,
    last_step: u64,
}

impl Timings {
    /// The lower median, since noise and a first call at a new shape only ever add time.
    fn typical(&self) -> Option<f64> {
        let mut sorted = self.recent.clone();
        sorted.sort_by(f64::total_cmp);
        sorted.get(sorted.len().checked_sub(1)? / 2).copied()
    }
}

/// The measured time of a step by its width, on one backend.
#[derive(Clone)]
pub struct CostModel {
    timings: [Timings; WIDTHS.len()],
    /// Follows what slows all widths alike, such as a growing context or a busy machine.
    pace: f64,
    steps: u64,
    /// How much time probes may still waste, in plain steps.
    credit: f64,
    /// For a probe that is under way: its rung, and how long it may take and lose nothing.
    probe: Option<(usize, f64)>,
}

impl Default for CostModel {
    fn default() -> Self {
        Self {
            timings: Default::default(),
            pace: 1.0,
            steps: 0,
            credit: Self::MOST_CREDIT / 2.0,
            probe: None,
        }
    }
}

fn rung(width: usize) -> usize {
    WIDTHS.partition_point(|&other| other < width).min(WIDTHS.len() - 1)
}

fn rows(rung: usize) -> f64 {
    WIDTHS[rung] as f64 + 1.0
}

impl CostModel {
    /// The share of all time that may go to trying widths that seem worse.
    const PROBE_SHARE: f64 = 0.015;
    const MOST_CREDIT: f64 = 3.0;

    /// Notes how long a step with `width` draft nodes took.
    pub fn record(&mut self, width: usize, seconds: f64) {
        if !(seconds > 0.0 && seconds.is_finite()) || width > WIDTHS[WIDTHS.len() - 1] {
            return;
        }
        self.steps += 1;
        let timings = &mut self.timings[rung(width)];
        if let Some(usual) = timings
            .typical()
            .filter(|_| timings.recent.len() >= 3 && timings.last_step + 8 > self.steps)
        {
            self.pace = (self.pace * (seconds / (usual * self.pace)).clamp(0.7, 1.4).powf(0.3))
                .clamp(1e-6, 1e6);
        }
        // After a long gap, old times must not outvote the new one.
        let kept = if timings.last_step + 200 < self.steps { 1 } else { SAMPLES - 1 };
        timings.recent.drain(..timings.recent.len().saturating_sub(kept));
        timings.recent.push(seconds / self.pace);
        timings.last_step = self.steps;
        let wasted = self
            .probe
            .take()
            .filter(|probe| probe.0 == rung(width))
            .map_or(0.0, |probe| (seconds - probe.1).max(0.0));
        let plain = self.seconds(0).unwrap_or(seconds);
        self.credit = (self.credit + (Self::PROBE_SHARE * seconds - wasted) / plain)
            .clamp(-Self::MOST_CREDIT, Self::MOST_CREDIT);
    }

    /// The expected time of a step, once any has been measured.
    pub fn seconds(&self, width: usize) -> Option<f64> {
        self.estimates().map(|estimates| estimates[rung(width)].0)
    }

    /// For each rung, its expected time and the least that it might plausibly be.
    fn estimates(&self) -> Option<[(f64, f64); WIDTHS.len()]> {
        let known: Vec<_> = (0..)
            .zip(&self.timings)
            .filter_map(|(rung, timings)| Some((rung, timings.typical()? * self.pace)))
            .collect();
        let slope = |low: (usize, f64), high: (usize, f64)| {
            (high.1 / low.1).ln() / (rows(high.0) / rows(low.0)).ln()
        };
        let first = *known.first()?;
        Some(std::array::from_fn(|rung| {
            let Some(place) = known.iter().rposition(|other| other.0 <= rung) else {
                return (first.1, first.1 / 2.0);
            };
            let below = known[place];
            if below.0 == rung {
                let Timings { recent, last_step } = &self.timings[rung];
                let doubt = 0.25 / (recent.len() * recent.len()) as f64
                    + (self.steps - last_step) as f64 / 1000.0;
                return (below.1, below.1 * (1.0 - doubt.min(0.6)));
            }
            // Between measured widths the time is interpolated, and past them it goes on rising.
            let exponent = match known.get(place + 1) {
                Some(&above) => slope(below, above),
                None if place > 0 => (slope(first, below) + 0.2).clamp(0.3, 1.0),
                None => 0.8,
            };
            let expected = below.1 * (rows(rung) / rows(below.0)).powf(exponent);
            (expected, expected.min(below.1))
        }))
    }

    /// How many of a draft's first nodes give the most tokens a second, and that rate.
    ///
    /// `probs` holds each node's chance of being accepted. Now and then the answer is a width that
    /// only might be better, to find out.
    pub fn choose(&mut self, probs: &[f64]) -> (usize, f64) {
        self.probe = None;
        let Some(estimates) = self.estimates() else {
            return (0, 0.0);
        };
        let width = |rung: usize| WIDTHS[rung].min(probs.len());
        let tokens: Vec<_> = (0..=rung(probs.len()))
            .map(|rung| 1.0 + probs[..width(rung)].iter().sum::<f64>())
            .collect();
        // Of equal rates the narrowest wins.
        let fastest = |rungs: &mut dyn Iterator<Item = usize>, time: fn((f64, f64)) -> f64| {
            rungs
                .map(|rung| (rung, tokens[rung] / time(estimates[rung])))
                .reduce(|best, other| if other.1 > best.1 { other } else { best })
        };
        let (best, rate) = fastest(&mut (0..tokens.len()), |time| time.0).unwrap_or_default();
        let affordable = |&rung: &usize| {
            estimates[rung].0 - tokens[rung] / rate <= self.credit.max(0.0) * estimates[0].0
        };
        let hopeful = fastest(&mut (0..tokens.len()).filter(affordable), |time| time.1)
            .map_or(best, |found| found.0);
        if hopeful != best {
            self.probe = Some((hopeful, tokens[hopeful] / rate));
        }
        (width(hopeful), rate)
    }

    /// The widest width whose step takes at most `tolerance` longer, as a share, than `width`'s.
    pub fn widest_free(&self, width: usize, tolerance: f64) -> usize {
        let Some(estimates) = self.estimates() else { return width };
        let free = (rung(width)..WIDTHS.len()).take_while(|&other| {
            estimates[other].0 <= estimates[rung(width)].0 * (1.0 + tolerance)
        });
        free.last().map_or(width, |rung| WIDTHS[rung])
    }
}
