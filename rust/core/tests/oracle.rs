//! The fast paths against the oracle, on every instruction set of this machine.

#[allow(dead_code, unused_imports, reason = "the text stream has a test of its own")]
mod support;

use std::f64::consts::LN_2;

use support::{Dice, Layout, Oracle, check_paths_agree, check_random_calls};
use tokendraw_core::sampling::{
    LogprobMode, LogprobRequest, Plan, PromptScope, Sampler, Settings, Stage,
};

/// `ORACLE_SCALE=100` runs a hundred times the cases.
///
/// The oracle passes over a draw whose cut is within rounding of a token. `least_judged` is just
/// under the share that it judges of the usual cases, so that it cannot fall unseen.
fn check(cases: u64, sizes: &[usize], least_judged: f64) {
    check_with(check_random_calls, cases, sizes, least_judged);
}

type Calls = fn(&mut Dice, &[usize]) -> Vec<bool>;

fn check_with(calls: Calls, cases: u64, sizes: &[usize], least_judged: f64) {
    let scale = std::env::var("ORACLE_SCALE").map_or(1.0, |scale| scale.parse().unwrap());
    let case = |seed| {
        std::panic::catch_unwind(|| calls(&mut Dice::new(seed, &[]), sizes))
            .unwrap_or_else(|_| panic!("seed {seed}"))
    };
    let draws: Vec<_> = (0..(cases as f64 * scale).max(4.0) as u64).flat_map(case).collect();
    let judged = draws.iter().filter(|&&is_judged| is_judged).count();
    println!("the oracle judged {judged} of {} draws", draws.len());
    // Other cases give another share by chance: allow three standard deviations.
    let chance = if scale == 1.0 { 0.0 } else { 1.5 / (cases as f64 * scale.min(1.0)).sqrt() };
    assert!(judged > 0 && judged as f64 >= (least_judged - chance) * draws.len() as f64);
}

#[test]
fn short_rows_give_the_oracles_token() {
    check(4000, &[1, 2, 3, 15, 17, 64, 127, 128, 129, 300], 0.975);
}

#[test]
fn rows_of_many_blocks_give_the_oracles_token() {
    check(300, &[1000, 2048, 2049, 6000], 0.95);
}

#[test]
fn rows_of_small_vocabularies_give_the_oracles_token() {
    check(16, &[16_500, 40_001], 0.98);
}

#[test]
fn rows_of_qwens_size_give_the_oracles_token() {
    check(12, &[151_936], 0.88);
}

#[test]
fn rows_of_gemmas_size_give_the_oracles_token() {
    check(12, &[262_144], 0.82);
}

#[test]
fn the_placed_stages_give_the_oracles_token() {
    check_with(support::check_placed_stages, 2000, &[1, 2, 3, 17, 99, 129, 300], 0.87);
    check_with(support::check_placed_stages, 60, &[2049, 6000, 40_001], 0.8);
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

/// A penalty after a dynamic temperature is scaled by a number that is known only to rounding. If
/// that brings two logits together at a cut, either may win, but every path must choose alike.
#[test]
fn a_near_tie_after_a_dynamic_temperature() {
    let (history, row) = ([0], [2.0, 1.0, -1.0]);
    // The row's entropy is 0.7139, which makes the temperature 0.5 + 0.7139 / ln 3.
    let temperature = 1.149_788_6;
    for (loss, winner) in [(0.9999, Some(0)), (1.0, None), (1.0001, Some(1))] {
        let settings = Settings {
            dynatemp_range: 0.5,
            presence_penalty: loss / temperature,
            top_k: 1,
            order: vec![Stage::Temperature, Stage::Penalties, Stage::TopK],
            ..Settings::default()
        };
        let mut oracle = Oracle::new(&settings, &history, 0, &row);
        settings.order.iter().for_each(|&stage| oracle.apply(stage));
        assert_eq!((!oracle.near).then(|| oracle.tokens[0].0), winner, "{loss}");

        let mut sampler = Sampler::new(Plan::new(settings).unwrap(), 1, &[], None).unwrap();
        sampler.accept(&history).unwrap();
        let token = check_paths_agree(&sampler, &Layout::plain(&row));
        assert!(winner.map_or(token < 2, |winner| token == winner), "{token} at {loss}");
    }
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
        let request = LogprobRequest::new(0, LogprobMode::Final);
        let surprise = -sampler.sample_with_logprobs(&row[..], request).unwrap().logprob / LN_2;
        // The saved state ends with mirostat's limit, an unused number and the checksum.
        let bytes = sampler.to_bytes().unwrap();
        let limit = f64::from_le_bytes(*bytes[bytes.len() - 20..].first_chunk().unwrap());
        assert_eq!(limit, 2.0 * tau - (surprise - tau), "seed {seed}");
    }
}

#[test]
fn the_breaker_table_is_the_flat_list_of_its_sequences() {
    (0..20_000).for_each(|seed| support::check_breakers(&mut Dice::new(seed, &[])));
}
