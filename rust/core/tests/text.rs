//! Detokenising and stop strings against their plain definitions.

#[allow(dead_code, unused_imports)]
mod support;

#[test]
fn a_stream_shows_the_decoded_text_up_to_the_first_stop_string() {
    for seed in 0..6000 {
        std::panic::catch_unwind(|| support::check_text_stream(&mut support::Dice::new(seed, &[])))
            .unwrap_or_else(|_| panic!("seed {seed}"));
    }
}
