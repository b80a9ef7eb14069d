//! Logits that stay on a device, of which the host fetches small summaries.
//!
//! What a summary proves is the business of `sampling`. Here they are asked for, many in one transfer.

mod fetched;
mod query;
mod rows;

pub use fetched::FollowUp;
pub(crate) use fetched::{Fetched, RestMass};
pub use query::{Findings, MASS_TOLERANCE, Probe, Query, Summary};
pub use rows::{AnyRow, CopiedRow, Device, DeviceRow, DeviceRows};
