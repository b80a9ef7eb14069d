//! The private module `tokendraw._native`. It converts arguments, forwards, and maps errors.

// Python's keyword arguments are the interface, so functions here have many.
#![allow(clippy::too_many_arguments)]

mod arrays;
mod batch;
mod calls;
mod convert;
mod engine;
mod errors;
mod grammar;
mod locks;
mod parse;
mod references;
mod sampling;
mod speculation;
mod text;
mod tools;
mod value;

use pyo3::prelude::*;
use tokendraw_core::{SimdLevel, limits};

/// The instruction set in use: "avx512", "avx2", "neon" or "scalar". TOKENDRAW_SIMD forces one.
#[pyfunction]
fn simd_level() -> PyResult<&'static str> {
    errors::run(SimdLevel::chosen).map(SimdLevel::name)
}

#[pyfunction]
fn simd_levels() -> Vec<&'static str> {
    SimdLevel::available().into_iter().map(SimdLevel::name).collect()
}

#[pymodule(gil_used = false)]
mod _native {
    #[pymodule_export]
    use super::{
        batch::{
            handle::Request,
            host::Batch,
            request::{NewRequest, RequestBuilder, check_prompt_length, restore_request},
            step::{Output, Step},
        },
        convert::{checked_count, checked_ids},
        engine::{
            handle::RequestHandle,
            lock::ModelLock,
            model::Model,
            runner::Engine,
            scoring::{PromptScoring, Scoring},
        },
        errors::{DeadEndError, LogitsError, QueueFull, RequestError},
        grammar::{Grammar, GrammarState},
        parse::{Parsed, parse_request, parse_settings, request_keys, turns_on_sampling},
        sampling::batch::{sample_batch, verify_batch},
        sampling::distribution::{Distribution, output_seed, rejection_sample, uniform},
        sampling::reports::{Explanation, Logprobs, StageReport, logprobs},
        sampling::sampler::Sampler,
        sampling::settings::{Plan, read_settings, setting_fields},
        sampling::verify::Verified,
        sampling::watermark::Watermark,
        simd_level, simd_levels,
        speculation::config::{Timings, check_costs},
        speculation::draft::Draft,
        speculation::drafter::{DraftRequest, Drafter},
        speculation::pool::CandidatePool,
        text::detokenizer::Detokenizer,
        text::tokenizer::GrammarTables,
        text::vocabulary::Vocabulary,
        tools::{ToolFormat, Tools},
    };
    use pyo3::prelude::*;

    #[pymodule_export]
    const SPECULATION_MODES: [&str; 5] = tokendraw_core::speculation::Mode::NAMES;
    #[pymodule_export]
    const MAX_CALLBACKS: usize = super::limits::MAX_CALLBACKS;
    #[pymodule_export]
    const MAX_GRAMMAR_CHOICES: usize = super::limits::MAX_GRAMMAR_CHOICES;
    #[pymodule_export]
    const MAX_SCHEMA_DEPTH: usize = super::limits::MAX_SCHEMA_DEPTH;
    #[pymodule_export]
    const MAX_MESSAGES: usize = super::limits::MAX_MESSAGES;
    #[pymodule_export]
    const MAX_PROMPT_WITHOUT_CONTEXT: usize = super::limits::MAX_PROMPT_WITHOUT_CONTEXT;
    #[pymodule_export]
    const MAX_HISTORY: usize = super::limits::MAX_HISTORY;
    #[pymodule_export]
    const MAX_VOCABULARY: usize = super::limits::MAX_VOCABULARY;

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        // rust-numpy panics if NumPy is missing when it first needs it.
        module.py().import("numpy")?;
        module.py().get_type::<LogitsError>().setattr("rows", ())?;
        module.py().get_type::<RequestError>().setattr("param", module.py().None())?;
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
