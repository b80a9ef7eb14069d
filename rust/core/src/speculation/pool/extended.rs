//! The parts of Ouroboros (Zhao et al. 2024) that move phrases between a draft and the pool.

use super::store::CandidatePool;
use crate::error::{Result, ensure};
use crate::limits::check_ids;
use crate::shared::Shared;
use crate::speculation::budget::DraftModelStats;
use crate::speculation::draft::{Draft, Source};
use crate::speculation::tree::{ROOT, Tree};
use crate::speculation::tuning::{TRUNK_SHARE, WIDEST_DRAFT};

/// A draft model's chain, which may be empty, with the pool's phrases hanging off its end.
#[derive(Clone, Debug)]
pub struct ExtendedDraft {
    tree: Tree,
    /// The chance that each node is accepted.
    probs: Vec<f64>,
    chain_len: usize,
    /// For each of the pool's nodes past the chain, how many tokens before it were seen to lead to
    /// it. A node that is not its parent's first child counts 0.
    overlaps: Vec<Option<usize>>,
    /// The key of the phrases, and each phrase with its nodes.
    key: u32,
    branches: Vec<(Vec<u32>, Vec<i32>)>,
}

impl ExtendedDraft {
    /// Hangs up to `branches` branches off `chain`, which follows `text`. `own` holds the draft
    /// model's probability for each token of the chain.
    ///
    /// The first is made of the phrases that the text itself leads into, and the others are the
    /// newest under the last token.
    pub fn new(
        pool: &CandidatePool,
        stats: &DraftModelStats,
        text: &[u32],
        chain: &[u32],
        own: &[f64],
        branches: usize,
    ) -> Result<Self> {
        let mut text = [text, chain].concat();
        check_ids("text", &text, pool.vocab_size())?;
        ensure!(
            own.len() == chain.len() && !text.is_empty(),
            "an extended draft needs a text, and a probability for each token of the chain"
        );
        let mut this = Self {
            tree: Tree::chain(chain.into())?,
            probs: stats.chances(own).collect(),
            chain_len: chain.len(),
            overlaps: Vec::new(),
            key: text[text.len() - 1],
            branches: Vec::new(),
        };
        let (end, mut share) = (chain.len() as i32 - 1, 1.0);
        let mut node = end;
        while branches > 0
            && share >= TRUNK_SHARE
            && this.overlaps.len() < WIDEST_DRAFT
            && let Some((token, overlap)) = pool.continuation(&text)
        {
            node = this.add(stats, node, token, overlap);
            share *= stats.phrase_chance(overlap);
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
                    None if is_first => this.add(stats, parent, token, place + 1),
                    None if branches > 1 => this.add(stats, parent, token, 0),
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

    pub fn draft(&self) -> Draft {
        // The draft model's own nodes hang off the text or off its chain, before the end.
        let source = |&parent: &i32| {
            if parent < self.chain_len as i32 - 1 { Source::Model } else { Source::Pool }
        };
        Draft::rated(
            self.tree.clone(),
            self.probs.clone(),
            self.tree.parents().iter().map(source).collect(),
        )
    }

    fn add(&mut self, stats: &DraftModelStats, parent: i32, token: u32, overlap: usize) -> i32 {
        let above = usize::try_from(parent).map_or(1.0, |parent| self.probs[parent]);
        self.probs.push(above * stats.phrase_chance(overlap));
        self.overlaps.push(Some(overlap));
        self.tree.push(parent, token)
    }

    /// Learns from the tokens that really came, also about nodes that were never fed.
    pub fn judge(&self, stats: &mut DraftModelStats, tokens: &[u32]) {
        let mut node = ROOT;
        for &token in tokens {
            let pooled = self.tree.parents().iter().zip(self.tree.tokens()).skip(self.chain_len);
            for ((_, &guess), &overlap) in
                pooled.zip(&self.overlaps).filter(|((parent, _), _)| **parent == node)
            {
                overlap.inspect(|&overlap| stats.record_phrase(overlap, guess == token));
            }
            let Some(child) = self.tree.child(node, token) else { return };
            node = child;
        }
    }

    /// After a rejection, saves the stretches past it with which the target agreed. `best` gives the
    /// target's best token after a node.
    pub fn harvest(
        &self,
        pool: &Shared<CandidatePool>,
        accepted: usize,
        best: impl Fn(i32) -> Result<u32>,
    ) -> Result<()> {
        if accepted + pool.lock().phrase_length() > self.chain_len {
            return Ok(());
        }
        let target =
            (accepted as i32..self.chain_len as i32).map(best).collect::<Result<Vec<_>>>()?;
        pool.lock().harvest(&self.tree.tokens()[accepted..self.chain_len], &target)
    }

    /// Replaces each phrase that lay within the first `fed` nodes by the target's own predictions
    /// along it.
    pub fn refine(
        &self,
        pool: &Shared<CandidatePool>,
        fed: usize,
        best: impl Fn(i32) -> Result<u32>,
    ) -> Result<()> {
        for (phrase, nodes) in self.branches.iter().rev() {
            let before = std::iter::once(self.chain_len as i32 - 1)
                .chain(nodes.iter().copied())
                .take(phrase.len());
            if before.clone().filter(|&node| node < fed as i32).count() == phrase.len() {
                let predicted = before.map(&best).collect::<Result<Vec<_>>>()?;
                pool.lock().replace(self.key, phrase, &predicted)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn phrases(pool: &Shared<CandidatePool>, key: u32) -> Vec<Vec<u32>> {
        pool.lock().phrases(key).map(Into::into).collect()
    }

    #[test]
    fn branches_harvest_and_refinement() {
        let pool = Shared::new(CandidatePool::new(20, 20, 2).unwrap());
        [[1, 1], [8, 9], [8, 2]].iter().for_each(|phrase| pool.lock().insert(7, phrase).unwrap());
        let extended = ExtendedDraft::new(
            &pool.lock(),
            &Default::default(),
            &[0],
            &[3, 5, 6, 7],
            &[0.9; 4],
            2,
        );
        let extended = extended.unwrap().with_runners_up(&[]).unwrap();
        assert_eq!(extended.tree.tokens(), [3, 5, 6, 7, 8, 2, 9]);
        assert_eq!(extended.tree.parents(), [-1, 0, 1, 2, 3, 4, 4]);
        let best = |node: i32| Ok(extended.tree.tokens()[node as usize] + 1);
        extended.harvest(&pool, 1, best).unwrap();
        assert_eq!(
            [3, 5, 6].map(|key| phrases(&pool, key)),
            [vec![], vec![vec![6, 7]], vec![vec![7, 8]]]
        );
        extended.refine(&pool, 7, best).unwrap();
        assert_eq!(phrases(&pool, 7), [[8, 9], [1, 1]]);
    }

    #[test]
    fn runners_up_go_beside_the_chain_the_likeliest_first() {
        let pool = CandidatePool::new(20, 20, 6).unwrap();
        let extended =
            ExtendedDraft::new(&pool, &Default::default(), &[0], &[3, 5], &[0.5; 2], 3).unwrap();
        let tree = extended.with_runners_up(&[(0, 9, 0.01), (1, 8, 0.9)]).unwrap().tree;
        assert_eq!((tree.tokens(), tree.parents()), (&[3, 5, 8, 9][..], &[-1, 0, 0, -1][..]));
    }
}
