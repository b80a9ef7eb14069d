//! A body's `prompt` or `messages`.

use super::body::{Body, Scope, blame, refusal};
use super::keys::Dialect;
use super::spec::Prompt;
use crate::error::Result;
use crate::limits::{MAX_CHOICES, MAX_MESSAGES, MAX_SERVER_MESSAGES, MAX_TEXTS};
use crate::value::Value;

/// Chat templates know OpenAI's developer as the system.
const ROLES: [(&str, &str); 5] = [
    ("system", "system"),
    ("developer", "system"),
    ("user", "user"),
    ("assistant", "assistant"),
    ("tool", "tool"),
];
/// The fields beside the role and the content, each with the role that may have it.
const FIELDS: [(&str, &str); 5] = [
    ("tool_calls", "assistant"),
    ("refusal", "assistant"),
    ("reasoning_content", "assistant"),
    ("reasoning", "assistant"),
    ("tool_call_id", "tool"),
];
/// What client libraries keep on a message for their own use. A template may write a `name` where the
/// role goes, so that stays behind too.
const MESSAGE_LABELS: [&str; 7] =
    ["name", "id", "type", "parsed", "annotations", "cache_control", "provider_specific_fields"];

pub fn read_prompts(body: &mut Body) -> Result<Vec<Prompt>> {
    let is_ours = body.dialect == Dialect::Tokendraw;
    match (body.take("prompt"), body.take("messages")) {
        (None, None) => Ok(Vec::new()),
        (Some(_), Some(_)) => {
            Err(refusal("messages", "make this a chat, and prompt is for the other route"))
        }
        (Some(prompt), None) => completions(prompt.value, is_ours),
        (None, Some(messages)) => Ok(vec![Prompt::Chat(chat(messages.value, is_ours)?)]),
    }
}

fn completions(given: Value, is_ours: bool) -> Result<Vec<Prompt>> {
    given.check_length("prompt", Scope::longest_list("prompt")).map_err(blame("prompt"))?;
    let one = |value: Value| match value {
        Value::Text(text) => Some(Prompt::Text(text)),
        Value::List(ids) => {
            ids.iter().map(|id| id.id("prompt").ok()).collect::<Option<_>>().map(Prompt::Tokens)
        }
        _ => None,
    };
    let prompts = match given {
        Value::List(items)
            if items.first().is_some_and(|first| !matches!(first, Value::Int(_))) =>
        {
            let are_texts = items.iter().all(|item| item.as_text().is_some());
            let are_lists = items.iter().all(|item| matches!(item, Value::List(_)));
            let fits = (are_texts && items.len() <= MAX_TEXTS)
                || (are_lists && items.len() <= MAX_CHOICES);
            items.into_iter().map(|item| one(item).filter(|_| fits)).collect()
        }
        other => one(other).map(|prompt| vec![prompt]),
    };
    let several = match is_ours {
        true => format!("up to {MAX_CHOICES} of either in a list"),
        false => format!("a list of up to {MAX_TEXTS} texts or {MAX_CHOICES} lists"),
    };
    prompts.ok_or_else(|| {
        refusal("prompt", format!("must be a text, a list of token ids, or {several}"))
    })
}

/// Other dialects leave the meaning of a message's fields to the template.
fn chat(given: Value, is_ours: bool) -> Result<Vec<Value>> {
    let most = if is_ours { MAX_SERVER_MESSAGES } else { MAX_MESSAGES };
    let messages = match given {
        Value::List(messages) if (1..=most).contains(&messages.len()) => messages,
        Value::List(_) | Value::Overlong(_) => {
            return Err(refusal("messages", format!("must be 1 to {most} messages")));
        }
        _ => return Err(refusal("messages", format!("must be 1 to {most} messages, in a list"))),
    };
    let checked = |(place, message): (usize, Value)| {
        let name = |field: &str| format!("messages[{place}]{field}");
        match &message {
            Value::Object(fields) if is_ours => plain_message(&message, fields, name),
            Value::Object(_) if message.get("role").and_then(Value::as_text).is_some() => {
                check_content(&message, &name(".content")).map(|()| message)
            }
            _ => Err(refusal(&name(""), "must be an object with a role and content")),
        }
    };
    messages.into_iter().enumerate().map(checked).collect()
}

const TEXT_ONLY: &str = "must be text, and not null, audio, an image or a file";

/// An assistant's turn may hold tool calls alone.
fn check_content(message: &Value, name: &str) -> Result<()> {
    let is_text = match message.get("content").unwrap_or(&Value::Null) {
        Value::Null => message.get("role") == Some(&"assistant".into()),
        Value::List(parts) => parts.iter().all(|part| {
            part.get("text").or(part.get("refusal")).unwrap_or(part).as_text().is_some()
        }),
        content => content.as_text().is_some(),
    };
    if is_text { Ok(()) } else { Err(refusal(name, TEXT_ONLY)) }
}

/// Only a known role, a text and the known fields reach the template.
fn plain_message(
    message: &Value,
    fields: &[(Value, Value)],
    name: impl Fn(&str) -> String,
) -> Result<Value> {
    let (given, mut kept) = (message.get("role").and_then(Value::as_text), Vec::new());
    for (key, value) in fields.iter().filter(|field| field.1 != Value::Null && !field.1.is_empty())
    {
        let key = key.as_text().unwrap_or_default();
        if FIELDS.contains(&(key, given.unwrap_or_default())) {
            check_field(key, value, &name(&format!(".{key}")))?;
            kept.push((key.into(), value.clone()));
        } else if !["role", "content"].contains(&key) && !MESSAGE_LABELS.contains(&key) {
            return Err(refusal(&name(&format!(".{key:.60}")), "is not supported by this server"));
        }
    }
    let Some((_, role)) = ROLES.into_iter().find(|role| Some(role.0) == given) else {
        return Err(refusal(
            &name(".role"),
            format!("must be one of {}", ROLES.map(|role| role.0).join(", ")),
        ));
    };
    let content = match message.get("content").unwrap_or(&Value::Null) {
        Value::List(parts) => {
            // A part's text is under the key that its type names.
            let texts = parts.iter().map(|part| {
                let kind = part.get("type")?.as_text()?;
                part.get(kind)?.as_text().filter(|_| ["text", "refusal"].contains(&kind))
            });
            texts.collect::<Option<Vec<_>>>().map(|texts| texts.join("\n"))
        }
        Value::Null if role == "assistant" && !kept.is_empty() => Some(String::new()),
        content => content.as_text().map(Into::into),
    };
    let content = content.ok_or_else(|| refusal(&name(".content"), TEXT_ONLY))?;
    let basics = [("role".into(), role.into()), ("content".into(), Value::Text(content))];
    Ok(Value::Object(basics.into_iter().chain(kept).collect()))
}

fn check_field(key: &str, value: &Value, name: &str) -> Result<()> {
    let is_call = |call: &Value| {
        call.get("function").and_then(|function| function.get("name")?.as_text()).is_some()
    };
    match (key, value) {
        ("tool_calls", Value::List(calls)) if calls.iter().all(is_call) => Ok(()),
        ("tool_calls", _) => {
            Err(refusal(name, "must be a list of calls, each with a function and its name"))
        }
        _ => value.text(name).map(drop).map_err(blame(name)),
    }
}
