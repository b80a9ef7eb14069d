//! The masks that requests have computed, kept for others under the same grammar.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use hashlink::LinkedHashMap;
use llguidance::toktrie::SimpleVob;

use crate::limits::MAX_CACHED_MASK_BYTES;
use crate::shared::Shared;

/// What an entry takes beside its mask's bits.
const BYTES_OF_AN_ENTRY: usize = 160;

/// A SHA-256 of a state, which is the same in every request that reaches it.
pub type Digest = [u8; 32];
/// A compiled grammar's number, and a state. Each salt compiles its own grammar, and so shares no mask.
pub type Key = (u64, Digest);

/// The least recently used comes first.
#[derive(Default)]
pub struct MaskCache {
    grammars: AtomicU64,
    masks: Shared<LinkedHashMap<Key, Arc<SimpleVob>>>,
}

impl MaskCache {
    pub fn new_grammar(&self) -> u64 {
        self.grammars.fetch_add(1, Ordering::Relaxed)
    }

    pub fn get(&self, key: &Key) -> Option<Arc<SimpleVob>> {
        self.masks.lock().to_back(key).cloned()
    }

    pub fn keep(&self, key: Key, mask: Arc<SimpleVob>) {
        let most = MAX_CACHED_MASK_BYTES / (size_of_val(mask.as_slice()) + BYTES_OF_AN_ENTRY);
        let mut masks = self.masks.lock();
        masks.insert(key, mask);
        if masks.len() > most {
            masks.pop_front();
        }
    }
}
