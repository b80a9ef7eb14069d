//! From a request's body to a request that a batch can run.
//!
//! [`parse_request`] reads a body into a [`RequestSpec`], which is plain data. [`RequestSpec::build`] fills
//! that in from a [`ModelInfo`](crate::ModelInfo).

mod body;
mod build;
mod dialects;
mod grammars;
mod keys;
mod options;
mod parse;
mod prompts;
mod spec;

pub use body::Scope;
pub use build::{Callbacks, RequestBuilder, StartConstraint, check_prompt_length};
pub use keys::{Dialect, KEYS, Key, Off, Otherwise};
pub use parse::{Parsed, parse_request, parse_settings};
pub use spec::{Grammar, GrammarSpec, Prompt, RequestOptions, RequestSpec};
