//! A model's description.

use std::ffi::{c_char, c_void};
use std::sync::Arc;

use tokendraw_core::limits::{MAX_HISTORY, MAX_IDS, MAX_VOCABULARY, check_ids};
use tokendraw_core::text::Vocabulary;
use tokendraw_core::{Encoding, Error, ModelInfo, Result, TokenTable};

use crate::error::{call, require, td_error, td_status};
use crate::pointers::{free_handle, limited, new_handle, out, sized, td_text};

/// What requests need to know of a model, with the tables and compiled grammars that they share.
pub struct td_model(pub(crate) Arc<ModelInfo>);

/// How `encode` must tokenise a text.
#[repr(C)]
pub enum td_encoding {
    /// As a prompt: with the model's start token, and with special tokens parsed.
    TD_ENCODE_PROMPT = 0,
    /// With special tokens parsed, and with no token or space added.
    TD_ENCODE_FRAGMENT = 1,
    /// With no token or space added, and with nothing taken for a special token.
    TD_ENCODE_PLAIN = 2,
}

/// Tokenises `length` bytes of UTF-8, which end with no NUL. Returns the number of tokens, and
/// writes them if `capacity` has room. A negative number is a failure. Several threads may call it
/// at once, and it must not throw or call this library.
pub type td_encode = Option<
    unsafe extern "C" fn(
        user_data: *mut c_void,
        text: *const c_char,
        length: usize,
        encoding: td_encoding,
        tokens: *mut u32,
        capacity: usize,
    ) -> i64,
>;

/// Describes a model. Only `vocab_size` is required.
#[repr(C)]
pub struct td_model_info {
    pub size: usize,
    /// The number of tokens. A row may be wider, and its padding is never drawn.
    pub vocab_size: usize,
    /// The bytes that each of the `vocab_size` tokens adds to a text. A special token's are its
    /// spelling. Text, stop strings, grammars, tools and DRY's breakers need them.
    pub tokens: *const td_text,
    /// The ids of control tokens, which no grammar takes for text.
    pub special_tokens: *const u32,
    pub special_token_count: usize,
    /// The ids that end an output.
    pub eos_tokens: *const u32,
    pub eos_token_count: usize,
    /// The most tokens in a prompt and its output together, or 0 for no limit.
    pub context_length: usize,
    /// Without it prompts must be ids, and other texts are split into their longest tokens.
    pub encode: td_encode,
    /// For `encode`. It must last until the model and all that was made from it are freed.
    pub user_data: *mut c_void,
}

struct Encoder {
    encode: td_encode,
    user_data: *mut c_void,
    vocab_size: usize,
}

// SAFETY: the header lets any thread call `encode` with its `user_data`.
unsafe impl Send for Encoder {}
// SAFETY: the same.
unsafe impl Sync for Encoder {}

impl Encoder {
    fn encode(&self, text: &str, encoding: Encoding) -> Result<Vec<u32>> {
        let failure = |why: String| Error::Callback(format!("encode {why}").into());
        // No tokenizer needs more than a token for each byte, and a few of its own.
        let mut tokens = vec![0; text.len() + 8];
        for _ in 0..2 {
            let encoding = match encoding {
                Encoding::Prompt => td_encoding::TD_ENCODE_PROMPT,
                Encoding::Fragment => td_encoding::TD_ENCODE_FRAGMENT,
                Encoding::Plain => td_encoding::TD_ENCODE_PLAIN,
            };
            let (data, room) = (text.as_ptr().cast(), tokens.len());
            // SAFETY: both buffers have the lengths that are given with them.
            let count = self.encode.map_or(-1, |encode| unsafe {
                encode(self.user_data, data, text.len(), encoding, tokens.as_mut_ptr(), room)
            });
            let needed = usize::try_from(count).ok().filter(|&count| count <= MAX_HISTORY);
            tokens.resize(needed.ok_or_else(|| failure(format!("returned {count}")))?, 0);
            if tokens.len() <= room {
                return match tokens.iter().find(|&&token| token as usize >= self.vocab_size) {
                    Some(token) => Err(failure(format!("gave {token}, which is no token's id"))),
                    None => Ok(tokens),
                };
            }
        }
        Err(failure("asked for more room twice".into()))
    }
}

/// Copies a model's description. Make one for a model and share it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn td_model_new(
    info: *const td_model_info,
    model: *mut *mut td_model,
    error: *mut td_error,
) -> td_status {
    call!(error, {
        let (info, model) = (sized("info", info)?, out("model", model)?);
        let td_model_info { vocab_size, encode, user_data, .. } = *info;
        let specials =
            limited("special_tokens", info.special_tokens, info.special_token_count, MAX_IDS)?;
        let mut described = ModelInfo {
            eos_tokens: limited("eos_tokens", info.eos_tokens, info.eos_token_count, MAX_IDS)?
                .into(),
            context_length: Some(info.context_length).filter(|&length| length > 0),
            ..ModelInfo::new(vocab_size)
        };
        described.validate()?;
        check_ids("special_tokens", specials, vocab_size)?;
        if info.tokens.is_null() {
            require!(
                specials.is_empty() && encode.is_none(),
                "special_tokens and encode need tokens"
            );
        } else {
            let texts = limited("tokens", info.tokens, vocab_size, MAX_VOCABULARY)?;
            let pieces = texts.iter().map(|text| text.bytes("a token's data"));
            let mut table = TokenTable::new(Vocabulary::new(pieces.collect::<Result<Vec<_>>>()?)?);
            let encoder = Encoder { encode, user_data, vocab_size };
            table.special_tokens = specials.into();
            table.encode =
                encode.map(|_| Arc::new(move |text: &str, how| encoder.encode(text, how)) as _);
            described.tokenizer = Some(Arc::new(table));
        }
        model.write(new_handle(td_model(described.into())));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn td_model_free(model: *mut td_model) {
    // SAFETY: the header's contract.
    unsafe { free_handle(model) }
}
