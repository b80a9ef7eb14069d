//! A seed's tokens are a promise. These are among those that the Python tests pin, for machines
//! that run only the core.

use tokendraw_core::SimdLevel;
use tokendraw_core::sampling::{Plan, Sampler, Settings, with_simd_level};

fn pinned_row(step: u64) -> Vec<f32> {
    let logit =
        |id: u64| ((id * id * 31 + id * (step % 3 + 7)) % 1009).pow(3) as f32 / (1 << 26) as f32;
    (0..5000).map(logit).collect()
}

#[test]
fn every_instruction_set_gives_the_pinned_tokens() {
    // Under an emulator, this makes sure that the intended code is what runs.
    if let Ok(expected) = std::env::var("EXPECTED_SIMD") {
        assert_eq!(SimdLevel::chosen().unwrap().name(), expected);
    }
    for (settings, expected) in [
        (
            Settings::default(),
            [
                4053, 308, 2692, 3175, 2635, 364, 363, 830, 2338, 874, 4265, 4437, 462, 1948, 4026,
                2281,
            ],
        ),
        (
            Settings {
                temperature: 0.8,
                top_k: 400,
                top_p: 0.95,
                min_p: 0.001,
                top_n_sigma: 4.0,
                ..Settings::default()
            },
            [
                4053, 308, 4374, 3175, 2635, 364, 3116, 830, 3823, 874, 4265, 3779, 462, 1948,
                4026, 2922,
            ],
        ),
        (
            Settings {
                typical_p: 0.9,
                eta_cutoff: 1e-3,
                epsilon_cutoff: 1e-4,
                dynatemp_range: 0.3,
                ..Settings::default()
            },
            [
                4053, 308, 2692, 3175, 2635, 364, 3116, 830, 3823, 874, 4265, 4437, 462, 1948,
                4026, 2281,
            ],
        ),
        (
            Settings { mirostat: 2, ..Settings::default() },
            [
                4053, 308, 4374, 3175, 2635, 364, 3116, 830, 3823, 874, 4265, 86, 4910, 1948, 3733,
                2922,
            ],
        ),
        (
            Settings { adaptive_target: Some(0.1), ..Settings::default() },
            [
                4328, 39, 441, 562, 4891, 4282, 2002, 2710, 2338, 3940, 1396, 4437, 462, 4652, 184,
                4097,
            ],
        ),
    ] {
        for level in SimdLevel::available() {
            let mut sampler =
                Sampler::new(Plan::new(settings.clone()).unwrap(), 2026, &[1, 2, 3], None).unwrap();
            let draw = |step| sampler.sample(&pinned_row(step)[..]).unwrap();
            assert_eq!(with_simd_level(level, || (0..16).map(draw).collect::<Vec<_>>()), expected);
        }
    }
}
