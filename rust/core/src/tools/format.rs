//! How a model writes a tool call, and how that is found from its chat template.

use serde_json::Value as Json;

use super::pattern::Pattern;
use crate::error::{Error, Result, ensure};
use crate::limits::{MAX_NAMES, MAX_TAG};
use crate::storage::{Reader, Writer};
use crate::value::Value;

/// One way to write calls. The output ends with `opening`, the calls with a `separator` between them, and
/// `closing`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CallLayout {
    /// One call, with `$name`, then `$arguments`, and perhaps `$id`, which is nine letters and digits.
    pub call: String,
    /// The start of `opening` and `call` from which the model has begun a call.
    pub trigger: String,
    /// The text before the first call.
    pub opening: String,
    /// The text after the last call.
    pub closing: String,
    /// The text between two calls. White space alone stands for any white space. With `None`, an output has
    /// one call at most.
    pub separator: Option<String>,
    /// One argument, with `$key` and `$value`. With `None`, the arguments are a JSON object.
    pub parameter: Option<String>,
    /// Whether a call can only be the whole answer, as where its trigger is ordinary text.
    pub only_at_start: bool,
    /// What the model may write before `opening`, at the start of the answer.
    pub lead_in: String,
}

/// The layouts that a model may choose from, which share a trigger and a way of writing arguments.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ToolFormat {
    /// One of [`NAMES`](Self::NAMES), or empty for a host's own format.
    pub name: &'static str,
    pub(super) layouts: Vec<CallLayout>,
}

const PROBE_QUESTION: &str = "probe question";
const PROBE_ID: &str = "probe1234";
const PROBE_NAME: &str = "probe_tool";
const PROBE_ARGUMENT: [&str; 2] = ["probe_key", "probe value"];

/// Each layout with its format's name, and whether that name allows it where no template has chosen one.
fn known_layouts() -> Vec<(&'static str, CallLayout, bool)> {
    let tagged = |trigger: &str, call: &str, separator: &str| CallLayout {
        call: call.into(),
        trigger: trigger.into(),
        separator: Some(separator.into()),
        ..CallLayout::default()
    };
    let json = r#"{"name": "$name", "arguments": $arguments"#;
    let hermes =
        |gap| tagged("<tool_call>", &format!("<tool_call>{gap}{json}}}{gap}</tool_call>"), "\n");
    let xml = "<tool_call>\n<function=$name>\n$arguments</function>\n</tool_call>";
    let parameter = Some("<parameter=$key>\n$value\n</parameter>\n".into());
    let llama3 = CallLayout {
        call: r#"{"name": "$name", "parameters": $arguments}"#.into(),
        trigger: r#"{"name""#.into(),
        only_at_start: true,
        lead_in: "<|python_tag|>".into(),
        ..CallLayout::default()
    };
    let named = |id| tagged("[TOOL_CALLS]", &format!("[TOOL_CALLS]$name{id}[ARGS]$arguments"), "");
    let listed = |gap, id| CallLayout {
        opening: format!("[TOOL_CALLS]{gap}["),
        closing: "]".into(),
        ..tagged("[TOOL_CALLS]", &format!("{json}{id}}}"), ", ")
    };
    let id = r#", "id": "$id""#;
    vec![
        ("hermes", hermes("\n"), true),
        ("hermes", hermes(""), false),
        ("qwen-xml", CallLayout { parameter, ..tagged("<tool_call>", xml, "\n") }, true),
        ("llama3", llama3, true),
        ("mistral", named(""), true),
        ("mistral", named("[CALL_ID]$id"), true),
        ("mistral", listed("", ""), true),
        ("mistral", listed("", id), true),
        ("mistral", listed(" ", ""), true),
        ("mistral", listed(" ", id), true),
    ]
}

/// JSON with a space after each comma and colon, as templates write it.
fn spaced(json: &Json) -> String {
    let joined = |parts: Vec<String>| parts.join(", ");
    let member =
        |(key, value): (&String, _)| format!("{}: {}", Json::from(&key[..]), spaced(value));
    match json {
        Json::Array(items) => format!("[{}]", joined(items.iter().map(spaced).collect())),
        Json::Object(members) => format!("{{{}}}", joined(members.iter().map(member).collect())),
        scalar => scalar.to_string(),
    }
}

impl CallLayout {
    fn read(description: &[(Value, Value)]) -> Result<Self> {
        let mut layout = Self { separator: Some(String::new()), ..Self::default() };
        for (key, value) in description {
            let name = format!("tool_format's {:.60}", key.as_text().unwrap_or_default());
            let text = || value.text(&name).map(String::from);
            let optional = || (*value != Value::Null).then(text).transpose();
            match key.as_text() {
                Some("call") => layout.call = text()?,
                Some("trigger") => layout.trigger = text()?,
                Some("opening") => layout.opening = text()?,
                Some("closing") => layout.closing = text()?,
                Some("separator") => layout.separator = optional()?,
                Some("parameter") => layout.parameter = optional()?,
                Some("only_at_start") => layout.only_at_start = value.flag(&name)?,
                Some("lead_in") => layout.lead_in = text()?,
                _ => return Err(Error::Invalid(format!("{name} is no part of a format"))),
            }
        }
        Ok(layout)
    }

    /// What `read` takes.
    fn to_value(&self) -> Value {
        let Self { call, trigger, opening, closing, separator, parameter, only_at_start, lead_in } =
            self;
        Value::from(serde_json::json!({
            "call": call, "trigger": trigger, "opening": opening, "closing": closing, "separator": separator,
            "parameter": parameter, "only_at_start": only_at_start, "lead_in": lead_in,
        }))
    }

    /// The call's text before its arguments, and after them.
    pub(super) fn head_and_tail(&self) -> (Pattern, Pattern) {
        let (head, tail) = self.call.split_once("$arguments").unwrap_or((&self.call, ""));
        (Pattern::new(head), Pattern::new(tail))
    }

    /// An argument's text before its key, before its value, and after that.
    pub(super) fn parameter_parts(&self) -> Option<[&str; 3]> {
        let (before, rest) = self.parameter.as_ref()?.split_once("$key")?;
        rest.split_once("$value").map(|(between, after)| [before, between, after])
    }

    /// All its own text.
    pub(super) fn texts(&self) -> impl Iterator<Item = &String> {
        let texts = [&self.call, &self.opening, &self.closing, &self.lead_in];
        texts.into_iter().chain(&self.separator).chain(&self.parameter)
    }

    fn check(&self) -> Result<()> {
        let longest = self.texts().map(String::len).max().unwrap_or(0);
        ensure!(
            longest <= MAX_TAG,
            "a text of tool_format may have {MAX_TAG} bytes, got {longest}"
        );
        let (head, tail) = self.head_and_tail();
        ensure!(
            self.call.matches("$arguments").count() == 1 && (head.names(), tail.names()) == (1, 0),
            "tool_format's call must have $name and then $arguments, once each"
        );
        ensure!(
            head.is_delimited() && tail.is_delimited(),
            "in tool_format's call, $name and $id must each be followed by some text"
        );
        let begins_a_word = |text: &str| text.starts_with(|first: char| !first.is_whitespace());
        ensure!(
            begins_a_word(&self.trigger)
                && format!("{}{}", self.opening, head.first_text()).starts_with(&self.trigger),
            "tool_format's trigger must be the start of its opening and call, and not white space"
        );
        let has_lead_in = !self.lead_in.is_empty();
        ensure!(
            !has_lead_in || (self.only_at_start && begins_a_word(&self.lead_in)),
            "tool_format's lead_in needs only_at_start, and must not begin with white space"
        );
        let is_delimited = |parts: [&str; 3]| {
            let (ours, tails) = (parts[0], tail.first_text());
            !(parts.contains(&"") || ours.starts_with(tails) || tails.starts_with(ours))
        };
        ensure!(
            self.parameter.is_none() || self.parameter_parts().is_some_and(is_delimited),
            "tool_format's parameter must have $key and then $value, with text around both, and the \
             call must go on with another text"
        );
        Ok(())
    }

    fn write(&self, calls: &[(&str, &str, &Json)]) -> String {
        let (head, tail) = self.head_and_tail();
        let write = |&(id, name, arguments): &(&str, &str, &Json)| {
            let arguments = match (self.parameter_parts(), arguments.as_object()) {
                (Some([before, between, after]), Some(members)) => members
                    .iter()
                    .map(|(key, value)| {
                        let value = value.as_str().map_or_else(|| spaced(value), Into::into);
                        format!("{before}{key}{between}{value}{after}")
                    })
                    .collect(),
                _ => spaced(arguments),
            };
            head.write(name, id) + &arguments + &tail.write(name, id)
        };
        let calls: Vec<_> = calls.iter().map(write).collect();
        [&self.opening[..], &calls.join(self.separator.as_deref().unwrap_or("\n")), &self.closing]
            .concat()
    }

    /// Whether the probe's call is all that follows the generation prompt.
    fn is_written_by(&self, prompt: &str, with_call: &str) -> bool {
        let [key, value] = PROBE_ARGUMENT;
        let call = self.write(&[(PROBE_ID, PROBE_NAME, &serde_json::json!({key: value}))]);
        let bare = |text: &str| {
            let fillers = ["<think>", "</think>", &self.lead_in].into_iter();
            let text = fillers.fold(text.to_owned(), |text, filler| text.replace(filler, ""));
            text.split_whitespace().collect::<String>()
        };
        let turn = |text| str::rsplit_once(text, PROBE_QUESTION).map(|parts| parts.1);
        let before_call = turn(with_call).and_then(|turn| turn.split_once(&call));
        before_call.is_some_and(|parts| turn(prompt).map(bare) == Some(bare(parts.0)))
    }

    /// Whether a prompt shows the model a call of this shape, with other words in its blanks.
    fn is_taught_by(&self, prompt: &str) -> bool {
        let (head, tail) = self.head_and_tail();
        let texts = [&self.opening[..]].into_iter().chain(head.texts()).chain(tail.texts());
        // A blank may stand where the quotes around a name would.
        let mut texts = texts.map(|text| text.trim_matches(['"', ' ']));
        let is_shown =
            texts.try_fold(prompt, |rest, text| Some(rest.split_once(text)?.1)).is_some();
        is_shown && !self.only_at_start
    }
}

impl ToolFormat {
    /// The built-in formats.
    pub const NAMES: [&str; 4] = ["hermes", "qwen-xml", "llama3", "mistral"];

    /// The `tools` and the two `messages` to render for [`detect`](Self::detect).
    pub fn probe() -> Value {
        let [key, value] = PROBE_ARGUMENT;
        let properties = serde_json::json!({key: {"type": "string", "description": "A text."}});
        let parameters =
            serde_json::json!({"type": "object", "properties": properties, "required": [key]});
        let probe = serde_json::json!({
            "tools": [{
                "type": "function",
                "function": {"name": PROBE_NAME, "description": "A probe.", "parameters": parameters},
            }],
            "messages": [
                {"role": "user", "content": PROBE_QUESTION},
                {"role": "assistant", "content": "", "tool_calls": [{
                    "id": PROBE_ID,
                    "type": "function",
                    "function": {"name": PROBE_NAME, "arguments": {key: value}},
                }]},
            ],
        });
        probe.into()
    }

    /// A chat template's format, if it is one of ours, from two of its texts for the [`probe`](Self::probe):
    /// its first message with the generation prompt, and both messages.
    pub fn detect(prompt: &str, with_call: &str) -> Option<Self> {
        // Some templates tell the model how to call, and leave the calls out of the history.
        let is_written = with_call.contains(PROBE_ARGUMENT[1]);
        let is_its = |layout: &CallLayout| match is_written {
            true => layout.is_written_by(prompt, with_call),
            false => layout.is_taught_by(prompt),
        };
        let mut known = known_layouts().into_iter().filter(|_| prompt.contains(PROBE_NAME));
        let (name, layout, _) = known.find(|entry| is_its(&entry.1))?;
        // A template may give each call in the history an id that its model does not write.
        let without_id = ["[CALL_ID]$id", r#", "id": "$id""#].map(|id| layout.call.replace(id, ""));
        let shorter = without_id.into_iter().find(|call| *call != layout.call);
        let shorter = shorter.map(|call| CallLayout { call, ..layout.clone() });
        Some(Self { name, layouts: [layout].into_iter().chain(shorter).collect() })
    }

    /// The built-in format with one of the [`NAMES`](Self::NAMES).
    pub fn named(name: &str) -> Result<Self> {
        let name = Self::NAMES.into_iter().find(|known| *known == name).ok_or_else(|| {
            Error::Invalid(format!("tool_format must be one of {:?}, got {name:.60?}", Self::NAMES))
        })?;
        let known = known_layouts().into_iter().filter(|entry| entry.0 == name && entry.2);
        Ok(Self { name, layouts: known.map(|entry| entry.1).collect() })
    }

    /// A host's own format.
    pub fn new(layout: CallLayout) -> Result<Self> {
        layout.check().map(|()| Self { name: "", layouts: vec![layout] })
    }

    /// Reads a name, or an object with the fields of a [`CallLayout`].
    pub fn read(format: &Value) -> Result<Self> {
        match format {
            Value::Text(name) => Self::named(name),
            Value::Object(description) => Self::new(CallLayout::read(description)?),
            _ => Err(format.wrong_type("tool_format", "a name or a description")),
        }
    }

    /// Its very layouts, since a template may have chosen among those of its name.
    pub(crate) fn store(&self, writer: &mut Writer) {
        writer.text(self.name);
        writer.value(&self.layouts.iter().map(CallLayout::to_value).collect());
    }

    pub(crate) fn load(reader: &mut Reader) -> Result<Self> {
        let (name, stored, mut layouts) = (reader.text()?, reader.value()?, Vec::new());
        for layout in stored.list("its tool format", MAX_NAMES)? {
            layouts.append(&mut Self::read(layout)?.layouts);
        }
        let is_of_name =
            |layout| known_layouts().iter().any(|known| (known.0, &known.1) == (name, layout));
        ensure!(
            layouts.len() == 1 || (layouts.len() > 1 && layouts.iter().all(is_of_name)),
            "its tool format is not well formed"
        );
        Ok(Self {
            name: Self::NAMES.into_iter().find(|known| *known == name).unwrap_or(""),
            layouts,
        })
    }

    /// The text of a message's `tool_calls`, for a template that would leave them out.
    pub fn write(&self, tool_calls: &Value) -> Result<String> {
        let calls =
            serde_json::to_value(tool_calls).map_err(|error| Error::Type(error.to_string()))?;
        let calls = calls.as_array().into_iter().flatten().map(|call| {
            let function = &call["function"];
            let [id, name] =
                [&call["id"], &function["name"]].map(|text| text.as_str().unwrap_or(""));
            (id, name, &function["arguments"])
        });
        Ok(self.layouts[0].write(&calls.collect::<Vec<_>>()))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_known_layout_passes_the_checks_of_a_hosts_own() {
        for (name, layout, _) in super::known_layouts() {
            assert_eq!(layout.check().map_err(|error| error.to_string()), Ok(()), "{name}");
        }
    }
}
