//! The host's rows, read in place, and reports on them.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use tokendraw_core::limits::{MAX_ROWS, MAX_VOCABULARY};
use tokendraw_core::sampling::{Input, LogprobMode, Logprobs, logprobs, raw_logprobs};
use tokendraw_core::speculation::Logits;
use tokendraw_core::{AnyRow, Error, Format, Mask, Result, Row};

use crate::error::{call, require, td_error, td_status};
use crate::pointers::{exclusive, out, out_slice, sized, slice};

/// How one logit is stored.
#[repr(C)]
#[expect(dead_code, reason = "a host's value comes as an integer, since it may be none of these")]
pub enum td_format {
    TD_FLOAT32 = 0,
    TD_FLOAT16 = 1,
    TD_BFLOAT16 = 2,
}

/// Which distribution a logprob is of.
#[repr(C)]
#[expect(dead_code, reason = "a host's value comes as an integer, since it may be none of these")]
pub enum td_logprob_mode {
    /// The model's own softmax.
    TD_LOGPROBS_RAW = 0,
    /// The softmax after masks, bias, bans, penalties and DRY.
    TD_LOGPROBS_ADJUSTED = 1,
    /// The one that the token is drawn from.
    TD_LOGPROBS_FINAL = 2,
}

pub fn logprob_mode(mode: u32) -> Result<LogprobMode> {
    let modes = [LogprobMode::Raw, LogprobMode::Adjusted, LogprobMode::Final];
    let unknown = || Error::Invalid(format!("mode must be a td_logprob_mode, got {mode}"));
    modes.get(mode as usize).copied().ok_or_else(unknown)
}

/// One or more rows of logits. They are read where they lie, and never written to.
#[repr(C)]
pub struct td_logits {
    pub size: usize,
    pub data: *const c_void,
    /// A td_format.
    pub format: u32,
    /// The number of rows, and of logits in each.
    pub rows: usize,
    pub width: usize,
    /// The bytes from the start of a row to the start of the next, or 0 if they lie end to end.
    pub stride: usize,
    /// For a sampler, if the rows hold only some tokens: the id of each logit, row after row.
    pub ids: *const u32,
    /// For a sampler, the tokens that may be drawn: `mask_words` words for each row, in which
    /// token t is bit t % 32 of word t / 32. NULL allows all.
    pub mask: *const u32,
    pub mask_words: usize,
}

/// A token with its logprob.
#[repr(C)]
pub struct td_token_logprob {
    pub token: u32,
    pub logprob: f64,
}

pub struct Rows<'a> {
    bytes: &'a [u8],
    format: Format,
    count: usize,
    pub width: usize,
    stride: usize,
    ids: Option<&'a [u32]>,
    masks: Option<&'a [u32]>,
}

impl<'a> Rows<'a> {
    /// # Safety
    /// The header's contract.
    #[inline]
    pub unsafe fn read(logits: *const td_logits) -> Result<Self> {
        // SAFETY: the caller's promise.
        let given = unsafe { sized("logits", logits) }?;
        let td_logits { rows, width, mask_words, .. } = *given;
        let formats = [Format::F32, Format::F16, Format::BF16];
        let unknown =
            || Error::Invalid(format!("format must be a td_format, got {}", given.format));
        let format = *formats.get(given.format as usize).ok_or_else(unknown)?;
        require!(rows <= MAX_ROWS, "logits may have {MAX_ROWS} rows, got {rows}");
        require!(
            (1..=MAX_VOCABULARY).contains(&width),
            "width must be from 1 to {MAX_VOCABULARY}, got {width}"
        );
        let row_bytes = width * format.size();
        let stride = if given.stride == 0 { row_bytes } else { given.stride };
        require!(
            stride >= row_bytes,
            "stride must be at least a row's {row_bytes} bytes, got {stride}"
        );
        require!(
            given.mask.is_null() == (mask_words == 0),
            "mask and mask_words must be given together"
        );
        let span = rows
            .checked_sub(1)
            .map_or(0, |last| last.saturating_mul(stride).saturating_add(row_bytes));
        // SAFETY: the caller's promise.
        let words = |name, pointer: *const u32, each: usize| unsafe {
            (!pointer.is_null())
                .then(|| slice(name, pointer, rows.saturating_mul(each)))
                .transpose()
        };
        Ok(Self {
            // SAFETY: the caller's promise.
            bytes: unsafe { slice("logits.data", given.data.cast(), span) }?,
            ids: words("logits.ids", given.ids, width)?,
            masks: words("logits.mask", given.mask, mask_words)?,
            count: rows,
            format,
            width,
            stride,
        })
    }

    #[inline]
    pub fn input(&self, index: usize) -> Input<'a> {
        let bytes = &self.bytes[index * self.stride..][..self.width * self.format.size()];
        let own =
            |all: &'a [u32]| &all[index * (all.len() / self.count)..][..all.len() / self.count];
        let (ids, mask) = (self.ids.map(own), self.masks.map(own).map(Mask::Bits));
        Input { row: Row::contiguous(bytes, self.format).one_of(self.count).into(), mask, ids }
    }

    #[inline]
    pub fn only(&self) -> Result<Input<'a>> {
        require!(self.count == 1, "logits must have one row, got {}", self.count);
        Ok(self.input(0))
    }

    /// Fails if it has what only a sampler takes.
    pub fn plain(self) -> Result<Self> {
        let is_plain = self.ids.is_none() && self.masks.is_none();
        require!(is_plain, "only a sampler takes logits with ids or a mask");
        Ok(self)
    }
}

impl Logits for Rows<'_> {
    fn count(&self) -> usize {
        self.count
    }

    fn row(&self, index: usize) -> Result<AnyRow<'_>> {
        Ok(self.input(index).row)
    }
}

pub fn top_of(report: &Logprobs) -> impl Iterator<Item = td_token_logprob> {
    let pairs = report.top_tokens.iter().zip(&report.top_logprobs);
    pairs.map(|(&token, &logprob)| td_token_logprob { token, logprob })
}

/// Where the host wants a report.
pub struct Report<'a> {
    logprob: &'a mut MaybeUninit<f64>,
    top: &'a mut [MaybeUninit<td_token_logprob>],
    top_count: &'a mut usize,
}

impl Report<'_> {
    /// # Safety
    /// The header's contract.
    pub unsafe fn new(
        logprob: *mut f64,
        top: *mut td_token_logprob,
        top_count: *mut usize,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            let top_count = exclusive("top_count", top_count)?;
            let top = out_slice("top", top, *top_count)?;
            Ok(Self { logprob: out("logprob", logprob)?, top, top_count })
        }
    }

    pub fn room(&self) -> usize {
        self.top.len()
    }

    pub fn write(self, report: &Logprobs) {
        self.logprob.write(report.logprob);
        *self.top_count =
            self.top.iter_mut().zip(top_of(report)).map(|(slot, entry)| slot.write(entry)).count();
    }
}

/// Gives the logprob of `token` under the model's own softmax of one row, with no sampler. `top`
/// gets the likeliest tokens, best first and none at -inf. Set `*top_count` to its room, which may
/// be 0, and the call sets it to the number written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn td_raw_logprobs(
    logits: *const td_logits,
    token: u32,
    logprob: *mut f64,
    top: *mut td_token_logprob,
    top_count: *mut usize,
    error: *mut td_error,
) -> td_status {
    call!(error, {
        let (input, report) =
            (Rows::read(logits)?.plain()?.only()?, Report::new(logprob, top, top_count)?);
        raw_logprobs(input.row, token, report.room()).map(|found| report.write(&found))
    })
}

/// Scores one token in each row, as RL training does: `scores[i]` gets the logprob of `tokens[i]`
/// under the softmax of row i over `temperature`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn td_score(
    logits: *const td_logits,
    tokens: *const u32,
    temperature: f64,
    scores: *mut f64,
    error: *mut td_error,
) -> td_status {
    call!(error, {
        let table = Rows::read(logits)?.plain()?;
        let (tokens, places) =
            (slice("tokens", tokens, table.count)?, out_slice("scores", scores, table.count)?);
        let rows: Vec<_> = (0..table.count).map(|index| table.input(index).row).collect();
        for (place, score) in places.iter_mut().zip(logprobs(&rows, tokens, temperature)?) {
            place.write(score);
        }
        Ok(())
    })
}
