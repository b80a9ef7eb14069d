//! A steady `sample` allocates nothing, and the first makes no copy of its row.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use tokendraw_core::sampling::noise::uniform;
use tokendraw_core::sampling::{Input, Plan, Sampler, Settings};
use tokendraw_core::{Format, Mask, Row};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });
thread_local!(static BYTES: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call goes to the system allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        BYTES.set(BYTES.get() + layout.size());
        // SAFETY: the caller's promises hold for this call too.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises hold for this call too.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_steady_sample_allocates_nothing() {
    let base = || Settings { dry_breakers: vec![], ..Settings::default() };
    let row: Vec<f32> = (0..20_000).map(|id| -2.0 * uniform(1, id, 0).ln() as f32).collect();
    let mask = vec![0x7777_7777; 625];
    for settings in [
        Settings { temperature: 0.0, ..base() },
        Settings { top_k: 40, top_p: 0.9, min_p: 0.05, temperature: 0.8, ..base() },
        Settings {
            top_p: 0.9,
            repeat_penalty: 1.1,
            dry_multiplier: 0.8,
            no_repeat_ngram: 4,
            ..base()
        },
        Settings {
            typical_p: 0.9,
            xtc_probability: 0.5,
            top_n_sigma: 9.0,
            eta_cutoff: 1e-4,
            dynatemp_range: 0.2,
            ..base()
        },
        Settings { mirostat: 1, ..base() },
        Settings { mirostat: 2, ..base() },
        Settings { adaptive_target: Some(0.3), ..base() },
    ] {
        let mut sampler = Sampler::new(Plan::new(settings).unwrap(), 5, &[1, 2, 3], None).unwrap();
        // Going over the same steps again leaves out the growth of the history and the scratch space.
        let counts = [0; 4].map(|_| {
            let before = ALLOCATIONS.get();
            for step in 0..100 {
                sampler
                    .sample(Input {
                        mask: (step % 2 == 0).then_some(Mask::Bits(&mask)),
                        ..row[..].into()
                    })
                    .unwrap();
            }
            sampler.rewind(100).unwrap();
            ALLOCATIONS.get() - before
        });
        assert!(counts[0] > 0 && counts[3] == 0, "{counts:?} for {:?}", sampler.settings());
    }
}

#[test]
fn a_contiguous_row_is_not_copied() {
    const WIDTH: usize = 1 << 20;
    let allocated = |format: Format, steps: usize, repeat_penalty: f64| {
        // These bytes are a finite number in every format.
        let mut bytes = vec![0x3c; WIDTH * format.size() * steps];
        bytes[..format.size()].fill(0x50);
        let row = Row::strided(&bytes, format, (format.size() * steps) as isize, WIDTH).unwrap();
        let settings = Settings { repeat_penalty, ..Settings::default() };
        let mut sampler = Sampler::new(Plan::new(settings).unwrap(), 1, &[5], None).unwrap();
        // Scratch space belongs to a thread, so only a new one shows all that a draw takes.
        let draw = || (sampler.sample(row).unwrap(), BYTES.get());
        let (token, bytes) = std::thread::scope(|scope| scope.spawn(draw).join().unwrap());
        assert_eq!(token, 0);
        bytes
    };
    for format in [Format::F32, Format::F16, Format::BF16] {
        assert!(allocated(format, 1, 1.0) < WIDTH / 2, "{format:?}");
        // Changed logits go to a float32 overlay, which is as wide as the row.
        assert!(allocated(format, 1, 2.0) < 4 * WIDTH + WIDTH / 2, "{format:?}");
        assert!(
            allocated(format, 2, 1.0) >= 4 * WIDTH,
            "a strided row is copied, and it must show"
        );
    }
}
