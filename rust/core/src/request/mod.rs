//! From a request's body to a request that a batch can run.
//!
//! [`parse_request`] reads a body into a [`RequestSpec`], which is plain data. [`RequestSpec::build`] fills
//! that in from a [`ModelInfo`](crate::ModelInfo).

mod body;
mod build;
mod constraints;
mod dialects;
mod grammars;
mod keys;
mod options;
mod origin;
mod parse;
mod prompts;
mod sampler;
mod sections;
mod spec;
mod state;
mod thinking;
mod tools;

#[doc(hidden)]
pub use body::Scope;
pub use build::Callbacks;
#[doc(hidden)]
pub use build::{OwnOptions, RequestBuilder, check_prompt_length};
pub use constraints::{ConstraintContext, StartConstraint};
pub use keys::Dialect;
#[doc(hidden)]
pub use keys::{KEYS, Key, Off, Otherwise};
pub(crate) use origin::Origin;
pub use parse::{Parsed, parse_request, parse_settings};
pub use sampler::RequestSampler;
pub use spec::{Prompt, RequestOptions, RequestSpec};
