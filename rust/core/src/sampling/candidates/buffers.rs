//! The memory behind the survivors of one row. It is reused from row to row.

use crate::kernels::{List, Overlay};

/// Logits by token id, ascending.
#[derive(Default)]
pub struct TokenList(pub(super) List);

impl TokenList {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (u32, f32)> + Clone {
        self.0.iter()
    }

    /// In the order of `iter`, and padded with -inf to whole blocks.
    pub fn logits(&self) -> &[f32] {
        &self.0.values
    }

    pub fn token(&self, index: u32) -> u32 {
        self.0.indices[index as usize]
    }

    pub fn index_of(&self, token: u32) -> Option<usize> {
        self.0.indices.binary_search(&token).ok()
    }
}

/// Where the survivors' logits are, beside the caller's row.
#[derive(Default)]
pub struct Store {
    /// The mask, as one bit for each token.
    pub(super) allowed: Vec<u32>,
    /// The logits that were changed.
    pub(super) overlay: Overlay,
    /// All the survivors, once they have left the row.
    pub(super) list: TokenList,
    /// The logits that `Survivors::rewrite` made of a row, or those that it replaced in a list.
    pub(super) rewritten: Vec<f32>,
    /// The highest logit of each block.
    pub(super) maxima: Vec<f32>,
}

/// What the latest [`Selection`](super::selection::Selection) holds.
#[derive(Default)]
pub struct Selected {
    /// Logits by their index among the survivors.
    pub(super) logits: List,
    pub(super) weights: Vec<f32>,
    /// A rank in the high half, and a place in `logits` in the low.
    pub(super) sort_keys: Vec<u64>,
    /// The tokens that are being taken out of the survivors.
    pub(super) removed: Vec<u32>,
}

#[derive(Default)]
pub struct Buffers {
    /// A float32 copy of a row that the kernels cannot read in place.
    pub(super) packed_row: Vec<f32>,
    /// For an input with ids: an id in the high half, and its place in the row in the low.
    pub(super) id_order: Vec<u64>,
    pub(super) store: Store,
    pub(super) selected: Selected,
    /// For each block, the most that one of its tokens can score in the draw.
    pub(super) block_bounds: Vec<f32>,
}
