//! A device's summaries give what the whole row gives.

#[allow(dead_code, reason = "only the dice are of use here")]
#[path = "support/cases.rs"]
mod cases;
#[path = "support/device.rs"]
mod device;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cases::Dice;
use device::{Traffic, on_device};
use half::bf16;
use tokendraw_core::device::MASS_TOLERANCE;
use tokendraw_core::sampling::{
    Input, LogprobMode, LogprobRequest, Logprobs, OnError, Plan, Sampler, Settings, Workers,
    logprobs, top_tokens,
};
use tokendraw_core::{AnyRow, Mask};

/// Mostly a heavy tail, in which the winner often lies.
fn row(dice: &mut Dice, len: usize) -> Vec<f32> {
    let spread = dice.pick(&[0.0, 0.5, 0.8, 1.2, 2.5]);
    let row = if spread == 0.0 {
        dice.row(len)
    } else {
        (0..len).map(|_| (-spread * dice.unit().ln()) as f32).collect()
    };
    let has_ties = dice.one_in(2);
    row.into_iter()
        .map(|logit| if has_ties { bf16::from_f32(logit).to_f32() } else { logit })
        .collect()
}

/// Any settings, or only the stages that a summary can stand for.
fn settings(dice: &mut Dice, len: usize) -> Settings {
    let any = dice.settings(len);
    if dice.one_in(4) {
        return any;
    }
    let (top_n_sigma, epsilon_cutoff, eta_cutoff, dynatemp_range) = (0.0, 0.0, 0.0, 0.0);
    let temperature = dice.pick(&[1.0, 1.0, 0.7, 1.3, 0.0]);
    let min_p = dice.pick(&[0.0, 0.0, 0.0, 1e-3, 0.02, 0.3]);
    Settings {
        top_n_sigma,
        epsilon_cutoff,
        eta_cutoff,
        dynatemp_range,
        typical_p: 1.0,
        temperature,
        min_p,
        ..any
    }
}

fn assert_near(ours: &Logprobs, theirs: &Logprobs) {
    assert_eq!((ours.token, &ours.top_tokens), (theirs.token, &theirs.top_tokens));
    let tops = ours.top_logprobs.iter().zip(&theirs.top_logprobs);
    for (ours, theirs) in tops.chain([(&ours.logprob, &theirs.logprob)]) {
        assert!(ours == theirs || (ours - theirs).abs() < 1.02 * MASS_TOLERANCE, "{ours} {theirs}");
    }
}

fn check_sampler(dice: &mut Dice, traffic: &Arc<Traffic>) {
    let len = dice.pick(&[1400, 5001, 9000]);
    let (rows, settings) = ([row(dice, len)], settings(dice, len));
    // The history holds some of the likeliest tokens, so that penalties change the head.
    let best = top_tokens(rows[0][..].into(), len, 200).unwrap_or(vec![(0, 0.0)]);
    let mut prompt: Vec<_> = (0..dice.pick(&[0, 5, 150])).map(|_| dice.pick(&best).0).collect();
    prompt.extend(dice.tokens(len, 20));
    let share = dice.pick(&[0.01, 0.5, 0.95]);
    let allowed: Vec<_> = (0..len).map(|_| u8::from(dice.unit() < share)).collect();
    let mask = dice.one_in(3).then_some(Mask::Bools(&allowed));
    let sampler = Sampler::new(Plan::new(settings).unwrap(), 1, &prompt, None).unwrap();
    for stream in 0..4 {
        let (mut here, mut there) = (sampler.fork(Some(stream)), sampler.fork(Some(stream)));
        let device = on_device(&rows, dice.pick(&[-1.0, 1.0]), traffic);
        let [whole, summarized] =
            [rows[0][..].into(), device.row(0)].map(|row| Input { row, mask, ids: None });
        let mode = dice.pick(&[LogprobMode::Raw, LogprobMode::Adjusted, LogprobMode::Final]);
        let request = LogprobRequest::new(dice.pick(&[0, 3]), mode);
        match (stream, here.fork(None).sample(whole)) {
            (_, Err(error)) => {
                assert_eq!(there.sample(summarized).unwrap_err().to_string(), error.to_string())
            }
            (0, _) if dice.one_in(4) => assert_eq!(
                there.distribution(summarized).unwrap(),
                here.distribution(whole).unwrap()
            ),
            (1, _) => assert_near(
                &there.sample_with_logprobs(summarized, request).unwrap(),
                &here.sample_with_logprobs(whole, request).unwrap(),
            ),
            _ => assert_eq!(there.sample(summarized).unwrap(), here.sample(whole).unwrap()),
        }
        assert_eq!(there.to_bytes().unwrap(), here.to_bytes().unwrap());
    }
}

#[test]
fn any_sampler_draws_the_whole_rows_token() {
    let (cases, traffic) = (2500, Arc::<Traffic>::default());
    for seed in 0..cases {
        std::panic::catch_unwind(|| check_sampler(&mut Dice::new(seed, &[]), &traffic))
            .unwrap_or_else(|_| panic!("seed {seed}"));
    }
    // Falling back on the row would pass too, so most draws must not.
    let (whole_rows, probes) = (traffic.whole_rows.load(Relaxed), traffic.probes.load(Relaxed));
    assert!(whole_rows < 2 * cases as usize && probes > 100, "{whole_rows} {probes}");
}

/// top_p is put a hair to either side of the winner, nearer than the device's sums can tell.
#[test]
fn a_cut_within_the_tolerance_falls_where_the_whole_row_puts_it() {
    let (traffic, mut moved) = (Arc::<Traffic>::default(), 0);
    for seed in 0..300 {
        let mut dice = Dice::new(seed, &[]);
        let rows = [row(&mut dice, 3000)];
        let sampler = |top_p| {
            let settings = Settings { top_p, ..Settings::default() };
            Sampler::new(Plan::new(settings).unwrap(), seed, &[], None).unwrap()
        };
        let all = sampler(1.0).distribution(&rows[0][..]).unwrap();
        let winner = sampler(1.0).sample(&rows[0][..]).unwrap();
        let rank = all.tokens().iter().position(|&token| token == winner).unwrap();
        let before: f64 = all.probs()[..rank].iter().sum();
        for (hair, skew) in [(1e-6, 1.0), (1e-6, -1.0), (-1e-6, 1.0), (-1e-6, -1.0)] {
            let top_p = (before + hair).clamp(0.0, 1.0);
            let token = sampler(top_p).sample(&rows[0][..]).unwrap();
            assert_eq!(
                sampler(top_p).sample(on_device(&rows, skew, &traffic).row(0)).unwrap(),
                token,
                "{seed}"
            );
            moved += usize::from(token != winner);
        }
    }
    assert!(moved > 300, "{moved}");
}

/// top_k ends among the ties at the ceiling, so most of those that were sent are not in top_p's total.
#[test]
fn ties_that_top_k_drops_add_nothing_to_the_mass() {
    let (traffic, mut rows) = (Arc::<Traffic>::default(), [vec![0.0; 3000]]);
    rows[0][100..103].copy_from_slice(&[2.0, 1.9, 1.8]);
    for seed in 0..200 {
        let top_p = 0.05 + seed as f64 / 300.0;
        let plan =
            Plan::new(Settings { top_k: 5, top_p, min_p: 0.5, ..Settings::default() }).unwrap();
        let draw =
            |row: AnyRow| Sampler::new(plan.clone(), seed, &[], None).unwrap().sample(row).unwrap();
        assert_eq!(
            draw(on_device(&rows, 0.0, &traffic).row(0)),
            draw(rows[0][..].into()),
            "{seed}"
        );
    }
    assert!(traffic.whole_rows.load(Relaxed) < 100);
}

#[test]
fn a_batch_shares_its_transfers() {
    for seed in 0..40 {
        let (mut dice, traffic) = (Dice::new(seed, &[]), Arc::<Traffic>::default());
        let rows: Vec<_> = (0..12).map(|_| row(&mut dice, 3000)).collect();
        let device = on_device(&rows, 1.0, &traffic);
        let mut sampler = |seed| {
            Sampler::new(Plan::new(settings(&mut dice, 3000)).unwrap(), seed, &[], None).unwrap()
        };
        let samplers: Vec<_> = (0..12).map(&mut sampler).collect();
        let draw = |rows: Vec<AnyRow>| {
            let (mut samplers, rows) =
                (samplers.clone(), rows.into_iter().map(|row| (row.into(), None)));
            let samplers = &mut samplers.iter_mut().collect::<Vec<_>>();
            Workers::new(1 + seed as usize % 2)
                .sample(samplers, rows.collect(), OnError::Skip)
                .unwrap()
        };
        let here = draw(rows.iter().map(|row| row[..].into()).collect());
        assert_eq!(draw((0..12).map(|index| device.row(index)).collect()), here);
        // Four rounds at most, each with summaries and whole rows.
        assert!(traffic.transfers.load(Relaxed) <= 7);
    }
}

#[test]
fn reports_without_a_sampler_are_the_whole_rows() {
    for seed in 0..200 {
        let (mut dice, traffic) = (Dice::new(seed, &[]), Arc::<Traffic>::default());
        let rows = [row(&mut dice, 2000), row(&mut dice, 2000)];
        let device = on_device(&rows, dice.pick(&[-1.0, 1.0]), &traffic);
        let (here, there) =
            ([rows[0][..].into(), rows[1][..].into()], [device.row(0), device.row(1)]);
        let (tokens, k) = (dice.tokens(2000, 2), dice.pick(&[1, 14]));
        let temperature = dice.pick(&[1.0, 0.6, 3.0, 1e-9]);
        for (ours, theirs) in logprobs(&there, &tokens, temperature)
            .unwrap()
            .into_iter()
            .zip(logprobs(&here, &tokens, temperature).unwrap())
        {
            assert!(ours == theirs || (ours - theirs).abs() < 1.02 * MASS_TOLERANCE);
        }
        assert_eq!(top_tokens(there[1], 1900, k).unwrap(), top_tokens(here[1], 1900, k).unwrap());
    }
}

/// Requests with one prompt read one row, and with one seed they also read each other's follow-ups.
#[test]
fn samplers_that_share_a_row_and_a_seed_draw_their_own_tokens() {
    for seed in 0..1500 {
        let (mut dice, traffic) = (Dice::new(seed, &[]), Arc::<Traffic>::default());
        let rows = [(0..6000).map(|_| (-0.7 * dice.unit().ln()) as f32).collect()];
        let device = on_device(&rows, 1.0, &traffic);
        let sampler = |_| {
            let (temperature, top_p) = (dice.pick(&[1.0, 0.8, 1.5]), dice.pick(&[0.5, 0.8, 1.0]));
            let (repeat_penalty, min_p) = (dice.pick(&[1.0, 1.5]), dice.pick(&[0.0, 0.0, 1e-3]));
            let settings =
                Settings { temperature, top_p, repeat_penalty, min_p, ..Settings::default() };
            Sampler::new(Plan::new(settings).unwrap(), seed, &[1, 2, 3], None).unwrap()
        };
        let samplers: Vec<_> = (0..3).map(sampler).collect();
        let draw = |row: AnyRow| {
            let mut samplers = samplers.clone();
            let samplers = &mut samplers.iter_mut().collect::<Vec<_>>();
            Workers::new(1).sample(samplers, vec![(row.into(), None); 3], OnError::Raise).unwrap()
        };
        assert_eq!(draw(device.row(0)), draw(rows[0][..].into()), "seed {seed}");
    }
}
