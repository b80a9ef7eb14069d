//! Drafting with no model: from the request's text, earlier responses and the target's own rows.

mod calibrator;
mod contexts;
mod evidence;
mod growth;
mod ngrams;
mod recycled;
mod request;
mod store;
mod successors;

pub use growth::{Growth, Lookups};
pub use recycled::Shares;
pub use request::Request;
pub use store::Drafter;
