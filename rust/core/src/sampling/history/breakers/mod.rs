//! DRY's breakers as token sequences, and how texts become them.

mod cache;
mod prefixes;
mod spelling;
mod table;

pub use cache::BreakerTables;
pub use spelling::Encode;
pub use table::Breakers;
