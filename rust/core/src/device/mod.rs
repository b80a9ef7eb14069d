//! Logits that stay on a device, of which the host fetches small summaries.
//!
//! What a summary proves is the business of `sampling`. Here they are asked for, many in one transfer.

mod query;
mod rows;

pub(crate) use query::Fetched;
pub use query::{CopiedRow, Device, MASS_TOLERANCE, PROBED, Probe, Query, Summary};
pub use rows::{AnyRow, DeviceRow, DeviceRows};
