//! The keys of a body that are about the request, and not about sampling.

use super::body::{Body, refusal};
use super::grammars::read_grammars;
use super::keys::Dialect;
use super::spec::RequestOptions;
use super::tools::read_tools;
use crate::Salt;
use crate::error::{Error, Result, ensure};
use crate::limits::{MAX_CHOICES, MAX_HISTORY, MAX_PATTERN_BYTES, MAX_PREDICTION, MAX_TEXTS};
use crate::sampling::{LogprobMode, LogprobRequest, Phrase};
use crate::text::{BannedStrings, StopStrings};
use crate::value::Value;

/// The most alternatives that OpenAI reports for a token.
const MOST_OPENAI_LOGPROBS: i128 = 20;

fn integer_in(key: &str, value: Value, low: i128, high: i128) -> Result<i128> {
    let excerpt = value.excerpt();
    match value.whole() {
        Value::Int(number) if (low..=high).contains(&number) => Ok(number),
        _ if low == i128::MIN => {
            Err(Error::Invalid(format!("{key} must be an integer, got {excerpt}")))
        }
        _ if high == i128::MAX => {
            Err(Error::Invalid(format!("{key} must be an integer from {low} up, got {excerpt}")))
        }
        _ => Err(Error::Invalid(format!(
            "{key} must be an integer from {low} to {high}, got {excerpt}"
        ))),
    }
}

pub fn read_choices(body: &mut Body) -> Result<usize> {
    let most = if body.dialect == Dialect::Tokendraw { MAX_CHOICES } else { MAX_TEXTS };
    Ok(body.read_as("n", |key, value| integer_in(key, value, 1, most as i128))?.unwrap_or(1)
        as usize)
}

/// For our own server every integer is a seed, by its last 64 bits. For the others -1 asks for a random one.
pub fn read_seed(body: &mut Body) -> Result<Option<u64>> {
    let dialect = body.dialect;
    let (low, high) = match dialect {
        Dialect::Tokendraw => (i128::MIN, i128::MAX),
        Dialect::OpenAi => (i64::MIN.into(), u64::MAX.into()),
        _ => (-1, u64::MAX.into()),
    };
    let seed = body.read_as("seed", |key, value| integer_in(key, value, low, high))?;
    let is_random = |seed: i128| match dialect {
        Dialect::Tokendraw => false,
        Dialect::LlamaCpp => seed == -1 || seed == u32::MAX.into(),
        _ => seed == -1,
    };
    Ok(seed.filter(|&seed| !is_random(seed)).map(|seed| seed as u64))
}

/// -1 is no limit. Our own server takes that under llama.cpp's name alone.
pub fn read_max_tokens(body: &mut Body) -> Result<Option<usize>> {
    let is_ours = body.dialect == Dialect::Tokendraw;
    let low = |key: &str| if is_ours && key != "n_predict" { 0 } else { -1 };
    let limit =
        body.read_as("max_tokens", |key, value| integer_in(key, value, low(key), i128::MAX))?;
    Ok(limit.map(|limit| usize::try_from(limit).unwrap_or(MAX_HISTORY).min(MAX_HISTORY)))
}

fn texts(key: &str, value: Value) -> Result<Vec<String>> {
    value.check_length(key, MAX_PATTERN_BYTES)?;
    let text = |value| if let Value::Text(text) = value { Some(text) } else { None };
    let texts = match value {
        Value::List(items) => items.into_iter().map(text).collect(),
        other => text(other).map(|text| vec![text]),
    };
    texts.ok_or_else(|| Error::Type(format!("{key} must be a text or a list of texts")))
}

/// A body with no prompt may be for a chat, whose messages its host has.
pub fn read_options(body: &mut Body, is_chat: bool, has_prompt: bool) -> Result<RequestOptions> {
    let skips_empty = body.dialect == Dialect::LlamaCpp;
    let stop = body.read_as("stop", |key, value| {
        let mut stop = texts(key, value)?;
        stop.retain(|text| !(skips_empty && text.is_empty()));
        StopStrings::new(stop.clone()).map(|_| stop)
    })?;
    let ignores_case = body.flag("banned_strings_ignore_case")?.unwrap_or(false);
    let banned_strings = body.read_as("banned_strings", |key, value| {
        let banned = texts(key, value)?;
        BannedStrings::new(banned.clone(), ignores_case).map(|_| banned)
    })?;
    let cache_salt = body.read_as("cache_salt", |key, value| {
        let salt = value.text(key)?.as_bytes();
        Salt::new(salt).map(|_| salt.to_vec())
    })?;
    // A completion gets the start token, and a chat has its template's.
    if body.flag("add_special_tokens")?.is_some_and(|adds| adds == is_chat) {
        body.unread.push("add_special_tokens".into());
    }
    Ok(RequestOptions {
        stop: stop.unwrap_or_default(),
        banned_strings: banned_strings.unwrap_or_default(),
        banned_strings_ignore_case: ignores_case,
        heal_prompt: body.flag("heal_prompt")?.unwrap_or(false),
        logprobs: read_logprobs(body)?,
        grammars: read_grammars(body)?,
        tools: read_tools(body)?,
        template: read_template(body, is_chat || !has_prompt)?,
        prediction: body.read_as("prediction", read_prediction)?,
        cache_salt,
        ..RequestOptions::default()
    })
}

/// OpenAI's object, whose content is a text or text parts. That content alone will do too, as will token ids.
fn read_prediction(key: &str, value: Value) -> Result<Phrase> {
    if let Some(kind) = value.get("type").filter(|&kind| *kind != "content".into()) {
        return Err(Error::Invalid(format!(
            "{key} must have the type \"content\", got {}",
            kind.excerpt()
        )));
    }
    let content = value.get("content").unwrap_or(&value);
    if let Value::Text(text) = content {
        return Ok(Phrase::Text(text.clone()));
    } else if !matches!(content, Value::List(_) | Value::Overlong(_)) {
        return Err(
            content.wrong_type(&format!("the content of {key}"), "a text, text parts or token ids")
        );
    }
    let items = content.list(key, MAX_PREDICTION)?;
    if let Some(Value::Object(_)) = items.first() {
        let name = format!("the text of each part of {key}");
        let texts = items.iter().map(|part| part.get("text").unwrap_or(&Value::Null).text(&name));
        return texts.collect::<Result<_>>().map(Phrase::Text);
    }
    items.iter().map(|item| item.id(key)).collect::<Result<_>>().map(Phrase::Tokens)
}

/// `logprobs` is a flag beside `top_logprobs` in a chat, and a count in a completion.
fn read_logprobs(body: &mut Body) -> Result<Option<LogprobRequest>> {
    let dialect = body.dialect;
    let most = if matches!(dialect, Dialect::OpenAi | Dialect::Tokendraw) {
        MOST_OPENAI_LOGPROBS
    } else {
        i32::MAX.into()
    };
    let alternatives =
        body.read_as("top_logprobs", |key, value| integer_in(key, value, 0, most))?;
    let unless_given = if dialect == Dialect::LlamaCpp { MOST_OPENAI_LOGPROBS } else { 0 };
    let top = body.read_as("logprobs", |key, value| match value.whole() {
        Value::Bool(is_on) => Ok(is_on.then_some(alternatives.unwrap_or(unless_given))),
        Value::Int(0) if dialect == Dialect::LlamaCpp => Ok(None),
        Value::Int(-1) if dialect == Dialect::Vllm => Ok(Some(most)),
        Value::Int(count) if (0..=most).contains(&count) => Ok(Some(count)),
        _ => Err(Error::Invalid(format!("{key} must be true, false or from 0 to {most}"))),
    })?;
    let top = top.flatten();
    if alternatives > Some(0) && top != alternatives {
        return Err(refusal("top_logprobs", "needs logprobs to be true"));
    }
    let mode = body.read_as("logprob_mode", |key, value| value.text(key)?.parse())?;
    let usual = if body.flag("post_sampling_probs")? == Some(true) {
        LogprobMode::Final
    } else {
        LogprobMode::Raw
    };
    Ok(top.map(|top| LogprobRequest::new(top as usize, mode.unwrap_or(usual))))
}

/// Of the reasoning efforts, only "none" means the same to every template: it turns thinking off.
fn read_template(body: &mut Body, is_chat: bool) -> Result<Option<Value>> {
    let given = body.read_as("chat_template_kwargs", |key, value| {
        ensure!(is_chat, "{key} needs messages");
        let Value::Object(arguments) = value else {
            return Err(value.wrong_type(key, "an object"));
        };
        Ok(arguments)
    })?;
    let mut arguments = given.unwrap_or_default();
    match body.take("reasoning_effort") {
        Some(effort) if effort.value != "none".into() || !is_chat => {
            body.unread.push(effort.key.into())
        }
        Some(effort) => {
            match arguments.iter().find(|argument| argument.0 == "enable_thinking".into()) {
                None => arguments.push(("enable_thinking".into(), Value::Bool(false))),
                Some((_, Value::Bool(false))) => {}
                Some(_) => return Err(refusal(effort.key, "and enable_thinking disagree")),
            }
        }
        None => {}
    }
    Ok((!arguments.is_empty()).then_some(Value::Object(arguments)))
}
