#![no_main]

mod envelope;

use tokendraw_core::speculation::pool::CandidatePool;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    _ = CandidatePool::from_bytes(data);
    if let Ok(mut pool) = CandidatePool::from_bytes(&envelope::sealed(b"tdrawPOL", 1, data)) {
        assert_eq!(CandidatePool::from_bytes(&pool.to_bytes()).unwrap(), pool);
        let draft = pool.propose(&[1 % pool.vocab_size() as u32], 20, true).unwrap();
        pool.observe(draft.tokens()).unwrap();
        pool.harvest(draft.tokens(), draft.tokens()).unwrap();
    }
});
