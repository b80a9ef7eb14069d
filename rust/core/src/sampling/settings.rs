//! What a user can ask of the sampler. `docs/settings.md` gives each rule.

use std::str::FromStr;

use crate::error::{Error, Result, ensure};
use crate::limits::{MAX_BREAKERS, MAX_VOCABULARY, check_ids, check_size};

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
}

impl Stage {
    pub const DEFAULT_ORDER: [Self; 11] = {
        use Stage::*;
        [Penalties, Dry, Temperature, TopNSigma, TopK, TopP, MinP, Typical, Epsilon, Eta, Xtc]
    };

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
        }
    }
}

impl FromStr for Stage {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::DEFAULT_ORDER.into_iter().find(|stage| stage.name() == name).ok_or_else(|| {
            Error::Invalid(format!(
                "order must name stages among {:?}, got {name:?}",
                Self::DEFAULT_ORDER.map(Self::name)
            ))
        })
    }
}

/// Something that ends a DRY match.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Breaker {
    Text(String),
    Tokens(Vec<u32>),
}

impl Breaker {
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

    pub(crate) fn validate(&self) -> Result<()> {
        self.validate_numbers()?;
        self.validate_tokens()?;
        for stage in Stage::DEFAULT_ORDER {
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
            dry_multiplier, dry_base, mirostat_tau, mirostat_eta => f64::is_finite, "a finite number"
        );
        each!(
            top_p, min_p, typical_p, epsilon_cutoff, eta_cutoff, xtc_probability, xtc_threshold
            => is_probability, "from 0 to 1"
        );
        each!(repeat_penalty => |value| value > 0.0, "above 0");
        each!(dry_base, dynatemp_range => |value| value >= 0.0, "0 or more");
        each!(adaptive_decay => |value| (0.0..1.0).contains(&value), "0 or more and below 1");
        each!(mirostat => |version| version <= 2, "0, 1 or 2");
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
            let length = match breaker {
                Breaker::Text(text) => text.len(),
                Breaker::Tokens(tokens) => {
                    check_ids("dry_breakers", tokens, vocab_size).map(|()| tokens.len())?
                }
            };
            check_size("the length of each of dry_breakers", length, MAX_BREAKERS)?;
        }
        Ok(())
    }
}
