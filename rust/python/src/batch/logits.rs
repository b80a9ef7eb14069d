//! The logits of a pass, as the core reads them.

use std::sync::OnceLock;

use pyo3::prelude::*;
use tokendraw_core::device::DeviceRows;
use tokendraw_core::speculation::Logits;
use tokendraw_core::{AnyRow, Result};

use crate::arrays::rows::{HeldRow, Table};
use crate::errors::{call_back, from_callback, require};

pub struct HostLogits {
    table: Table,
    rows: Vec<OnceLock<HeldRow>>,
}

impl HostLogits {
    /// Rows that already exist are checked now. Those of any other sequence are made when they are read.
    pub fn new(value: &Bound<PyAny>, least_width: usize) -> PyResult<Self> {
        let table = Table::new("logits", value)?;
        let rows: Vec<_> = (0..table.len).map(|_| OnceLock::new()).collect();
        if !table.is_lazy() {
            for (index, row) in rows.iter().enumerate() {
                let array = match table.get(value.py(), index)? {
                    Some(array) => HeldRow::Host(array),
                    None if table.device().is_some() => table.required(value.py(), index)?,
                    None => continue,
                };
                let width = array.logits()?.len();
                require!(
                    width >= least_width,
                    "logits must hold at least vocab_size {least_width} values in each row, got {width}"
                );
                row.get_or_init(|| array);
            }
        }
        Ok(Self { table, rows })
    }
}

impl Logits for HostLogits {
    fn count(&self) -> usize {
        self.rows.len()
    }

    fn row(&self, index: usize) -> Result<AnyRow<'_>> {
        let array = match self.rows[index].get() {
            Some(array) => array,
            None => {
                let array = call_back(|py| self.table.required(py, index))?;
                self.rows[index].get_or_init(|| array)
            }
        };
        array.logits().map_err(from_callback)
    }

    fn device(&self) -> Option<&DeviceRows> {
        self.table.device()
    }
}
