//! A random sequence of sampler calls, checked against the oracle. The fuzzer runs it too.

mod breakers;
mod cases;
mod oracle;
mod text;
mod trials;

pub use breakers::check_breakers;
pub use cases::{Dice, Layout};
pub use oracle::Oracle;
use oracle::{initial_state, next_state};
pub use text::check_text_stream;
use tokendraw_core::sampling::noise::Noise;
use tokendraw_core::sampling::{
    LogprobMode, LogprobRequest, Plan, Sampler, Settings, with_simd_level,
};
use tokendraw_core::{Error, SimdLevel};
pub use trials::{check_draw_above_min_p, check_draw_before_penalties};

/// Returns, for each draw, whether the oracle could judge it.
pub fn check_random_calls(dice: &mut Dice, sizes: &[usize]) -> Vec<bool> {
    let vocab_size = dice.pick(sizes);
    let settings = dice.settings(vocab_size);
    check_calls(dice, settings, vocab_size)
}

/// The same, with the stages that the default order does not name.
pub fn check_placed_stages(dice: &mut Dice, sizes: &[usize]) -> Vec<bool> {
    let vocab_size = dice.pick(sizes);
    let settings = dice.settings_with_placed_stages(vocab_size);
    check_calls(dice, settings, vocab_size)
}

fn check_calls(dice: &mut Dice, settings: Settings, vocab_size: usize) -> Vec<bool> {
    let prompt_len = dice.below(30);
    let plan = Plan::new(settings.clone()).unwrap();
    let mut history = dice.tokens(vocab_size, prompt_len);
    let mut sampler =
        Sampler::new(plan.clone(), dice.below(1 << 50) as u64, &history, None).unwrap();
    // The state at each length of the history, while the oracle can follow it.
    let mut states = vec![Some(initial_state(&settings)); prompt_len + 1];
    let mut judged = Vec::new();
    for _ in 0..8 {
        let mut state = states[history.len()];
        match dice.below(8) {
            0 => {
                let count = dice.below(6);
                let tokens = dice.tokens(vocab_size, count);
                sampler.accept(&tokens).unwrap();
                history.extend(tokens);
            }
            1 => {
                let count = dice.below(history.len() - prompt_len + 1);
                sampler.rewind(count).unwrap();
                history.truncate(history.len() - count);
            }
            2 => sampler = Sampler::from_bytes(plan.clone(), &sampler.to_bytes().unwrap()).unwrap(),
            _ => {
                let layout = Layout::random(dice, vocab_size);
                let mut oracle = Oracle::new(&settings, &history, prompt_len, &layout.seen);
                if oracle.tokens.is_empty() {
                    assert!(matches!(sampler.sample(layout.input()), Err(Error::Logits(_))));
                    continue;
                }
                let token = check_paths_agree(&sampler, &layout);
                settings.full_order().into_iter().for_each(|stage| oracle.apply(stage));
                let feedback = oracle.steer(state.unwrap_or([1.0; 2]), vocab_size);
                let stateless = settings.mirostat == 0 && settings.adaptive_target.is_none();
                state = state.filter(|_| stateless || !oracle.near);
                judged.push(state.is_some() && !oracle.near);
                if let (Some(old), false) = (state, oracle.near) {
                    check_distribution(&sampler, &layout, &oracle);
                    assert_eq!(token, oracle.draw(sampler.seed()), "{settings:?}");
                    let prob = feedback.iter().find(|entry| entry.0 == token).unwrap().1;
                    state = Some(next_state(&settings, old, prob));
                }
                assert_eq!(sampler.sample(layout.input()).unwrap(), token);
                history.push(token);
            }
        }
        states.resize(history.len() + 1, state);
        assert_eq!(sampler.history(), history);
    }
    judged
}

/// Even at a cut too near for the oracle to call, every instruction set gives the same bits, and
/// the draw that skips finding the cut gives the winner among the distribution's tokens.
pub fn check_paths_agree(sampler: &Sampler, layout: &Layout) -> u32 {
    let request = LogprobRequest::new(3, LogprobMode::Final);
    let run = || {
        (
            sampler.fork(None).sample_with_logprobs(layout.input(), request).unwrap(),
            sampler.distribution(layout.input()).unwrap(),
        )
    };
    let (report, distribution) = run();
    for level in SimdLevel::available() {
        assert_eq!(
            with_simd_level(level, run),
            (report.clone(), distribution.clone()),
            "{}",
            level.name()
        );
    }
    // A final report finds every survivor, so only a bare draw takes the short cuts.
    for level in SimdLevel::available() {
        let token = with_simd_level(level, || sampler.fork(None).sample(layout.input()).unwrap());
        assert_eq!(token, report.token, "{} {:?}", level.name(), sampler.settings());
    }
    let noise = Noise::new(sampler.seed(), sampler.history().len() as u64);
    let times = distribution
        .tokens()
        .iter()
        .zip(distribution.probs())
        .map(|(&token, prob)| (token, noise.exponential(token) / prob));
    assert_eq!(
        times.min_by(|a, b| a.1.total_cmp(&b.1)).unwrap().0,
        report.token,
        "{:?}",
        sampler.settings()
    );
    assert!((report.logprob - distribution.prob(report.token).ln()).abs() < 1e-5);
    for (logprob, prob) in report.top_logprobs.iter().zip(distribution.probs()) {
        assert!((logprob.exp() - prob).abs() < 1e-5);
    }
    report.token
}

fn check_distribution(sampler: &Sampler, layout: &Layout, oracle: &Oracle) {
    let settings = sampler.settings();
    let explanation = sampler.explain(layout.input()).unwrap();
    assert_eq!(explanation.stages.last().unwrap().tokens, oracle.tokens.len(), "{settings:?}");
    let distribution = sampler.distribution(layout.input()).unwrap();
    let ours: std::collections::HashMap<_, _> =
        distribution.tokens().iter().zip(distribution.probs()).collect();
    for ((token, _), prob) in oracle.tokens.iter().zip(oracle.probs()) {
        assert_eq!(explanation.removed_by(*token), None, "{token} {settings:?}");
        let got = ours.get(token).map_or(0.0, |prob| **prob);
        assert!(
            (got - prob).abs() < 1e-5 + 1e-4 * prob,
            "token {token}: {got} for {prob} with {settings:?}"
        );
    }
}
