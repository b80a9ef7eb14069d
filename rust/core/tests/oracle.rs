//! The fast paths against the oracle, on every instruction set of this machine.

mod support;

use support::{Dice, check_random_calls};

/// `ORACLE_SCALE=100` runs a hundred times the cases.
fn check(cases: u64, sizes: &[usize]) {
    let cases = cases * std::env::var("ORACLE_SCALE").map_or(1, |scale| scale.parse().unwrap());
    let case = |seed| {
        std::panic::catch_unwind(|| check_random_calls(&mut Dice::new(seed, &[]), sizes))
            .unwrap_or_else(|_| panic!("seed {seed}"))
    };
    let judged: usize = (0..cases).map(case).sum();
    assert!(judged as u64 > 3 * cases, "the oracle judged only {judged} draws");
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
