//! Where bounds decide a cut, the setting is moved until the cut flips. On both sides of that edge
//! the quick draw must agree with the exact sums, which a list of one block always uses.

#[allow(dead_code, unused_imports, reason = "other tests use the rest")]
mod support;

use support::{Dice, Layout, check_paths_agree};
use tokendraw_core::sampling::{Distribution, Input, Plan, Sampler, Settings};
use tokendraw_core::speculation::tree::Tree;
use tokendraw_core::speculation::verify::{Rule, Verification, verify};

fn sampler(settings: Settings, seed: u64) -> Sampler {
    Sampler::new(Plan::new(settings).unwrap(), seed, &[], None).unwrap()
}

/// Two neighbouring values from `low` to `high`, one at which `holds` does and one at which it does not.
fn edge(mut low: f64, mut high: f64, holds: impl Fn(f64) -> bool) -> Option<[f64; 2]> {
    let at_low = holds(low);
    (at_low != holds(high)).then(|| {
        for _ in 0..42 {
            let middle = (low + high) / 2.0;
            *if holds(middle) == at_low { &mut low } else { &mut high } = middle;
        }
        [low, high]
    })
}

type Knob = (fn(f64) -> Settings, f64, f64);

const KNOBS: [Knob; 9] = [
    (|top_p| Settings { top_p, ..Settings::default() }, 0.0, 0.99999),
    (|top_p| Settings { top_p, min_keep: 3, min_p: 1e-4, ..Settings::default() }, 0.0, 0.99999),
    (|typical_p| Settings { typical_p, ..Settings::default() }, 0.0, 0.99999),
    (|epsilon_cutoff| Settings { epsilon_cutoff, ..Settings::default() }, 1e-9, 0.9),
    (|eta_cutoff| Settings { eta_cutoff, ..Settings::default() }, 1e-12, 0.9),
    (|top_n_sigma| Settings { top_n_sigma, ..Settings::default() }, 1e-3, 20.0),
    (
        |xtc_threshold| Settings { xtc_threshold, xtc_probability: 1.0, ..Settings::default() },
        1e-4,
        0.9,
    ),
    (|mirostat_tau| Settings { mirostat_tau, mirostat: 2, ..Settings::default() }, 0.1, 20.0),
    (|temperature| Settings { temperature, dynatemp_range: 0.3, ..Settings::default() }, 0.31, 9.0),
];

#[test]
fn a_cut_at_its_very_edge_falls_where_the_exact_sums_put_it() {
    let mut edges = [0; KNOBS.len()];
    for seed in 0..150 {
        let mut dice = Dice::new(seed, &[]);
        // A hundred tokens, spread over many blocks, or given by their ids as one.
        let ids: Vec<_> = (0..100).map(|index| index * 40 + dice.below(40) as u32).collect();
        let (spread, offset) = (dice.pick(&[0.7, 2.0]), dice.pick(&[0.0, 25.0]));
        let logits: Vec<_> =
            ids.iter().map(|_| (offset - spread * dice.unit().ln()) as f32).collect();
        let mut row = vec![f32::NEG_INFINITY; 4000];
        ids.iter().zip(&logits).for_each(|(&id, &logit)| row[id as usize] = logit);
        let listed = Input { ids: Some(&ids), ..logits[..].into() };
        for (&(settings, low, high), edges) in KNOBS.iter().zip(&mut edges) {
            let exact = |value| sampler(settings(value), seed).sample(listed).unwrap();
            let at_high = exact(high);
            for value in edge(low, high, |value| exact(value) == at_high).into_iter().flatten() {
                let mut quick = sampler(settings(value), seed);
                let whole = quick.distribution(&row[..]).unwrap();
                assert_eq!(
                    whole,
                    quick.distribution(listed).unwrap(),
                    "{seed} {:?}",
                    quick.settings()
                );
                assert_eq!(
                    quick.sample(&row[..]).unwrap(),
                    exact(value),
                    "{seed} {:?}",
                    quick.settings()
                );
                *edges += 1;
            }
        }
    }
    assert!(edges.iter().all(|&count| count > 50), "{edges:?}");
}

const IDS: [u32; 6] = [3, 200, 300, 500, 700, 900];

fn spread_out(logits: &[f32]) -> Vec<f32> {
    let mut row = vec![f32::NEG_INFINITY; 1000];
    IDS.iter().zip(logits).for_each(|(&id, &logit)| row[id as usize] = logit);
    row
}

/// As one logit moves, tokens on the two sides of the mean change places in the order of typicality.
#[test]
fn two_tokens_that_are_as_typical_rank_as_the_exact_entropy_has_them() {
    let mut edges = 0;
    for seed in 0..400 {
        let mut dice = Dice::new(seed, &[]);
        let settings = Settings { typical_p: 0.1 + 0.7 * dice.unit(), ..Settings::default() };
        let others = IDS.map(|_| 3.0 * dice.unit() as f32);
        let logits = |first: f64| [&[first as f32], &others[1..]].concat();
        let draw = |input: Input| sampler(settings.clone(), seed).sample(input).unwrap();
        let exact = |first| draw(Input { ids: Some(&IDS), ..logits(first)[..].into() });
        for first in edge(0.0, 4.0, |first| exact(first) == exact(0.0)).into_iter().flatten() {
            assert_eq!(draw(spread_out(&logits(first))[..].into()), exact(first), "seed {seed}");
            edges += 1;
        }
    }
    assert!(edges > 300, "{edges}");
}

#[test]
fn a_draft_token_at_the_edge_of_acceptance_is_judged_by_the_exact_ratio() {
    let (draft, mut edges) = (Tree::chain(vec![IDS[0]]).unwrap(), 0);
    for seed in 0..100 {
        let mut dice = Dice::new(seed, &[]);
        let logits = IDS.map(|_| 3.0 * dice.unit() as f32);
        let (row, listed) = (spread_out(&logits), Input { ids: Some(&IDS), ..logits[..].into() });
        let verdict = |input: Input, drafted: f64| {
            let drawn_from = Distribution::new(&IDS[..2], &[drafted, 1.0 - drafted]).unwrap();
            let (rule, distributions) =
                ([Rule::Rejection, Rule::Block][seed as usize % 2], &[&drawn_from]);
            let verification = Verification { rule, distributions, ..(&draft).into() };
            verify(&mut sampler(Settings::default(), seed), &mut &[input; 2][..], verification)
                .unwrap()
        };
        for drafted in edge(1e-3, 1.0, |drafted| verdict(listed, drafted).path.is_empty())
            .into_iter()
            .flatten()
        {
            assert_eq!(verdict(row[..].into(), drafted), verdict(listed, drafted), "seed {seed}");
            edges += 1;
        }
    }
    assert!(edges > 100, "{edges}");
}

/// Deep in the tail the exact sums are those of `distribution`, which the oracle checks.
#[test]
fn a_winner_deep_in_the_tail_is_judged_at_the_very_edge() {
    let mut edges = 0;
    for seed in 0..36 {
        let mut dice = Dice::new(seed, &[]);
        let step = dice.pick(&[1e-6, 1.0 / 32.0]);
        let mut row: Vec<_> =
            (0..70_000).map(|_| ((-0.4 * dice.unit().ln() / step).round() * step) as f32).collect();
        // One likely token puts the mean of the surprise above the tail.
        row[77] = dice.pick(&[5.0, 11.3, 11.3, 12.0]);
        let (settings, low, high) = KNOBS[seed as usize % 3];
        let winner = sampler(Settings::default(), seed).sample(&row[..]).unwrap();
        let is_kept = |value| {
            sampler(settings(value), seed).process(&row[..]).unwrap()[winner as usize].is_finite()
        };
        for value in edge(low, high, is_kept).into_iter().flatten() {
            for value in [value, value * 0.98, (value * 1.02).min(high)] {
                check_paths_agree(&sampler(settings(value), seed), &Layout::plain(&row));
            }
            edges += 1;
        }
    }
    assert!(edges > 20, "{edges}");
}

/// A cut deep in the tail is found in a band. The sorted distribution says where it must be.
#[test]
fn a_deep_nucleus_is_a_prefix_of_the_right_mass() {
    for seed in 0..30 {
        let mut dice = Dice::new(seed, &[]);
        let step = dice.pick(&[1e-6, 1.0 / 32.0]);
        let row: Vec<_> =
            (0..30_000).map(|_| ((-0.7 * dice.unit().ln() / step).round() * step) as f32).collect();
        let all = sampler(Settings::default(), 0).distribution(&row[..]).unwrap();
        let count = 3000 + dice.below(25_000);
        let top_p = all.probs()[..count].iter().sum::<f64>() - all.probs()[count - 1] / 2.0;
        let min_keep = dice.pick(&[1, 1, 5, count + 9]);
        let kept = sampler(Settings { top_p, min_keep, ..Settings::default() }, 0)
            .distribution(&row[..])
            .unwrap();
        assert!(kept.tokens() == &all.tokens()[..count.max(min_keep)], "seed {seed}");
    }
}

/// The same distribution with all its probabilities worked out, so that no bound stands in for them.
fn worked_out(distribution: &Distribution) -> Distribution {
    Distribution::new(distribution.tokens(), distribution.probs()).unwrap()
}

#[test]
fn a_draw_from_bounds_is_that_of_the_exact_sums_even_at_an_edge() {
    for seed in 0..300 {
        let mut dice = Dice::new(seed, &[]);
        let temperature = dice.pick(&[1.0, 1.0, 0.6, 2.0, 1e-4, 1e12]);
        let settings =
            Settings { temperature, min_p: dice.pick(&[0.0, 1e-6]), ..Settings::default() };
        let mut row: Vec<_> = (0..3000).map(|_| (-1.5 * dice.unit().ln()) as f32).collect();
        if dice.one_in(2) {
            row = dice.row(3000);
        }
        // Logits this near have one probability, and then rank by id.
        let best = row.iter().copied().fold(f32::MIN, f32::max);
        row.iter_mut().for_each(|logit| *logit -= best);
        (row[5], row[900]) = (-1e-30, 1e-30);
        let Ok(lazy) = sampler(settings, seed).distribution(&row[..]) else { continue };
        let exact = worked_out(&lazy.clone());
        for _ in 0..20 {
            let edge: f64 = exact.probs().iter().take(dice.below(60)).sum();
            for u in [dice.unit(), edge, edge * (1.0 + 1e-7), edge * (1.0 - 1e-7)] {
                assert_eq!(
                    lazy.draw(u.min(1.0)).unwrap(),
                    exact.draw(u.min(1.0)).unwrap(),
                    "{seed} {u}"
                );
            }
        }
    }
}

/// As one of the draft's logits moves, any of a rule's comparisons may flip.
#[test]
fn a_chain_at_the_edge_of_any_verdict_is_judged_by_the_exact_probabilities() {
    let (draft, mut edges) = (Tree::chain(vec![IDS[0], IDS[1]]).unwrap(), 0);
    let dense =
        |logits: &[f32]| spread_out(logits).iter().map(|logit| logit.max(-9.0)).collect::<Vec<_>>();
    for seed in 0..300 {
        let mut dice = Dice::new(seed, &[]);
        let [target, drafted] = [(); 2].map(|()| IDS.map(|_| 3.0 * dice.unit() as f32));
        let (row, moved) = (spread_out(&target), dice.below(IDS.len()));
        let listed = Input { ids: Some(&IDS), ..target[..].into() };
        let verdict = |is_exact: bool, logit: f64| {
            let mut logits = drafted;
            logits[moved] = logit as f32;
            let lazy = sampler(Settings::default(), 0).distribution(&dense(&logits)[..]).unwrap();
            let (from, input) =
                if is_exact { (worked_out(&lazy), listed) } else { (lazy, row[..].into()) };
            let (rule, distributions) =
                ([Rule::Rejection, Rule::Block][seed as usize % 2], &[&from; 2]);
            let verification = Verification { rule, distributions, ..(&draft).into() };
            verify(&mut sampler(Settings::default(), seed), &mut &[input; 3][..], verification)
                .unwrap()
        };
        let first = verdict(true, -2.0);
        for logit in edge(-2.0, 6.0, |logit| verdict(true, logit) == first).into_iter().flatten() {
            assert_eq!(verdict(false, logit), verdict(true, logit), "seed {seed}");
            edges += 1;
        }
    }
    assert!(edges > 300, "{edges}");
}
