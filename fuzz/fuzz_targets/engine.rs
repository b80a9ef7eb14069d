#![no_main]

mod envelope;

use tokendraw_core::engine::Learnt;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    _ = Learnt::from_bytes(data);
    if let Ok(learnt) = Learnt::from_bytes(&envelope::sealed(b"tdrawENG", 1, data)) {
        Learnt::from_bytes(&learnt.to_bytes()).unwrap();
    }
});
