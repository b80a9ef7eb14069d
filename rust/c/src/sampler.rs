//! One sequence, in the host's own loop.

use tokendraw_core::Result;
use tokendraw_core::limits::{MAX_DRAFT, MAX_HISTORY, MAX_VOCABULARY};
use tokendraw_core::request::RequestSampler;
use tokendraw_core::sampling::{Distribution, LogprobRequest};
use tokendraw_core::speculation::Logits;

use crate::error::{bad_request, call, require, td_error, td_status};
use crate::logits::{Report, Rows, logprob_mode, td_logits, td_token_logprob};
use crate::outputs::td_finish_reason;
use crate::pointers::{
    check_size, exclusive, free_handle, limited, new_handle, out, out_slice, shared, sized, slice,
};
use crate::request::td_request;

/// Draws one output under a request's settings, grammar, tools and reasoning budget. It reads no
/// text, so `banned_strings` and `heal_prompt` need a batch.
pub struct td_sampler {
    pub(crate) sampler: RequestSampler,
    pub(crate) vocab_size: usize,
}

/// Where a sampler stands. Set `size`, and td_sampler_get_state fills the rest.
#[repr(C)]
pub struct td_sampler_state {
    pub size: usize,
    pub seed: u64,
    /// The tokens accepted since the prompt. They last until the sampler is next changed.
    pub output: *const u32,
    pub output_length: usize,
    /// Whether the output should end here. After tool calls too, it is TD_FINISH_STOP. A sampler
    /// takes tokens past its end, so look after each td_sampler_accept or td_sampler_verify.
    pub finish_reason: td_finish_reason,
    /// Whether the output carries a watermark. Under greedy settings it cannot.
    pub watermarked: bool,
}

/// Some tokens with probabilities that add up to 1.
#[repr(C)]
pub struct td_distribution {
    pub tokens: *const u32,
    pub probabilities: *const f32,
    pub count: usize,
}

/// Guesses at the next tokens.
#[repr(C)]
pub struct td_draft {
    pub size: usize,
    pub tokens: *const u32,
    pub length: usize,
    /// NULL, and then the output is the one that no draft would give. Or for each token the
    /// distribution that it was drawn from, for rejection sampling.
    pub distributions: *const td_distribution,
}

/// Makes the sampler for one of a request's choices, from 0. The request need have no prompt.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn td_sampler_new(
    request: *const td_request,
    choice: usize,
    sampler: *mut *mut td_sampler,
    error: *mut td_error,
) -> td_status {
    call!(error, {
        let (request, place) = (shared("request", request)?, out("sampler", sampler)?);
        let sampler =
            RequestSampler::new(&request.model, request.spec(choice)?).map_err(bad_request)?;
        place.write(new_handle(td_sampler { sampler, vocab_size: request.model.vocab_size }));
        Ok(())
    })
}

/// Makes an independent copy, with the same seed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn td_sampler_clone(
    sampler: *const td_sampler,
    clone: *mut *mut td_sampler,
    error: *mut td_error,
) -> td_status {
    call!(error, {
        let (original, place) = (shared("sampler", sampler)?, out("clone", clone)?);
        place.write(new_handle(td_sampler { sampler: original.sampler.clone(), ..*original }));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn td_sampler_free(sampler: *mut td_sampler) {
    // SAFETY: the header's contract.
    unsafe { free_handle(sampler) }
}

/// Begins again after this prompt, with the same seed and no output.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn td_sampler_restart(
    sampler: *mut td_sampler,
    prompt: *const u32,
    length: usize,
    error: *mut td_error,
) -> td_status {
    call!(error, {
        let prompt = limited("prompt", prompt, length, MAX_HISTORY)?;
        exclusive("sampler", sampler)?.sampler.restart(prompt).map_err(bad_request)
    })
}

/// Draws the next token from one row. The output does not grow until you accept it. With no
/// grammar and no tools, this allocates nothing once its thread's buffers have grown.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn td_sampler_sample(
    sampler: *mut td_sampler,
    logits: *const td_logits,
    token: *mut u32,
    error: *mut td_error,
) -> td_status {
    call!(error, {
        let (sampler, token) = (&mut exclusive("sampler", sampler)?.sampler, out("token", token)?);
        token.write(sampler.sample(Rows::read(logits)?.only()?)?);
        Ok(())
    })
}

/// Adds tokens to the output: the one just drawn, or any that the grammar allows. Mirostat and
/// adaptive-p learn only from the one just drawn.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn td_sampler_accept(
    sampler: *mut td_sampler,
    tokens: *const u32,
    count: usize,
    error: *mut td_error,
) -> td_status {
    call!(error, {
        let tokens = limited("tokens", tokens, count, MAX_HISTORY)?;
        exclusive("sampler", sampler)?.sampler.accept(tokens)
    })
}

/// Takes back the output's last `count` tokens.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn td_sampler_rewind(
    sampler: *mut td_sampler,
    count: usize,
    error: *mut td_error,
) -> td_status {
    call!(error, { exclusive("sampler", sampler)?.sampler.rewind(count) })
}

/// Like td_raw_logprobs, in any td_logprob_mode, for the next token: call it before you accept.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn td_sampler_logprobs(
    sampler: *mut td_sampler,
    logits: *const td_logits,
    mode: u32,
    token: u32,
    logprob: *mut f64,
    top: *mut td_token_logprob,
    top_count: *mut usize,
    error: *mut td_error,
) -> td_status {
    call!(error, {
        let (input, report) = (Rows::read(logits)?.only()?, Report::new(logprob, top, top_count)?);
        let request = LogprobRequest::new(report.room(), logprob_mode(mode)?);
        report.write(&exclusive("sampler", sampler)?.sampler.logprobs(input, token, request)?);
        Ok(())
    })
}

/// Writes the tokens that the grammar allows next, in the form of td_logits' `mask`, for a host
/// that draws by itself. `word_count` must be (vocab_size + 31) / 32.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn td_sampler_mask(
    sampler: *mut td_sampler,
    words: *mut u32,
    word_count: usize,
    error: *mut td_error,
) -> td_status {
    call!(error, {
        let td_sampler { sampler, vocab_size } = exclusive("sampler", sampler)?;
        let needed = vocab_size.div_ceil(32);
        require!(word_count == needed, "word_count must be {needed}, got {word_count}");
        let words = out_slice("words", words, word_count)?;
        let mut mask = sampler.mask()?.unwrap_or_else(|| vec![u32::MAX; needed]);
        mask.resize(needed, 0);
        mask[needed - 1] &= u32::MAX >> (needed * 32 - *vocab_size);
        words.write_copy_of_slice(&mask);
        Ok(())
    })
}

/// Verifies a draft, and accepts the tokens that come of it. Row i of `logits` follows the draft's
/// first i tokens, and the row after its last token may be left out. There is a token for each
/// row, up to the first that is not the draft's or that ends the output. `tokens` needs room for
/// one for each row, and `count` gets their number.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn td_sampler_verify(
    sampler: *mut td_sampler,
    logits: *const td_logits,
    draft: *const td_draft,
    tokens: *mut u32,
    count: *mut usize,
    error: *mut td_error,
) -> td_status {
    call!(error, {
        let (sampler, draft) =
            (&mut exclusive("sampler", sampler)?.sampler, sized("draft", draft)?);
        let (rows, count) = (Rows::read(logits)?, out("count", count)?);
        // A host may have the result overwrite its draft.
        let drafted = limited("draft.tokens", draft.tokens, draft.length, MAX_DRAFT)?.to_vec();
        let given = if draft.distributions.is_null() { 0 } else { draft.length };
        let read = |each: &td_distribution| {
            let ids = limited("a distribution's tokens", each.tokens, each.count, MAX_VOCABULARY)?;
            let probabilities = slice("probabilities", each.probabilities, each.count)?;
            Distribution::new(
                ids,
                &probabilities.iter().map(|&each| each.into()).collect::<Vec<_>>(),
            )
        };
        let distributions = slice("distributions", draft.distributions, given)?.iter().map(read);
        let distributions = distributions.collect::<Result<Vec<_>>>()?;
        let tokens = out_slice("tokens", tokens, rows.count())?;
        let inputs: Vec<_> = (0..rows.count()).map(|row| rows.input(row)).collect();
        let accepted = sampler.verify(&inputs, &drafted, &distributions)?;
        tokens[..accepted.len()].write_copy_of_slice(accepted);
        count.write(accepted.len());
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn td_sampler_get_state(
    sampler: *const td_sampler,
    state: *mut td_sampler_state,
    error: *mut td_error,
) -> td_status {
    call!(error, {
        let sampler = &shared("sampler", sampler)?.sampler;
        check_size("state", state)?;
        out("state", state)?.write(td_sampler_state {
            size: size_of::<td_sampler_state>(),
            seed: sampler.sampler().seed(),
            output: sampler.output().as_ptr(),
            output_length: sampler.output().len(),
            finish_reason: sampler.finish_reason().into(),
            watermarked: sampler.sampler().is_watermarked(),
        });
        Ok(())
    })
}
