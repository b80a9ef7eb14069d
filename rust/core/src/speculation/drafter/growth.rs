//! Growing a draft best first, by the chance that a node is accepted.

use std::collections::BinaryHeap;

use super::calibrator::{Candidate, Forecast};
use super::contexts::LONGEST;
use super::request::Request;
use super::store::Drafter;
use crate::error::{Result, ensure};
use crate::limits::MAX_DRAFT;
use crate::speculation::draft::{Draft, Source};
use crate::speculation::pool::CandidatePool;
use crate::speculation::tree::{ROOT, Tree};
use crate::speculation::tuning::{self, WORTHLESS_CHANCE};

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
}

impl Growth {
    pub fn new(may_branch: bool) -> Self {
        Self { may_branch, ..Self::default() }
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
        let mut growth = Self::new(may_branch);
        max_nodes.checked_sub(1).map(|last| growth.chance(last, request, shared, pool));
        Ok(growth.into_draft())
    }

    /// The chance of node number `node`, if the draft can grow that far. It never rises from one node
    /// to the next.
    pub fn chance(
        &mut self,
        node: usize,
        request: &Request,
        shared: &Drafter,
        pool: Option<&CandidatePool>,
    ) -> Option<f64> {
        while self.tree.len() <= node && !self.is_exhausted {
            self.grow(request, shared, pool);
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
    fn grow(&mut self, request: &Request, shared: &Drafter, pool: Option<&CandidatePool>) {
        let newest = ROOT + self.tree.len() as i32;
        let (least, (unlikely, share)) = (self.chance_of(newest), tuning::LATE_CHILDREN);
        if !self.may_branch {
            self.frontier.clear();
        }
        let is_late = self.may_branch && least < unlikely;
        self.offer(if is_late { least * share } else { least }, Offer::ChildrenOf(newest));
        while let Some(best) = self.frontier.pop() {
            match self.offers[!(best as u32) as usize] {
                Offer::ChildrenOf(node) => self.offer_children(node, request, shared, pool),
                Offer::Child { parent, token, source } => {
                    self.tree.push(parent, token);
                    self.probs.push(f32::from_bits((best >> 32) as u32).min(least).into());
                    return self.sources.push(source);
                }
            }
        }
        self.is_exhausted = true;
    }

    fn offer_children(
        &mut self,
        parent: i32,
        request: &Request,
        shared: &Drafter,
        pool: Option<&CandidatePool>,
    ) {
        let above = self.chance_of(parent);
        let (share, most) = tuning::NEGLIGIBLE_EVIDENCE;
        request.context(&self.tree, parent, LONGEST, &mut self.context);
        request.predict(shared, pool, &self.context, (share / above).min(most), &mut self.forecast);
        for place in 0..self.forecast.candidates.len() {
            let Candidate { token, chance, source, .. } = self.forecast.candidates[place];
            self.offer(above * chance, Offer::Child { parent, token, source });
        }
    }

    pub fn into_draft(self) -> Draft {
        Draft::rated(self.tree, self.probs, self.sources)
    }
}
