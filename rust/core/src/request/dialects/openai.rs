//! The bodies of OpenAI, of vLLM, which extends them, and of our own server, which adds our settings.

use super::common::Range::Requires;
use super::common::{INF, Range, TINY, apply};
use crate::error::Result;
use crate::request::body::{Body, refusal};
use crate::request::keys::Dialect;
use crate::sampling::{PromptScope, Settings, Stage};

const RANGES: [(&str, Range); 7] = [
    ("temperature", Requires(0.0, 2.0)),
    ("top_p", Requires(0.0, 1.0)),
    ("top_k", Requires(-1.0, INF)),
    ("min_p", Requires(0.0, 1.0)),
    ("repeat_penalty", Requires(TINY, INF)),
    ("frequency_penalty", Requires(-2.0, 2.0)),
    ("presence_penalty", Requires(-2.0, 2.0)),
];
const MOST_BIAS: f64 = 100.0;
/// vLLM raises a lower temperature to this, unless it is 0.
const LEAST_TEMPERATURE: f64 = 0.01;

pub fn read(body: &mut Body) -> Result<Settings> {
    use Stage::*;
    let is_ours = body.dialect == Dialect::Tokendraw;
    let mut settings = Settings {
        min_tokens_holds_stops: true,
        prompt_counts_for: PromptScope { repeat: true, dry: is_ours, ..PromptScope::default() },
        // vLLM's order, and then the stages that it lacks, in case the caller turns them on.
        order: vec![
            Penalties,
            Dry,
            Temperature,
            MinP,
            TopK,
            TopP,
            TopNSigma,
            Typical,
            Epsilon,
            Eta,
            Xtc,
        ],
        ..Settings::default()
    };
    apply(body, &mut settings, &RANGES)?;
    // Front ends send a top_h of 1 to turn it off.
    settings.top_h.take_if(|share| *share == 1.0);
    if body.dialect == Dialect::Vllm {
        if settings.top_p == 0.0 {
            return Err(refusal("top_p", "must be above 0 for vLLM, got 0"));
        }
        if settings.temperature > 0.0 {
            settings.temperature = settings.temperature.max(LEAST_TEMPERATURE);
        }
        settings
            .logit_bias
            .iter_mut()
            .for_each(|entry| entry.1 = entry.1.clamp(-MOST_BIAS, MOST_BIAS));
    }
    match settings.logit_bias.iter().find(|entry| entry.1.abs() > MOST_BIAS) {
        Some((token, bias)) => Err(refusal(
            "logit_bias",
            format!("must be from -100 to 100 for OpenAI, got {bias} for {token}"),
        )),
        None => Ok(settings),
    }
}
