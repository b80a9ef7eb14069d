#![no_main]

mod envelope;

use tokendraw_core::speculation::pool::CandidatePool;
use tokendraw_core::speculation::salted::{Salted, Snapshot};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    _ = Snapshot::<CandidatePool>::from_bytes(data);
    let read = |version| {
        Snapshot::<CandidatePool>::from_bytes(&envelope::sealed(b"tdrawPOL", version, data))
    };
    if let Ok(saved) = read(1).or_else(|_| read(2)) {
        let again = Salted::<CandidatePool>::from(Snapshot::from_bytes(&saved.to_bytes()).unwrap());
        let stores = Salted::from(saved);
        let mut pool = stores.unsalted.lock();
        assert_eq!(*again.unsalted.lock(), *pool);
        let draft = pool.propose(&[1 % pool.vocab_size() as u32], 20, true).unwrap();
        pool.observe(draft.tokens()).unwrap();
        pool.harvest(draft.tokens(), draft.tokens()).unwrap();
    }
});
