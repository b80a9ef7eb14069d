#![no_main]

#[allow(dead_code, unused_imports)]
#[path = "../../rust/core/tests/support/mod.rs"]
mod support;

libfuzzer_sys::fuzz_target!(|script: &[u8]| {
    support::check_text_stream(&mut support::Dice::new(script.len() as u64, script));
});
