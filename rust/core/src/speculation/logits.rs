use crate::device::DeviceRows;
use crate::{AnyRow, Result};

/// The rows of one forward pass, end to end. A row may be fetched only when it is asked for.
pub trait Logits: Sync {
    /// The number of rows.
    fn count(&self) -> usize;

    /// The row at an index below [`count`](Self::count). Several threads may ask at once.
    fn row(&self, index: usize) -> Result<AnyRow<'_>>;

    /// The same rows, if they are on a device.
    #[doc(hidden)]
    fn device(&self) -> Option<&DeviceRows> {
        None
    }
}

impl Logits for Vec<Vec<f32>> {
    fn count(&self) -> usize {
        self.len()
    }

    fn row(&self, index: usize) -> Result<AnyRow<'_>> {
        Ok(self[index][..].into())
    }
}

impl Logits for DeviceRows {
    fn count(&self) -> usize {
        self.count()
    }

    fn row(&self, index: usize) -> Result<AnyRow<'_>> {
        Ok(self.row(index))
    }

    fn device(&self) -> Option<&DeviceRows> {
        Some(self)
    }
}
