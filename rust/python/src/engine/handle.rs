//! A reader's end of one request. When it is dropped, the request is given up.

use pyo3::intern;
use pyo3::prelude::*;
use tokendraw_core::batch::FinishReason;
use tokendraw_core::engine::{self as core, Chunk};
use tokendraw_core::speculation::Source;

use crate::errors::to_python;
use crate::sampling::reports::Logprobs;

#[pyclass(frozen, module = "tokendraw._native")]
pub struct Ticket(pub core::Ticket);

impl Drop for Ticket {
    fn drop(&mut self) {
        self.give_up();
    }
}

type ChunkFields = (Vec<u32>, String, bool, Vec<Logprobs>, Option<&'static str>);

#[pymethods]
impl Ticket {
    /// Whether `take` has a chunk or an error, or there will be no more.
    #[getter]
    fn has_news(&self) -> bool {
        self.0.lock().has_news()
    }

    #[getter]
    fn is_over(&self) -> bool {
        self.0.lock().is_over
    }

    /// The fields of the next chunk, if there is one. After the chunks, it raises the request's error.
    fn take(&self) -> PyResult<Option<ChunkFields>> {
        let chunk = self.0.lock().chunks.pop_front();
        let Some(Chunk { tokens, text, is_drafted, logprobs, finish_reason }) = chunk else {
            let error = self.0.lock().error.take();
            return error.map_or(Ok(None), |error| Err(to_python(error)));
        };
        let logprobs = logprobs.into_iter().map(Into::into).collect();
        Ok(Some((tokens, text, is_drafted, logprobs, finish_reason.map(FinishReason::name))))
    }

    /// Ends the request, and drops what was not read.
    fn give_up(&self) {
        let mut progress = self.0.lock();
        progress.is_over = true;
        let unread = (std::mem::take(&mut progress.chunks), progress.error.take());
        // Dropping an error can run Python code, which must not find the lock held.
        drop((progress, unread));
    }

    /// Brings a `tokendraw.Stats` up to date.
    fn update(&self, stats: &Bound<PyAny>) -> PyResult<()> {
        let (py, now) = (stats.py(), self.0.lock().stats);
        stats.setattr(intern!(py, "steps"), now.steps)?;
        stats.setattr(intern!(py, "tokens"), now.tokens)?;
        stats.setattr(intern!(py, "cached_tokens"), now.cached_tokens)?;
        stats.setattr(intern!(py, "seconds"), now.seconds)?;
        stats.setattr(intern!(py, "backend_seconds"), now.backend_seconds)?;
        stats.setattr(intern!(py, "draft_model_seconds"), now.draft_model_seconds)?;
        for (name, counts) in
            [(intern!(py, "drafted"), now.drafted), (intern!(py, "accepted"), now.accepted)]
        {
            for (source, count) in Source::NAMES.into_iter().zip(counts).filter(|entry| entry.1 > 0)
            {
                stats.getattr(name)?.set_item(source, count)?;
            }
        }
        Ok(())
    }
}
