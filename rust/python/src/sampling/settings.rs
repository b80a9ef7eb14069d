use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyString;
use tokendraw_core::limits::MAX_HISTORY;
use tokendraw_core::sampling::{self as core, Phrase, PromptScope, Settings};

use crate::convert::{count, each, id, ids, integer, real};
use crate::errors::{require, run, wrong_type};

/// The validated form of a `tokendraw.Settings`.
#[pyclass(frozen, module = "tokendraw._native")]
pub struct Plan(Arc<core::Plan>);

impl Plan {
    pub fn of(settings: &Bound<PyAny>) -> PyResult<Arc<core::Plan>> {
        let plan = settings.getattr("_plan").ok().and_then(|plan| plan.cast_into::<Self>().ok());
        plan.map(|plan| plan.get().0.clone())
            .ok_or_else(|| wrong_type("settings", "a tokendraw.Settings", settings))
    }
}

fn optional<T>(
    convert: fn(&str, &Bound<PyAny>) -> PyResult<T>,
) -> impl Fn(&str, &Bound<PyAny>) -> PyResult<Option<T>> {
    move |name, value| (!value.is_none()).then(|| convert(name, value)).transpose()
}

fn list<T>(
    convert: impl Fn(&str, &Bound<PyAny>) -> PyResult<T>,
) -> impl Fn(&str, &Bound<PyAny>) -> PyResult<Vec<T>> {
    move |name, value| each(name, "a sequence", value, MAX_HISTORY, |item| convert(name, item))
}

fn window(name: &str, value: &Bound<PyAny>) -> PyResult<Option<usize>> {
    let length = optional(integer)(name, value)?.unwrap_or(-1);
    require!(length >= -1, "{name} must be None, -1, or 0 or more, got {length}");
    Ok(usize::try_from(length).ok())
}

fn flag(name: &str, value: &Bound<PyAny>) -> PyResult<bool> {
    value.extract().map_err(|_| wrong_type(name, "True or False", value))
}

fn top_k(name: &str, value: &Bound<PyAny>) -> PyResult<usize> {
    Ok(usize::try_from(integer(name, value)?).unwrap_or(0))
}

fn ids_or_none(name: &str, value: &Bound<PyAny>) -> PyResult<Vec<u32>> {
    optional(ids)(name, value).map(Option::unwrap_or_default)
}

fn text(name: &str, value: &Bound<PyAny>) -> PyResult<String> {
    value
        .cast::<PyString>()
        .map_err(|_| wrong_type(&format!("each of {name}"), "a string", value))?
        .extract()
}

fn phrase(name: &str, value: &Bound<PyAny>) -> PyResult<Phrase> {
    if value.is_instance_of::<PyString>() {
        text(name, value).map(Phrase::Text)
    } else {
        ids(name, value).map(Phrase::Tokens)
    }
}

fn bias(name: &str, value: &Bound<PyAny>) -> PyResult<Vec<(u32, f64)>> {
    list(|name, pair| Ok((id(name, &pair.get_item(0)?)?, real(name, &pair.get_item(1)?)?)))(
        name,
        &value.call_method0("items")?,
    )
}

fn scope(name: &str, value: &Bound<PyAny>) -> PyResult<PromptScope> {
    const KNOWN: [&str; 4] = ["repeat", "frequency", "presence", "dry"];
    let given = list(text)(name, value)?;
    for item in &given {
        require!(
            KNOWN.contains(&item.as_str()),
            "{name} must hold names among {KNOWN:?}, got {item:?}"
        );
    }
    let [repeat, frequency, presence, dry] =
        KNOWN.map(|known| given.iter().any(|item| item == known));
    Ok(PromptScope { repeat, frequency, presence, dry })
}

#[pymethods]
impl Plan {
    #[new]
    fn new(settings: &Bound<PyAny>) -> PyResult<Self> {
        macro_rules! read {
            ($($convert:expr => $($field:ident)+),+ $(,)?) => {
                Settings { $($($field: $convert(stringify!($field), &settings.getattr(stringify!($field))?)?,)+)+ }
            };
        }
        let stage = |name: &str, value: &Bound<PyAny>| {
            text(name, value).and_then(|name| run(|| name.parse()))
        };
        let mut read = read! {
            real => temperature dynatemp_range dynatemp_exponent top_n_sigma top_p min_p typical_p
                epsilon_cutoff eta_cutoff xtc_probability xtc_threshold repeat_penalty
                frequency_penalty presence_penalty dry_multiplier dry_base mirostat_tau mirostat_eta
                adaptive_decay smoothing_factor smoothing_curve tail_free top_a,
            count => min_keep dry_allowed_length no_repeat_ngram min_tokens mirostat loop_repeats
                loop_min_length loop_max_length,
            window => penalty_window dry_window,
            top_k => top_k,
            flag => min_tokens_holds_stops,
            optional(count) => vocab_size reasoning_budget,
            optional(real) => adaptive_target top_h,
            list(phrase) => dry_breakers,
            phrase => reasoning_start reasoning_end reasoning_message,
            list(ids) => banned_sequences,
            list(stage) => order,
            bias => logit_bias,
            scope => prompt_counts_for,
            ids_or_none => eos_tokens,
        };
        read.eos_tokens.extend(ids("stop_tokens", &settings.getattr("stop_tokens")?)?);
        run(|| core::Plan::new(read)).map(Self)
    }
}
