//! Guesses that come from outside the drafter: the host's own draft, and a request's predicted output.
//!
//! At each node of a draft the drafter forecasts the next token. Each guide then blends its own guesses into
//! that forecast, as far as it has earned trust, so all candidates end up ranked by one probability.

mod host;
mod prediction;
mod trust;

use std::sync::Arc;

pub use host::HostDraft;
pub use prediction::Prediction;
pub use trust::{NextToken, Trust};

use super::draft::Source;
use super::tree::ROOT;
use prediction::Alignment;

/// One request's guides in one step.
#[derive(Default)]
pub struct Guides {
    pub host: Option<(Arc<HostDraft>, Trust)>,
    pub prediction: Option<Prediction>,
}

/// Where a continuation of the text stands in each guide.
#[derive(Clone, Copy)]
pub struct Cursor {
    /// `None` once it has left the host's draft.
    host_node: Option<i32>,
    alignment: Option<Alignment>,
}

impl Guides {
    pub fn is_empty(&self) -> bool {
        self.host.is_none() && self.prediction.is_none()
    }

    pub fn start(&self) -> Cursor {
        let alignment = self.prediction.as_ref().map(|prediction| prediction.alignment);
        Cursor { host_node: Some(ROOT), alignment }
    }

    pub fn after(&self, Cursor { host_node, alignment }: Cursor, token: u32) -> Cursor {
        let (host, prediction) = (self.host.as_ref(), self.prediction.as_ref());
        Cursor {
            host_node: host.zip(host_node).and_then(|(host, node)| host.0.child(node, token)),
            alignment: prediction.zip(alignment).map(|(own, at)| at.after(&own.script, token)),
        }
    }

    pub fn blend(&self, cursor: Cursor, forecast: &mut Vec<NextToken>) {
        if let Some((prediction, alignment)) = self.prediction.as_ref().zip(cursor.alignment) {
            let guesses = alignment.guesses(&prediction.script);
            prediction.trust.blend(&guesses, Source::Prediction, forecast);
        }
        if let Some(((draft, trust), node)) = self.host.as_ref().zip(cursor.host_node) {
            trust.blend(&draft.guesses(node), Source::Host, forecast);
        }
    }
}

/// Shows the guides a step's tokens one by one. They learn from every guess, drafted or not.
pub struct Lesson<'a> {
    /// With the node that the tokens so far have reached.
    pub host: Option<(&'a HostDraft, &'a mut Trust, i32)>,
    pub prediction: Option<&'a mut Prediction>,
}

impl Lesson<'_> {
    /// `forecast` is what the drafter expected where `token` came.
    pub fn learn(&mut self, forecast: impl Iterator<Item = NextToken>, token: u32) {
        if self.host.is_none() && self.prediction.is_none() {
            return;
        }
        let mut forecast: Vec<_> = forecast.collect();
        if let Some(prediction) = &mut self.prediction {
            let (guesses, before) =
                (prediction.alignment.guesses(&prediction.script), forecast.clone());
            prediction.trust.blend(&guesses, Source::Prediction, &mut forecast);
            prediction.trust.learn(&guesses, &before, token);
            prediction.push(token);
        }
        self.host = self.host.take().and_then(|(draft, trust, node)| {
            trust.learn(&draft.guesses(node), &forecast, token);
            Some((draft, trust, draft.child(node, token)?))
        });
    }
}
