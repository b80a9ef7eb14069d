//! DRY's breakers as token sequences, and how texts become them.

mod cache;
mod latest;
mod prefixes;
mod spelling;
mod table;

pub use cache::BreakerTables;
pub(super) use latest::LatestBreaker;
pub use spelling::Encode;
pub use table::Breakers;
