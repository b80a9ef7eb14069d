/// The few tokens that most often followed one context, the most recent first.
///
/// Each slot packs a 24-bit id above an 8-bit weight. An empty slot is 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tally<Slots: ?Sized = [u32]> {
    /// Includes the weight of tokens that lost their slot.
    pub total: u32,
    pub slots: Slots,
}

pub type Successors = Tally<[u32; 7]>;
/// For a short context, which many tokens can follow.
pub type ManySuccessors = Tally<[u32; 13]>;

const FULL: u32 = 255;

impl<const SLOTS: usize> Default for Tally<[u32; SLOTS]> {
    fn default() -> Self {
        Self { total: 0, slots: [0; SLOTS] }
    }
}

impl<Slots: AsRef<[u32]> + ?Sized> Tally<Slots> {
    pub fn iter(&self) -> impl Iterator<Item = (u32, u32)> {
        let held = self.slots.as_ref().iter().take_while(|&&slot| slot != 0);
        held.map(|slot| (slot >> 8, slot & FULL))
    }

    pub fn distinct(&self) -> u32 {
        self.slots.as_ref().iter().map(|&slot| u32::from(slot != 0)).sum()
    }

    pub fn latest(&self) -> u32 {
        self.slots.as_ref()[0] >> 8
    }
}

impl<const SLOTS: usize> Tally<[u32; SLOTS]> {
    pub const SLOTS: usize = SLOTS;
    pub const FULL: u32 = FULL;

    pub fn one(token: u32) -> Self {
        let mut successors = Self::default();
        successors.count(token);
        successors
    }

    /// From shares of at most 1 in all, the largest first.
    pub fn from_shares(shares: impl Iterator<Item = (u32, f32)>) -> Self {
        let mut successors = Self { total: FULL, ..Self::default() };
        for (slot, (token, share)) in successors.slots.iter_mut().zip(shares) {
            *slot = token << 8 | ((share * FULL as f32) as u32).clamp(1, FULL);
        }
        successors
    }

    /// Counts one more occurrence, and says whether it held the token. With no slot free, the rarest
    /// token makes way.
    pub fn count(&mut self, token: u32) -> bool {
        let held = self.slots.iter().position(|&slot| slot >> 8 == token || slot == 0);
        let rarest = || (0..SLOTS).rev().min_by_key(|&place| self.slots[place] & FULL).unwrap_or(0);
        let place = held.unwrap_or_else(rarest);
        let weight = held.map_or(0, |place| self.slots[place] & FULL) + 1;
        self.slots.copy_within(..place, 1);
        self.slots[0] = token << 8 | weight;
        self.total += 1;
        // Halving keeps the weights in their bits, and lets new text outweigh old.
        if self.total >= FULL {
            self.total = self.total.div_ceil(2);
            self.slots = self.slots.map(|slot| slot & !FULL | (slot & FULL).div_ceil(2));
        }
        weight > 1
    }
}
