//! What each running request feeds in the next pass.
//!
//! A request that is decoding always takes part. The calls that still have prompts to feed share the
//! pass's prefill tokens equally, and a call spends its part on its oldest prompts first. Within a cache
//! salt, a request reads the logits of another with the very same tokens, and waits for a prefix that
//! another is about to feed.

use std::ops::Range;

use indexmap::IndexMap;

use super::admission::Scheduler;
use super::cache::shared_length;
use super::model::Model;
use crate::Result;

/// One request's part of a pass.
#[derive(Clone, Copy)]
pub enum ScheduledWork {
    /// It feeds `start..end` of its tokens. If that is all, it gets a draft and its next tokens.
    Feeds { slot: usize, start: usize, end: usize },
    /// It reads the row of the running request at this place.
    SharesLogitsWith(usize),
}

/// Finds slots for the running requests at `places`, and returns the work of those that can go on, each
/// with its place. Those that feed come first.
pub fn schedule(
    scheduler: &Scheduler,
    places: Range<usize>,
    model: &mut Model,
    prefill_tokens: usize,
    reuses_prefix: bool,
) -> Result<Vec<(usize, ScheduledWork)>> {
    let tokens = |place: usize| scheduler.request(place).tokens();
    let key = |place: usize| scheduler.running[place].submitted.key;
    // The last token is always fed, since its row is needed.
    let lead = |place: usize| &tokens(place)[..tokens(place).len() - 1];
    let find_slot = |model: &mut Model, place: usize| {
        let (id, length) = (scheduler.running[place].id, tokens(place).len());
        let found = model.place(id, key(place).salt, lead(place), usize::MAX, length);
        found.map(|found| found.map(|(slot, start)| (place, slot, start)))
    };
    // Those that have a slot come first, so that nothing takes their room.
    let (held, new): (Vec<_>, Vec<_>) =
        places.partition(|&place| model.holds(scheduler.running[place].id));
    let (mut placed, mut twins) = (Vec::with_capacity(held.len()), Vec::new());
    for place in held {
        placed.extend(find_slot(model, place)?);
    }
    let may_share = reuses_prefix && model.capabilities().sequences > 1;
    for place in new {
        let others = placed.iter().map(|&(other, ..)| other);
        let mut others = others.filter(|&other| may_share && key(other).salt == key(place).salt);
        if let Some(twin) = others.clone().find(|&other| tokens(other) == tokens(place)) {
            twins.push((place, twin));
            continue;
        }
        let cached = model.cached_length(key(place).salt, lead(place));
        if !others.any(|other| shared_length(tokens(other), lead(place)) > cached) {
            placed.extend(find_slot(model, place)?);
        }
    }
    placed.sort_unstable();

    let mut needs = IndexMap::<_, usize, foldhash::fast::RandomState>::default();
    for &(place, _, start) in placed.iter().filter(|&&(place, _, start)| start < lead(place).len())
    {
        *needs.entry(key(place).call).or_default() += tokens(place).len() - start;
    }
    share_equally(prefill_tokens, needs.values_mut().collect());
    let mut work = Vec::with_capacity(placed.len() + twins.len());
    for (place, slot, start) in placed {
        let mut count = tokens(place).len() - start;
        if count > 1 {
            let left = &mut needs[&key(place).call];
            count = count.min(*left);
            *left -= count;
        }
        work.extend(
            (count > 0)
                .then_some((place, ScheduledWork::Feeds { slot, start, end: start + count })),
        );
    }
    for (place, twin) in twins {
        let has_row = work.iter().any(|&(other, work)| {
            other == twin
                && matches!(work, ScheduledWork::Feeds { end, .. } if end == tokens(twin).len())
        });
        work.extend(has_row.then_some((place, ScheduledWork::SharesLogitsWith(twin))));
    }
    Ok(work)
}

/// Cuts each need to an equal part of `total`. What the small ones leave goes to the others.
fn share_equally(mut total: usize, mut needs: Vec<&mut usize>) {
    needs.sort_by_key(|need| **need);
    let count = needs.len();
    for (served, need) in needs.into_iter().enumerate() {
        *need = (*need).min(total.div_ceil(count - served));
        total -= *need;
    }
}
