#![no_main]

#[path = "../../rust/core/tests/support/mod.rs"]
mod support;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    if let Some((seed, script)) = data.split_first_chunk() {
        let mut dice = support::Dice::new(u16::from_le_bytes(*seed).into(), script);
        support::check_random_calls(&mut dice, &[1, 2, 3, 17, 64, 128, 129, 300, 2049]);
    }
});
