//! Batches beside one another, and what a panic leaves behind.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Barrier, Mutex, mpsc};
use std::time::Duration;

use tokendraw_core::Result;
use tokendraw_core::sampling::{Input, OnError, Plan, Sampler, Settings, Workers};
use tokendraw_core::speculation::tree::Tree;
use tokendraw_core::speculation::verify::{Rows, verify};

/// The process has one pool, and one test needs all of it.
static POOL: Mutex<()> = Mutex::new(());
const ROW: &[f32] = &[0.0, 90.0];

fn sampler() -> Sampler {
    let plan = Plan::new(Settings { mirostat: 2, ..Settings::default() }).unwrap();
    Sampler::new(plan, 1, &[0], None).unwrap()
}

#[test]
fn a_small_call_does_not_wait_for_another_threads() {
    let _pool = POOL.lock();
    let threads = std::thread::available_parallelism().unwrap().get().max(2);
    let (started, released) = (Barrier::new(threads + 1), Barrier::new(threads + 1));
    let (sender, receiver) = mpsc::channel();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            Workers::new(threads).for_each(&mut vec![(); threads], |()| {
                started.wait();
                released.wait();
            })
        });
        started.wait();
        scope.spawn(|| {
            let mut items = [1, 2, 3, 4];
            Workers::new(2).for_each(&mut items, |item| *item *= 10);
            sender.send(items).unwrap();
        });
        // The limit only turns a hang into a failure.
        let items = receiver.recv_timeout(Duration::from_secs(60));
        released.wait();
        assert_eq!(items, Ok([10, 20, 30, 40]));
    });
}

#[test]
fn a_panic_in_a_batch_rolls_every_sampler_back() {
    let _pool = POOL.lock();
    for threads in [1, 2] {
        let mut samplers = vec![sampler(); 4];
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let mut borrowed: Vec<_> = samplers.iter_mut().collect();
            Workers::new(threads).run(
                &mut borrowed,
                None,
                (0..4).collect(),
                OnError::Skip,
                |sampler, &mut row| sampler.sample(ROW).inspect(|_| assert_ne!(row, 2, "planted")),
            )
        }));
        assert!(outcome.is_err());
        assert!(
            samplers.iter().all(|after| after.to_bytes().unwrap() == sampler().to_bytes().unwrap())
        );
    }
}

#[test]
fn a_panic_in_verify_rolls_the_sampler_back() {
    struct Failing;
    impl Rows for Failing {
        fn input(&mut self, row: usize, _accepted: &[u32]) -> Result<Input<'_>> {
            assert_ne!(row, 2, "planted");
            Ok(ROW.into())
        }
    }
    let (mut after, draft) = (sampler(), Tree::chain(vec![1, 1, 1]).unwrap());
    assert!(catch_unwind(AssertUnwindSafe(|| verify(&mut after, &mut Failing, &draft))).is_err());
    assert_eq!(after.to_bytes().unwrap(), sampler().to_bytes().unwrap());
}
