#![no_main]

mod envelope;

use tokendraw_core::sampling::{Plan, Sampler, Settings};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let row: Vec<f32> = (0..200).map(|token| (token % 7) as f32).collect();
    for (mirostat, adaptive_target) in [(0, None), (1, None), (2, None), (0, Some(0.3))] {
        let base = Settings {
            dry_multiplier: 0.8,
            repeat_penalty: 1.1,
            penalty_window: Some(3),
            reasoning_budget: (mirostat == 1).then_some(2),
            vocab_size: (mirostat == 1).then_some(row.len()),
            ..Settings::default()
        };
        let chain = Plan::new(Settings { mirostat, adaptive_target, ..base }).unwrap();
        _ = Sampler::from_bytes(chain.clone(), data);
        for version in [1, 2, 3] {
            let sealed = envelope::sealed(b"tdrawSMP", version, data);
            let Ok(mut sampler) = Sampler::from_bytes(chain.clone(), &sealed) else { continue };
            let mut copy =
                Sampler::from_bytes(chain.clone(), &sampler.to_bytes().unwrap()).unwrap();
            for _ in 0..2 {
                assert_eq!(sampler.sample(&row[..]).unwrap(), copy.sample(&row[..]).unwrap());
            }
            while sampler.rewind(1).is_ok() {}
            assert!(sampler.distribution(&row[..]).unwrap().probs()[0] > 0.0);
        }
    }
});
