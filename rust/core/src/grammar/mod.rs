//! Grammars as constraints. JSON schemas, patterns, choices and Lark run on llguidance. GBNF has its own
//! matcher, since llguidance's greedy lexer would give it another meaning than llama.cpp does.

mod source;

pub(crate) use source::lark_string;
pub use source::{CallGrammar, Grammar, GrammarSpec};

#[cfg(feature = "grammar")]
mod compile;
#[cfg(feature = "grammar")]
mod endless;
#[cfg(feature = "grammar")]
mod forced;
#[cfg(feature = "grammar")]
mod gbnf;
#[cfg(feature = "grammar")]
mod guidance;
#[cfg(feature = "grammar")]
mod lark;
#[cfg(feature = "grammar")]
mod mask_cache;
#[cfg(feature = "grammar")]
mod matcher;
#[cfg(feature = "grammar")]
mod numbers;
#[cfg(feature = "grammar")]
mod pattern;
#[cfg(feature = "grammar")]
mod schema;
#[cfg(feature = "grammar")]
mod sizes;
#[cfg(feature = "grammar")]
mod state;
#[cfg(feature = "grammar")]
mod tables;
#[cfg(feature = "grammar")]
mod tokens;
#[cfg(feature = "grammar")]
pub(crate) use pattern::pattern_terminal;
#[cfg(feature = "grammar")]
pub use tables::GrammarTables;

#[cfg(not(feature = "grammar"))]
mod disabled;
#[cfg(not(feature = "grammar"))]
pub use disabled::GrammarTables;
#[cfg(not(feature = "grammar"))]
pub(crate) use disabled::pattern_terminal;

mod start;

pub use start::PlainEncoder;
pub(crate) use start::Start;
