//! Growing a draft best first, by the chance that a node is accepted.

use std::collections::BinaryHeap;

use super::calibrator::Forecast;
use super::contexts::LONGEST;
use super::request::Request;
use super::store::Drafter;
use crate::error::{Result, ensure};
use crate::limits::MAX_DRAFT;
use crate::speculation::draft::{Draft, Source};
use crate::speculation::guides::{Cursor, Guides, NextToken};
use crate::speculation::pool::CandidatePool;
use crate::speculation::tree::{ROOT, Tree};
use crate::speculation::tuning::{self, WORTHLESS_CHANCE};

/// What the drafter's forecasts are made from. A draft that has none grows from its guides alone.
#[derive(Clone, Copy)]
pub struct Lookups<'a> {
    pub request: &'a Request,
    pub shared: &'a Drafter,
    pub pool: Option<&'a CandidatePool>,
}

#[derive(Clone, Copy)]
enum Offer {
    Child {
        parent: i32,
        token: u32,
        source: Source,
    },
    /// The children of a node, which are looked up only when their turn may have come.
    ChildrenOf(i32),
}

/// A draft that grows only as far as it is asked to, so that many requests can share one budget.
#[derive(Default)]
pub struct Growth {
    may_branch: bool,
    tree: Tree,
    probs: Vec<f64>,
    sources: Vec<Source>,
    is_exhausted: bool,
    /// Each offer's chance, as bits, above its place in `offers`, inverted.
    frontier: BinaryHeap<u64>,
    offers: Vec<Offer>,
    context: Vec<u32>,
    forecast: Forecast,
    next_tokens: Vec<NextToken>,
    guides: Guides,
    /// The text's, and then each node's, if there are guides.
    cursors: Vec<Cursor>,
}

impl Growth {
    pub(crate) fn new(may_branch: bool, guides: Guides) -> Self {
        let cursors = Vec::from_iter((!guides.is_empty()).then(|| guides.start()));
        Self { may_branch, guides, cursors, ..Self::default() }
    }

    /// Begins the draft with a chain that is sure to be accepted. Only a guide takes it on from there.
    pub(crate) fn after_forced(mut self, tokens: &[u32]) -> Self {
        for (parent, &token) in (ROOT..).zip(tokens) {
            self.push(parent, NextToken { token, chance: 1.0, source: Source::Grammar });
        }
        self.is_exhausted = !tokens.is_empty() && self.guides.is_empty();
        self
    }

    /// The best draft of at most `max_nodes`.
    pub fn propose(
        request: &mut Request,
        shared: &Drafter,
        pool: Option<&CandidatePool>,
        max_nodes: usize,
        may_branch: bool,
    ) -> Result<Draft> {
        ensure!(max_nodes <= MAX_DRAFT, "max_nodes must be at most {MAX_DRAFT}, got {max_nodes}");
        request.publish(shared);
        let mut growth = Self::new(may_branch, Guides::default());
        let lookups = Some(Lookups { request, shared, pool });
        max_nodes.checked_sub(1).map(|last| growth.chance(last, lookups));
        Ok(growth.into_draft())
    }

    /// The chance of node number `node`, if the draft can grow that far. It never rises from one node
    /// to the next.
    pub fn chance(&mut self, node: usize, lookups: Option<Lookups>) -> Option<f64> {
        while self.tree.len() <= node && !self.is_exhausted {
            self.grow(lookups);
        }
        self.probs.get(node).copied()
    }

    fn offer(&mut self, chance: f32, offer: Offer) {
        if chance >= WORTHLESS_CHANCE {
            let place = u64::from(!(self.offers.len() as u32));
            self.frontier.push(u64::from(chance.to_bits()) << 32 | place);
            self.offers.push(offer);
        }
    }

    fn chance_of(&self, node: i32) -> f32 {
        usize::try_from(node).map_or(1.0, |node| self.probs[node] as f32)
    }

    /// Adds the best of all offers, after those of the newest node's children.
    fn grow(&mut self, lookups: Option<Lookups>) {
        let newest = ROOT + self.tree.len() as i32;
        let (least, (unlikely, share)) = (self.chance_of(newest), tuning::LATE_CHILDREN);
        if !self.may_branch {
            self.frontier.clear();
        }
        let is_late = self.may_branch && least < unlikely;
        self.offer(if is_late { least * share } else { least }, Offer::ChildrenOf(newest));
        while let Some(best) = self.frontier.pop() {
            match self.offers[!(best as u32) as usize] {
                Offer::ChildrenOf(node) => self.offer_children(node, lookups),
                Offer::Child { parent, token, source } => {
                    let chance = f32::from_bits((best >> 32) as u32).min(least);
                    return self.push(parent, NextToken { token, chance, source });
                }
            }
        }
        self.is_exhausted = true;
    }

    fn push(&mut self, parent: i32, NextToken { token, chance, source }: NextToken) {
        self.tree.push(parent, token);
        self.probs.push(chance.into());
        self.sources.push(source);
        let above = self.cursors.get((parent + 1) as usize).copied();
        self.cursors.extend(above.map(|cursor| self.guides.after(cursor, token)));
    }

    fn offer_children(&mut self, parent: i32, lookups: Option<Lookups>) {
        let (above, cursor) = (self.chance_of(parent), self.cursors.get((parent + 1) as usize));
        let mut next_tokens = std::mem::take(&mut self.next_tokens);
        if let Some(Lookups { request, shared, pool }) = lookups {
            // Even faint evidence counts where it bears out a guide's guess.
            let (share, most) = tuning::NEGLIGIBLE_EVIDENCE;
            let negligible = if cursor.is_some() { 0.0 } else { (share / above).min(most) };
            request.context(&self.tree, parent, LONGEST, &mut self.context);
            request.predict(shared, pool, &self.context, negligible, &mut self.forecast);
            next_tokens.extend(self.forecast.next_tokens());
        }
        cursor.into_iter().for_each(|&cursor| self.guides.blend(cursor, &mut next_tokens));
        for NextToken { token, chance, source } in next_tokens.drain(..) {
            self.offer(above * chance, Offer::Child { parent, token, source });
        }
        self.next_tokens = next_tokens;
    }

    pub fn into_draft(self) -> Draft {
        Draft::rated(self.tree, self.probs, self.sources)
    }
}
