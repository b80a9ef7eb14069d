//! Drawing without finding the last cut by mass: only the winner is tested against it.

use super::race;
use crate::kernels::{self, Cut, Order, Softmax, estimate, to_float};
use crate::math::Bounds;
use crate::sampling::candidates::nucleus::{MassCut, Nucleus, SHALLOW};
use crate::sampling::candidates::selection::Selection;
use crate::sampling::candidates::survivors::{Candidate, Survivors};
use crate::sampling::noise::Noise;
use crate::sampling::stages::Active;
use crate::sampling::stages::rule::Effect;

/// After so many winners that were cut, finding the cut is the quicker way.
const TRIES: usize = 8;

/// A cut that gives the same survivors after the stages that follow it as before them.
#[derive(Clone, Copy, Debug)]
pub struct DeferredCut {
    /// Its place among the stages.
    pub place: usize,
    pub cut: MassCut,
}

impl DeferredCut {
    pub fn plan(stages: &[Active]) -> Option<Self> {
        let (place, cut) =
            stages.iter().enumerate().rev().find_map(|(place, stage)| match stage.effect() {
                Effect::KeepsMass(cut) => Some((place, cut)),
                _ => None,
            })?;
        let commutes = |later: &Active| match later.effect() {
            Effect::Scales(_) => true,
            Effect::KeepsNearBest { min_keep, .. } => {
                cut.is_by_likelihood() && min_keep <= cut.min_keep.max(1)
            }
            _ => false,
        };
        stages[place + 1..].iter().all(commutes).then_some(Self { place, cut })
    }
}

/// The token that `nucleus.apply` and a draw would give.
///
/// If the winner among all is inside the cut, it is the winner inside too. If not, the cut lies
/// among the tokens that rank before it, so the draw is repeated there with the same noise.
pub fn draw(mut nucleus: Nucleus, survivors: &mut Survivors, noise: Noise) -> Candidate {
    if !nucleus.cut.is_by_likelihood() {
        nucleus.estimate(survivors);
    }
    attempt(&mut nucleus, survivors, noise)
        .or_else(|| {
            nucleus.make_exact(survivors);
            attempt(&mut nucleus, survivors, noise)
        })
        .unwrap_or_else(|| {
            nucleus.apply(survivors);
            race::run(survivors, noise)
        })
}

/// `None` if the bounds leave a winner in doubt. It drops only tokens that are sure to be cut.
fn attempt(nucleus: &mut Nucleus, survivors: &mut Survivors, noise: Noise) -> Option<Candidate> {
    for _ in 0..TRIES {
        let winner = race::run(survivors, noise);
        // Where most blocks reach the winner, too many tokens rank before it to copy them out.
        let is_deep =
            !nucleus.total.is_exact() && survivors.blocks_from(winner.logit) > SHALLOW / 4;
        if is_deep && nucleus.cut.is_by_likelihood() {
            if deep_verdict(nucleus, survivors, winner)? {
                return Some(winner);
            }
        } else if !(is_deep && is_surely_atypical(nucleus, survivors, winner)) {
            return among_those_before(nucleus, survivors, winner, noise);
        }
        survivors.keep_from(winner.logit.next_up(), 1);
    }
    None
}

fn before(nucleus: &Nucleus, winner: Candidate) -> Cut {
    let order = nucleus.order;
    Cut { order, key: order.key(winner.logit), before: winner.index as usize }
}

fn among_those_before(
    nucleus: &mut Nucleus,
    survivors: &mut Survivors,
    winner: Candidate,
    noise: Noise,
) -> Option<Candidate> {
    let ahead = Selection::of(survivors, before(nucleus, winner));
    let (count, mass) = (ahead.len(), to_float(ahead.mass(nucleus.softmax)));
    if nucleus.total == Bounds::ANY {
        let least_total = || mass + least_rest(nucleus, ahead.survivors(), winner);
        if count == 0 || nucleus.cut.keeps(count, mass, least_total()) {
            return Some(winner);
        }
        nucleus.estimate(ahead.survivors());
    }
    judge(nucleus, ahead, (winner, mass), noise, |_| Some(Bounds::exactly(0.0)))
}

/// Whether top_p is sure to keep `winner`, going by `head` alone. That must hold the winner and all
/// that rank before it. Any other survivors in it raise the lower bound on the total.
pub fn surely_keeps(
    cut: MassCut,
    mut head: Selection,
    winner: Candidate,
    softmax: Softmax,
) -> bool {
    let is_before = |other: Candidate| {
        other.logit > winner.logit || (other.logit == winner.logit && other.index < winner.index)
    };
    let count = head.iter().filter(|&other| is_before(other)).count();
    if count == 0 {
        return true;
    }
    let (mut mass, mut total) = (0, 0);
    for (other, weight) in head.weighted(softmax) {
        total += weight;
        mass += if is_before(other) { weight } else { 0 };
    }
    cut.keeps(count, to_float(mass), to_float(total))
}

/// The winner inside the cut among `entrants`, which hold all the survivors that rank before any
/// of them. `unseen(winner)` is the mass before a winner of tokens that are not among the survivors.
pub fn draw_among(
    nucleus: &Nucleus,
    mut entrants: Selection,
    noise: Noise,
    unseen: impl Fn(Candidate) -> Option<Bounds>,
) -> Option<Candidate> {
    let winner = next_winner(nucleus, &mut entrants, noise);
    judge(nucleus, entrants, winner, noise, unseen)
}

/// Narrows `entrants` to those that rank before their winner, and returns it with their mass.
fn next_winner(nucleus: &Nucleus, entrants: &mut Selection, noise: Noise) -> (Candidate, f64) {
    let winner = race::among(entrants, noise);
    entrants.narrow(before(nucleus, winner));
    (winner, to_float(entrants.mass(nucleus.softmax)))
}

/// `ahead` are those that rank before `winner`, with that `mass`. The first of all is always kept.
fn judge(
    nucleus: &Nucleus,
    mut ahead: Selection,
    (mut winner, mut mass): (Candidate, f64),
    noise: Noise,
    unseen: impl Fn(Candidate) -> Option<Bounds>,
) -> Option<Candidate> {
    for _ in 0..4 * TRIES {
        let (count, mass_before) = (ahead.len(), unseen(winner)?.plus(Bounds::exactly(mass)));
        let near = blurred_keys(nucleus, winner)
            .map(|keys| (keys, tally_near(nucleus, ahead.survivors(), keys, winner)));
        let is_kept = match near.filter(|(_, near)| near.0 > 0) {
            None => nucleus.verdict(count, mass_before)?,
            // It stays even if all those that are near rank before it.
            Some((_, (more, heavier)))
                if nucleus.cut.keeps(count + more, mass + heavier, nucleus.total.low) =>
            {
                true
            }
            // It goes even if none does, and with it all that are not ahead.
            Some(([low, _], _)) => {
                let (count, mass) = ahead.tally_below(nucleus.order, low, nucleus.softmax);
                nucleus.verdict(count, Bounds::exactly(mass)).filter(|is_kept| !is_kept)?
            }
        };
        if is_kept {
            return Some(winner);
        }
        (winner, mass) = next_winner(nucleus, &mut ahead, noise);
    }
    None
}

/// The keys of tokens that might rank on the other side of `winner`, were the entropy known exactly.
fn blurred_keys(nucleus: &Nucleus, winner: Candidate) -> Option<[f32; 2]> {
    let Order::Typical { gap, .. } = nucleus.order else { return None };
    // Four keys are compared, and each is rounded once after the gap is added.
    let key = nucleus.order.key(winner.logit);
    let blur = nucleus.blur + (key + gap) * 1e-6;
    (!nucleus.total.is_exact()).then_some([key - blur, key + blur])
}

/// How many tokens of other logits than the winner's have such keys, and a bound on their mass.
fn tally_near(
    nucleus: &Nucleus,
    survivors: &Survivors,
    keys: [f32; 2],
    winner: Candidate,
) -> (usize, f64) {
    let (view, near) = (survivors.view(), (nucleus.order, keys));
    let count = kernels::count_between(
        view.level,
        &view.blocks,
        view.maxima,
        view.floor,
        near,
        winner.logit,
    );
    // The heaviest lies that far above the mean, which is as far below the best as the best's key says.
    let above_best = 2.0 * f64::from(keys[1] - nucleus.order.key(nucleus.softmax.best));
    (count, count as f64 * (1.001 * (above_best * nucleus.softmax.rate()).exp2().min(1.0) + 1e-13))
}

/// A lower bound on the mass from the winner on, which saves most passes over a whole row: the winner,
/// and the best token of each block that lies wholly below it.
fn least_rest(nucleus: &Nucleus, survivors: &Survivors, winner: Candidate) -> f64 {
    let (view, softmax) = (survivors.view(), nucleus.softmax);
    let mass_from = |floor| kernels::mass_of(view.level, view.maxima, floor, softmax);
    let own = kernels::fixed(kernels::weight(view.level, winner.logit, softmax));
    to_float(own + mass_from(nucleus.floor) - mass_from(winner.logit))
}

/// Whether a winner far down the tail stays, by bounds on the mass before it. It is false only if
/// all its ties go too.
fn deep_verdict(nucleus: &mut Nucleus, survivors: &Survivors, winner: Candidate) -> Option<bool> {
    let (view, Nucleus { floor, softmax, cut, .. }) = (survivors.view(), *nucleus);
    let above = winner.logit.next_up();
    let mass = if nucleus.total == Bounds::ANY {
        let [total, head] =
            estimate::mass_and_head(view.level, &view.blocks, view.maxima, floor, softmax, above)?;
        nucleus.total = total.bounds();
        head.bounds()
    } else {
        estimate::mass(view.level, &view.blocks, view.maxima, above, softmax)?.bounds()
    };
    // The count matters only beside min_keep.
    let count = if cut.min_keep > 1 {
        survivors.count_from(above)
    } else {
        usize::from(above <= survivors.best)
    };
    if nucleus.verdict(count, mass) == Some(false) {
        return Some(false);
    }
    let weight = to_float(kernels::fixed(kernels::weight(view.level, winner.logit, softmax)));
    let keeps_after =
        |ties: usize| cut.keeps(usize::MAX, mass.high + ties as f64 * weight, nucleus.total.low);
    let ties = || {
        kernels::count_ties(
            view.level,
            &view.blocks,
            view.maxima,
            winner.logit,
            winner.index as usize,
        )
    };
    (keeps_after(winner.index as usize) || keeps_after(ties())).then_some(true)
}

/// Whether a winner far down the tail is cut by typicality, and so all that is no likelier.
fn is_surely_atypical(nucleus: &Nucleus, survivors: &Survivors, winner: Candidate) -> bool {
    let (view, order) = (survivors.view(), nucleus.order);
    let Some([low, high]) = blurred_keys(nucleus, winner) else { return false };
    // No token between these two has a key above both of theirs.
    let least = winner.logit + 4.0 * (high - low);
    let all_rank_before = order.key(least) < low && order.key(survivors.best) < low;
    let mass = || estimate::mass(view.level, &view.blocks, view.maxima, least, nucleus.softmax);
    let count = || if nucleus.cut.min_keep > 1 { survivors.count_from(least) } else { 1 };
    all_rank_before
        && mass().is_some_and(|mass| nucleus.verdict(count(), mass.bounds()) == Some(false))
}
