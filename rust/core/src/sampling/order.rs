//! The stages of sampling by name, and their order.

use std::str::FromStr;

use crate::error::{Error, Result};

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

pub(super) enum Place {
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
    pub(super) const PLACED: [(Self, Place); 4] = [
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
