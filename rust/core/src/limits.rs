//! Limits on sizes. Each is checked before anything is allocated for it.

use crate::error::{Result, ensure};

/// The most tokens in a vocabulary, and so the bound on token ids.
pub const MAX_VOCABULARY: usize = 1 << 24;
/// The most tokens in a history, prompt included, and in any other list of ids.
pub const MAX_HISTORY: usize = 1 << 24;
/// The most tokens in a prompt where the model has no context length. A step that searches this many for
/// DRY takes some tens of milliseconds.
pub const MAX_PROMPT_WITHOUT_CONTEXT: usize = 1 << 21;
/// The most ids in one of a request's lists, which is the largest vocabulary in use, and in a list of lists.
pub const MAX_IDS: usize = 1 << 18;
pub const MAX_NESTED_IDS: usize = 1 << 20;
/// The most names in a list, such as an order of stages.
pub const MAX_NAMES: usize = 64;
/// The most bytes in a body that comes as JSON text.
pub const MAX_BODY_BYTES: usize = 1 << 22;
/// The most keys in a body, and in each object of keys within it.
pub const MAX_KEYS: usize = 1 << 10;
/// The most texts under one key that must be tokenised, and the most characters in them all.
pub const MAX_TEXTS: usize = 1 << 16;
pub const MAX_TEXT_CHARACTERS: usize = 1 << 20;
/// The most messages in a chat. Our own dialect takes fewer, and at most this many choices.
pub const MAX_MESSAGES: usize = 1 << 16;
pub const MAX_SERVER_MESSAGES: usize = 1 << 13;
pub const MAX_CHOICES: usize = 128;
/// The most bytes or ids in a new DRY breaker. The time to read a prompt grows with it.
pub const MAX_BREAKER_LENGTH: usize = 64;
/// The most nodes in a draft.
pub const MAX_DRAFT: usize = 1 << 16;
/// The most draft nodes that a request may fix for each of its steps.
pub const MAX_WIDTH: usize = 1 << 10;
/// The most bytes in a stop string, in a banned string, and in all of either kind in one request.
pub const MAX_STOP_LENGTH: usize = 1 << 16;
pub const MAX_BANNED_LENGTH: usize = 1 << 10;
pub const MAX_PATTERN_BYTES: usize = 1 << 20;
/// The most times that banned strings may send a text back while none of its tokens comes out.
pub const MAX_BACKTRACKS: usize = 1 << 10;
/// The most processors in a request, and the most constraints.
pub const MAX_CALLBACKS: usize = 64;
/// The most bytes or ids in a reasoning tag or a grammar's trigger.
pub const MAX_TAG: usize = 1 << 10;
/// The most characters in a schema, a pattern, a grammar, the options of a choice, or a request's tools.
pub const MAX_GRAMMAR_CHARACTERS: usize = 1 << 20;
/// The most options in a choice.
pub const MAX_GRAMMAR_CHOICES: usize = 1 << 14;
/// The most groups and repeats in a pattern or a Lark grammar.
pub const MAX_GRAMMAR_OPERATORS: usize = 1 << 12;
/// The most classes such as `\w` in all the patterns of one grammar.
pub const MAX_UNICODE_CLASSES: usize = 1 << 10;
/// The most objects and arrays that a schema may have one within another, following each reference.
pub const MAX_SCHEMA_DEPTH: usize = 512;
/// The most rules and levels of brackets in a Lark grammar.
pub const MAX_LARK_LEVELS: usize = 1 << 10;
/// The deepest brackets in GBNF, as in llama.cpp, and the most bytes, ranges and counted repeats there.
pub const MAX_GBNF_NESTING: usize = 256;
pub const MAX_GBNF_NODES: usize = 1 << 20;
/// The most compiled grammars that are kept for a tokenizer, and about the most bytes that they take.
pub const MAX_CACHED_GRAMMARS: usize = 128;
pub const MAX_CACHED_GRAMMAR_BYTES: usize = 1 << 26;
/// The most tools in a request, the most bytes in one's name, and the most in the grammar of them all.
pub const MAX_TOOLS: usize = 512;
pub const MAX_TOOL_NAME: usize = 128;
pub const MAX_CALL_GRAMMAR_BYTES: usize = 1 << 22;
/// The most bytes or ids in a reasoning budget's message, and the most tokens in a loop's block.
pub const MAX_MESSAGE: usize = 1 << 16;
pub const MAX_LOOP_LENGTH: usize = 1 << 16;
/// The most texts in one backend's cache.
pub const MAX_SEQUENCES: usize = 1 << 12;
/// The most bytes in a cache salt.
pub const MAX_SALT: usize = 1 << 16;
/// The most rows of logits in one call.
pub const MAX_ROWS: usize = 1 << 20;
/// The most phrases under one key of a pool, and the most tokens in a phrase.
pub const MAX_POOL_SIDE: usize = 1 << 10;
/// The most DRY breakers, and the most bytes or ids in one. Stored settings may have that many, and
/// the Python package takes fewer in a new breaker.
pub const MAX_BREAKERS: usize = 1 << 10;
/// The most bytes that text breakers may leave to tokenise, over every way in which a token starts one.
pub const MAX_REMAINDERS: usize = 1 << 23;

pub(crate) fn check_size(name: &str, size: usize, most: usize) -> Result<()> {
    ensure!((1..=most).contains(&size), "{name} must be from 1 to {most}, got {size}");
    Ok(())
}

#[doc(hidden)]
pub fn check_ids(name: &str, ids: &[u32], vocab_size: usize) -> Result<()> {
    for &id in ids {
        ensure!(
            (id as usize) < vocab_size,
            "{name} must hold token ids below {vocab_size}, got {id}"
        );
    }
    Ok(())
}
