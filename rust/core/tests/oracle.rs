//! The fast paths against the oracle, on every instruction set of this machine.

mod support;

use std::f64::consts::LN_2;

use support::{Dice, Layout, check_paths_agree, check_random_calls};
use tokendraw_core::sampling::{
    LogprobMode, LogprobRequest, Plan, PromptScope, Sampler, Settings, Stage,
};

/// `ORACLE_SCALE=100` runs a hundred times the cases.
fn check(cases: u64, sizes: &[usize]) {
    let scale = std::env::var("ORACLE_SCALE").map_or(1.0, |scale| scale.parse().unwrap());
    let cases = (cases as f64 * scale).max(4.0) as u64;
    let case = |seed| {
        std::panic::catch_unwind(|| check_random_calls(&mut Dice::new(seed, &[]), sizes))
            .unwrap_or_else(|_| panic!("seed {seed}"))
    };
    let judged: usize = (0..cases).map(case).sum();
    assert!(judged as u64 > 2 * cases, "the oracle judged only {judged} draws");
}

#[test]
fn short_rows_give_the_oracles_token() {
    check(4000, &[1, 2, 3, 15, 17, 64, 127, 128, 129, 300]);
}

#[test]
fn rows_of_many_blocks_give_the_oracles_token() {
    check(300, &[1000, 2048, 2049, 6000]);
}

#[test]
fn rows_of_real_size_give_the_oracles_token() {
    check(16, &[16_500, 40_001]);
}

/// A long history lets the sampler skip the penalties of tokens that its first cut will drop.
#[test]
fn a_long_history_draws_from_the_distribution_of_the_whole_row() {
    for seed in 0..400 {
        let (mut dice, vocab_size) = (Dice::new(seed, &[]), 3000);
        let settings = Settings {
            repeat_penalty: dice.pick(&[1.0, 1.3, 0.9]),
            frequency_penalty: dice.pick(&[0.0, 0.3, 4.0]),
            presence_penalty: dice.pick(&[0.1, 2.0]),
            penalty_window: None,
            prompt_counts_for: PromptScope {
                repeat: true,
                frequency: true,
                presence: true,
                dry: true,
            },
            no_repeat_ngram: 0,
            top_k: dice.pick(&[0, 1, 10, 40]),
            min_p: dice.pick(&[0.0, 0.02, 0.3]),
            order: Stage::DEFAULT_ORDER.into(),
            ..dice.settings(vocab_size)
        };
        let mut prompt: Vec<_> =
            (0..dice.pick(&[1500, 6000])).map(|_| dice.below(vocab_size) as u32).collect();
        prompt.extend_from_within(100..104);
        let sampler = Sampler::new(Plan::new(settings).unwrap(), seed, &prompt, None).unwrap();
        let layout = Layout::random(&mut dice, vocab_size);
        if sampler.distribution(layout.input()).is_ok() {
            (0..4).for_each(|stream| _ = check_paths_agree(&sampler.fork(Some(stream)), &layout));
        }
    }
}

/// Found by fuzzing: a loss after a dynamic temperature brings two logits within rounding of a cut.
#[test]
fn a_near_tie_after_a_dynamic_temperature() {
    let mut dice = Dice::new(0x3832, &[0xb2, 0x3d]);
    check_random_calls(&mut dice, &[1, 2, 3, 17, 64, 128, 129, 300, 2049]);
}

#[test]
fn a_draw_above_min_p_stays_within_the_other_cuts() {
    (0..1500).for_each(|seed| support::check_draw_above_min_p(&mut Dice::new(seed, &[])));
}

#[test]
fn a_draw_before_the_penalties_is_the_draw_after_them() {
    (0..500).for_each(|seed| support::check_draw_before_penalties(&mut Dice::new(seed, &[])));
}

#[test]
fn mirostat_steers_by_the_mass_that_its_cut_leaves() {
    for seed in 0..200 {
        let mut dice = Dice::new(seed, &[]);
        let tau = 8.0 + 20.0 * dice.unit();
        let settings =
            Settings { mirostat: 2, mirostat_tau: tau, mirostat_eta: 1.0, ..Settings::default() };
        let mut sampler = Sampler::new(Plan::new(settings).unwrap(), seed, &[], None).unwrap();
        let mut row: Vec<_> = (0..4000).map(|_| -20.0 - 20.0 * dice.unit() as f32).collect();
        row[0] = 0.0;
        let request = LogprobRequest { top: 0, mode: LogprobMode::Final, logsumexp: None };
        let surprise = -sampler.sample_with_logprobs(&row[..], request).unwrap().logprob / LN_2;
        // The saved state ends with mirostat's limit, an unused number and the checksum.
        let bytes = sampler.to_bytes();
        let limit = f64::from_le_bytes(*bytes[bytes.len() - 20..].first_chunk().unwrap());
        assert_eq!(limit, 2.0 * tau - (surprise - tau), "seed {seed}");
    }
}
