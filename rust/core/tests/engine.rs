//! `Batch` and `Engine` from Rust alone, against a sampler that is called token by token.

#[path = "support/toy.rs"]
mod toy;

use std::cell::{Cell, RefCell};

use tokendraw_core::batch::{Batch, StepLimits};
use tokendraw_core::engine::{
    Backend, CallOptions, Capabilities, Config, CostSource, Engine, Feed, Profile, Runtime,
};
use tokendraw_core::request::{Callbacks, Prompt, RequestSpec};
use tokendraw_core::sampling::{Plan, Sampler, Settings};
use tokendraw_core::speculation::{Logits, Mode};
use tokendraw_core::{Error, Result};

/// It depends on the whole sequence, so a wrong cache shows, and repeats enough for drafts to be accepted.
fn row_after(tokens: &[u32]) -> Vec<f32> {
    let sum: u32 = tokens.iter().sum();
    let next = (tokens[tokens.len() - 1] + 1) % 3;
    (0..6).map(|token| if token == next { 4.0 } else { ((sum + token) % 4) as f32 / 2.0 }).collect()
}

fn spec(seed: u64) -> RequestSpec {
    let settings = Settings { top_p: 0.95, frequency_penalty: 0.05, ..Settings::default() };
    let prompt = Prompt::Tokens(vec![0, 1, 2, 0, 1, seed as u32 % 3]);
    RequestSpec { settings, seed: Some(seed), ..RequestSpec::new(prompt) }
}

fn plainly(seed: u64) -> Vec<u32> {
    let RequestSpec { prompt: Prompt::Tokens(prompt), settings, .. } = spec(seed) else {
        unreachable!()
    };
    let mut sampler = Sampler::new(Plan::new(settings).unwrap(), seed, &prompt, None).unwrap();
    while sampler.history().len() < toy::CONTEXT && sampler.history().last() != Some(&5) {
        sampler.sample(&row_after(sampler.history())[..]).unwrap();
    }
    sampler.history()[prompt.len()..].into()
}

/// The tokens from the root of a tree down to `node`.
fn branch(tokens: &[u32], parents: &[i32], node: usize) -> Vec<u32> {
    let above =
        usize::try_from(parents[node]).map_or(Vec::new(), |parent| branch(tokens, parents, parent));
    [above, vec![tokens[node]]].concat()
}

#[test]
fn a_batch_with_trees_gives_plain_decodings_tokens() {
    let mut batch = Batch::new(toy::model(), Mode::Auto.into()).unwrap();
    let ids: Vec<_> = (0..20).map(|seed| batch.add(spec(seed)).unwrap()).collect();
    let (mut caches, mut found, mut accepted) = (vec![Vec::new(); 20], vec![Vec::new(); 20], 0);
    let place = |id| ids.iter().position(|known| *known == id).unwrap();
    while !batch.is_empty() {
        let step = batch
            .propose(StepLimits { max_nodes: 60, tree: true, ..StepLimits::default() })
            .unwrap();
        let mut rows = Vec::new();
        for entry in &step.entries {
            let (cache, tree) = (&mut caches[place(entry.id)], &entry.draft.tree);
            cache.truncate(entry.keep);
            cache.extend(batch.feed(entry));
            rows.push(row_after(cache));
            let branches = (0..tree.len()).map(|node| branch(tree.tokens(), tree.parents(), node));
            rows.extend(branches.map(|branch| row_after(&[&cache[..], &branch].concat())));
        }
        assert!(
            batch.verify(&step, &rows[1..].to_vec(), 1, None).is_err(),
            "a missing row changes nothing"
        );
        for output in batch.verify(&step, &rows, 2, None).unwrap() {
            let drafted = step.entries[output.entry].draft.tree.tokens();
            caches[place(output.id)].extend(output.path.iter().map(|&node| drafted[node]));
            accepted += output.path.len();
            found[place(output.id)].extend(output.tokens);
        }
    }
    assert_eq!(found, (0..20).map(plainly).collect::<Vec<_>>());
    assert!(accepted > 0);
}

#[test]
fn a_batch_refuses_what_it_cannot_run() {
    let mut batch = Batch::new(toy::model(), Mode::Off.into()).unwrap();
    for prompt in [vec![], vec![0; toy::CONTEXT + 1], vec![6]] {
        assert!(matches!(
            batch.add(RequestSpec::new(Prompt::Tokens(prompt))),
            Err(Error::Invalid(_))
        ));
    }
    assert!(batch.is_empty() && Batch::new(toy::model(), Mode::Model.into()).is_err());
}

#[derive(Default)]
struct ToyBackend {
    sequences: RefCell<[Vec<u32>; 3]>,
    last_feeds: RefCell<Vec<Feed>>,
    passes: Cell<usize>,
    failing_pass: usize,
}

impl Backend for ToyBackend {
    fn forward(&self, feeds: &[Feed]) -> Result<Box<dyn Logits>> {
        self.passes.set(self.passes.get() + 1);
        if self.passes.get() == self.failing_pass {
            return Err(Error::Callback("out of memory".into()));
        }
        let (sequences, mut rows) = (self.sequences.borrow(), Vec::new());
        for Feed { sequence, tokens, parents, wanted } in feeds {
            let whole =
                |&node| [sequences[*sequence].clone(), branch(tokens, parents, node)].concat();
            rows.extend(wanted.iter().map(|node| row_after(&whole(node))));
        }
        self.last_feeds.replace(feeds.into());
        Ok(Box::new(rows))
    }

    fn keep(&self, sequence: usize, path: &[usize], _: usize) -> Result<usize> {
        let (feeds, cached) =
            (self.last_feeds.borrow(), &mut self.sequences.borrow_mut()[sequence]);
        let feed = feeds.iter().find(|feed| feed.sequence == sequence).unwrap();
        cached.extend(path.iter().map(|&node| feed.tokens[node]));
        Ok(cached.len())
    }

    fn truncate(&self, sequence: usize, length: usize) -> Result<usize> {
        self.sequences.borrow_mut()[sequence].truncate(length);
        Ok(length)
    }

    fn copy_prefix(&self, source: usize, target: usize, length: usize) -> Result<usize> {
        let mut sequences = self.sequences.borrow_mut();
        sequences[target] = sequences[source][..length].into();
        Ok(length)
    }
}

#[test]
fn an_engine_gives_them_too_with_few_sequences_and_a_failed_pass() {
    let capabilities = Capabilities {
        vocab_size: 6,
        context_length: toy::CONTEXT,
        sequences: 3,
        cache_tokens: usize::MAX,
        can_branch: true,
        can_roll_back: true,
    };
    let profile = Profile {
        capabilities,
        costs: CostSource::Unknown,
        timings: Default::default(),
        why_plain: None,
    };
    for mode in [Mode::Off, Mode::Auto, Mode::Pool] {
        let config = Config { speculation: mode.into(), ..Config::default() };
        let mut engine = Engine::new(config, &profile, None, Default::default()).unwrap();
        let requests =
            (0..20).map(|seed| spec(seed).build(&toy::model(), Callbacks::default()).unwrap());
        let call = CallOptions { is_stream: false, has_own_clock: false };
        let handles = engine.queue().submit(requests.collect(), call).unwrap();
        let (backend, cache) =
            (ToyBackend { failing_pass: 5, ..ToyBackend::default() }, RefCell::default());
        while handles.iter().any(|handle| !handle.progress().is_finished()) {
            engine
                .step(
                    Runtime { backend: &backend, capabilities, cache: &cache },
                    None,
                    &|| Ok(0.0),
                    None,
                )
                .unwrap();
        }
        for (handle, seed) in handles.iter().zip(0..) {
            let tokens: Vec<_> =
                handle.progress().chunks.drain(..).flat_map(|chunk| chunk.tokens).collect();
            assert_eq!(tokens, plainly(seed), "{mode:?}, seed {seed}");
        }
    }
}
