//! Drawing by a running sum over a distribution's order, without sorting it.
//!
//! The draw is defined by sums in that order. Sums in any other differ from them by rounding alone, so
//! they give the same token unless the mark is that near an edge. Only then is the distribution sorted.

use std::borrow::Cow;

use super::distribution::{Distribution, rank};
use crate::error::{Result, ensure};
use crate::kernels::{SimdLevel, each_between};
use crate::math::Bounds;

/// Up to this many tokens are quicker to sort.
const FEW: usize = 256;
/// Probabilities are binned by their exponent and six more bits, down to 2^-63.
const BIN_SHIFT: u32 = 46;
const BINS: usize = 4096;

/// max(scale * target - draft, 0) for each token of the target.
pub(crate) struct Residual<'a> {
    target: &'a Distribution,
    scale: f64,
    /// The draft's probability at each of the target's places. It is empty if there is no draft.
    drafted: Cow<'a, [f64]>,
    /// The sum of the weights, in no set order.
    mass: f64,
}

#[inline(always)]
fn excess(scaled: f64, drafted: f64) -> f64 {
    let excess = scaled - drafted;
    if excess > 0.0 { excess } else { 0.0 }
}

impl<'a> Residual<'a> {
    fn whole(target: &'a Distribution) -> Self {
        Self { target, scale: 1.0, drafted: Cow::default(), mass: 1.0 }
    }

    pub fn new(target: &'a Distribution, draft: &'a Distribution, scale: f64) -> Self {
        let probs = target.by_id();
        let drafted: Cow<[f64]> = if target.is_aligned_with(draft) {
            draft.by_id().into()
        } else {
            let mut entries = draft.entries().peekable();
            let drafted = |token| {
                while entries.next_if(|entry| entry.0 < token).is_some() {}
                entries.next_if(|entry| entry.0 == token).map_or(0.0, |entry| entry.1)
            };
            (0..probs.len()).map(|place| target.token(place)).map(drafted).collect()
        };
        let ((groups, rest), mut sums) = (probs.as_chunks::<16>(), [0.0; 16]);
        let (drafted_groups, drafted_rest) = drafted.as_chunks::<16>();
        for (probs, drafted) in groups.iter().zip(drafted_groups) {
            for lane in 0..16 {
                sums[lane] += excess(scale * probs[lane], drafted[lane]);
            }
        }
        let rest =
            rest.iter().zip(drafted_rest).map(|(prob, &drafted)| excess(scale * prob, drafted));
        Self { target, scale, mass: rest.chain(sums).sum(), drafted }
    }

    #[inline(always)]
    fn weight(&self, place: usize) -> f64 {
        excess(
            self.scale * self.target.by_id()[place],
            self.drafted.get(place).map_or(0.0, |&prob| prob),
        )
    }

    /// Two sums of n terms that are not negative differ by n 2^-52 of either at most. This is
    /// twice that, and more for the few roundings of whoever uses them.
    fn tolerance(&self) -> f64 {
        2.0 * f64::EPSILON * (self.target.by_id().len() + 8) as f64
    }

    fn in_order(&self) -> impl Iterator<Item = (u32, f64)> {
        self.target
            .order()
            .iter()
            .map(|&place| (self.target.token(place as usize), self.weight(place as usize)))
    }

    fn exact_mass(&self) -> f64 {
        self.in_order().map(|entry| entry.1).sum()
    }

    /// Whether `function` of the mass exceeds `limit`. Relatively, it must move no more than the mass.
    pub fn exceeds(&self, limit: f64, function: impl Fn(f64) -> f64) -> bool {
        let value = function(self.mass);
        let is_clear = (value - limit).abs() > 2.0 * self.tolerance() * value;
        limit < if is_clear { value } else { function(self.exact_mass()) }
    }

    /// Draws from the weights, or from the target itself if rounding is all that is left of them.
    pub fn draw(&self, u: f64) -> u32 {
        if !self.exceeds(1e-12, |mass| mass) {
            return Self::whole(self.target).walk(u, || u);
        }
        self.walk(u * self.mass, || u * self.exact_mass())
    }

    /// The first token at which the running sum exceeds the mark, or else the last that has any weight.
    fn walk(&self, near_mark: f64, exact_mark: impl FnOnce() -> f64) -> u32 {
        let slack = 2.0 * self.tolerance() * self.mass;
        let mark = Bounds { low: near_mark - slack, high: near_mark + slack };
        // The mark is mostly among the likeliest few.
        let floors = if self.target.by_id().len() > FEW { &[1.0 / 16384.0, 0.0][..] } else { &[] };
        if let Some(token) = floors.iter().find_map(|&floor| self.walk_bins(floor, mark)) {
            return token;
        }
        let (mark, mut sum, mut found) = (exact_mark(), 0.0, None);
        for (token, weight) in self.in_order().filter(|entry| entry.1 > 0.0) {
            (sum, found) = (sum + weight, Some(token));
            if sum > mark {
                break;
            }
        }
        found.expect("some token has weight")
    }

    /// Finds the bin that holds the mark, among the probabilities from `floor` on, which must be the
    /// edge of a bin. Only that bin is sorted.
    fn walk_bins(&self, floor: f64, mark: Bounds) -> Option<u32> {
        let (probs, level) = (self.target.by_id(), SimdLevel::current().ok()?);
        let top = 2f64.to_bits() >> BIN_SHIFT;
        let bin_of =
            |prob: f64| ((top - (prob.abs().to_bits() >> BIN_SHIFT)) as usize).min(BINS - 1);
        let mut bins = [0.0; BINS];
        each_between(level, probs, floor, 2.0, |place| {
            bins[bin_of(probs[place])] += self.weight(place)
        });
        let (mut sum, mut bin) = (0.0, 0);
        while sum + *bins.get(bin)? <= mark.high {
            (sum, bin) = (sum + bins[bin], bin + 1);
        }
        let edge = |bin: usize| f64::from_bits((top + 1 - bin as u64) << BIN_SHIFT);
        let mut places = Vec::new();
        each_between(
            level,
            probs,
            if bin + 1 < BINS { edge(bin + 1) } else { 0.0 },
            edge(bin),
            |place| places.push(place),
        );
        places.sort_unstable_by_key(|&place| rank(probs[place], place as u32));
        for place in places {
            if sum + self.weight(place) > mark.high {
                return (sum < mark.low).then(|| self.target.token(place));
            }
            sum += self.weight(place);
        }
        None
    }
}

impl Distribution {
    /// The first token whose running sum exceeds `u`.
    pub fn draw(&self, u: f64) -> Result<u32> {
        check_uniform("u", u)?;
        Ok(self.quick_draw(u).unwrap_or_else(|| Residual::whole(self).walk(u, || u)))
    }
}

pub(crate) fn check_uniform(name: &str, u: f64) -> Result<()> {
    ensure!((0.0..=1.0).contains(&u), "{name} must be from 0 to 1, got {u}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sampling::noise::uniform;

    fn random(seed: u64, len: u32, power: i32, holes: f64) -> Distribution {
        let tokens: Vec<_> =
            (0..len).filter(|&id| id == 0 || uniform(seed, id.into(), 1) >= holes).collect();
        // Rounding makes ties.
        let weight = |&id: &u32| ((uniform(seed, id.into(), 0) * 200.0).ceil() / 200.0).powi(power);
        let total: f64 = tokens.iter().map(weight).sum();
        Distribution::new(&tokens, &tokens.iter().map(|id| weight(id) / total).collect::<Vec<_>>())
            .unwrap()
    }

    #[test]
    fn a_draw_is_that_of_the_sorted_sums_even_at_an_edge() {
        for seed in 0..60 {
            let (len, power) =
                ([300, 2000, 20_000][seed as usize % 3], [0, 1, 30, -3][seed as usize % 4]);
            let target = random(seed, len, power, 0.0);
            let draft = random(seed + 100, len, 2, [0.0, 0.3][seed as usize / 30]);
            let scale = [1.0, 0.7][seed as usize / 4 % 2];
            let weight = |(&token, prob)| f64::max(scale * prob - draft.prob(token), 0.0);
            let weights: Vec<_> = target.tokens().iter().zip(target.probs()).map(weight).collect();
            let sums: Vec<_> = weights
                .iter()
                .scan(0.0, |sum, weight| {
                    *sum += weight;
                    Some(*sum)
                })
                .collect();
            let (mass, residual) = (sums[sums.len() - 1], Residual::new(&target, &draft, scale));
            assert!(
                residual.exceeds(mass.next_down(), |mass| mass)
                    && !residual.exceeds(mass, |mass| mass)
            );
            for trial in 0..20 {
                let u = uniform(seed, trial, 2);
                let edge = sums[(u * sums.len() as f64) as usize] / mass;
                for u in [u, edge, edge.next_down(), edge * (1.0 + 1e-15)] {
                    let Some(place) = sums.iter().position(|&sum| sum > u * mass) else { continue };
                    assert!(
                        mass <= 1e-12 || u < 0.0 || residual.draw(u) == target.tokens()[place],
                        "{seed} {u}"
                    );
                }
            }
        }
    }
}
