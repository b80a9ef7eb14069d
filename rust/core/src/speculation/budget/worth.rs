//! What a token is worth to sequences that are awaited together.
//!
//! A token that comes early always saves its own row later. It saves a whole pass only if its sequence is the
//! last to end, so drafts should go to the sequences that lag.

use crate::speculation::tuning::{LAG_SCALE, LAG_WORTH};

/// For each sequence, by how many tokens it has to go: a token's worth, where 1 is its share of a pass.
/// `rows_share` is the share of a pass's time that its rows take.
pub fn token_worths(remaining: &[usize], rows_share: f64) -> Vec<f64> {
    let most = remaining.iter().copied().max().unwrap_or(0);
    let scale = LAG_SCALE * (most.max(1) as f64).sqrt();
    let odds_of_last: Vec<_> =
        remaining.iter().map(|&left| (-((most - left) as f64) / scale).exp()).collect();
    let mean = odds_of_last.iter().sum::<f64>() / remaining.len() as f64;
    odds_of_last
        .iter()
        .map(|odds| rows_share + (1.0 - rows_share) * (odds / mean) * LAG_WORTH)
        .collect()
}
