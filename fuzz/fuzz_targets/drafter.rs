#![no_main]

mod envelope;

use tokendraw_core::shared::{Detach, Shared};
use tokendraw_core::speculation::drafter::{Drafter, Growth, Request};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    _ = Drafter::from_bytes(data);
    let read = |version| Drafter::from_bytes(&envelope::sealed(b"tdrawDFT", version, data));
    if let Ok(drafter) = read(1).or_else(|_| read(2)) {
        let prompt = [11, 12, 50].map(|token| token % drafter.vocab_size() as u32);
        let mut request = Request::new(&drafter).with_prompt(&prompt).unwrap();
        let draft = Growth::propose(&mut request, &drafter, None, 20, true).unwrap();
        assert!(draft.probs.iter().flatten().all(|prob| (0.0..=1.0).contains(prob)));
        request.accept(&drafter, None, draft.tree.tokens()).unwrap();
        let shared = Shared::new(drafter);
        request.finish(&shared, Detach::default()).unwrap();
        let drafter = shared.lock();
        assert!(drafter.bytes() <= drafter.max_bytes());
        Drafter::from_bytes(&drafter.to_bytes()).unwrap();
    }
});
