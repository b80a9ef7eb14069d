//! The stages of sampling by name, and their order.

use std::str::FromStr;

use crate::error::{Error, Result};

/// A step of sampling whose place in the order can be chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    /// The repeat, frequency and presence penalties.
    Penalties,
    /// DRY, the penalty on extending a repeated sequence.
    Dry,
    /// Fixed or dynamic temperature.
    Temperature,
    /// Keeps logits within `top_n_sigma` standard deviations of the best.
    TopNSigma,
    /// Keeps the `top_k` likeliest tokens.
    TopK,
    /// Keeps the likeliest tokens up to a total probability of `top_p`.
    TopP,
    /// Keeps tokens with at least `min_p` times the best one's probability.
    MinP,
    /// Keeps a mass of `typical_p` of the tokens whose surprise is nearest the entropy.
    Typical,
    /// Keeps tokens with a probability of at least `epsilon_cutoff`.
    Epsilon,
    /// Like epsilon, with a cutoff that is lower where the entropy is high.
    Eta,
    /// XTC, which sometimes drops the top choices.
    Xtc,
    /// Quadratic sampling, which lowers each logit by its squared distance from the best.
    Smoothing,
    /// Keeps the likeliest tokens up to a share `top_h` of the entropy.
    TopH,
    /// Cuts where the sorted probabilities flatten.
    TailFree,
    /// Keeps tokens with at least `top_a` times the best probability squared.
    TopA,
}

pub(super) enum Place {
    Before(Stage),
    After(Stage),
}

impl Stage {
    /// The default of `Settings::order`. Stored settings hold this list, so it never grows:
    /// [`Settings::full_order`](super::Settings::full_order) places the other stages.
    pub const DEFAULT_ORDER: [Self; 11] = {
        use Stage::*;
        [Penalties, Dry, Temperature, TopNSigma, TopK, TopP, MinP, Typical, Epsilon, Eta, Xtc]
    };

    /// The stages that an order may leave out while they are on, each with its place there.
    pub(super) const PLACED: [(Self, Place); 4] = [
        (Self::Smoothing, Place::After(Self::Temperature)),
        (Self::TopH, Place::Before(Self::TopK)),
        (Self::TailFree, Place::After(Self::TopK)),
        (Self::TopA, Place::After(Self::TopK)),
    ];

    /// Every stage: those of the default order, and then the others.
    pub fn all() -> impl Iterator<Item = Self> {
        Self::DEFAULT_ORDER.into_iter().chain(Self::PLACED.map(|(stage, _)| stage))
    }

    /// The stage's name in a body's `order`, which [`str::parse`] reads back.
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
