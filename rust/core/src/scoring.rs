//! Scoring continuations: each shared token is fed once, and many pairs share a forward pass.

use crate::AnyRow;
use crate::error::{Result, ensure};
use crate::limits::{MAX_HISTORY, check_ids, check_size};
use crate::sampling::{check_temperature, each_row, log_softmax};
use crate::speculation::tree::{ROOT, Tree};

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub vocab_size: usize,
    pub context_length: usize,
    /// The most nodes in one pass.
    pub budget: usize,
    pub can_branch: bool,
    pub can_roll_back: bool,
}

/// One call each of a backend's `truncate`, `forward` and `keep`.
#[derive(Clone, Debug, Default)]
pub struct Pass {
    pub cached: usize,
    pub tree: Tree,
    pub wanted: Vec<usize>,
    pub keep: Vec<usize>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Score {
    /// One for each token of the continuation.
    pub logprobs: Vec<f64>,
    /// Whether each token of the continuation is the model's best.
    pub is_greedy: bool,
}

#[derive(Clone, Copy)]
struct Node {
    token: u32,
    /// How many ancestors it has.
    depth: usize,
}

/// A token of some pair that is scored in the row of `node`.
#[derive(Clone, Copy)]
struct Query {
    node: usize,
    pair: usize,
    token: u32,
}

/// The prefix forest of some pairs, handed out pass by pass.
pub struct Scorer {
    limits: Limits,
    /// In depth-first order, so a node's parent is the latest node one level up.
    nodes: Vec<Node>,
    queries: Vec<Query>,
    /// How many nodes have been handed out, and how many queries answered.
    fed: usize,
    answered: usize,
    /// The tokens down to the last node that was handed out.
    trail: Vec<u32>,
    scores: Vec<Score>,
    temperature: f64,
}

impl Scorer {
    /// Feeding this many cached tokens again costs about as much as ending a pass early.
    const MOST_REFED: usize = 48;

    pub fn new(pairs: &[(Vec<u32>, Vec<u32>)], limits: Limits, temperature: f64) -> Result<Self> {
        check_temperature(temperature)?;
        check_size("batch_tokens", limits.budget, MAX_HISTORY)?;
        let mut texts = Vec::new();
        for (pair, (context, continuation)) in pairs.iter().enumerate() {
            let text = [&context[..], continuation].concat();
            check_ids(&format!("pair {pair}"), &text, limits.vocab_size)?;
            if continuation.is_empty() {
                continue;
            }
            ensure!(
                !context.is_empty(),
                "pair {pair} has an empty context, and the model has no start or end token to put there"
            );
            // The last token is scored but never fed.
            let (len, most) = (text.len(), limits.context_length.saturating_add(1));
            ensure!(
                len <= most,
                "pair {pair} is too long: it has {len} tokens, and the model can score {most}"
            );
            texts.push((text, pair));
        }
        texts.sort_unstable_by(|a, b| a.0[..a.0.len() - 1].cmp(&b.0[..b.0.len() - 1]));

        let (mut nodes, mut queries, mut path) =
            (Vec::<Node>::new(), Vec::new(), Vec::<usize>::new());
        for (text, pair) in texts {
            let fed = &text[..text.len() - 1];
            let shared = path
                .iter()
                .zip(fed)
                .take_while(|(node, token)| nodes[**node].token == **token)
                .count();
            path.truncate(if !limits.can_roll_back && shared < path.len() { 0 } else { shared });
            for (depth, &token) in fed.iter().enumerate().skip(path.len()) {
                path.push(nodes.len());
                nodes.push(Node { token, depth });
            }
            queries.extend((pairs[pair].0.len()..text.len()).map(|place| Query {
                node: path[place - 1],
                pair,
                token: text[place],
            }));
        }
        queries.sort_by_key(|query| query.node);
        let scores = vec![Score { logprobs: Vec::new(), is_greedy: true }; pairs.len()];
        Ok(Self {
            limits,
            nodes,
            queries,
            fed: 0,
            answered: 0,
            trail: Vec::new(),
            scores,
            temperature,
        })
    }

    /// How many nodes have been handed out, and how many there are.
    pub fn progress(&self) -> (usize, usize) {
        (self.fed, self.nodes.len())
    }

    /// Where the next pass ends, and how much of the cached text it hangs off.
    fn extent(&self) -> (usize, usize) {
        let (first, limits) = (self.nodes[self.fed].depth, self.limits);
        let (mut end, mut base) = (self.fed + 1, first);
        while let Some(node) = self.nodes.get(end) {
            let (lower, count) = (base.min(node.depth), end + 1 - self.fed);
            let branches = node.depth != self.nodes[end - 1].depth + 1;
            let fits =
                first - lower + count <= limits.budget && first + count <= limits.context_length;
            if !fits
                || first - lower > Self::MOST_REFED
                || (branches && !(limits.can_branch && limits.can_roll_back))
            {
                break;
            }
            (end, base) = (end + 1, lower);
        }
        (end, base)
    }

    /// The next pass. Its rows go to `absorb` before this is called again.
    pub fn next_pass(&mut self) -> Option<Pass> {
        self.trail.truncate(self.nodes.get(self.fed)?.depth);
        let (end, base) = self.extent();
        let mut pass = Pass { cached: base, ..Pass::default() };
        let mut path = pass.tree.graft(ROOT, &self.trail[base..], usize::MAX);
        let refed = path.len();
        for node in &self.nodes[self.fed..end] {
            path.truncate(node.depth - base);
            path.push(pass.tree.push(path.last().copied().unwrap_or(ROOT), node.token));
            self.trail.truncate(node.depth);
            self.trail.push(node.token);
        }
        let asked = self.queries[self.answered..].iter().take_while(|query| query.node < end);
        pass.wanted = asked.map(|query| refed + query.node.saturating_sub(self.fed)).collect();
        pass.wanted.dedup();
        if self.limits.can_roll_back {
            path.truncate(self.nodes.get(end).map_or(0, |next| next.depth.saturating_sub(base)));
        }
        pass.keep = path.into_iter().map(|node| node as usize).collect();
        self.fed = end;
        Some(pass)
    }

    /// The text that the last pass hangs off.
    pub fn cached_text(&self, pass: &Pass) -> &[u32] {
        &self.trail[..pass.cached]
    }

    /// Scores the rows of the wanted nodes of the last pass.
    pub fn absorb(&mut self, rows: &[AnyRow]) -> Result<()> {
        let count = self.queries[self.answered..].partition_point(|query| query.node < self.fed);
        let groups = || self.queries[self.answered..][..count].chunk_by(|a, b| a.node == b.node);
        ensure!(
            rows.len() == groups().count(),
            "the backend must give a row for each of the {} wanted nodes, got {}",
            groups().count(),
            rows.len()
        );
        let tokens = |queries: &[Query]| queries.iter().map(|query| query.token).collect();
        let (tokens, vocab_size): (Vec<Vec<_>>, _) =
            (groups().map(tokens).collect(), self.limits.vocab_size);
        let scored = each_row(rows, |index, row| {
            log_softmax(row.truncated(vocab_size), &tokens[index], self.temperature)
        })?;
        for (queries, scored) in groups().zip(scored) {
            let (logprobs, best) = scored?;
            for (query, logprob) in queries.iter().zip(logprobs) {
                // Nodes are in depth-first order, so a pair's tokens come in theirs.
                self.scores[query.pair].logprobs.push(logprob);
                self.scores[query.pair].is_greedy &= query.token == best;
            }
        }
        self.answered += count;
        Ok(())
    }

    /// In the order of the pairs.
    pub fn scores(&self) -> &[Score] {
        &self.scores
    }
}
