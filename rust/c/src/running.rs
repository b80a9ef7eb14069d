//! One unfinished request of a batch: its tokens, its sampler, and moving it to another batch.

use tokendraw_core::request::RequestSampler;

use crate::batch::td_batch;
use crate::error::{call, td_error, td_status};
use crate::pointers::{exclusive, new_handle, out, shared, slice};
use crate::sampler::td_sampler;
use crate::watermark::{self, td_watermark};

/// Gives a request's prompt and every token drawn so far. They last until the batch next changes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn td_batch_get_tokens(
    batch: *const td_batch,
    id: u64,
    tokens: *mut *const u32,
    length: *mut usize,
    error: *mut td_error,
) -> td_status {
    call!(error, {
        let own = shared("batch", batch)?.batch.running(id)?.tokens();
        let (tokens, length) = (out("tokens", tokens)?, out("length", length)?);
        tokens.write(own.as_ptr());
        length.write(own.len());
        Ok(())
    })
}

/// Makes a copy of a request's sampler, with no grammar. A draft head that draws from it has the
/// request's own noise, and so agrees with the model far more often. Free it with td_sampler_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn td_batch_fork_sampler(
    batch: *const td_batch,
    id: u64,
    sampler: *mut *mut td_sampler,
    error: *mut td_error,
) -> td_status {
    call!(error, {
        let (batch, place) = (&shared("batch", batch)?.batch, out("sampler", sampler)?);
        let sampler = RequestSampler::fork_of(batch.model(), batch.running(id)?)?;
        place.write(new_handle(td_sampler { sampler, vocab_size: batch.model().vocab_size }));
        Ok(())
    })
}

/// Gives a whole request as bytes, which hold its text in the clear. They last until the next
/// export, or until the batch is freed. The request stays until you cancel it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn td_batch_export(
    batch: *mut td_batch,
    id: u64,
    state: *mut *const u8,
    length: *mut usize,
    error: *mut td_error,
) -> td_status {
    call!(error, {
        let td_batch { batch, exported, .. } = exclusive("batch", batch)?;
        let (state, length) = (out("state", state)?, out("length", length)?);
        *exported = batch.export(id)?;
        state.write(exported.as_ptr());
        length.write(exported.len());
        Ok(())
    })
}

/// Adds an exported request, and gives its new id. Its first step has `keep` 0 and feeds all its
/// tokens, and it then goes on as it would have. The model must have the same vocabulary.
/// `watermark` is the one that it had, or NULL if it had none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn td_batch_restore(
    batch: *mut td_batch,
    state: *const u8,
    length: usize,
    watermark: *const td_watermark,
    id: *mut u64,
    error: *mut td_error,
) -> td_status {
    call!(error, {
        let (state, id) = (slice("state", state, length)?.to_vec(), out("id", id)?);
        let watermark = watermark::optional(watermark);
        id.write(exclusive("batch", batch)?.batch.restore(&state, watermark.as_ref())?);
        Ok(())
    })
}
