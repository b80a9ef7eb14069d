//! What the grammar and the parser of one request's calls are both made from.

use serde_json::Value as Json;

use super::definitions::{ToolChoice, Tools};
use super::format::CallLayout;
use super::parameter::Parameters;
use super::pattern::Pattern;
use crate::error::{Error, Result, ensure};
use crate::text::Needle;

pub struct Layout {
    pub texts: CallLayout,
    pub head: Pattern,
    pub tail: Pattern,
}

pub struct CallPlan {
    /// They differ only in their heads and tails, and in what stands around the calls.
    pub(super) layouts: Vec<Layout>,
    /// Of the functions that may be called.
    pub(super) names: Vec<String>,
    pub(super) schemas: Vec<Json>,
    /// For each function, if the format writes arguments one by one.
    pub(super) parameters: Vec<Parameters>,
    pub(super) is_parallel: bool,
    /// Sorted. The keys and the members of enums, as JSON strings: the schema chose these, not the model.
    pub(super) dictated: Vec<String>,
    pub choice: ToolChoice,
}

pub fn name_in_errors(function: &str) -> String {
    format!("the schema of the tool {function}")
}

fn add_dictated(json: &Json, is_value: bool, found: &mut Vec<String>) {
    match json {
        Json::String(_) if is_value => found.push(json.to_string()),
        Json::Array(items) => items.iter().for_each(|item| add_dictated(item, is_value, found)),
        Json::Object(members) => {
            for (key, value) in members {
                let keys = value
                    .as_object()
                    .filter(|_| key == "properties")
                    .into_iter()
                    .flat_map(|map| map.keys());
                found.extend(
                    keys.chain(is_value.then_some(key)).map(|key| Json::from(&key[..]).to_string()),
                );
                add_dictated(
                    value,
                    is_value || ["enum", "const", "required"].contains(&&key[..]),
                    found,
                );
            }
        }
        _ => {}
    }
}

impl CallPlan {
    pub fn new(tools: Tools, has_bans: bool) -> Result<Self> {
        tools.choice.check(Some(&tools))?;
        let Tools { mut functions, choice, is_parallel, format, .. } = tools;
        let format = format.ok_or_else(|| {
            Error::Invalid("tools need a tool_format, which a chat template would tell".into())
        })?;
        if let Some(names) = choice.names() {
            functions.retain(|function| names.contains(&function.name));
        }
        let (mut parameters, mut dictated) = (Vec::new(), Vec::new());
        let parts = format.layouts[0].parameter_parts().filter(|_| choice != ToolChoice::None);
        for function in &functions {
            if has_bans {
                add_dictated(&function.parameters, false, &mut dictated);
            }
            let Some([_, between, after]) = parts else { continue };
            let name = name_in_errors(&function.name);
            let own = Parameters::new(&function.parameters)
                .map_err(|error| Error::Invalid(format!("{name} cannot be used: {error}")))?;
            // Each is read up to the first place where the text that follows it stands.
            let ends_early = |text: &str, end| format!("{text}{end}").find(end) != Some(text.len());
            for (key, parameter, _) in &own.listed {
                ensure!(
                    !ends_early(key, between)
                        && !parameter.words.iter().any(|word| ends_early(&word.0, after)),
                    "{name} cannot be used: at #/properties/{key:.300}: it holds the format's own text"
                );
            }
            parameters.push(own);
        }
        dictated.sort_unstable();
        let layout = |texts: CallLayout| {
            let (head, tail) = texts.head_and_tail();
            Layout { texts, head, tail }
        };
        let (names, schemas) =
            functions.into_iter().map(|each| (each.name, each.parameters)).unzip();
        Ok(Self {
            layouts: format.layouts.into_iter().map(layout).collect(),
            is_parallel: is_parallel && !matches!(choice, ToolChoice::Function(_)),
            names,
            schemas,
            parameters,
            dictated,
            choice,
        })
    }

    pub(super) fn shared_texts(&self) -> &CallLayout {
        &self.layouts[0].texts
    }

    /// What begins the calls at the start of the answer, and what does so anywhere in it.
    pub fn triggers(&self, is_answer_constrained: bool) -> (Vec<Vec<u8>>, Option<Needle<u8>>) {
        let Layout { texts, head, .. } = &self.layouts[0];
        let (mut openers, is_banned) =
            (vec![texts.trigger.clone()], self.choice == ToolChoice::None);
        if is_banned && is_answer_constrained {
            return (Vec::new(), None);
        }
        // Such a trigger is ordinary JSON, which an answer must stay free to begin with.
        if texts.only_at_start && (is_banned || is_answer_constrained) {
            let whole_head =
                |name: &String| Some(texts.opening.clone() + &head.around_ids(name).next()?);
            openers = self.names.iter().filter_map(whole_head).collect();
        }
        openers.extend(Some(texts.lead_in.clone()).filter(|text| !text.is_empty()));
        let is_anywhere =
            !(texts.only_at_start || is_answer_constrained || self.choice.requires_call());
        let tag = is_anywhere.then(|| Needle::new(texts.trigger.as_bytes()));
        (openers.into_iter().map(String::into_bytes).collect(), tag)
    }
}
