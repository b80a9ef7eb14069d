#![no_main]

mod envelope;

use tokendraw_core::engine::EngineSnapshot;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    _ = EngineSnapshot::from_bytes(data);
    if let Ok(snapshot) = EngineSnapshot::from_bytes(&envelope::sealed(b"tdrawENG", 1, data)) {
        EngineSnapshot::from_bytes(&snapshot.to_bytes()).unwrap();
    }
});
