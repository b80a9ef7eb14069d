//! Reads calls back as they stream, into names and JSON.
//!
//! The grammar has held the text to the format, so this only has to find the seams. Text waits in a buffer
//! until it is known what it is, and every byte is then labelled once, in order. So how the text was cut
//! into tokens changes nothing but when its parts come out.

use std::sync::Arc;

use serde_json::Value as Json;

use super::json_reader::{JsonReader, Stretch};
use super::parameter::Parameter;
use super::pattern::{ID_LENGTH, Match};
use super::plan::{CallPlan, Layout};
use crate::sampling::noise::output_seed;

pub enum CallPart {
    /// The format's own text.
    Markup,
    Head {
        id: String,
        name: String,
    },
    /// `is_free` if the model chose this text, and not the format or the schema.
    Arguments {
        json: String,
        is_free: bool,
    },
    End,
}

/// Is given each part, and how many bytes of the text it stands for.
type Emit<'a> = &'a mut dyn FnMut(CallPart, usize);

#[derive(Clone, Copy)]
enum State {
    /// Before a call, or before what closes the calls.
    Head,
    /// In all the arguments, or in one argument's array or object.
    Json(JsonReader),
    /// Before an argument that is written apart, or before the call's tail.
    Key {
        is_first: bool,
    },
    /// At the start of such an argument's value, by its place among the listed ones.
    Value(Option<usize>),
    /// In a string with no quotes, or else after a value.
    UpToEnd {
        is_string: bool,
    },
    Tail,
    /// Past the last call.
    Closing,
}

#[derive(Clone)]
pub struct CallParser {
    plan: Arc<CallPlan>,
    /// The layouts that the text so far fits, a bit each.
    layouts: u32,
    state: State,
    buffer: String,
    function: usize,
    calls: u64,
    id_seed: u64,
}

fn dictated(json: impl Into<String>) -> CallPart {
    CallPart::Arguments { json: json.into(), is_free: false }
}

fn after_space(text: &str) -> Match {
    Match::Whole(text.len() - text.trim_ascii_start().len(), None)
}

impl CallParser {
    /// The calls' ids are made from `id_seed`.
    pub fn new(plan: Arc<CallPlan>, id_seed: u64) -> Self {
        let (layouts, buffer) = ((1 << plan.layouts.len()) - 1, String::new());
        Self { plan, layouts, state: State::Head, buffer, function: 0, calls: 0, id_seed }
    }

    pub fn push(&mut self, text: &str, emit: Emit) {
        let (plan, buffer) = (self.plan.clone(), std::mem::take(&mut self.buffer) + text);
        let mut rest = &buffer[..];
        while let Some(length) = self.step(&plan, rest, emit) {
            rest = &rest[length..];
        }
        self.buffer = rest.into();
    }

    /// Labels what still waits, at the end of the text. A call that was cut off stays as it is.
    pub fn finish(&mut self, emit: Emit) {
        match (self.state, std::mem::take(&mut self.buffer)) {
            (_, text) if text.is_empty() => {}
            (State::Json(_), text) => emit(dictated(&text), text.len()),
            (_, text) => emit(CallPart::Markup, text.len()),
        }
    }

    /// Reads the next part, and returns its length. There is none if more text must come first.
    fn step(&mut self, plan: &CallPlan, text: &str, emit: Emit) -> Option<usize> {
        let parts = plan.shared_texts().parameter_parts();
        let (part, length, state) = match (self.state, parts) {
            // A tail may be empty.
            (State::Tail, _) => self.tail(plan, text)?,
            _ if text.is_empty() => return None,
            (State::Head, _) => self.head(plan, text)?,
            (State::Json(mut reader), _) => {
                let Stretch { length, is_free, is_last } = reader.next(text, &plan.dictated)?;
                let state = match (is_last, parts) {
                    (false, _) => State::Json(reader),
                    (true, Some(_)) => State::UpToEnd { is_string: false },
                    (true, None) => State::Tail,
                };
                (CallPart::Arguments { json: text[..length].into(), is_free }, length, state)
            }
            (State::Key { is_first }, Some([before, between, _])) => {
                match Match::of(before, text) {
                    Match::SoFar => return None,
                    Match::No => (dictated(if is_first { "{}" } else { "}" }), 0, State::Tail),
                    Match::Whole(start, _) => {
                        let key = text[start..].split_once(between)?.0;
                        let listed = &plan.parameters[self.function].listed;
                        let state = State::Value(listed.iter().position(|entry| entry.0 == key));
                        let json =
                            format!("{}{}: ", if is_first { "{" } else { ", " }, Json::from(key));
                        (dictated(json), start + key.len() + between.len(), state)
                    }
                }
            }
            (State::Value(place), Some([.., after])) => {
                let parameters = &plan.parameters[self.function];
                let listed = place.map(|place| &parameters.listed[place].1);
                value(listed.or(parameters.others.as_ref()), text, after)?
            }
            (State::UpToEnd { is_string }, Some([.., after])) => up_to_end(text, after, is_string)?,
            _ => (CallPart::Markup, text.len(), State::Closing),
        };
        self.state = state;
        emit(part, length);
        Some(length)
    }

    /// Reads a pattern of whichever layouts fit it, and drops the others.
    fn read(&mut self, plan: &CallPlan, read: impl Fn(&Layout) -> Match) -> Match {
        let alive = plan.layouts.iter().zip(0..).filter(|entry| self.layouts >> entry.1 & 1 == 1);
        let matches: Vec<(Match, u32)> = alive.map(|(layout, bit)| (read(layout), bit)).collect();
        let best = matches.iter().fold(Match::No, |best, entry| best.or(entry.0));
        if let Match::Whole(..) = best {
            self.layouts =
                matches.iter().filter(|entry| entry.0 == best).map(|entry| 1 << entry.1).sum();
        }
        best
    }

    fn head(&mut self, plan: &CallPlan, text: &str) -> Option<(CallPart, usize, State)> {
        let is_first = self.calls == 0;
        let found = self.read(plan, |Layout { texts, head, .. }| {
            let call = |before: &str, text: &str| {
                Match::of(before, text).then(text, |text| head.read(text, &plan.names))
            };
            match texts.separator.as_deref() {
                _ if is_first => {
                    let opened = |text: &str| call(&texts.opening, text);
                    Match::of(&texts.lead_in, text).then(text, opened).or(opened(text))
                }
                Some(separator) if separator.trim().is_empty() => {
                    after_space(text).then(text, |text| call("", text))
                }
                Some(separator) => call(separator, text),
                None => Match::No,
            }
        });
        let (length, function) = match found {
            Match::Whole(length, Some(function)) => (length, function),
            Match::SoFar => return None,
            _ => return Some((CallPart::Markup, text.len(), State::Closing)),
        };
        (self.function, self.calls) = (function, self.calls + 1);
        let head = CallPart::Head { id: self.id(), name: plan.names[function].clone() };
        let is_json = plan.parameters.is_empty();
        Some((
            head,
            length,
            if is_json {
                State::Json(JsonReader::default())
            } else {
                State::Key { is_first: true }
            },
        ))
    }

    fn tail(&mut self, plan: &CallPlan, text: &str) -> Option<(CallPart, usize, State)> {
        match self.read(plan, |layout| layout.tail.read(text, &[])) {
            Match::Whole(length, _) => Some((CallPart::End, length, State::Head)),
            Match::SoFar => None,
            Match::No => Some((CallPart::Markup, text.len(), State::Closing)),
        }
    }

    /// An id that the model writes comes too late for a stream, and may be one that it has seen before.
    fn id(&self) -> String {
        const DIGITS: &[u8] = b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
        let (number, base) = (output_seed(self.id_seed, self.calls), DIGITS.len() as u64);
        (0..ID_LENGTH as u32)
            .map(|place| DIGITS[(number / base.pow(place) % base) as usize] as char)
            .collect()
    }
}

const NEXT_KEY: State = State::Key { is_first: false };

/// Decides what kind of value a text begins.
fn value(
    parameter: Option<&Parameter>,
    text: &str,
    after: &str,
) -> Option<(CallPart, usize, State)> {
    let Some(parameter) = parameter else {
        return Some((CallPart::Markup, text.len(), State::Closing));
    };
    let mut is_open = false;
    for (word, json) in &parameter.words {
        match Match::of(word, text).then(text, |rest| Match::of(after, rest)) {
            Match::Whole(length, _) => return Some((dictated(json), length, NEXT_KEY)),
            other => is_open |= other == Match::SoFar,
        }
    }
    if is_open {
        return None;
    }
    if text.starts_with(&parameter.brackets[..]) {
        return Some((CallPart::Markup, 0, State::Json(JsonReader::default())));
    }
    let rest = text.trim_start_matches(|character| "0123456789+-.eE".contains(character));
    let number = &text[..text.len() - rest.len()];
    match Match::of(after, rest) {
        Match::Whole(length, _) if parameter.reads_as_number(number) => {
            Some((dictated(number), number.len() + length, NEXT_KEY))
        }
        Match::SoFar if parameter.may_be_number() => None,
        _ => Some((dictated("\""), 0, State::UpToEnd { is_string: true })),
    }
}

fn up_to_end(text: &str, after: &str, is_string: bool) -> Option<(CallPart, usize, State)> {
    let may_be_end = |&(place, _): &(usize, char)| Match::of(after, &text[place..]) != Match::No;
    match text.char_indices().find(may_be_end).map_or(text.len(), |found| found.0) {
        0 if text.starts_with(after) => {
            Some((dictated(if is_string { "\"" } else { "" }), after.len(), NEXT_KEY))
        }
        0 => None,
        length => {
            let quoted = Json::from(&text[..length]).to_string();
            let json = quoted[1..quoted.len() - 1].into();
            Some((
                CallPart::Arguments { json, is_free: true },
                length,
                State::UpToEnd { is_string },
            ))
        }
    }
}
