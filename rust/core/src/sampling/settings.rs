//! What a user can ask of the sampler. `docs/settings.md` gives each rule.

use std::str::FromStr;

use crate::error::{Error, Result, ensure};
use crate::limits::{
    MAX_BREAKERS, MAX_LOOP_LENGTH, MAX_MESSAGE, MAX_TAG, MAX_VOCABULARY, check_ids, check_size,
};

/// A step of sampling whose place in the order can be chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    Penalties,
    Dry,
    Temperature,
    TopNSigma,
    TopK,
    TopP,
    MinP,
    Typical,
    Epsilon,
    Eta,
    Xtc,
    Smoothing,
    TopH,
    TailFree,
    TopA,
}

enum Place {
    Before(Stage),
    After(Stage),
}

impl Stage {
    /// Stored settings hold this, so it never grows.
    pub const DEFAULT_ORDER: [Self; 11] = {
        use Stage::*;
        [Penalties, Dry, Temperature, TopNSigma, TopK, TopP, MinP, Typical, Epsilon, Eta, Xtc]
    };

    /// The stages that an order may leave out while they are on, each with its place there.
    const PLACED: [(Self, Place); 4] = [
        (Self::Smoothing, Place::After(Self::Temperature)),
        (Self::TopH, Place::Before(Self::TopK)),
        (Self::TailFree, Place::After(Self::TopK)),
        (Self::TopA, Place::After(Self::TopK)),
    ];

    pub fn all() -> impl Iterator<Item = Self> {
        Self::DEFAULT_ORDER.into_iter().chain(Self::PLACED.map(|(stage, _)| stage))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Penalties => "penalties",
            Self::Dry => "dry",
            Self::Temperature => "temperature",
            Self::TopNSigma => "top_n_sigma",
            Self::TopK => "top_k",
            Self::TopP => "top_p",
            Self::MinP => "min_p",
            Self::Typical => "typical",
            Self::Epsilon => "epsilon",
            Self::Eta => "eta",
            Self::Xtc => "xtc",
            Self::Smoothing => "smoothing",
            Self::TopH => "top_h",
            Self::TailFree => "tail_free",
            Self::TopA => "top_a",
        }
    }
}

impl FromStr for Stage {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::all().find(|stage| stage.name() == name).ok_or_else(|| {
            Error::Invalid(format!(
                "order must name stages among {:?}, got {name:?}",
                Self::all().map(Self::name).collect::<Vec<_>>()
            ))
        })
    }
}

/// Something that ends a DRY match.
pub type Breaker = Phrase;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Phrase {
    Text(String),
    Tokens(Vec<u32>),
}

impl Phrase {
    /// Checks its ids, and returns its length in bytes or ids.
    fn checked_length(&self, name: &str, vocab_size: usize) -> Result<usize> {
        match self {
            Self::Text(text) => Ok(text.len()),
            Self::Tokens(tokens) => check_ids(name, tokens, vocab_size).map(|()| tokens.len()),
        }
    }

    pub(crate) fn bytes(&self) -> Option<&[u8]> {
        if let Self::Text(text) = self { Some(text.as_bytes()) } else { None }
    }

    pub(crate) fn tokens(&self) -> Option<&[u32]> {
        if let Self::Tokens(tokens) = self { Some(tokens) } else { None }
    }
}

/// Which penalties see the prompt as well as the tokens after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PromptScope {
    pub repeat: bool,
    pub frequency: bool,
    pub presence: bool,
    pub dry: bool,
}

/// The sampler's settings. The default samples the model's own distribution.
///
/// A window of `None` is the whole history.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub temperature: f64,
    pub dynatemp_range: f64,
    pub dynatemp_exponent: f64,
    pub top_n_sigma: f64,
    pub top_k: usize,
    pub top_p: f64,
    pub min_p: f64,
    pub typical_p: f64,
    pub epsilon_cutoff: f64,
    pub eta_cutoff: f64,
    pub xtc_probability: f64,
    pub xtc_threshold: f64,
    pub smoothing_factor: f64,
    pub smoothing_curve: f64,
    pub top_h: Option<f64>,
    pub tail_free: f64,
    pub top_a: f64,
    pub min_keep: usize,
    pub repeat_penalty: f64,
    pub frequency_penalty: f64,
    pub presence_penalty: f64,
    pub penalty_window: Option<usize>,
    pub dry_multiplier: f64,
    pub dry_base: f64,
    pub dry_allowed_length: usize,
    pub dry_window: Option<usize>,
    pub dry_breakers: Vec<Breaker>,
    pub prompt_counts_for: PromptScope,
    pub logit_bias: Vec<(u32, f64)>,
    pub banned_sequences: Vec<Vec<u32>>,
    pub no_repeat_ngram: usize,
    pub min_tokens: usize,
    pub min_tokens_holds_stops: bool,
    pub eos_tokens: Vec<u32>,
    pub vocab_size: Option<usize>,
    pub mirostat: usize,
    pub mirostat_tau: f64,
    pub mirostat_eta: f64,
    pub adaptive_target: Option<f64>,
    pub adaptive_decay: f64,
    pub order: Vec<Stage>,
    pub reasoning_budget: Option<usize>,
    pub reasoning_start: Phrase,
    pub reasoning_end: Phrase,
    pub reasoning_message: Phrase,
    pub loop_repeats: usize,
    pub loop_min_length: usize,
    pub loop_max_length: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            temperature: 1.0,
            dynatemp_range: 0.0,
            dynatemp_exponent: 1.0,
            top_n_sigma: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            typical_p: 1.0,
            epsilon_cutoff: 0.0,
            eta_cutoff: 0.0,
            xtc_probability: 0.0,
            xtc_threshold: 0.1,
            smoothing_factor: 0.0,
            smoothing_curve: 1.0,
            top_h: None,
            tail_free: 1.0,
            top_a: 0.0,
            min_keep: 1,
            repeat_penalty: 1.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            penalty_window: None,
            dry_multiplier: 0.0,
            dry_base: 1.75,
            dry_allowed_length: 2,
            dry_window: None,
            dry_breakers: ["\n", ":", "\"", "*"].map(|text| Breaker::Text(text.into())).into(),
            prompt_counts_for: PromptScope {
                repeat: true,
                frequency: false,
                presence: false,
                dry: true,
            },
            logit_bias: Vec::new(),
            banned_sequences: Vec::new(),
            no_repeat_ngram: 0,
            min_tokens: 0,
            min_tokens_holds_stops: false,
            eos_tokens: Vec::new(),
            vocab_size: None,
            mirostat: 0,
            mirostat_tau: 5.0,
            mirostat_eta: 0.1,
            adaptive_target: None,
            adaptive_decay: 0.9,
            order: Stage::DEFAULT_ORDER.into(),
            reasoning_budget: None,
            reasoning_start: Phrase::Text("<think>".into()),
            reasoning_end: Phrase::Text("</think>".into()),
            reasoning_message: Phrase::Text(String::new()),
            loop_repeats: 0,
            loop_min_length: 1,
            loop_max_length: 64,
        }
    }
}

impl Settings {
    pub fn has_penalties(&self) -> bool {
        let neutral = self.repeat_penalty == 1.0
            && self.frequency_penalty == 0.0
            && self.presence_penalty == 0.0;
        !neutral && self.penalty_window != Some(0)
    }

    pub fn has_dry(&self) -> bool {
        self.dry_multiplier != 0.0 && self.dry_window != Some(0)
    }

    /// `order`, with each stage that has a place of its own put there, or else last.
    pub fn full_order(&self) -> Vec<Stage> {
        let mut order = self.order.clone();
        for (stage, place) in Stage::PLACED.iter().filter(|entry| !self.order.contains(&entry.0)) {
            let (Place::Before(neighbour) | Place::After(neighbour)) = place;
            let mut index =
                order.iter().position(|other| other == neighbour).unwrap_or(order.len());
            if matches!(place, Place::After(_)) && index < order.len() {
                let is_second =
                    *stage == Stage::TopA && order.get(index + 1) == Some(&Stage::TailFree);
                index += 1 + usize::from(is_second);
            }
            order.insert(index, *stage);
        }
        order
    }

    /// In the order in which they come in a text, each with its field's name.
    pub(crate) fn reasoning_phrases(&self) -> [(&'static str, &Phrase); 3] {
        [
            ("reasoning_start", &self.reasoning_start),
            ("reasoning_message", &self.reasoning_message),
            ("reasoning_end", &self.reasoning_end),
        ]
    }

    pub(crate) fn validate(&self) -> Result<()> {
        self.validate_numbers()?;
        self.validate_tokens()?;
        for stage in Stage::all() {
            let (name, times) =
                (stage.name(), self.order.iter().filter(|other| **other == stage).count());
            ensure!(times <= 1, "order must name each stage once, got {name:?} {times} times");
        }
        Ok(())
    }

    fn validate_numbers(&self) -> Result<()> {
        macro_rules! each {
            ($($field:ident),+ => $test:expr, $expected:literal) => {$(
                ensure!($test(self.$field), "{} must be {}, got {}", stringify!($field), $expected, self.$field);
            )+};
        }
        let is_probability = |value: f64| (0.0..=1.0).contains(&value);
        each!(temperature, top_n_sigma => |value: f64| !value.is_nan(), "a number");
        each!(
            dynatemp_range, dynatemp_exponent, repeat_penalty, frequency_penalty, presence_penalty,
            dry_multiplier, dry_base, mirostat_tau, mirostat_eta, smoothing_factor, smoothing_curve,
            top_a => f64::is_finite, "a finite number"
        );
        each!(
            top_p, min_p, typical_p, epsilon_cutoff, eta_cutoff, xtc_probability, xtc_threshold,
            tail_free => is_probability, "from 0 to 1"
        );
        each!(repeat_penalty => |value| value > 0.0, "above 0");
        each!(dry_base, dynatemp_range, smoothing_factor, top_a => |value| value >= 0.0, "0 or more");
        each!(adaptive_decay => |value| (0.0..1.0).contains(&value), "0 or more and below 1");
        each!(mirostat => |version| version <= 2, "0, 1 or 2");
        each!(loop_repeats => |repeats| repeats != 1, "0, or 2 or more");
        check_size("loop_max_length", self.loop_max_length, MAX_LOOP_LENGTH)?;
        each!(loop_min_length => |length| (1..=self.loop_max_length).contains(&length), "from 1 to loop_max_length");
        if let Some(share) = self.top_h {
            ensure!(is_probability(share), "top_h must be from 0 to 1, got {share}");
        }
        if let Some(target) = self.adaptive_target {
            ensure!(is_probability(target), "adaptive_target must be from 0 to 1, got {target}");
            ensure!(
                self.mirostat == 0,
                "mirostat and adaptive_target each make the final draw: set only one"
            );
        }
        Ok(())
    }

    fn validate_tokens(&self) -> Result<()> {
        let vocab_size = self.vocab_size.unwrap_or(MAX_VOCABULARY);
        check_size("vocab_size", vocab_size, MAX_VOCABULARY)?;
        check_ids("eos_tokens", &self.eos_tokens, vocab_size)?;
        let mut biased = foldhash::HashSet::default();
        for &(token, bias) in &self.logit_bias {
            ensure!(
                biased.insert(token),
                "logit_bias must name each token once, got {token} twice"
            );
            check_ids("logit_bias", &[token], vocab_size)?;
            ensure!(
                bias < f64::INFINITY,
                "logit_bias must be finite or -inf, got {bias} for token {token}"
            );
        }
        for sequence in &self.banned_sequences {
            ensure!(!sequence.is_empty(), "banned_sequences must not hold an empty sequence");
            check_ids("banned_sequences", sequence, vocab_size)?;
        }
        let count = self.dry_breakers.len();
        ensure!(
            count <= MAX_BREAKERS,
            "dry_breakers may hold {MAX_BREAKERS} breakers, got {count}"
        );
        for breaker in &self.dry_breakers {
            let length = breaker.checked_length("dry_breakers", vocab_size)?;
            check_size("the length of each of dry_breakers", length, MAX_BREAKERS)?;
        }
        let lengths = [1..=MAX_TAG, 0..=MAX_MESSAGE, 1..=MAX_TAG];
        for ((name, phrase), allowed) in self.reasoning_phrases().into_iter().zip(lengths) {
            let length = phrase.checked_length(name, vocab_size)?;
            ensure!(length >= *allowed.start(), "{name} must not be empty");
            ensure!(
                length <= *allowed.end(),
                "{name} may hold {} bytes or ids, got {length}",
                allowed.end()
            );
        }
        Ok(())
    }
}
