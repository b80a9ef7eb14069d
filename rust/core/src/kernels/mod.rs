//! Passes over a row: the only SIMD in the project.
//!
//! Each is written once, over the machine's own vectors, and compiled for every instruction set. All
//! give the same bits everywhere: sums that decide a cut are in fixed point, and multiply-adds are always fused.

mod blocks;
mod decode;
mod edit;
pub mod estimate;
mod level;
mod probabilities;
mod row;
mod scan;
mod select;
mod softmax;
mod sums;

pub use blocks::{Blocks, Overlay, set_bits};
pub use edit::{edit, rewrite};
pub use level::{SimdLevel, with_simd_level};
pub use probabilities::{copy_out, each_between, probabilities};
pub use row::{BLOCK, Format, Mask, Row};
pub use scan::{block_maxima, each_at_most, largest, map_indexed, smallest, smallest_of};
pub use select::{
    Cut, List, Order, count, count_between, count_of, count_ties, first_at_least, gather, leaders,
    visit_block,
};
pub use softmax::{Softmax, weight, weights};
pub use sums::{
    Fixed, LOG_UNSEEN, deviation, fixed, mass, mass_after_cut, mass_and_gap, mass_and_head,
    mass_of, to_float,
};
