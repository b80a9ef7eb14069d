//! What requests share: earlier responses, recycled rows and the calibration.

use super::calibrator::Calibrator;
use super::contexts::{Contexts, LONGEST, Pattern};
use super::ngrams::{Enlargement, Ngrams};
use super::recycled::Recycled;
use crate::error::{Result, ensure};
use crate::limits::{MAX_VOCABULARY, check_ids, check_size};
use crate::shared::{Detach, Shared};
use crate::speculation::salted::{Saved, Store};
use crate::storage::{Kind, Reader, Writer};

const PATTERNS: [Pattern; 3] = [Pattern::Gap, Pattern::Rare, Pattern::Sequel];

/// Stands between two responses in the text.
const BOUNDARY: u32 = u32::MAX;

/// This many tokens or rows go in within a few milliseconds, which is as long as the lock is held.
pub(super) const ITEMS_AT_ONCE: usize = 2048;

/// Drafts with no model, from n-grams and the target's earlier rows. A drafter stays within `max_bytes` by
/// forgetting the oldest text.
///
/// [`Speculation`](crate::speculation::Speculation) shows how to give one to a batch.
#[derive(Clone)]
pub struct Drafter {
    vocab_size: usize,
    max_bytes: usize,
    /// The responses behind each generation of `ngrams`. A file holds these and not the counts, so
    /// a later version can index them in its own way.
    texts: [Vec<u32>; 2],
    /// How many parts of responses it has been given.
    parts: u64,
    pub(crate) ngrams: Ngrams,
    pub(crate) recycled: Recycled,
    pub(crate) calibrator: Calibrator,
}

impl Drafter {
    /// The `max_bytes` of a drafter that a batch makes for itself: 256 MiB.
    pub const DEFAULT_BYTES: usize = 1 << 28;
    /// The smallest `max_bytes`.
    pub const LEAST_BYTES: usize = 1 << 16;
    /// The largest `max_bytes`.
    pub const MOST_BYTES: u64 = 1 << 36;

    /// An empty drafter for a model with this vocabulary size.
    pub fn new(vocab_size: usize, max_bytes: usize) -> Result<Self> {
        check_size("vocab_size", vocab_size, MAX_VOCABULARY)?;
        let (least, most) = (Self::LEAST_BYTES, Self::MOST_BYTES);
        ensure!(
            least <= max_bytes && max_bytes as u64 <= most,
            "max_bytes must be from {least} to {most}, got {max_bytes}"
        );
        let sixteenth = Self::sixteenth(max_bytes);
        let (ngrams, recycled) =
            (Ngrams::new(13 * sixteenth, &PATTERNS), Recycled::new(2 * sixteenth));
        Ok(Self {
            vocab_size,
            max_bytes,
            texts: Default::default(),
            parts: 0,
            ngrams,
            recycled,
            calibrator: Calibrator::new(),
        })
    }

    /// The counts may take 13 of these, the recycled rows 2, and the texts 1. Each has room for a copy as
    /// it grows, and they never grow at once, which leaves enough for the rest of the calibrator.
    fn sixteenth(max_bytes: usize) -> usize {
        (max_bytes - Calibrator::FIRST_BYTES) / 16
    }

    /// Two texts and a copy during growth fit their share.
    fn text_capacity(&self) -> usize {
        1 << (Self::sixteenth(self.max_bytes) / size_of::<u32>() * 2 / 5).ilog2()
    }

    /// The vocabulary size of the models that the drafter can serve.
    pub fn vocab_size(&self) -> usize {
        self.vocab_size
    }

    /// How many tokens of earlier responses the drafter holds.
    pub fn tokens(&self) -> usize {
        self.texts.iter().flatten().filter(|&&token| token != BOUNDARY).count()
    }

    /// Remembers a finished response. A long one goes in by parts, with other threads' turns between.
    #[doc(hidden)]
    pub fn remember_response(
        shared: &Shared<Self>,
        response: &[u32],
        detach: Detach,
    ) -> Result<()> {
        check_ids("the request", response, shared.lock().vocab_size)?;
        let mut last_part = None;
        for part in response.chunks(ITEMS_AT_ONCE) {
            let (enlargement, parts) = {
                let drafter = shared.lock();
                (drafter.ngrams.enlargement(part.len()), drafter.parts)
            };
            let is_long = last_part.is_some() || enlargement.is_some();
            let enlarged = detach.run(is_long, || enlargement.map(Enlargement::run));
            let mut drafter = shared.lock();
            if let Some(enlarged) = enlarged.filter(|_| drafter.parts == parts) {
                drafter.ngrams.adopt(enlarged);
            }
            // The text goes on where it was, unless another response came in between.
            let goes_on = last_part == Some(drafter.parts) && drafter.texts[0].pop().is_some();
            let start = drafter.texts[0].len().saturating_sub(if goes_on { LONGEST } else { 0 });
            drafter.remember(&[part, &[BOUNDARY]].concat(), start);
            drafter.parts += 1;
            last_part = Some(drafter.parts);
        }
        Ok(())
    }

    /// The first of `tokens` follows the newer text from `start` on.
    fn remember(&mut self, tokens: &[u32], mut start: usize) {
        let capacity = self.text_capacity();
        for &token in tokens {
            if self.texts[0].len() == capacity || (token != BOUNDARY && self.ngrams.is_full()) {
                self.age();
                start = 0;
            }
            if token == BOUNDARY {
                start = self.texts[0].len() + 1;
            } else {
                self.ngrams.count(&Contexts::of(&self.texts[0][start..]), token);
            }
            self.texts[0].push(token);
        }
    }

    fn age(&mut self) {
        self.ngrams.age();
        self.texts.swap(0, 1);
        self.texts[0].clear();
    }
}

impl Store for Drafter {
    fn empty(&self) -> Self {
        Self::new(self.vocab_size, self.max_bytes).expect("these sizes were accepted before")
    }

    fn bytes(&self) -> usize {
        let texts: usize = self.texts.iter().map(Vec::capacity).sum();
        texts * size_of::<u32>() + self.ngrams.bytes() + self.recycled.bytes() + Calibrator::BYTES
    }

    fn max_bytes(&self) -> usize {
        self.max_bytes
    }

    fn forget_oldest(&mut self) -> bool {
        let before = self.bytes();
        self.parts += 1;
        self.texts = [Vec::new(), std::mem::take(&mut self.texts[0])];
        self.ngrams.free_older();
        self.recycled.free_older();
        self.bytes() < before || !self.texts[1].is_empty()
    }
}

impl Saved for Drafter {
    const KIND: Kind = Kind { name: "drafter", tag: *b"tdrawDFT", version: 3 };
    const SALTED_VERSION: u32 = 3;

    fn describe(&self) -> String {
        format!("a drafter of vocab_size {} and max_bytes {}", self.vocab_size, self.max_bytes)
    }

    fn snapshot(&self) -> Self {
        let (texts, recycled, calibrator) =
            (self.texts.clone(), self.recycled.clone(), self.calibrator.clone());
        Self { texts, recycled, calibrator, ngrams: Ngrams::new(0, &[]), ..*self }
    }

    /// A response that is half way into the drafter in use sees the change.
    fn take_over_from(&mut self, used: &mut Self) {
        self.parts = used.parts + 1;
        std::mem::swap(self, used);
    }

    fn write(&self, writer: &mut Writer) {
        writer.size(self.vocab_size);
        writer.size(self.max_bytes);
        // The generations need no mark: on loading, the older fills up at the same token again.
        writer.list(&[&self.texts[1][..], &self.texts[0]].concat());
        self.recycled.write(writer);
        self.calibrator.write(writer);
    }

    fn read(reader: &mut Reader) -> Result<Self> {
        let mut drafter = Self::new(reader.size()?, reader.size()?)?;
        let text = reader.list()?;
        text.split(|&token| token == BOUNDARY)
            .try_for_each(|response| check_ids("its text", response, drafter.vocab_size))?;
        drafter.recycled.read(reader, drafter.vocab_size)?;
        drafter.calibrator = Calibrator::read(reader)?;
        drafter.remember(&text, 0);
        Ok(drafter)
    }
}
