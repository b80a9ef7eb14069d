//! Choosing a draft's width by what a step of that width costs. Times are inputs, never read here.

/// The numbers of draft nodes that are tried. Each is one short of a round number of rows.
pub const WIDTHS: [usize; 12] = [0, 1, 2, 3, 5, 7, 11, 15, 23, 31, 47, 63];

const SAMPLES: usize = 5;

/// A number of rows, and their time.
type Point = (f64, f64);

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
    prompt: Option<Point>,
    /// By what share the last choice might have been beaten, at best.
    hope: f64,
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
            prompt: None,
            hope: 0.0,
            credit: 1.0,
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

/// Of equal rates, the narrowest.
fn fastest(rungs: impl Iterator<Item = usize>, rate: impl Fn(usize) -> f64) -> usize {
    rungs.reduce(|best, other| if rate(other) > rate(best) { other } else { best }).unwrap_or(0)
}

/// The expected and the least plausible time for a number of rows that has not been measured.
///
/// One row often has a kernel of its own, so the step from there says little about wider ones.
fn guess(known: &[Point], rows: f64) -> (f64, f64) {
    let Some(place) = known.iter().rposition(|point| point.0 < rows) else {
        return (known[0].1, known[0].1 / 2.0);
    };
    let below = known[place];
    let exponent = |low: Point, high: Point| (high.1 / low.1).ln() / (high.0 / low.0).ln();
    let rising = |exponent: f64| below.1 * (rows / below.0).powf(exponent);
    let expected = match (known.get(place + 1), known[..place].iter().find(|point| point.0 > 1.0)) {
        (Some(&above), _) if below.0 == 1.0 => rising(exponent(below, above)),
        (Some(above), _) => below.1 + (above.1 - below.1) * (rows - below.0) / (above.0 - below.0),
        (None, Some(&first)) => rising((exponent(first, below) + 0.2).clamp(0.3, 1.0)),
        (None, None) if place > 0 => rising((exponent(known[0], below) + 0.2).clamp(0.3, 0.7)),
        (None, None) => rising(0.8),
    };
    (expected, expected.min(below.1 * (expected / below.1).powf(0.35)))
}

impl CostModel {
    /// The share of all time that may go to trying widths that seem worse. With much to hope for, it is more.
    const PROBE_SHARE: f64 = 0.01;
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
        self.credit = (self.credit
            + ((Self::PROBE_SHARE + (0.03 * (self.hope - 0.7)).clamp(0.0, 0.1)) * seconds
                - wasted)
                / plain)
            .clamp(-Self::MOST_CREDIT, Self::MOST_CREDIT);
    }

    /// Whether several steps were measured, and none without a draft to compare them with.
    pub(crate) fn lacks_plain_step(&self) -> bool {
        self.steps >= 3 && self.timings[0].recent.is_empty()
    }

    /// The expected time of a step, once any has been measured.
    pub fn seconds(&self, width: usize) -> Option<f64> {
        self.estimates().map(|estimates| estimates[rung(width)].0)
    }

    /// Notes the time of a long stretch of new text. It is no step, but it shows for free what a
    /// wide one may cost.
    pub fn record_prompt(&mut self, tokens: usize, seconds: f64) {
        let point = (tokens as f64, seconds / self.pace);
        let is_quicker = |old: Point| point.1 / point.0 < old.1 / old.0;
        if tokens >= 16
            && seconds > 0.0
            && seconds.is_finite()
            && self.prompt.is_none_or(is_quicker)
        {
            self.prompt = Some(point);
        }
    }

    /// For each rung, its expected time and the least that it might plausibly be.
    fn estimates(&self) -> Option<[(f64, f64); WIDTHS.len()]> {
        let measured = self
            .timings
            .iter()
            .enumerate()
            .filter_map(|(rung, timings)| Some((rows(rung), timings.typical()?)));
        let mut known: Vec<Point> = measured.collect();
        let widest = known.last()?.0;
        known.extend(self.prompt.filter(|prompt| prompt.0 >= 2.0 * widest));
        Some(std::array::from_fn(|rung| {
            let Timings { recent, last_step } = &self.timings[rung];
            let (expected, least) = match self.timings[rung].typical() {
                Some(time) => {
                    let doubt = 0.25 / recent.len().pow(2) as f64
                        + (self.steps - last_step) as f64 / 2000.0;
                    (time, time * (1.0 - doubt.min(0.6)))
                }
                None => guess(&known, rows(rung)),
            };
            (expected * self.pace, least * self.pace)
        }))
    }

    /// How many of a draft's first nodes give the most tokens a second, and that rate.
    ///
    /// `probs` holds each node's chance of being accepted. Now and then the answer is a width that
    /// only might be better, to find out.
    pub fn choose(&mut self, probs: &[f64]) -> (usize, f64) {
        self.probe = None;
        let Some(estimates) = self.estimates() else { return (0, 0.0) };
        let width = |rung: usize| WIDTHS[rung].min(probs.len());
        let tokens: Vec<_> = (0..=rung(probs.len()))
            .map(|rung| 1.0 + probs[..width(rung)].iter().sum::<f64>())
            .collect();
        let expected = |rung: usize| tokens[rung] / estimates[rung].0;
        let hoped = |rung: usize| tokens[rung] / estimates[rung].1;
        let best = fastest(0..tokens.len(), expected);
        let rate = expected(best);
        // The more there is to gain, the sooner it is worth finding out.
        self.hope = hoped(fastest(0..tokens.len(), hoped)) / rate - 1.0;
        let loss = |rung: usize| (estimates[rung].0 - tokens[rung] / rate) / estimates[0].0;
        let hopeful =
            fastest((0..tokens.len()).filter(|&rung| loss(rung) <= self.credit.max(1e-9)), hoped);
        if hoped(hopeful) < 1.05 * hoped(best) {
            return (width(best), rate);
        }
        self.probe = Some((hopeful, tokens[hopeful] / rate));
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
