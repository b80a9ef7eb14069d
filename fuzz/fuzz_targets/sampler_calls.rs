#![no_main]

#[allow(dead_code, unused_imports)]
#[path = "../../rust/core/tests/support/mod.rs"]
mod support;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    if let Some((seed, script)) = data.split_first_chunk() {
        let mut dice = support::Dice::new(u16::from_le_bytes(*seed).into(), script);
        match seed[0] % 8 {
            0 => support::check_draw_above_min_p(&mut dice),
            1 => support::check_draw_before_penalties(&mut dice),
            2 => _ = support::check_placed_stages(&mut dice, &[1, 2, 3, 17, 129, 300]),
            _ => {
                _ = support::check_random_calls(&mut dice, &[1, 2, 3, 17, 64, 128, 129, 300, 2049])
            }
        }
    }
});
