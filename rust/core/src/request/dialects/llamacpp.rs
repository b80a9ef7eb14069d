//! The body of llama.cpp's server, which clamps most numbers and skips what it cannot use.

use super::common::Range::{Clamps, Requires};
use super::common::{INF, Range, apply, check_texts, encode_all, samplers};
use crate::error::Result;
use crate::limits::{MAX_HISTORY, MAX_IDS};
use crate::model::Tokenizer;
use crate::request::body::{Body, Entry, blame};
use crate::sampling::{PromptScope, Settings, Stage};
use crate::value::Value;

const RANGES: [(&str, Range); 13] = [
    ("temperature", Clamps(0.0, INF)),
    ("dynatemp_range", Clamps(0.0, INF)),
    ("top_n_sigma", Clamps(0.0, INF)),
    ("top_p", Clamps(0.0, 1.0)),
    ("min_p", Clamps(0.0, 1.0)),
    ("typical_p", Clamps(0.0, 1.0)),
    ("xtc_probability", Clamps(0.0, 1.0)),
    ("xtc_threshold", Clamps(0.0, 1.0)),
    ("mirostat", Clamps(0.0, 2.0)),
    ("adaptive_target", Clamps(0.0, 1.0)),
    ("adaptive_decay", Requires(0.0, 0.99)),
    ("penalty_window", Requires(-1.0, INF)),
    ("dry_window", Requires(-1.0, INF)),
];

pub fn read(body: &mut Body, tokenizer: Option<&dyn Tokenizer>) -> Result<Settings> {
    use Stage::*;
    let mut settings = Settings {
        temperature: 0.8,
        top_k: 40,
        top_p: 0.95,
        min_p: 0.05,
        penalty_window: Some(64),
        dry_window: Some(64),
        prompt_counts_for: PromptScope { repeat: true, frequency: true, presence: true, dry: true },
        order: vec![Penalties, Dry, TopNSigma, TopK, Typical, TopP, MinP, Xtc, Temperature],
        ..Settings::default()
    };
    let keys_are_texts =
        body.take("logit_bias_type").is_some_and(|entry| entry.value == "tokens".into());
    if let Some(entry) = body.take("logit_bias") {
        let biases = biases(body, &entry, keys_are_texts, tokenizer).map_err(blame(entry.key))?;
        body.derive(&entry, "logit_bias", biases)?;
    }
    let mut is_adaptive = body.get("order").is_some();
    if let Some(entry) = body.take("samplers") {
        let stages = samplers(body, &entry)?;
        is_adaptive = stages.contains(&None);
        body.derive(&entry, "order", stages.into_iter().flatten().map(Stage::name).collect())?;
    }
    for entry in body.entries.iter_mut().filter(|entry| entry.meaning == "dry_breakers") {
        if let Value::List(breakers) = &mut entry.value {
            breakers.retain(|breaker| !breaker.is_empty());
        }
    }
    apply(body, &mut settings, &RANGES)?;
    if settings.dry_base < 1.0 {
        settings.dry_base = Settings::default().dry_base;
    }
    if body.flag("ignore_eos")? == Some(true) {
        settings.min_tokens = MAX_HISTORY;
    }
    turn_off_unlisted(&mut settings, is_adaptive);
    Ok(settings)
}

/// A key is an id or a text, all of whose tokens get the bias. `false` bans them.
fn biases(
    body: &Body,
    entry: &Entry,
    keys_are_texts: bool,
    tokenizer: Option<&dyn Tokenizer>,
) -> Result<Value> {
    // Only an object's keys have to spell ids as text. In a pair, "12" is a text.
    let spells_ids = matches!(entry.value, Value::Object(_)) && !keys_are_texts;
    let id = |key: &Value| key.spelt_integer().filter(|_| spells_ids);
    let pairs = entry.value.pairs(entry.key, MAX_IDS)?;
    let texts: Vec<_> = pairs
        .iter()
        .filter(|pair| id(pair.0).is_none())
        .filter_map(|pair| pair.0.as_text())
        .collect();
    check_texts(entry.key, &texts)?;
    let (mut encoded, mut biases) =
        (encode_all(body, entry.key, &texts, tokenizer)?.into_iter(), Vec::new());
    for (key, bias) in pairs {
        let bias = if *bias == Value::Bool(false) { Value::Float(-INF) } else { bias.clone() };
        match id(key).unwrap_or_else(|| key.clone()) {
            Value::Int(..0) => {}
            Value::Text(_) => {
                biases.extend(
                    encoded.next().into_iter().flatten().map(|token| (token.into(), bias.clone())),
                );
            }
            key => biases.push((key, bias)),
        }
    }
    Ok(Value::Object(biases))
}

/// A stage that `samplers` leaves out is off. With mirostat, the only stage is a fixed temperature.
fn turn_off_unlisted(settings: &mut Settings, is_adaptive: bool) {
    let off = Settings::default();
    if settings.mirostat > 0 {
        (settings.order, settings.dynatemp_range) = (vec![Stage::Temperature], 0.0);
        (settings.tail_free, settings.top_a) = (off.tail_free, off.top_a);
        (settings.smoothing_factor, settings.smoothing_curve) =
            (off.smoothing_factor, off.smoothing_curve);
    }
    if !is_adaptive || settings.mirostat > 0 {
        settings.adaptive_target = None;
    }
    macro_rules! unless_listed {
        ($($stage:ident: $($field:ident)+,)+) => {$(
            if !settings.order.contains(&Stage::$stage) {
                $(settings.$field = off.$field;)+
            }
        )+};
    }
    unless_listed! {
        Penalties: repeat_penalty frequency_penalty presence_penalty,
        Dry: dry_multiplier,
        TopNSigma: top_n_sigma,
        TopK: top_k,
        Typical: typical_p,
        TopP: top_p,
        MinP: min_p,
        Xtc: xtc_probability,
        Temperature: temperature dynatemp_range,
    }
}
