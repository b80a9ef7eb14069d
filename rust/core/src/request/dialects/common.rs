//! The rules that all dialects share, and the keys that stand for other keys.

use crate::error::{Error, Result, ensure};
use crate::limits::{MAX_IDS, MAX_NAMES, MAX_TEXT_CHARACTERS, MAX_TEXTS};
use crate::model::{Encoding, Tokenizer};
use crate::request::body::{Body, Entry, blame, refusal};
use crate::request::keys::Dialect;
use crate::sampling::{FieldKind, Settings, Stage};
use crate::value::Value;

pub const INF: f64 = f64::INFINITY;
/// The least number above 0.
pub const TINY: f64 = 5e-324;

/// What a system does with a number outside its range.
#[derive(Clone, Copy)]
pub enum Range {
    Clamps(f64, f64),
    Requires(f64, f64),
}

/// The stages of koboldcpp and text-generation-webui, which front ends send to every server.
const SHARED_RANGES: [(&str, Range); 4] = [
    ("tail_free", Range::Clamps(0.0, 1.0)),
    ("top_a", Range::Clamps(0.0, INF)),
    ("smoothing_factor", Range::Clamps(0.0, INF)),
    ("min_keep", Range::Clamps(1.0, INF)),
];

/// Takes every entry that is a setting, and holds it to the system's `ranges`.
pub fn apply(body: &mut Body, settings: &mut Settings, ranges: &[(&str, Range)]) -> Result<()> {
    let (system, field) =
        (body.dialect.system(), |name| Settings::FIELDS.iter().find(|field| field.name == name));
    for Entry { meaning, key, mut value, .. } in
        body.entries.extract_if(.., |entry| field(entry.meaning).is_some())
    {
        let range = ranges.iter().chain(&SHARED_RANGES).find(|range| range.0 == meaning);
        match (range.map(|range| range.1), value.as_number()) {
            (Some(Range::Clamps(low, high)), Some(number)) if number < low || number > high => {
                value = Value::Float(number.clamp(low, high));
            }
            (Some(Range::Requires(low, high)), Some(number)) if !(low..=high).contains(&number) => {
                let range = match (low == TINY, high == INF) {
                    (true, true) => "above 0".into(),
                    (true, false) => format!("above 0 and at most {high}"),
                    (false, true) => format!("{low} or more"),
                    (false, false) => format!("from {low} to {high}"),
                };
                return Err(refusal(
                    key,
                    format!("must be {range} for {system}, got {}", value.excerpt()),
                ));
            }
            _ => {}
        }
        if field(meaning).is_some_and(|field| field.kind == FieldKind::Integer) {
            value = value.whole();
        }
        settings.set(meaning, key, &value).map_err(blame(key))?;
    }
    Ok(())
}

/// Replaces each key that is another way to give some settings.
pub fn translate(body: &mut Body) -> Result<()> {
    if let Some(entry) = body.take("eos_token_id") {
        let is_list = matches!(entry.value, Value::List(_) | Value::Overlong(_));
        let ids =
            if is_list { entry.value.clone() } else { Value::List(vec![entry.value.clone()]) };
        body.derive(&entry, "eos_tokens", ids)?;
    }
    if let Some(entry) = body.take("reasoning_budget_end_tags") {
        match entry.value.list(entry.key, MAX_NAMES).map_err(blame(entry.key))? {
            [tag] => body.derive(&entry, "reasoning_end", tag.clone())?,
            _ if body.get("reasoning_budget").is_none_or(|budget| *budget == Value::Null) => {}
            _ => {
                return Err(body.cannot(
                    entry.key,
                    "several reasoning_budget_end_tags",
                    "give one",
                ));
            }
        }
    }
    if let Some(entry) = body.take("repetition_detection") {
        for (meaning, count) in loops(body, &entry).map_err(blame(entry.key))? {
            body.derive(&entry, meaning, Value::Int(count as i128))?;
        }
    }
    if body.dialect != Dialect::LlamaCpp
        && let Some(entry) = body.take("samplers")
    {
        let stages = samplers(body, &entry)?.into_iter().flatten();
        body.derive(&entry, "order", stages.map(Stage::name).collect())?;
    }
    if let Some(best_of) = body.read_as("best_of", |key, value| value.whole().integer(key))?
        && best_of as f64 > body.get("n").and_then(Value::as_number).unwrap_or(1.0)
    {
        return Err(body.cannot(
            "best_of",
            "best_of",
            "draw several texts with Sampler.fork and rank them",
        ));
    }
    Ok(())
}

/// vLLM's `repetition_detection`, which is off without a `max_pattern_size`.
fn loops(body: &Body, Entry { key, value, .. }: &Entry) -> Result<Vec<(&'static str, usize)>> {
    const NAMES: [&str; 3] = ["min_count", "min_pattern_size", "max_pattern_size"];
    let Value::Object(fields) = value else { return Err(value.wrong_type(key, "a dict")) };
    let is_known = |name: &Value| name.as_text().is_some_and(|name| NAMES.contains(&name));
    if let Some((unknown, _)) = fields.iter().find(|field| !is_known(&field.0)) {
        return Err(body.cannot(key, &format!("{} in {key}", unknown.excerpt()), ""));
    }
    let [repeats, shortest, longest] = NAMES.map(|name| {
        let given = value.get(name).filter(|count| **count != Value::Null);
        given.map_or(Ok(0), |count| count.clone().whole().count(name))
    });
    let (repeats, shortest, longest) = (repeats?, shortest?, longest?);
    ensure!(
        shortest <= longest && (longest == 0 || repeats >= 2),
        "{key} must have a min_count of 2 or more, and a min_pattern_size within its max_pattern_size, got {}",
        value.excerpt()
    );
    let fields = [
        ("loop_repeats", repeats),
        ("loop_min_length", shortest.max(1)),
        ("loop_max_length", longest),
    ];
    Ok(if longest > 0 { fields.into() } else { Vec::new() })
}

/// llama.cpp's letter and names for each stage. `None` is adaptive-p, which has no place in our order.
const SAMPLERS: [(&[&str], Option<Stage>); 11] = [
    (&["e", "penalties"], Some(Stage::Penalties)),
    (&["d", "dry"], Some(Stage::Dry)),
    (&["s", "topnsigma"], Some(Stage::TopNSigma)),
    (&["k", "topk"], Some(Stage::TopK)),
    (&["f", "tfsz", "tfs"], Some(Stage::TailFree)),
    (&["y", "typp", "typ", "typical", "typicalp"], Some(Stage::Typical)),
    (&["p", "topp", "nucleus"], Some(Stage::TopP)),
    (&["m", "minp"], Some(Stage::MinP)),
    (&["x", "xtc"], Some(Stage::Xtc)),
    (&["t", "temperature", "temp"], Some(Stage::Temperature)),
    (&["a", "adaptivep"], None),
];

/// llama.cpp's `samplers`: a list of names, names between semicolons, or letters.
pub fn samplers(body: &Body, Entry { key, value, .. }: &Entry) -> Result<Vec<Option<Stage>>> {
    let names = match value.as_text() {
        Some(text) if text.contains([';', '_']) => text.split(';').take(MAX_NAMES + 1).collect(),
        Some(text) => text.split_inclusive(|_| true).take(MAX_NAMES + 1).collect(),
        None => value.clone(),
    };
    let mut stages = Vec::new();
    for name in names.list(key, MAX_NAMES).map_err(blame(key))? {
        let plain = name.as_text().unwrap_or("?").to_lowercase().replace(['_', '-'], "");
        let stage =
            SAMPLERS.iter().find(|known| known.0.contains(&plain.as_str())).map(|known| known.1);
        match stage {
            Some(stage) if !stages.contains(&stage) => stages.push(stage),
            _ => {
                let advice = if stage.is_some() { "it comes twice" } else { "" };
                return Err(body.cannot(key, &format!("{} in {key}", name.excerpt()), advice));
            }
        }
    }
    Ok(stages)
}

/// Tokenises the texts of one key, after refusing too many.
pub fn encode_all(
    body: &Body,
    key: &str,
    texts: &[&str],
    tokenizer: Option<&dyn Tokenizer>,
) -> Result<Vec<Vec<u32>>> {
    let encode = |text: &&str| match tokenizer {
        Some(tokenizer) => tokenizer.encode(text, Encoding::Fragment),
        None => Err(body.cannot(
            key,
            &format!("the text {text:.60?} in {key}"),
            "pass tokenizer=, or give token ids",
        )),
    };
    texts.iter().map(encode).collect()
}

pub fn check_texts(key: &str, texts: &[&str]) -> Result<()> {
    let characters: usize = texts.iter().map(|text| text.chars().count()).sum();
    ensure!(texts.len() <= MAX_TEXTS, "{key} may hold {MAX_TEXTS} texts, got {}", texts.len());
    ensure!(
        characters <= MAX_TEXT_CHARACTERS,
        "{key} may hold {MAX_TEXT_CHARACTERS} characters, got {characters}"
    );
    Ok(())
}

/// The keys that act on the settings as a whole, and the lists that add to one of theirs.
pub fn finish(
    body: &mut Body,
    settings: &mut Settings,
    tokenizer: Option<&dyn Tokenizer>,
) -> Result<()> {
    if body.flag("do_sample")? == Some(false) {
        settings.temperature = 0.0;
    }
    if body.flag("ignore_eos")? == Some(true) {
        settings.eos_tokens = Some(Vec::new());
    }
    if let Some(entry) = body.take("bad_words") {
        let banned = bad_words(body, &entry, tokenizer).map_err(blame(entry.key))?;
        settings.banned_sequences.extend(banned);
    }
    add_token_lists(body, settings)
}

/// vLLM drops the form after a space if it has another number of tokens, and so lets it be said. We ban both.
fn bad_words(
    body: &Body,
    Entry { key, value, .. }: &Entry,
    tokenizer: Option<&dyn Tokenizer>,
) -> Result<Vec<Vec<u32>>> {
    let words = value.list(key, MAX_IDS)?;
    ensure!(
        body.dialect != Dialect::Tokendraw || words.len() <= 1024,
        "{key} must be a list of up to 1024 texts"
    );
    let words = words.iter().map(|word| word.text("each of bad_words").map(str::trim_start));
    let words = words.collect::<Result<Vec<_>>>()?;
    check_texts(key, &words)?;
    ensure!(!words.contains(&""), "{key} must not hold an empty word");
    let forms: Vec<_> =
        words.iter().flat_map(|word| [word.to_string(), format!(" {word}")]).collect();
    let banned =
        encode_all(body, key, &forms.iter().map(String::as_str).collect::<Vec<_>>(), tokenizer)?;
    Ok(banned
        .into_iter()
        .collect::<indexmap::IndexSet<_, foldhash::fast::RandomState>>()
        .into_iter()
        .collect())
}

fn sequences(key: &str, value: &Value) -> Result<Vec<Vec<u32>>> {
    let mut holder = Settings::default();
    holder.set("banned_sequences", key, value).map(|()| holder.banned_sequences)
}

/// transformers' lists of banned and biased tokens. They may come from a model's defaults in any dialect.
fn add_token_lists(body: &mut Body, settings: &mut Settings) -> Result<()> {
    let ends = settings.eos_tokens.clone().unwrap_or_default();
    let words =
        body.read_as("bad_words_ids", |key, value| sequences(key, &value))?.unwrap_or_default();
    let is_just_an_end = |word: &Vec<u32>| matches!(word[..], [token] if ends.contains(&token));
    settings.banned_sequences.extend(words.into_iter().filter(|word| !is_just_an_end(word)));
    let suppressed = body.read_as("suppress_tokens", |key, value| {
        value
            .list(key, MAX_IDS)?
            .iter()
            .map(|token| Ok(vec![token.id(key)?]))
            .collect::<Result<Vec<_>>>()
    })?;
    settings.banned_sequences.extend(suppressed.unwrap_or_default());
    let Some(Entry { key, value, .. }) = body.take("sequence_bias") else { return Ok(()) };
    let mut add = || {
        let pairs = value.pairs(key, MAX_IDS)?;
        let keys = sequences(
            "the keys of sequence_bias",
            &pairs.iter().map(|pair| pair.0.clone()).collect(),
        )?;
        let mut biases: Vec<_> = settings
            .logit_bias
            .iter()
            .map(|&(token, bias)| (token.into(), Value::Float(bias)))
            .collect();
        for (sequence, (_, bias)) in keys.into_iter().zip(pairs) {
            match sequence[..] {
                [token] => biases.push((token.into(), bias.clone())),
                _ if bias.as_number() == Some(-INF) => settings.banned_sequences.push(sequence),
                _ => {
                    return Err::<_, Error>(body.cannot(
                        key,
                        "a finite sequence_bias on more than one token",
                        "",
                    ));
                }
            }
        }
        settings.set("logit_bias", key, &Value::Object(biases))
    };
    add().map_err(blame(key))
}
