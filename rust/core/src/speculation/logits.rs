use crate::{Result, Row};

/// The rows of one forward pass, end to end. A row may be fetched only when it is asked for.
pub trait Logits: Sync {
    fn count(&self) -> usize;

    fn row(&self, index: usize) -> Result<Row<'_>>;
}

impl Logits for Vec<Vec<f32>> {
    fn count(&self) -> usize {
        self.len()
    }

    fn row(&self, index: usize) -> Result<Row<'_>> {
        Ok(self[index][..].into())
    }
}
