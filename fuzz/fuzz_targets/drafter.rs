#![no_main]

mod envelope;

use tokendraw_core::shared::Detach;
use tokendraw_core::speculation::drafter::{Drafter, Growth, Request};
use tokendraw_core::speculation::salted::{Salted, Snapshot, Store};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    _ = Snapshot::<Drafter>::from_bytes(data);
    let read =
        |version| Snapshot::<Drafter>::from_bytes(&envelope::sealed(b"tdrawDFT", version, data));
    if let Ok(saved) = read(1).or_else(|_| read(2)).or_else(|_| read(3)) {
        let stores = Salted::from(saved);
        let drafter = stores.unsalted.lock();
        let prompt = [11, 12, 50].map(|token| token % drafter.vocab_size() as u32);
        let mut request = Request::new(&drafter).with_prompt(&prompt).unwrap();
        let draft = Growth::propose(&mut request, &drafter, None, 20, true).unwrap();
        assert!(draft.probs.iter().flatten().all(|prob| (0.0..=1.0).contains(prob)));
        request.accept(&drafter, None, draft.tree.tokens()).unwrap();
        let max_bytes = drafter.max_bytes();
        drop(drafter);
        request.finish(&stores.unsalted, Detach::default()).unwrap();
        stores.enforce_bound(Default::default());
        assert!(stores.total(Store::bytes) <= max_bytes);
        Snapshot::<Drafter>::from_bytes(&stores.snapshot().to_bytes()).unwrap();
    }
});
