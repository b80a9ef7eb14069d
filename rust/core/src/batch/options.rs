//! What a request may ask for, beside its sampler's settings.

use std::sync::Arc;

use super::constraint::Constraint;
use super::healing::Healing;
use super::rows::Processor;
use crate::Salt;
use crate::sampling::LogprobRequest;
use crate::speculation::verify::Rule;
use crate::text::{BannedStrings, Detokenizer, Layout, StopStrings};

pub struct Options {
    pub max_tokens: usize,
    /// Without one, the text is empty.
    pub detokenizer: Option<Detokenizer>,
    pub stops: Arc<StopStrings>,
    pub banned: Arc<BannedStrings>,
    pub constraints: Vec<Box<dyn Constraint>>,
    /// For an output that may think or call tools.
    pub layout: Option<Layout>,
    pub processors: Vec<Box<dyn Processor>>,
    /// For the token that was dropped from the sampler's prompt.
    pub healing: Option<Healing>,
    pub logprobs: Option<LogprobRequest>,
    pub rule: Rule,
    /// A fixed number of draft nodes, in place of a share of the step's budget.
    pub width: Option<usize>,
    pub salt: Salt,
}
