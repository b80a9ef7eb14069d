/// The few tokens that most often followed one context, the most recent first.
///
/// Each slot packs a 24-bit id above an 8-bit weight. An empty slot is 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Successors {
    pub slots: [u32; Self::SLOTS],
    /// Includes the weight of tokens that lost their slot.
    pub total: u32,
}

impl Successors {
    pub const SLOTS: usize = 7;
    pub const FULL: u32 = 255;

    pub fn one(token: u32) -> Self {
        let mut successors = Self::default();
        successors.count(token);
        successors
    }

    /// From shares of at most 1 in all, the largest first.
    pub fn from_shares(shares: impl Iterator<Item = (u32, f32)>) -> Self {
        let mut successors = Self { total: Self::FULL, ..Self::default() };
        for (slot, (token, share)) in successors.slots.iter_mut().zip(shares) {
            *slot = token << 8 | ((share * Self::FULL as f32) as u32).clamp(1, Self::FULL);
        }
        successors
    }

    pub fn iter(&self) -> impl Iterator<Item = (u32, u32)> {
        self.slots.iter().take_while(|&&slot| slot != 0).map(|slot| (slot >> 8, slot & Self::FULL))
    }

    /// Counts one more occurrence. With no slot free, the rarest token makes way.
    pub fn count(&mut self, token: u32) {
        let held = self.slots.iter().position(|&slot| slot >> 8 == token || slot == 0);
        let rarest = || {
            (0..Self::SLOTS).rev().min_by_key(|&place| self.slots[place] & Self::FULL).unwrap_or(0)
        };
        let place = held.unwrap_or_else(rarest);
        let weight = held.map_or(0, |place| self.slots[place] & Self::FULL) + 1;
        self.slots.copy_within(..place, 1);
        self.slots[0] = token << 8 | weight;
        self.total += 1;
        // Halving keeps the weights in their bits, and lets new text outweigh old.
        if self.total >= Self::FULL {
            self.total = self.total.div_ceil(2);
            self.slots =
                self.slots.map(|slot| slot & !Self::FULL | (slot & Self::FULL).div_ceil(2));
        }
    }
}
