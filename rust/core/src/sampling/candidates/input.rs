//! What a caller gives for one step, checked and brought into a form that the kernels read.

use crate::device::AnyRow;
use crate::error::{Error, Result, ensure};
use crate::kernels::{List, Mask, Row};
use crate::limits::{MAX_VOCABULARY, check_ids};

/// The logits for one token, with any mask. A `&[f32]` or a [`Row`] converts into one.
#[derive(Clone, Copy, Debug)]
pub struct Input<'a, R = AnyRow<'a>> {
    /// The logits, by token id unless `ids` is given. Each must be finite or -inf.
    pub row: R,
    /// The tokens that may be drawn, or `None` for all.
    pub mask: Option<Mask<'a>>,
    /// The token of each logit, when the row holds only some candidates.
    pub ids: Option<&'a [u32]>,
}

pub type HostInput<'a> = Input<'a, Row<'a>>;

impl<'a> From<AnyRow<'a>> for Input<'a> {
    fn from(row: AnyRow<'a>) -> Self {
        Self { row, mask: None, ids: None }
    }
}

impl<'a> From<Row<'a>> for Input<'a> {
    fn from(row: Row<'a>) -> Self {
        AnyRow::from(row).into()
    }
}

impl<'a> From<&'a [f32]> for Input<'a> {
    fn from(logits: &'a [f32]) -> Self {
        AnyRow::from(logits).into()
    }
}

impl<'a> Input<'a> {
    #[inline]
    pub(crate) fn on_host(self) -> Result<HostInput<'a>> {
        Ok(Input { row: self.row.whole()?, mask: self.mask, ids: self.ids })
    }
}

pub fn not_finite(row: Row, ids: Option<&[u32]>) -> Error {
    let index = row.first_unusable().unwrap_or(0);
    let token = ids.map_or(index as u32, |ids| ids[index]);
    let value = if row.get(index).is_nan() { "NaN" } else { "+inf" };
    Error::Logits(format!("logits must be finite or -inf, got {value} for token {token}"))
}

/// Checks the shapes of a full row and its mask, packs that, and returns how many logits count.
pub fn pack_mask(
    width: usize,
    mask: Option<Mask>,
    vocab_size: Option<usize>,
    allowed: &mut Vec<u32>,
) -> Result<usize> {
    let len = vocab_size.unwrap_or(width);
    ensure!(Shape: len <= width, "logits must hold at least vocab_size {len} values, got {width}");
    if let Some(mask) = mask {
        if let Mask::Bools(bools) = mask {
            ensure!(
                Shape: (len..=width).contains(&bools.len()),
                "a bool mask must have one entry for each of the {len} tokens, got {}",
                bools.len()
            );
        }
        mask.check_is_bits(len, width)?;
        mask.pack(len, allowed);
    }
    Ok(len)
}

/// Checks a full row, and copies it only if the kernels cannot read it where it is.
pub fn pack_row<'a>(
    input: HostInput<'a>,
    vocab_size: Option<usize>,
    copy: &'a mut Vec<f32>,
    allowed: &mut Vec<u32>,
) -> Result<Row<'a>> {
    let len = pack_mask(input.row.len(), input.mask, vocab_size, allowed)?;
    let row = input.row.truncated(len);
    if row.is_packed() {
        return Ok(row);
    }
    copy.clear();
    copy.extend((0..len).map(|index| row.get(index)));
    Ok(copy[..].into())
}

/// Checks a row of candidates, and lists those that are allowed in the order of their ids.
pub fn list_candidates(
    input: HostInput,
    ids: &[u32],
    vocab_size: Option<usize>,
    id_order: &mut Vec<u64>,
    list: &mut List,
) -> Result<()> {
    let row = input.row;
    ensure!(
        Shape: ids.len() == row.len(),
        "ids must name each of the {} logits, got {} ids",
        row.len(),
        ids.len()
    );
    check_ids("ids", ids, MAX_VOCABULARY)?;
    if let Some(mask) = input.mask {
        match vocab_size {
            Some(size) => mask.check_is_bits(size, size)?,
            None => mask.check_is_bits_among(ids)?,
        }
    }
    id_order.clear();
    id_order.extend(ids.iter().zip(0..).map(|(&token, index)| u64::from(token) << 32 | index));
    id_order.sort_unstable();
    list.clear();
    let mut previous = None;
    for &key in id_order.iter() {
        let (token, index) = ((key >> 32) as u32, key as u32 as usize);
        ensure!(previous.replace(token) != Some(token), "ids must all differ, got {token} twice");
        if vocab_size.is_some_and(|size| token as usize >= size) {
            continue;
        }
        let value = row.get(index);
        if value.is_nan() || value == f32::INFINITY {
            return Err(not_finite(row, Some(ids)));
        }
        if input.mask.is_none_or(|mask| mask.allows(token)) {
            list.push(token, value);
        }
    }
    list.pad();
    Ok(())
}
