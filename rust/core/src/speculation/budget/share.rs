//! One budget of draft nodes for all the sequences of a step, spent on the likeliest nodes first.
//!
//! A heap holds each sequence's next node by its acceptance probability. Popping it ranks all the nodes, and the
//! cost of a pass decides how long a prefix of that ranking is taken. The ranking stops as soon as no longer
//! one could pay, so that a step with no draft stays cheap.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use super::source::Costs;
use crate::speculation::tuning::WIDTHS;

#[derive(Clone, Copy)]
pub enum Sizing<'a> {
    /// Spend the whole budget.
    Whole,
    /// The host's own cost of a step, for each number of nodes from 0 to the budget.
    Given(&'a [f64]),
    ByCost(Costs<'a>),
}

#[derive(Clone, Copy)]
pub struct Budget<'a> {
    pub max_nodes: usize,
    pub sizing: Sizing<'a>,
    /// How many sequences the pass has, those that take no draft included.
    pub batch_size: usize,
    /// The share of the pass that those sequences are. It is less than 1 for one salt's part of a budget.
    pub share: f64,
}

/// The nodes of all sequences in the order in which they are worth a row.
struct Ranking<F> {
    chance: F,
    /// For each node so far: its chance, and its sequence.
    probs: Vec<f64>,
    owners: Vec<usize>,
    /// Each sequence's next node, by its chance as bits. Equal chances take turns.
    next: BinaryHeap<(u64, Reverse<usize>, Reverse<usize>)>,
}

impl<F: FnMut(usize, usize) -> Option<f64>> Ranking<F> {
    fn offer(&mut self, sequence: usize, node: usize) {
        self.next.extend(
            (self.chance)(sequence, node)
                .map(|chance| (chance.to_bits(), Reverse(node), Reverse(sequence))),
        );
    }

    fn extend_to(&mut self, count: usize) {
        while self.probs.len() < count
            && let Some((chance, Reverse(node), Reverse(sequence))) = self.next.pop()
        {
            self.probs.push(f64::from_bits(chance));
            self.owners.push(sequence);
            self.offer(sequence, node + 1);
        }
    }
}

impl<'a> Budget<'a> {
    pub fn new(max_nodes: usize, sizing: Sizing<'a>, batch_size: usize) -> Self {
        Self { max_nodes, sizing, batch_size, share: 1.0 }
    }

    /// The part for the sequences at `places`, among `count` that draft.
    pub(crate) fn part(self, places: Range<usize>, count: usize) -> Self {
        if places.len() == count {
            return self;
        }
        let share = places.len() as f64 / self.batch_size as f64;
        let sizing = match self.sizing {
            Sizing::ByCost(costs) => Sizing::ByCost(costs.for_share(share)),
            other => other,
        };
        let nodes_before = |place: usize| self.max_nodes * place / count;
        let max_nodes = nodes_before(places.end) - nodes_before(places.start);
        Self { max_nodes, sizing, batch_size: places.len(), share }
    }

    pub(crate) fn costs(self) -> Option<Costs<'a>> {
        match self.sizing {
            Sizing::ByCost(costs) => Some(costs),
            _ => None,
        }
    }

    /// How many nodes each sequence gets, and the tokens a second that they promise, or 0 if that is unknown.
    ///
    /// `chance(sequence, node)` is `None` past the end of that sequence's draft. The first `fixed[sequence]` nodes
    /// go in whatever they cost.
    pub fn spend(
        self,
        fixed: &[usize],
        chance: impl FnMut(usize, usize) -> Option<f64>,
    ) -> (Vec<usize>, f64) {
        let mut ranking =
            Ranking { chance, probs: Vec::new(), owners: Vec::new(), next: BinaryHeap::new() };
        for (sequence, &count) in fixed.iter().enumerate() {
            for chance in (0..count).map_while(|node| (ranking.chance)(sequence, node)) {
                ranking.probs.push(chance);
                ranking.owners.push(sequence);
            }
            ranking.offer(sequence, count);
        }
        let least = ranking.probs.len();
        let (width, rate) =
            if ranking.next.is_empty() { (least, 0.0) } else { self.choose(&mut ranking) };
        let mut counts = vec![0; fixed.len()];
        ranking.owners[..width.max(least)].iter().for_each(|&sequence| counts[sequence] += 1);
        (counts, rate)
    }

    /// The width with the most tokens a second, and that rate.
    fn choose(
        self,
        ranking: &mut Ranking<impl FnMut(usize, usize) -> Option<f64>>,
    ) -> (usize, f64) {
        let seconds = |width: usize| match self.sizing {
            Sizing::Whole => Some(1.0),
            Sizing::Given(costs) => costs.get((width as f64 / self.share) as usize).copied(),
            Sizing::ByCost(costs) => costs.seconds(self.batch_size, width),
        };
        let widths = match self.sizing {
            Sizing::Whole => Vec::new(),
            Sizing::Given(_) => (0..self.max_nodes).collect(),
            Sizing::ByCost(_) => {
                WIDTHS.into_iter().filter(|&width| width < self.max_nodes).collect()
            }
        };
        let priced = |width| Some((width, seconds(width)?));
        let prices: Vec<_> = widths.into_iter().chain([self.max_nodes]).map_while(priced).collect();
        let (fixed, mut best) = (ranking.probs.len(), (0, 0.0));
        let (mut taken, mut tokens) = (0, self.batch_size as f64);
        for (place, &(width, _)) in prices.iter().enumerate() {
            ranking.extend_to(width);
            let width = width.max(fixed).min(ranking.probs.len());
            tokens +=
                ranking.probs[std::mem::replace(&mut taken, width)..width].iter().sum::<f64>();
            let rate = seconds(width).map_or(0.0, |seconds| tokens / seconds);
            best = if rate > best.1 { (width, rate) } else { best };
            // No later node is likelier than the next.
            let next = ranking.next.peek().map_or(0.0, |next| f64::from_bits(next.0));
            let may_win = |&(wider, seconds): &(usize, f64)| {
                tokens + next * wider.saturating_sub(width) as f64 > best.1 * seconds
            };
            if ranking.next.is_empty() || !prices[place + 1..].iter().any(may_win) {
                break;
            }
        }
        best
    }
}
