//! The statistics of the noise. Each test is seeded, and its limit is five standard deviations.

use tokendraw_core::sampling::noise::{Noise, uniform};

const SAMPLES: u64 = 100_000;

fn assert_even(what: &str, cells: usize, observations: impl Iterator<Item = usize>) {
    let mut counts = vec![0.0; cells];
    observations.for_each(|cell| counts[cell] += 1.0);
    let expected = counts.iter().sum::<f64>() / cells as f64;
    let chi_square: f64 = counts.iter().map(|count| (count - expected).powi(2) / expected).sum();
    let freedom = cells as f64 - 1.0;
    assert!(
        (chi_square - freedom).abs() < 5.0 * (2.0 * freedom).sqrt(),
        "{what}: {chi_square} on {freedom} degrees"
    );
}

/// Uniform if the token's noise is Exp(1).
fn noise(seed: u64, position: u64, token: u64) -> f64 {
    (-Noise::new(seed, position).exponential(token as u32)).exp()
}

#[test]
fn neighbours_are_independent_and_uniform() {
    type Pair = fn(u64) -> (f64, f64);
    let pairs: [(&str, Pair); 11] = [
        ("seeds", |n| (noise(2 * n, 0, 5), noise(2 * n + 1, 0, 5))),
        ("high bits of seeds", |n| (noise(n, 0, 5), noise(n | 1 << 63, 0, 5))),
        ("positions", |n| (noise(0, 2 * n, 5), noise(0, 2 * n + 1, 5))),
        ("seed and position swapped", |n| (noise(n, n + 1, 0), noise(n + 1, n, 0))),
        ("ids in a block", |n| (noise(1, n, 6), noise(1, n, 7))),
        ("ids across blocks", |n| (noise(1, n, 127), noise(1, n, 128))),
        ("ids a block apart", |n| (noise(n, 3, 1), noise(n, 3, 129))),
        ("ids along one row", |n| (noise(9, 9, 2 * n), noise(9, 9, 2 * n + 1))),
        ("streams", |n| (uniform(4, n, 0), uniform(4, n, 1))),
        ("position and stream swapped", |n| (uniform(4, n, n + 1), uniform(4, n + 1, n))),
        ("a stream and the draw", |n| (uniform(4, n, 0), noise(4, n, 0))),
    ];
    for (what, pair) in pairs {
        assert_even(
            what,
            400,
            (0..SAMPLES).map(pair).map(|(a, b)| (a * 20.0) as usize * 20 + (b * 20.0) as usize),
        );
    }
}

#[test]
fn the_two_least_of_a_block_are_those_of_independent_values() {
    let least_two = |position| {
        let noise = Noise::new(3, position);
        let mut values: Vec<_> =
            (128..256).map(|token| (noise.exponential(token), token as usize - 128)).collect();
        values.select_nth_unstable_by(1, |a, b| a.0.total_cmp(&b.0));
        (values[0], values[1])
    };
    let draws: Vec<_> = (0..SAMPLES / 4).map(least_two).collect();
    let cell = |exponential: f64| ((-exponential).exp() * 10.0) as usize;
    assert_even(
        "the least and its holder",
        1280,
        draws.iter().map(|(first, _)| first.1 * 10 + cell(first.0 * 128.0)),
    );
    assert_even(
        "the least and the gap",
        100,
        draws
            .iter()
            .map(|(first, second)| cell(first.0 * 128.0) * 10 + cell((second.0 - first.0) * 127.0)),
    );
}
