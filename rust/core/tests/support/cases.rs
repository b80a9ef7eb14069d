//! Random settings, rows and layouts, from a seed or from a fuzzer's bytes.

use half::{bf16, f16};
use tokendraw_core::sampling::noise::uniform;
use tokendraw_core::sampling::{Breaker, Input, PromptScope, Settings, Stage};
use tokendraw_core::{Format, Mask, Row};

/// Choices come from `script` while it lasts, and then from the seed.
pub struct Dice<'a> {
    seed: u64,
    rolls: u64,
    script: &'a [u8],
}

impl<'a> Dice<'a> {
    pub fn new(seed: u64, script: &'a [u8]) -> Self {
        Self { seed, rolls: 0, script }
    }

    pub fn unit(&mut self) -> f64 {
        self.rolls += 1;
        uniform(self.seed, self.rolls, 0)
    }

    pub fn below(&mut self, bound: usize) -> usize {
        match self.script.split_off_first() {
            Some(&byte) if bound <= 256 => usize::from(byte) % bound,
            _ => (self.unit() * bound as f64) as usize,
        }
    }

    pub fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == 0
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    fn seldom<T: Copy>(&mut self, usual: T, choices: &[T]) -> T {
        if self.one_in(4) { self.pick(choices) } else { usual }
    }

    /// Mostly a few ids, spread over the row, so that they repeat.
    pub fn tokens(&mut self, vocab_size: usize, count: usize) -> Vec<u32> {
        (0..count).map(|_| if self.one_in(6) { self.below(vocab_size) } else { self.below(3) * 131 % vocab_size } as u32).collect()
    }

    fn sequences(&mut self, vocab_size: usize) -> Vec<Vec<u32>> {
        (0..self.seldom(0, &[1, 3])).map(|length| self.tokens(vocab_size, 3 - length)).collect()
    }

    pub fn settings(&mut self, vocab_size: usize) -> Settings {
        let mut order = Stage::DEFAULT_ORDER.to_vec();
        for place in 0..self.pick(&[0, order.len()]) {
            order.swap(place, self.below(place + 1));
        }
        let windows = [None, None, Some(0), Some(1), Some(5), Some(20)];
        let final_draw = self.below(10);
        let count = self.seldom(0, &[1, 4]);
        let biased = std::collections::BTreeSet::from_iter(self.tokens(vocab_size, count));
        Settings {
            temperature: self.pick(&[1.0, 1.0, 0.7, 1.6, 0.0, 1e-4, 1e-40, 50.0]),
            dynatemp_range: if self.one_in(8) { 0.5 } else { 0.0 },
            dynatemp_exponent: self.pick(&[1.0, 2.0, 0.5]),
            top_n_sigma: if self.one_in(6) { self.pick(&[0.5, 1.3, 3.1]) } else { 0.0 },
            top_k: self.seldom(0, &[1, 2, 7, 40, 129, 1000]),
            top_p: if self.one_in(2) { self.pick(&[0.0, 0.107, 0.503, 0.903, 0.993]) } else { 1.0 },
            min_p: self.seldom(0.0, &[1e-4, 0.05, 0.4]),
            typical_p: self.seldom(1.0, &[0.203, 0.603, 0.903]),
            epsilon_cutoff: if self.one_in(8) { self.pick(&[3e-4, 0.021, 0.6]) } else { 0.0 },
            eta_cutoff: if self.one_in(8) { self.pick(&[3e-4, 0.021]) } else { 0.0 },
            xtc_probability: if self.one_in(6) { 1.0 } else { 0.0 },
            xtc_threshold: self.pick(&[0.0, 0.011, 0.103]),
            min_keep: self.seldom(1, &[0, 2, 9]),
            repeat_penalty: self.seldom(1.0, &[0.5, 1.1, 3.0]),
            frequency_penalty: self.seldom(0.0, &[-0.5, 0.25, 1e38]),
            presence_penalty: self.seldom(0.0, &[-2.0, 1.0]),
            penalty_window: self.pick(&windows),
            dry_multiplier: self.pick(&[0.0, 0.0, 0.8, 3.0]),
            dry_base: self.pick(&[1.0, 1.75, 1e20]),
            dry_allowed_length: self.below(4),
            dry_window: self.pick(&windows),
            dry_breakers: self.sequences(vocab_size).into_iter().map(Breaker::Tokens).collect(),
            prompt_counts_for: PromptScope {
                repeat: self.one_in(2),
                frequency: self.one_in(2),
                presence: self.one_in(2),
                dry: !self.one_in(4),
            },
            logit_bias: biased
                .into_iter()
                .map(|token| (token, self.pick(&[f64::NEG_INFINITY, -3.0, 2.0, 25.0])))
                .collect(),
            banned_sequences: self.sequences(vocab_size),
            no_repeat_ngram: self.seldom(0, &[1, 2, 3, 5]),
            min_tokens: self.below(4),
            eos_tokens: Some(self.tokens(vocab_size, 1)),
            vocab_size: Some(vocab_size),
            mirostat: if final_draw <= 2 { final_draw } else { 0 },
            mirostat_tau: self.pick(&[0.7, 3.1, 5.3]),
            adaptive_target: (final_draw == 3).then(|| self.pick(&[0.05, 0.5])),
            order,
            ..Settings::default()
        }
    }

    /// The same, with one or more of the stages that the default order does not name.
    pub fn settings_with_placed_stages(&mut self, vocab_size: usize) -> Settings {
        let (mut settings, on) = (self.settings(vocab_size), 1 + self.below(15));
        for stage in Stage::all().skip(Stage::DEFAULT_ORDER.len()) {
            if self.one_in(2) {
                settings.order.insert(self.below(settings.order.len() + 1), stage);
            }
        }
        Settings {
            smoothing_factor: if on & 1 > 0 { self.pick(&[0.05, 0.3, 4.0]) } else { 0.0 },
            smoothing_curve: self.pick(&[1.0, 1.0, 1.5, 4.0, 0.9]),
            top_h: (on & 2 > 0).then(|| self.pick(&[0.0, 0.403, 0.903, 1.0])),
            tail_free: if on & 4 > 0 { self.pick(&[0.0, 0.503, 0.953, 0.9993]) } else { 1.0 },
            top_a: if on & 8 > 0 { self.pick(&[0.011, 0.203, 0.97, 7.3]) } else { 0.0 },
            ..settings
        }
    }

    pub fn row(&mut self, len: usize) -> Vec<f32> {
        let (shape, holes) = (self.below(9), self.pick(&[0.0, 0.0, 0.1, 0.95]));
        let mut logit = |index: usize| match shape {
            _ if self.unit() < holes => f64::NEG_INFINITY,
            0 => 1.5,
            1 => index as f64 / 64.0 - 900.0,
            2 => (self.unit() * 6.0).floor() - 3.0,
            3 => [3e38, -3e38, 1e-30, -0.0, 0.0, 1e20][(self.unit() * 6.0) as usize],
            4 => self.unit() * 1e-30,
            5 => -0.8 * self.unit().ln(),
            _ => -2.2 * self.unit().ln() - 4.0,
        };
        (0..len).map(|index| logit(index) as f32).collect()
    }
}

/// A row as a host might hold it.
pub struct Layout {
    bytes: Vec<u8>,
    format: Format,
    stride: isize,
    len: usize,
    ids: Option<Vec<u32>>,
    bits: Option<Vec<u32>>,
    bools: Option<Vec<u8>>,
    /// What the sampler should see, by id.
    pub seen: Vec<f32>,
}

impl Layout {
    pub fn plain(row: &[f32]) -> Self {
        let bytes = [0xff].into_iter().chain(row.iter().flat_map(|value| value.to_ne_bytes()));
        let (ids, bits, bools) = (None, None, None);
        Self {
            bytes: bytes.collect(),
            format: Format::F32,
            stride: 4,
            len: row.len(),
            ids,
            bits,
            bools,
            seen: row.into(),
        }
    }

    pub fn random(dice: &mut Dice, vocab_size: usize) -> Self {
        let mut row = dice.row(vocab_size);
        row.resize(vocab_size + dice.pick(&[0, 0, 3]), f32::NAN);
        let format = dice.pick(&[Format::F32, Format::F32, Format::F16, Format::BF16, Format::F64]);
        let ids = dice.one_in(5).then(|| {
            let mut ids: Vec<_> = (0..row.len() as u32).map(|id| (dice.unit(), id)).collect();
            ids.sort_by(|a, b| a.0.total_cmp(&b.0));
            ids[..1 + dice.below(ids.len())].iter().map(|entry| entry.1).collect::<Vec<_>>()
        });
        let listed = ids.clone().unwrap_or_else(|| (0..row.len() as u32).collect());
        let steps = dice.pick(&[1isize, 1, 1, 3, -1]);
        let gap = format.size() * steps.unsigned_abs();
        // The first byte is skipped, to leave the values unaligned.
        let mut bytes = vec![0xff; 1 + gap * (listed.len() - 1) + format.size()];
        let mut seen = vec![f32::NEG_INFINITY; row.len()];
        for (place, &id) in listed.iter().enumerate() {
            let (stored, value) = store(format, row[id as usize]);
            let place = if steps < 0 { listed.len() - 1 - place } else { place };
            bytes[1 + place * gap..][..stored.len()].copy_from_slice(&stored);
            seen[id as usize] = value;
        }
        let (kind, share) = (dice.below(6), dice.pick(&[0.02, 0.5, 0.98]));
        let mut allowed: Vec<_> = seen.iter().map(|_| kind > 1 || dice.unit() < share).collect();
        allowed.resize(
            if kind == 0 {
                allowed.len().div_ceil(32).saturating_add_signed(dice.pick(&[0, 0, 5, -1])) * 32
            } else {
                allowed.len()
            },
            true,
        );
        for (id, value) in seen.iter_mut().enumerate() {
            *value = if allowed.get(id) == Some(&true) { *value } else { f32::NEG_INFINITY };
        }
        let word =
            |bools: &[bool]| bools.iter().rev().fold(0, |word, &set| word << 1 | u32::from(set));
        let bits = (kind == 0).then(|| allowed.chunks(32).map(word).collect());
        let bools = (kind == 1).then(|| allowed.iter().map(|&set| u8::from(set) * 2).collect());
        Self {
            bytes,
            format,
            stride: steps * format.size() as isize,
            len: listed.len(),
            ids,
            bits,
            bools,
            seen,
        }
    }

    pub fn input(&self) -> Input<'_> {
        Input {
            // Half of the cases are read as rows of a large pass.
            row: Row::strided(&self.bytes[1..], self.format, self.stride, self.len)
                .unwrap()
                .one_of(self.len % 2 * usize::MAX)
                .into(),
            mask: self.bits.as_deref().map(Mask::Bits).or(self.bools.as_deref().map(Mask::Bools)),
            ids: self.ids.as_deref(),
        }
    }
}

fn store(format: Format, value: f32) -> (Vec<u8>, f32) {
    let half = f16::from_f32(if value.is_finite() { value.clamp(-6e4, 6e4) } else { value });
    match format {
        Format::F16 => (half.to_ne_bytes().into(), half.to_f32()),
        Format::BF16 => {
            (bf16::from_f32(value).to_ne_bytes().into(), bf16::from_f32(value).to_f32())
        }
        Format::F32 => (value.to_ne_bytes().into(), value),
        Format::F64 => (f64::from(value).to_ne_bytes().into(), value),
    }
}
