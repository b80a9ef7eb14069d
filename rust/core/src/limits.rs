//! Limits on sizes. Each is checked before anything is allocated for it.

use crate::error::{Result, ensure};

/// The most tokens in a vocabulary, and so the bound on token ids.
pub const MAX_VOCABULARY: usize = 1 << 24;
/// The most tokens in a history, prompt included, and in any other list of ids.
pub const MAX_HISTORY: usize = 1 << 24;
/// The most tokens in a prompt where the model has no context length. A step that searches this many for
/// DRY takes some tens of milliseconds.
pub const MAX_PROMPT_WITHOUT_CONTEXT: usize = 1 << 21;
/// The most ids in one of a request's lists, which is the size of the largest vocabulary in use.
pub const MAX_IDS: usize = 1 << 18;
/// The most ids in all the lists of a list of lists, such as `banned_sequences`.
pub const MAX_NESTED_IDS: usize = 1 << 20;
/// The most names in a list, such as an order of stages.
pub const MAX_NAMES: usize = 64;
/// The most bytes in a body that comes as JSON text.
pub const MAX_BODY_BYTES: usize = 1 << 22;
/// The most keys in a body, and in each object of keys within it.
pub const MAX_KEYS: usize = 1 << 10;
/// The most texts under one key that must be tokenised.
pub const MAX_TEXTS: usize = 1 << 16;
/// The most characters in all the texts under one key that must be tokenised.
pub const MAX_TEXT_CHARACTERS: usize = 1 << 20;
/// The most messages in a chat.
pub const MAX_MESSAGES: usize = 1 << 16;
/// The most messages in a chat in the `tokendraw` dialect.
pub const MAX_SERVER_MESSAGES: usize = 1 << 13;
/// The most prompts of token ids in a body, and the largest `n` in the `tokendraw` dialect.
pub const MAX_CHOICES: usize = 128;
/// The most bytes or ids in a new DRY breaker. The time to read a prompt grows with it.
pub const MAX_BREAKER_LENGTH: usize = 64;
/// The most nodes in a draft.
pub const MAX_DRAFT: usize = 1 << 16;
/// The most tokens in a predicted output, and the most characters.
pub const MAX_PREDICTION: usize = 1 << 20;
/// The most draft nodes that a request may fix for each of its steps, and the most in a host's own draft.
pub const MAX_WIDTH: usize = 1 << 10;
/// The fewest bytes in a watermark's key.
pub const MIN_WATERMARK_KEY: usize = 16;
/// The most bytes in a watermark's key.
pub const MAX_WATERMARK_KEY: usize = 1 << 10;
/// The most tokens in a watermark's context.
pub const MAX_WATERMARK_CONTEXT: usize = 32;
/// The most bytes in a stop string.
pub const MAX_STOP_LENGTH: usize = 1 << 16;
/// The most bytes in a banned string.
pub const MAX_BANNED_LENGTH: usize = 1 << 10;
/// The most bytes in all of a request's stop strings, and in all of its banned strings.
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
/// The deepest brackets in GBNF, as in llama.cpp.
pub const MAX_GBNF_NESTING: usize = 256;
/// The most bytes, ranges and counted repeats in a GBNF grammar.
pub const MAX_GBNF_NODES: usize = 1 << 20;
/// The most compiled grammars that are kept for a tokenizer.
pub const MAX_CACHED_GRAMMARS: usize = 128;
/// About the most bytes that a tokenizer's compiled grammars take.
pub const MAX_CACHED_GRAMMAR_BYTES: usize = 1 << 26;
/// The most bytes of GBNF masks that are kept for a tokenizer.
pub const MAX_CACHED_MASK_BYTES: usize = 1 << 25;
/// The most tools in a request.
pub const MAX_TOOLS: usize = 512;
/// The most bytes in a tool's name.
pub const MAX_TOOL_NAME: usize = 128;
/// The most bytes in the grammar of all a request's tools.
pub const MAX_CALL_GRAMMAR_BYTES: usize = 1 << 22;
/// The most bytes or ids in a reasoning budget's message.
pub const MAX_MESSAGE: usize = 1 << 16;
/// The most tokens in a block whose repeats count as a loop.
pub const MAX_LOOP_LENGTH: usize = 1 << 16;
/// The most sequences in one backend's KV cache, in the Python package's engine.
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
