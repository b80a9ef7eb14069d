//! Sweeps of lengths, formats and places, on every instruction set of this machine.

use half::{bf16, f16};
use tokendraw_core::sampling::noise::uniform;
use tokendraw_core::sampling::{
    Input, Plan, Sampler, Settings, logprobs, top_tokens, with_simd_level,
};
use tokendraw_core::{Error, Format, Mask, Row, SimdLevel};

const FORMATS: [Format; 4] = [Format::F32, Format::F16, Format::BF16, Format::F64];

fn encode(values: &[f32], format: Format) -> Vec<u8> {
    let bytes = |&value: &f32| match format {
        Format::F32 => value.to_ne_bytes().to_vec(),
        Format::F16 => f16::from_f32(value).to_ne_bytes().to_vec(),
        Format::BF16 => bf16::from_f32(value).to_ne_bytes().to_vec(),
        Format::F64 => f64::from(value).to_ne_bytes().to_vec(),
    };
    values.iter().flat_map(bytes).collect()
}

fn sampler(settings: Settings) -> Sampler {
    Sampler::new(Plan::new(settings).unwrap(), 42, &[], None).unwrap()
}

fn everywhere(check: impl Fn()) {
    SimdLevel::available().into_iter().for_each(|level| with_simd_level(level, &check));
}

#[test]
fn the_last_of_negative_logits_can_win() {
    for (len, format) in
        (1..=300).chain([2048, 40_001]).flat_map(|len| FORMATS.map(|format| (len, format)))
    {
        let mut values = vec![-90.0; len];
        values[len - 1] = -2.0;
        let bytes = encode(&values, format);
        everywhere(|| {
            for temperature in [0.0, 1.0] {
                let token = sampler(Settings { temperature, ..Settings::default() })
                    .sample(Row::contiguous(&bytes, format));
                assert_eq!(token.unwrap() as usize, len - 1);
            }
        });
    }
}

#[test]
fn a_row_of_a_large_pass_is_read_as_it_is_alone() {
    let len = 70_001;
    for format in FORMATS {
        for (place, special) in [(0, 9.0), (32_768, 9.0), (len - 1, 9.0), (65_535, f32::NAN)] {
            let mut values: Vec<_> = (0..len).map(|id| (id * 7919 % 1009) as f32 / 200.0).collect();
            values[place] = special;
            let bytes = encode(&values, format);
            everywhere(|| {
                for temperature in [0.0, 1.0] {
                    let [alone, in_a_pass] = [1, 4096].map(|rows| {
                        sampler(Settings { temperature, ..Settings::default() })
                            .sample(Row::contiguous(&bytes, format).one_of(rows))
                            .map_err(|error| error.to_string())
                    });
                    assert_eq!(in_a_pass, alone);
                    assert_eq!(in_a_pass.is_err(), special.is_nan());
                }
            });
        }
    }
}

#[test]
fn nan_and_inf_are_found_anywhere_even_under_a_mask() {
    let (len, only_first) = (2048 + 200, [1]);
    for (format, bad) in FORMATS
        .into_iter()
        .flat_map(|format| [f32::NAN, -f32::NAN, f32::INFINITY].map(|bad| (format, bad)))
    {
        for place in (0..len).step_by(7).chain([len - 1]) {
            let mut values = vec![f32::NEG_INFINITY; len];
            (values[0], values[place]) = (1.0, bad);
            let bytes = encode(&values, format);
            everywhere(|| {
                for mask in [None, Some(Mask::Bits(&only_first))] {
                    let result =
                        sampler(Settings { temperature: 0.0, ..Settings::default() }).sample(
                            Input { row: Row::contiguous(&bytes, format).into(), mask, ids: None },
                        );
                    assert!(
                        matches!(result, Err(Error::Logits(why)) if why.ends_with(&format!("token {place}")))
                    );
                }
            });
        }
    }
}

#[test]
fn every_finite_half_is_read_exactly() {
    for (format, widen) in [
        (Format::F16, (|bits| f16::from_bits(bits).to_f32()) as fn(u16) -> f32),
        (Format::BF16, |bits| bf16::from_bits(bits).to_f32()),
    ] {
        let bits: Vec<_> = (0..=u16::MAX).filter(|&bits| widen(bits).is_finite()).collect();
        let values: Vec<_> = bits.iter().map(|&bits| widen(bits)).collect();
        everywhere(|| {
            assert_eq!(
                sampler(Settings::default())
                    .process(Row::contiguous(bytemuck::cast_slice(&bits), format))
                    .unwrap(),
                values
            )
        });
    }
}

#[test]
fn top_tokens_break_ties_by_id() {
    let values: Vec<f32> = (0..20_000).map(|id| (id % 3) as f32).collect();
    for k in [1, 2, 40, 156, 157, 6666] {
        everywhere(|| {
            let found = top_tokens(values[..].into(), values.len(), k).unwrap();
            assert!(found.iter().map(|entry| entry.0).eq((2..).step_by(3).take(k)));
        });
    }
}

#[test]
fn every_place_in_a_block_is_read_at_every_alignment() {
    let mut buffer = vec![0.0f32; 2048 + 16];
    for (start, place) in
        (0..16).flat_map(|start| (0..300).chain(2000..2048).map(move |place| (start, place)))
    {
        for value in [1.0, f32::NAN] {
            buffer[start + place] = value;
            everywhere(|| {
                let best = top_tokens(buffer[start..][..2048].into(), 2048, 1)
                    .ok()
                    .map(|found| found[0].0 as usize);
                assert_eq!(best, value.is_finite().then_some(place));
            });
        }
        buffer[start + place] = 0.0;
    }
}

#[test]
fn finite_logits_pass_even_if_their_sum_does_not() {
    for others in [f32::MAX, f32::MIN, f32::NEG_INFINITY] {
        let values: Vec<_> =
            (0..1000).map(|id| if id % 3 == 1 { f32::MAX } else { others }).collect();
        everywhere(|| assert_eq!(top_tokens(values[..].into(), 1000, 1).unwrap()[0].1, 0.0));
    }
}

#[test]
fn raw_logprobs_are_the_log_softmax_and_the_same_everywhere() {
    for (seed, len) in (1..).zip([1, 2, 127, 129, 1000, 40_001, 151_936]) {
        for spread in [0.0, 0.5, 2.0, 40.0] {
            let logit = |id| match id % 11 {
                5 => f32::NEG_INFINITY,
                _ => (-spread * uniform(seed, id, 0).ln() - 7.0) as f32,
            };
            let values: Vec<_> = (0..len).map(logit).collect();
            let total: f64 = values.iter().map(|&value| f64::from(value).exp()).sum();
            let run = || logprobs(&[values[..].into()], &[0], 1.0).unwrap()[0];
            let ours = run();
            assert!((ours - (f64::from(values[0]) - total.ln())).abs() < 1e-6, "{len} {spread}");
            everywhere(|| assert_eq!(run(), ours));
        }
    }
}
