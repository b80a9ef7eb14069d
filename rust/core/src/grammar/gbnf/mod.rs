//! llama.cpp's GBNF. `syntax` reads the rules, `network` turns them into a graph over bytes, `automaton`
//! follows all ways through that at once, and `matcher` walks the vocabulary with it.

mod automaton;
mod matcher;
mod network;
mod syntax;

pub use matcher::Gbnf;
pub use network::check;
