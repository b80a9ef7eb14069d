//! Draws that skip work, against the distribution, which does it all and which the oracle checks.

#[expect(dead_code)]
mod support;

use std::f64::consts::LN_2;

use support::{Dice, Layout, check_paths_agree};
use tokendraw_core::sampling::{
    Chain, LogprobMode, LogprobRequest, PromptScope, Sampler, Settings, Stage,
};

/// Only stages that a trial draw can stand for, in any order after the penalties.
fn plain_cuts(dice: &mut Dice) -> Settings {
    let mut tail = [Stage::Temperature, Stage::TopK, Stage::TopP, Stage::MinP];
    (0..tail.len()).for_each(|place| tail.swap(place, dice.below(place + 1)));
    Settings {
        temperature: dice.pick(&[1.0, 0.6, 2.5, 0.05, 1e-40]),
        top_p: dice.pick(&[1.0, 0.0, 0.3, 0.7, 0.95]),
        dry_breakers: vec![],
        order: [&[Stage::Penalties, Stage::Dry], &tail[..]].concat(),
        ..Settings::default()
    }
}

fn check_draws(sampler: &Sampler, layout: &Layout) {
    if sampler.distribution(layout.input()).is_ok() {
        (0..6).for_each(|stream| _ = check_paths_agree(&sampler.fork(Some(stream)), layout));
    }
}

#[test]
fn a_draw_above_min_p_stays_within_the_other_cuts() {
    for seed in 0..1500 {
        let mut dice = Dice::new(seed, &[]);
        let vocab_size = dice.pick(&[3, 20, 300, 700]);
        let settings = Settings {
            vocab_size: Some(vocab_size),
            top_k: dice.pick(&[0, 1, 2, 5, 40]),
            min_p: dice.pick(&[0.003, 0.05, 0.3, 1.0]),
            ..plain_cuts(&mut dice)
        };
        let sampler = Sampler::new(Chain::new(settings).unwrap(), seed, &[], None).unwrap();
        check_draws(&sampler, &Layout::random(&mut dice, vocab_size));
    }
}

#[test]
fn a_draw_before_the_penalties_is_the_draw_after_them() {
    for seed in 0..500 {
        let (mut dice, vocab_size) = (Dice::new(seed, &[]), 900);
        let settings = Settings {
            repeat_penalty: dice.pick(&[1.0, 1.3, 1.3, 0.8]),
            frequency_penalty: dice.pick(&[0.0, 0.3, 4.0, 1e38]),
            presence_penalty: dice.pick(&[0.1, 2.0, 2.0, -1.0]),
            dry_multiplier: dice.pick(&[0.0, 3.0, -3.0]),
            dry_allowed_length: dice.below(3),
            logit_bias: vec![(7, dice.pick(&[0.0, 12.0]))],
            prompt_counts_for: PromptScope {
                repeat: true,
                frequency: dice.one_in(2),
                presence: true,
                dry: true,
            },
            vocab_size: Some(vocab_size),
            ..plain_cuts(&mut dice)
        };
        let prompt: Vec<_> =
            (0..dice.pick(&[600, 3000])).map(|_| dice.below(vocab_size) as u32).collect();
        let sampler = Sampler::new(Chain::new(settings).unwrap(), seed, &prompt, None).unwrap();
        check_draws(&sampler, &Layout::random(&mut dice, vocab_size));
    }
}

#[test]
fn mirostat_steers_by_the_mass_that_its_cut_leaves() {
    for seed in 0..200 {
        let mut dice = Dice::new(seed, &[]);
        let tau = 8.0 + 20.0 * dice.unit();
        let settings =
            Settings { mirostat: 2, mirostat_tau: tau, mirostat_eta: 1.0, ..Settings::default() };
        let mut sampler = Sampler::new(Chain::new(settings).unwrap(), seed, &[], None).unwrap();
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
