//! A `RequestSampler` gives a batch's tokens, however it is rewound, cloned and given drafts.

#![cfg(feature = "grammar")]

#[path = "support/toy.rs"]
mod toy;

use proptest::prelude::*;
use tokendraw_core::batch::{Batch, StepLimits};
use tokendraw_core::request::{Dialect, RequestSampler, RequestSpec, parse_request};
use tokendraw_core::sampling::noise::output_seed;
use tokendraw_core::sampling::{Distribution, Input, LogprobMode, LogprobRequest};
use tokendraw_core::speculation::Mode;
use tokendraw_core::{Error, Value};

const FIELDS: [&str; 7] = [
    r#""repeat_penalty": 1.4, "dry_multiplier": 1"#,
    r#""mirostat": 2, "mirostat_tau": 2"#,
    r#""grammar": "root ::= (\"ab\" | \"c \")+ \"b\"", "top_k": 2"#,
    r#""guided_regex": "a[bc]{3,5}", "min_tokens": 20"#,
    r#""guided_regex": "c( c)+", "stop_tokens": [3], "adaptive_target": 0.3"#,
    r#""guided_regex": "c+", "grammar_after": "b ""#,
    r#""reasoning_budget": 2, "reasoning_start": "a", "reasoning_end": "cb""#,
];

fn spec(fields: &str, seed: u64) -> RequestSpec {
    let body = format!(r#"{{"prompt": [1, 0], "seed": {seed}, "max_tokens": 20, {fields}}}"#);
    let body = Value::from_json(body.as_bytes()).unwrap();
    parse_request(body, Dialect::Tokendraw, None, None).unwrap().specs().next().unwrap()
}

fn row(position: usize) -> Vec<f32> {
    let logit = |token: u64| (output_seed(position as u64, token + 1) % 300) as f32 / 100.0;
    (0..6).map(|token| if token == 5 { -0.5 } else { logit(token) }).collect()
}

/// Without the end token, which a batch leaves out where the settings ban it.
fn in_a_batch(spec: RequestSpec) -> Vec<u32> {
    let (mut batch, mut tokens) = (Batch::new(toy::model(), Mode::Off.into()).unwrap(), Vec::new());
    batch.add(spec).unwrap();
    while !batch.is_empty() {
        let step = batch.propose(StepLimits::default()).unwrap();
        let output = batch.verify(&step, &vec![row(tokens.len())], 1, None).unwrap().remove(0);
        assert!(output.error.is_none(), "{output:?}");
        tokens.extend(output.tokens);
    }
    tokens.pop_if(|token| *token == 5);
    tokens
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn it_gives_a_batchs_tokens(
        fields in prop::sample::select(&FIELDS[..]),
        seed in 0..1000u64,
        moves in prop::collection::vec((0..5, 0..4usize, 0..6u32), 0..30),
    ) {
        let wanted = in_a_batch(spec(fields, seed));
        let (mut sampler, mut moves) = (RequestSampler::new(&toy::model(), spec(fields, seed))?, moves.into_iter());
        while sampler.finish_reason().is_none() {
            let (length, (kind, count, stray)) = (sampler.output().len(), moves.next().unwrap_or((4, 0, 0)));
            let rows: Vec<_> = (length..=length + count).map(row).collect();
            match kind {
                0 => sampler.rewind(count.min(length))?,
                1 => sampler = sampler.clone(),
                2 => {
                    let right = wanted.iter().skip(length).take(count.saturating_sub(1));
                    let draft: Vec<_> = right.copied().chain([stray]).collect();
                    let inputs: Vec<Input> = rows.iter().take(draft.len() + 1).map(|row| row[..].into()).collect();
                    sampler.verify(&inputs, &draft, &[])?;
                }
                3 => match sampler.accept(&[stray]) {
                    Ok(()) => sampler.rewind(1)?,
                    Err(error) => assert!(matches!(error, Error::DeadEnd(_)), "{error:?}"),
                },
                _ => {
                    let token = sampler.sample(&rows[0][..])?;
                    let request = LogprobRequest::new(6, LogprobMode::Final);
                    let report = sampler.logprobs(&rows[0][..], stray, request)?;
                    assert!(report.token == stray && report.top_tokens.contains(&token));
                    assert_eq!(report.logprob.is_finite(), report.top_tokens.contains(&stray));
                    sampler.accept(&[token])?;
                }
            }
        }
        assert_eq!(sampler.output().strip_suffix(&[5]).unwrap_or(sampler.output()), wanted);
    }
}

#[test]
fn rejection_keeps_the_distribution_under_a_grammar() {
    const DRAWS: u64 = 6000;
    let from = Distribution::new(&[0, 1, 3], &[0.2, 0.5, 0.3]).unwrap();
    let (logits, mut counts) = ([1.0f32, 0.0, 0.5, 9.0, 9.0, 9.0], [0.0; 6]);
    let model = toy::model();
    for seed in 0..DRAWS {
        let spec = spec(r#""grammar": "root ::= [abc]""#, seed);
        let mut sampler = RequestSampler::new(&model, spec).unwrap();
        let guess = [0, 0, 1, 1, 1, 1, 1, 3, 3, 3][seed as usize % 10];
        let tokens = sampler.verify(&[logits[..].into()], &[guess], std::slice::from_ref(&from));
        counts[tokens.unwrap()[0] as usize] += 1.0 / DRAWS as f32;
    }
    let total: f32 = logits[..3].iter().map(|logit| logit.exp()).sum();
    for token in 0..3 {
        assert!((counts[token] - logits[token].exp() / total).abs() < 0.025, "{counts:?}");
    }
    assert_eq!(counts[3..], [0.0; 3]);
}
