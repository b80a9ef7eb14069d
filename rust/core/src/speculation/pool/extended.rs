//! The parts of Ouroboros (Zhao et al. 2024) that move phrases between a draft and the pool.

use crate::error::{Result, ensure};
use crate::limits::check_ids;
use crate::speculation::tree::{ROOT, Tree};
use crate::speculation::{Best, CandidatePool, Payoff, WIDTHS};

/// A draft model's chain, which may be empty, with the pool's phrases hanging off its end.
#[derive(Clone, Debug)]
pub struct Lengthened {
    pub tree: Tree,
    /// The chance that each node is accepted.
    pub probs: Vec<f64>,
    chain_len: usize,
    /// For each of the pool's nodes past the chain, how many tokens before it were seen to lead to
    /// it. A node that is not its parent's first child counts 0.
    overlaps: Vec<Option<usize>>,
    /// The key of the phrases, and each phrase with its nodes.
    key: u32,
    branches: Vec<(Vec<u32>, Vec<i32>)>,
}

impl Lengthened {
    /// The first branch follows the pool for as long as it keeps this much of the chain's chance.
    const TRUNK_SHARE: f64 = 0.15;

    /// Hangs up to `branches` branches off `chain`, which follows `text`. `own` holds the draft
    /// model's probability for each token of the chain.
    ///
    /// The first is made of the phrases that the text itself leads into, and the others are the
    /// newest under the last token.
    pub fn new(
        pool: &CandidatePool,
        payoff: &Payoff,
        text: &[u32],
        chain: &[u32],
        own: &[f64],
        branches: usize,
    ) -> Result<Self> {
        let mut text = [text, chain].concat();
        check_ids("text", &text, pool.vocab_size())?;
        ensure!(
            own.len() == chain.len() && !text.is_empty(),
            "lengthening needs a text, and a probability for each token of the chain"
        );
        let mut this = Self {
            tree: Tree::chain(chain.into())?,
            probs: payoff.reach(own).collect(),
            chain_len: chain.len(),
            overlaps: Vec::new(),
            key: text[text.len() - 1],
            branches: Vec::new(),
        };
        let (end, mut share) = (chain.len() as i32 - 1, 1.0);
        let mut node = end;
        while branches > 0
            && share >= Self::TRUNK_SHARE
            && this.overlaps.len() < WIDTHS[WIDTHS.len() - 1]
            && let Some((token, overlap)) = pool.continuation(&text)
        {
            node = this.add(payoff, node, token, overlap);
            share *= payoff.phrase_chance(overlap);
            text.push(token);
        }
        let leads = |phrase: &&[u32]| Some(&phrase[0]) == this.tree.tokens().get(chain.len());
        let led = pool.phrases(this.key).find(leads);
        for phrase in led
            .into_iter()
            .chain(pool.phrases(this.key).filter(|phrase| Some(*phrase) != led))
            .take(branches)
        {
            let mut nodes = Vec::new();
            for (place, &token) in phrase.iter().enumerate() {
                let parent = nodes.last().copied().unwrap_or(end);
                let is_first = !this.tree.parents()[chain.len()..].contains(&parent);
                nodes.push(match this.tree.child(parent, token) {
                    Some(node) => node,
                    None if is_first => this.add(payoff, parent, token, place + 1),
                    None if branches > 1 => this.add(payoff, parent, token, 0),
                    // A single branch must stay a chain.
                    None => break,
                });
            }
            this.branches.push((phrase.into(), nodes));
        }
        Ok(this)
    }

    /// Adds the draft model's other likely tokens beside those of its chain, each as a place in the
    /// chain, a token and its share of the model's doubt there. Then puts the likeliest nodes first.
    pub fn with_runners_up(mut self, runners_up: &[(usize, u32, f64)]) -> Result<Self> {
        for &(place, token, share) in runners_up {
            ensure!(
                place < self.chain_len && (0.0..=1.0).contains(&share),
                "a runner-up needs a place in the chain and a share"
            );
            let missed =
                place.checked_sub(1).map_or(1.0, |parent| self.probs[parent]) - self.probs[place];
            self.tree.push(place as i32 - 1, token);
            self.probs.push(missed * share);
            self.overlaps.push(None);
        }
        // No node is likelier than its parent, so a stable sort keeps parents first.
        let mut order: Vec<_> = (0..self.tree.len()).collect();
        order[self.chain_len..].sort_by(|&a, &b| self.probs[b].total_cmp(&self.probs[a]));
        let mut moved = vec![ROOT; order.len() + 1];
        (0..).zip(&order).for_each(|(new, &old)| moved[old + 1] = new);
        let renamed = |node: i32| moved[(node + 1) as usize];
        let (tokens, parents) = order
            .iter()
            .map(|&old| (self.tree.tokens()[old], renamed(self.tree.parents()[old])))
            .unzip();
        self.tree = Tree::new(tokens, parents)?;
        self.probs = order.iter().map(|&old| self.probs[old]).collect();
        self.overlaps = order[self.chain_len..]
            .iter()
            .map(|&old| self.overlaps[old - self.chain_len])
            .collect();
        self.branches
            .iter_mut()
            .flat_map(|branch| &mut branch.1)
            .for_each(|node| *node = renamed(*node));
        Ok(self)
    }

    fn add(&mut self, payoff: &Payoff, parent: i32, token: u32, overlap: usize) -> i32 {
        let reach = usize::try_from(parent).map_or(1.0, |parent| self.probs[parent]);
        self.probs.push(reach * payoff.phrase_chance(overlap));
        self.overlaps.push(Some(overlap));
        self.tree.push(parent, token)
    }

    /// Learns from the tokens that really came, also about nodes that were never fed.
    pub fn judge(&self, payoff: &mut Payoff, tokens: &[u32]) {
        let mut node = ROOT;
        for &token in tokens {
            let pooled = self.tree.parents().iter().zip(self.tree.tokens()).skip(self.chain_len);
            for ((_, &guess), &overlap) in
                pooled.zip(&self.overlaps).filter(|((parent, _), _)| **parent == node)
            {
                overlap.inspect(|&overlap| payoff.record_phrase(overlap, guess == token));
            }
            let Some(child) = self.tree.child(node, token) else { return };
            node = child;
        }
    }

    /// After a rejection, saves the stretches past it with which the target agreed.
    pub fn harvest(
        &self,
        pool: &mut CandidatePool,
        accepted: usize,
        best: impl Best,
    ) -> Result<()> {
        if accepted + pool.phrase_length() > self.chain_len {
            return Ok(());
        }
        let target =
            (accepted as i32..self.chain_len as i32).map(best).collect::<Result<Vec<_>>>()?;
        pool.harvest(&self.tree.tokens()[accepted..self.chain_len], &target)
    }

    /// Replaces each phrase that lay within the first `fed` nodes by the target's own predictions
    /// along it.
    pub fn refine(&self, pool: &mut CandidatePool, fed: usize, mut best: impl Best) -> Result<()> {
        for (phrase, nodes) in self.branches.iter().rev() {
            let before = std::iter::once(self.chain_len as i32 - 1)
                .chain(nodes.iter().copied())
                .take(phrase.len());
            if before.clone().filter(|&node| node < fed as i32).count() == phrase.len() {
                let predicted = before.map(&mut best).collect::<Result<Vec<_>>>()?;
                pool.replace(self.key, phrase, &predicted)?;
            }
        }
        Ok(())
    }
}
