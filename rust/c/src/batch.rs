//! Many requests, with all the work between two of the host's forward passes.

use std::sync::Arc;

use tokendraw_core::batch::{Batch, Entry, Step, StepLimits};
use tokendraw_core::limits::{MAX_DRAFT, MAX_ROWS, MAX_WIDTH};
use tokendraw_core::speculation::{Draft, Mode, Tree};
use tokendraw_core::{Error, ModelInfo, Result};

use crate::error::{bad_request, call, require, td_error, td_status};
use crate::logits::{Rows, td_logits};
use crate::model::td_model;
use crate::outputs::{lend_outputs, td_outputs};
use crate::pointers::{
    Lent, exclusive, free_handle, limited, new_handle, out, shared, sized, slice,
};
use crate::request::td_request;

/// Runs many requests: their sampling, drafts, grammars, text, stop strings and tool calls.
pub struct td_batch {
    pub(crate) batch: Batch,
    model: Arc<ModelInfo>,
    /// The step that has been proposed and not yet verified.
    step: Option<Step>,
    lent_step: Lent,
    lent_outputs: Lent,
    pub(crate) exported: Vec<u8>,
}

/// What a step may hold. With NULL in its place, that is every request and no drafts.
#[repr(C)]
pub struct td_step_limits {
    pub size: usize,
    /// The most draft tokens, for all the step's requests together.
    pub max_draft_tokens: usize,
    /// Whether a draft may branch. Your attention must then follow `parents`.
    pub tree: bool,
    /// The ids of the requests to run, or NULL for all.
    pub requests: *const u64,
    pub request_count: usize,
    /// What a pass costs with 0, 1, ... `max_draft_tokens` draft tokens, in any unit, or NULL.
    pub costs: *const f64,
    /// Your own draft head's guesses, at most one for each of the step's requests. They compete
    /// with the batch's own for `max_draft_tokens`.
    pub drafts: *const td_host_draft,
    pub draft_count: usize,
}

/// Up to 1,024 guesses at what follows a request's tokens.
#[repr(C)]
pub struct td_host_draft {
    pub size: usize,
    pub id: u64,
    pub tokens: *const u32,
    pub length: usize,
    /// As in a td_entry, or NULL for a chain.
    pub parents: *const i32,
    /// The chance that each token and all before it are right, or NULL.
    pub probs: *const f64,
}

unsafe fn host_drafts(first: *const td_host_draft, count: usize) -> Result<Vec<(u64, Draft)>> {
    // SAFETY: the header's contract.
    let read = |place| unsafe {
        let td_host_draft { id, tokens, length, parents, probs, .. } =
            *sized("each of drafts", first.wrapping_add(place))?;
        let tokens = limited("a draft's tokens", tokens, length, MAX_WIDTH)?.into();
        let tree = match parents.is_null() {
            true => Tree::chain(tokens),
            false => Tree::new(tokens, slice("parents", parents, length)?.into()),
        };
        let probs = (!probs.is_null()).then(|| slice("probs", probs, length)).transpose()?;
        Ok((id, Draft { probs: probs.map(Into::into), ..tree?.into() }))
    };
    require!(count <= MAX_ROWS, "drafts may have {MAX_ROWS} items, got {count}");
    (0..count).map(read).collect()
}

/// One request's part in a forward pass.
#[repr(C)]
pub struct td_entry {
    pub id: u64,
    /// First cut its KV cache to this many tokens.
    pub keep: usize,
    /// Then run these, of which there is at least one. Only the last needs its row of logits.
    pub feed: *const u32,
    pub feed_length: usize,
    /// Then run these, and give a row for each. A token follows the one whose index is in
    /// `parents`, or with -1 the last of `feed`. In a chain, that is the one before it.
    pub draft: *const u32,
    pub parents: *const i32,
    pub draft_length: usize,
    /// Where its 1 + `draft_length` rows begin, among the step's.
    pub first_row: usize,
}

/// What to run in one forward pass.
#[repr(C)]
pub struct td_step {
    pub entries: *const *const td_entry,
    /// It is 0 if no request is left, or if `requests` lists none.
    pub count: usize,
    /// The rows of logits that td_batch_verify needs.
    pub rows: usize,
}

/// How to verify a step. With NULL in its place, that is on the calling thread and with no time.
#[repr(C)]
pub struct td_verify_options {
    pub size: usize,
    /// The most threads to sample on. 0 is 1.
    pub threads: usize,
    /// How long the pass took, from which later drafts are sized. 0 is unknown.
    pub seconds: f64,
}

/// Makes an empty batch. A request drafts from its own text and its grammar, never from another's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn td_batch_new(
    model: *const td_model,
    batch: *mut *mut td_batch,
    error: *mut td_error,
) -> td_status {
    call!(error, {
        let (model, place) = (shared("model", model)?, out("batch", batch)?);
        let batch = Batch::new(ModelInfo::clone(&model.0), Mode::Auto.into())?;
        let (step, lent_step, lent_outputs, exported) = Default::default();
        place.write(new_handle(td_batch {
            batch,
            model: model.0.clone(),
            step,
            lent_step,
            lent_outputs,
            exported,
        }));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn td_batch_free(batch: *mut td_batch) {
    // SAFETY: the header's contract.
    unsafe { free_handle(batch) }
}

/// Adds one of a request's choices, from 0, and gives its id. It joins the next step.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn td_batch_add(
    batch: *mut td_batch,
    request: *const td_request,
    choice: usize,
    id: *mut u64,
    error: *mut td_error,
) -> td_status {
    call!(error, {
        let td_batch { batch, model, .. } = exclusive("batch", batch)?;
        let (request, id) = (shared("request", request)?, out("id", id)?);
        require!(Arc::ptr_eq(&request.model, model), "request was parsed for another model");
        id.write(batch.add(request.spec(choice)?).map_err(bad_request)?);
        Ok(())
    })
}

/// Takes a request out. One that has left is no error. Between a step and its verification, its
/// rows are still expected.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn td_batch_cancel(
    batch: *mut td_batch,
    id: u64,
    error: *mut td_error,
) -> td_status {
    call!(error, {
        exclusive("batch", batch)?.batch.cancel(id);
        Ok(())
    })
}

/// Says what to run next. No request changes, so if your pass fails you can propose again. The
/// step lasts until the next one is proposed, or the batch is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn td_batch_propose(
    batch: *mut td_batch,
    limits: *const td_step_limits,
    step: *mut *const td_step,
    error: *mut td_error,
) -> td_status {
    call!(error, {
        let (handle, place) = (exclusive("batch", batch)?, out("step", step)?);
        let (mut own, drafts) = (StepLimits::default(), &mut Vec::new());
        if !limits.is_null() {
            let td_step_limits { max_draft_tokens, tree, requests, request_count, costs, .. } =
                *sized("limits", limits)?;
            require!(
                max_draft_tokens <= MAX_DRAFT,
                "max_draft_tokens may be {MAX_DRAFT}, got {max_draft_tokens}"
            );
            let listed = limited("requests", requests, request_count, MAX_ROWS)?;
            let table = (!costs.is_null()).then(|| slice("costs", costs, max_draft_tokens + 1));
            let requests = (!requests.is_null()).then_some(listed);
            *drafts = host_drafts((*limits).drafts, (*limits).draft_count)?;
            own = StepLimits {
                drafts,
                max_nodes: max_draft_tokens,
                tree,
                requests,
                costs: table.transpose()?,
            };
        }
        let (step, mut lent) = (handle.batch.propose(own)?, Lent::default());
        let lend = |entry: &Entry| td_entry {
            id: entry.id,
            keep: entry.keep,
            feed: lent.list(handle.batch.feed(entry).into()),
            feed_length: entry.position - entry.keep,
            draft: lent.list(entry.draft.tree.tokens().into()),
            parents: lent.list(entry.draft.tree.parents().into()),
            draft_length: entry.draft.tree.len(),
            first_row: entry.first_row,
        };
        let entries = step.entries.iter().map(lend).collect();
        let entries = lent.pointers(entries);
        place.write(lent.list(vec![td_step {
            entries,
            count: step.entries.len(),
            rows: step.rows,
        }]));
        (handle.step, handle.lent_step) = (Some(step), lent);
        Ok(())
    })
}

/// Samples from the rows of the step that was last proposed. A bad row ends only its own request,
/// with TD_FINISH_ERROR. The outputs last until the next step is verified, or the batch is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn td_batch_verify(
    batch: *mut td_batch,
    logits: *const td_logits,
    options: *const td_verify_options,
    outputs: *mut *const td_outputs,
    error: *mut td_error,
) -> td_status {
    call!(error, {
        let (handle, place) = (exclusive("batch", batch)?, out("outputs", outputs)?);
        let options = (!options.is_null()).then(|| sized("options", options)).transpose()?;
        let threads = options.map_or(1, |options| options.threads.max(1));
        let seconds = options.map(|options| options.seconds).filter(|&seconds| seconds != 0.0);
        let missing =
            || Error::Invalid("no step has been proposed since the last was verified".into());
        let step = handle.step.as_ref().ok_or_else(missing)?;
        let (rows, least) = (Rows::read(logits)?.plain()?, handle.model.vocab_size);
        let width = rows.width;
        require!(width >= least, "width must be at least vocab_size {least}, got {width}");
        let outputs = handle.batch.verify(step, &rows, threads, seconds)?;
        (handle.step, handle.lent_outputs) = Default::default();
        place.write(lend_outputs(outputs, &mut handle.lent_outputs));
        Ok(())
    })
}
