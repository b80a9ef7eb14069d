//! Memory for a row's worth of numbers, which takes longer to get from the system than to fill.
//! Each thread keeps a few such vectors that were dropped.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};
use std::thread::LocalKey;

const MOST_KEPT: usize = 4;
/// The allocator is quick with fewer numbers than this.
const LARGE: usize = 1 << 14;

type Kept<T> = RefCell<Vec<Vec<T>>>;

pub(super) trait Number: Sized + 'static {
    fn kept() -> &'static LocalKey<Kept<Self>>;
}

impl Number for f32 {
    fn kept() -> &'static LocalKey<Kept<Self>> {
        thread_local!(static KEPT: Kept<f32> = Kept::default());
        &KEPT
    }
}

impl Number for f64 {
    fn kept() -> &'static LocalKey<Kept<Self>> {
        thread_local!(static KEPT: Kept<f64> = Kept::default());
        &KEPT
    }
}

#[derive(Clone, Debug)]
pub(super) struct Spare<T: Number>(pub Vec<T>);

impl<T: Number> Spare<T> {
    /// An empty vector, which is an old one if it is to hold many numbers.
    pub fn with_room(len: usize) -> Self {
        let old = (len >= LARGE).then(|| T::kept().with_borrow_mut(Vec::pop));
        Self(old.flatten().unwrap_or_default())
    }
}

impl<T: Number> Drop for Spare<T> {
    fn drop(&mut self) {
        if self.0.capacity() >= LARGE {
            self.0.clear();
            _ = T::kept().try_with(|kept| {
                let mut kept = kept.borrow_mut();
                if kept.len() < MOST_KEPT {
                    kept.push(std::mem::take(&mut self.0));
                }
            });
        }
    }
}

impl<T: Number> Deref for Spare<T> {
    type Target = Vec<T>;

    fn deref(&self) -> &Vec<T> {
        &self.0
    }
}

impl<T: Number> DerefMut for Spare<T> {
    fn deref_mut(&mut self) -> &mut Vec<T> {
        &mut self.0
    }
}
