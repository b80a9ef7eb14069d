//! Draws that skip work, against the distribution, which does it all and which the oracle checks.

use tokendraw_core::sampling::{Plan, PromptScope, Sampler, Settings, Stage};

use super::{Dice, Layout, check_paths_agree};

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

fn check_draws(dice: &mut Dice, settings: Settings, prompt: &[u32], vocab_size: usize) {
    let plan = Plan::new(Settings { vocab_size: Some(vocab_size), ..settings }).unwrap();
    let sampler = Sampler::new(plan, dice.below(1 << 50) as u64, prompt, None).unwrap();
    let layout = Layout::random(dice, vocab_size);
    if sampler.distribution(layout.input()).is_ok() {
        (0..6).for_each(|stream| _ = check_paths_agree(&sampler.fork(Some(stream)), &layout));
    }
}

pub fn check_draw_above_min_p(dice: &mut Dice) {
    let vocab_size = dice.pick(&[3, 20, 300, 700]);
    let settings = Settings {
        top_k: dice.pick(&[0, 1, 2, 5, 40]),
        min_p: dice.pick(&[0.003, 0.05, 0.3, 1.0]),
        ..plain_cuts(dice)
    };
    check_draws(dice, settings, &[], vocab_size);
}

pub fn check_draw_before_penalties(dice: &mut Dice) {
    let vocab_size = 900;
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
        ..plain_cuts(dice)
    };
    let prompt: Vec<_> =
        (0..dice.pick(&[600, 3000])).map(|_| dice.below(vocab_size) as u32).collect();
    check_draws(dice, settings, &prompt, vocab_size);
}
