//! What every stage is: a rule, and one declaration of what it does.

use crate::math::Bounds;
use crate::sampling::candidates::nucleus::MassCut;
use crate::sampling::candidates::survivors::Survivors;
use crate::sampling::history::{History, Repeats};

/// What a stage may know of the text.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub history: &'a History,
    pub repeats: &'a Repeats,
    pub seed: u64,
}

pub trait Rule: std::fmt::Debug + Send + Sync {
    fn effect(&self) -> Effect<'_>;

    /// It leaves one survivor at least.
    fn apply(&self, context: Context, survivors: &mut Survivors);
}

/// A stage's rule, or `None` if the settings leave it off.
pub type Built = Option<Box<dyn Rule>>;

pub fn built(is_on: bool, rule: impl Rule + 'static) -> Built {
    is_on.then(|| Box::new(rule) as _)
}

/// All that the fast paths know about a stage. They skip or postpone it only as far as this allows.
#[derive(Clone, Copy)]
pub enum Effect<'a> {
    /// Changes the logits of some tokens, each by the text alone.
    Adjusts(&'a dyn Adjustment),
    /// Sets a fixed temperature, of which this is the reciprocal.
    Scales(f64),
    /// Sets a temperature that follows from the survivors.
    ScalesByRow(&'a dyn ScaleByRow),
    /// Keeps exactly this many of the likeliest.
    KeepsTop(usize),
    /// Keeps the tokens whose log weight, relative to the best, reaches `log_ratio`.
    KeepsNearBest { log_ratio: f64, min_keep: usize },
    /// Keeps a share of the mass.
    KeepsMass(MassCut),
    /// Drops tokens from the unlikely end, as far as the whole row tells it to.
    TrimsTail,
    /// Needs the whole row, and may do anything to it. This is true of every stage.
    Reshapes,
}

impl Effect<'_> {
    /// Whether the stage only drops tokens from the unlikely end.
    pub fn keeps_the_best(self) -> bool {
        match self {
            Self::KeepsTop(_) | Self::KeepsNearBest { .. } | Self::TrimsTail => true,
            Self::KeepsMass(cut) => cut.is_by_likelihood(),
            Self::Adjusts(_) | Self::Scales(_) | Self::ScalesByRow(_) | Self::Reshapes => false,
        }
    }
}

pub trait ScaleByRow {
    /// Bounds on one over the temperature that it would set, if they are quick to find.
    fn bound_scale(&self, survivors: &Survivors) -> Option<Bounds>;
}

/// A change that can be looked up token by token, so that most tokens never need it.
pub trait Adjustment {
    /// Whether it raises no logit.
    fn only_lowers(&self) -> bool;

    /// It changes no more tokens than this.
    fn most_tokens(&self, context: Context) -> usize;

    /// Adds the tokens that it changes.
    fn list_tokens(&self, context: Context, tokens: &mut Vec<u32>);

    /// What the stage makes of one logit, before any temperature.
    fn adjusted(&self, context: Context, token: u32, logit: f32) -> f32;
}
