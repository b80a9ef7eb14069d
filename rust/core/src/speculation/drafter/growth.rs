//! Growing a draft best first, by the chance that a node is accepted.

use std::collections::BinaryHeap;

use super::calibrator::Forecast;
use super::ngrams::LONGEST;
use super::request::Request;
use super::store::Drafter;
use crate::error::{Result, ensure};
use crate::limits::MAX_DRAFT;
use crate::speculation::draft::{Draft, Source};
use crate::speculation::pool::CandidatePool;
use crate::speculation::tree::{ROOT, Tree};
use crate::speculation::tuning::WORTHLESS_CHANCE;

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
    /// A parent, a token and its source.
    offers: Vec<(i32, u32, Source)>,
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
        request.recycle(shared);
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

    /// Offers the children of the newest node, and adds the best of all offers.
    fn grow(&mut self, request: &Request, shared: &Drafter, pool: Option<&CandidatePool>) {
        let newest = ROOT + self.tree.len() as i32;
        request.context(&self.tree, newest, LONGEST, &mut self.context);
        request.predict(shared, pool, &self.context, &mut self.forecast);
        if !self.may_branch {
            self.frontier.clear();
        }
        let above = self.probs.last().map_or(1.0, |&chance| chance as f32);
        for candidate in &self.forecast.candidates {
            let chance = above * candidate.chance;
            if chance >= WORTHLESS_CHANCE {
                self.frontier.push(
                    u64::from(chance.to_bits()) << 32 | u64::from(!(self.offers.len() as u32)),
                );
                self.offers.push((newest, candidate.token, candidate.source));
            }
        }
        let Some(best) = self.frontier.pop() else { return self.is_exhausted = true };
        let (parent, token, source) = self.offers[!(best as u32) as usize];
        self.tree.push(parent, token);
        self.probs.push(f32::from_bits((best >> 32) as u32).into());
        self.sources.push(source);
    }

    pub fn into_draft(self) -> Draft {
        Draft::rated(self.tree, self.probs, self.sources)
    }
}
