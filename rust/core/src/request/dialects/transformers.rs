//! The generation config of transformers, which is greedy unless it says `do_sample`.

use super::common::Range::{Clamps, Requires};
use super::common::{INF, Range, TINY, apply};
use crate::error::Result;
use crate::request::body::Body;
use crate::request::keys::Off;
use crate::sampling::{PromptScope, Settings};

const RANGES: [(&str, Range); 8] = [
    ("temperature", Requires(TINY, INF)),
    ("top_k", Requires(0.0, INF)),
    ("top_p", Clamps(-INF, 1.0)),
    ("typical_p", Clamps(-INF, 1.0)),
    ("top_h", Requires(TINY, 1.0)),
    ("repeat_penalty", Requires(TINY, INF)),
    ("no_repeat_ngram", Clamps(0.0, INF)),
    ("min_tokens", Clamps(0.0, INF)),
];
const ONLY_WHEN_SAMPLING: [&str; 12] = [
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "typical_p",
    "top_h",
    "epsilon_cutoff",
    "eta_cutoff",
    "tail_free",
    "top_a",
    "smoothing_factor",
    "smoothing_curve",
];

pub fn read(body: &mut Body) -> Result<Settings> {
    let prompt_counts_for = PromptScope { repeat: true, ..PromptScope::default() };
    let mut settings = Settings { prompt_counts_for, ..Settings::default() };
    if body.flag("do_sample")? == Some(true) {
        settings.top_k = 50;
    } else {
        settings.temperature = 0.0;
        body.entries.retain(|entry| !ONLY_WHEN_SAMPLING.contains(&entry.meaning));
    }
    apply(body, &mut settings, &RANGES)?;
    for cutoff in [&mut settings.epsilon_cutoff, &mut settings.eta_cutoff] {
        if *cutoff <= 0.0 || *cutoff >= 1.0 {
            *cutoff = 0.0;
        }
    }
    // There `min_new_tokens` takes the place of `min_length`.
    match body
        .take("min_length")
        .filter(|entry| settings.min_tokens == 0 && !Off::Zero.holds(&entry.value))
    {
        Some(entry) => {
            let what = format!("min_length={}", entry.value.excerpt());
            Err(body.cannot(entry.key, &what, "it counts the prompt, so give min_new_tokens"))
        }
        None => Ok(settings),
    }
}
