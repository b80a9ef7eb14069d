//! A body whose keys have been looked up in the table. What is left is one value for each meaning.

use indexmap::IndexMap;

use super::keys::{Dialect, KEYS, Key, NESTED, Off, Otherwise};
use crate::error::{Error, Result, ensure};
use crate::limits::{MAX_IDS, MAX_KEYS, MAX_PREDICTION, MAX_PROMPT_WITHOUT_CONTEXT};
use crate::value::Value;

/// How much of a body is read.
#[doc(hidden)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    Settings,
    Request,
}

impl Scope {
    /// Whether the value under this key of a body is looked at. A host need not convert any other.
    pub fn reads(self, name: &str) -> bool {
        match Key::find(name) {
            Some(key) => {
                key.otherwise != Otherwise::Label && (self == Self::Request || !key.is_option)
            }
            None => self == Self::Request && NESTED.contains(&name),
        }
    }

    /// The most items that any list under that key may have.
    pub fn longest_list(name: &str) -> usize {
        match name {
            "prompt" => MAX_PROMPT_WITHOUT_CONTEXT,
            "prediction" => MAX_PREDICTION,
            _ => MAX_IDS,
        }
    }

    /// Whether that value is an object of named fields.
    pub fn has_fields(name: &str) -> bool {
        name == "repetition_detection" || NESTED.contains(&name)
    }
}

pub(super) struct Entry {
    pub meaning: &'static str,
    pub key: &'static str,
    pub value: Value,
    /// An off value or a default, which gives way to any other value of its meaning.
    is_weak: bool,
}

pub(super) struct Body {
    pub dialect: Dialect,
    pub entries: Vec<Entry>,
    pub unread: Vec<String>,
    /// The body's own keys that were read, each with its meaning.
    pub sources: Vec<(&'static str, &'static str)>,
    /// Whether `response_format` has a `json_schema`, which may come with no schema.
    pub has_wrapped_schema: bool,
}

/// Names the key that an error is about.
pub(super) fn blame(key: &str) -> impl Fn(Error) -> Error {
    move |error| match error {
        Error::Invalid(_) | Error::Type(_) => {
            Error::Request { param: Some(key.chars().take(100).collect()), cause: error.into() }
        }
        other => other,
    }
}

pub(super) fn refusal(key: &str, problem: impl std::fmt::Display) -> Error {
    blame(key)(Error::Invalid(format!("{key:.100} {problem}")))
}

/// Each key once, with its last value. Null counts as absent.
fn named_values(name: &str, object: Value) -> Result<impl Iterator<Item = (String, Value)>> {
    let Value::Object(entries) = object else { return Err(object.wrong_type(name, "an object")) };
    ensure!(entries.len() <= MAX_KEYS, "{name} may have {MAX_KEYS} keys, got more");
    let named = entries.into_iter().map(|(key, value)| match key {
        Value::Text(key) => (key, value),
        other => (other.excerpt(), value),
    });
    let named: IndexMap<_, _, foldhash::fast::RandomState> = named.collect();
    Ok(named.into_iter().filter(|entry| entry.1 != Value::Null))
}

impl Body {
    pub fn new(body: Value, dialect: Dialect, scope: Scope) -> Result<Self> {
        let (entries, unread, sources, has_wrapped_schema) = Default::default();
        let mut this = Self { dialect, entries, unread, sources, has_wrapped_schema };
        let named = named_values("the body", body);
        let named = named.map_err(|cause| Error::Request { param: None, cause: cause.into() })?;
        let mut refused = Vec::new();
        for (name, value) in named {
            this.sort(name, value, scope, &mut refused)?;
        }
        // Front ends send one setting under every server's name for it.
        refused
            .retain(|(key, value)| !this.get(key.meaning).is_some_and(|read| read.is_same(value)));
        match refused.first() {
            Some((key, value)) => {
                let own =
                    KEYS.iter().find(|own| own.meaning == key.meaning && own.is_read_by(dialect));
                let advice = &match (own, key.otherwise) {
                    (Some(own), _) => format!("give {}", own.name),
                    (_, Otherwise::Refused(advice)) => advice.into(),
                    _ => String::new(),
                };
                Err(this.cannot(key.name, &format!("{}={}", key.name, value.excerpt()), advice))
            }
            None => Ok(this),
        }
    }

    fn sort(
        &mut self,
        name: String,
        value: Value,
        scope: Scope,
        refused: &mut Vec<(&Key, Value)>,
    ) -> Result<()> {
        if scope == Scope::Request && NESTED.contains(&name.as_str()) {
            self.has_wrapped_schema |= name == "response_format.json_schema";
            for (inner, value) in named_values(&name, value).map_err(blame(&name))? {
                self.sort(format!("{name}.{inner}"), value, scope, refused)?;
            }
            return Ok(());
        }
        let Some(key) = Key::find(&name).filter(|key| scope == Scope::Request || !key.is_option)
        else {
            self.unread.push(name);
            return Ok(());
        };
        let (is_off, is_ours) = (key.off.holds(&value), self.dialect == Dialect::Tokendraw);
        match key.otherwise {
            _ if key.is_read_by(self.dialect) => {
                self.sources.push((key.name, key.meaning));
                let is_no_limit = key.name == "n_predict" && value == Value::Int(-1);
                return self.read(key, value, is_off || is_no_limit);
            }
            Otherwise::Foreign if is_ours => self.unread.push(name),
            Otherwise::Label if is_ours => {}
            _ if is_off => {}
            Otherwise::Refused(_) | Otherwise::Foreign if !is_ours => refused.push((key, value)),
            _ => self.unread.push(name),
        }
        Ok(())
    }

    fn read(&mut self, key: &'static Key, value: Value, is_weak: bool) -> Result<()> {
        let value = match key.off {
            Off::Empty | Off::NoPattern if key.off.holds(&value) => return Ok(()),
            Off::Negative if key.off.holds(&value) => Value::Null,
            _ => value,
        };
        self.merge(Entry { meaning: key.meaning, key: key.name, value, is_weak })
    }

    /// Takes, for each meaning that the body leaves open, what `defaults` has under any dialect's name.
    /// A model's own file may hold what we cannot do, so that is passed over.
    pub fn fill_in(&mut self, defaults: Value, scope: Scope) -> Result<()> {
        for (name, value) in named_values("defaults", defaults)? {
            let is_usable = |key: &&Key| {
                Dialect::ALL.into_iter().any(|dialect| key.is_read_by(dialect))
                    && scope.reads(key.name)
                    && (self.dialect == Dialect::Transformers
                        || !["do_sample", "min_length"].contains(&key.name))
                    && !self.sources.iter().any(|source| source.1 == key.meaning)
            };
            if let Some(key) = Key::find(&name).filter(is_usable) {
                self.read(key, value, true)?;
            }
        }
        Ok(())
    }

    /// Adds what the entry of another meaning comes to.
    pub fn derive(&mut self, from: &Entry, meaning: &'static str, value: Value) -> Result<()> {
        self.merge(Entry { meaning, key: from.key, value, is_weak: from.is_weak })
    }

    fn merge(&mut self, new: Entry) -> Result<()> {
        let Some(old) = self.entries.iter_mut().find(|old| old.meaning == new.meaning) else {
            self.entries.push(new);
            return Ok(());
        };
        if new.is_weak || old.value.is_same(&new.value) {
            old.is_weak &= new.is_weak;
        } else if old.is_weak {
            *old = new;
        } else if self.dialect == Dialect::Tokendraw && new.meaning == "max_tokens" {
            // Of these, OpenAI's newest name counts.
            let rank =
                |key| ["max_completion_tokens", "max_tokens"].iter().position(|name| *name == key);
            if rank(new.key).unwrap_or(2) < rank(old.key).unwrap_or(2) {
                *old = new;
            }
        } else {
            let (meaning, first, second) = (new.meaning, old.key, new.key);
            return Err(blame(second)(Error::Invalid(format!(
                "{meaning} is given under two names, with different values: {first} and {second} disagree"
            ))));
        }
        Ok(())
    }

    pub fn get(&self, meaning: &str) -> Option<&Value> {
        self.entries.iter().find(|entry| entry.meaning == meaning).map(|entry| &entry.value)
    }

    pub fn take(&mut self, meaning: &str) -> Option<Entry> {
        let place = self.entries.iter().position(|entry| entry.meaning == meaning)?;
        Some(self.entries.remove(place))
    }

    /// Takes the entry of that meaning, and reads it by its key and its value.
    pub fn read_as<T>(
        &mut self,
        meaning: &str,
        read: impl FnOnce(&str, Value) -> Result<T>,
    ) -> Result<Option<T>> {
        self.take(meaning)
            .map(|entry| read(entry.key, entry.value).map_err(blame(entry.key)))
            .transpose()
    }

    pub fn flag(&mut self, meaning: &str) -> Result<Option<bool>> {
        self.read_as(meaning, |key, value| value.flag(key))
    }

    pub fn cannot(&self, key: &str, what: &str, advice: &str) -> Error {
        let (system, colon) = (self.dialect.system(), if advice.is_empty() { "" } else { ": " });
        blame(key)(Error::Invalid(format!(
            "the {system} preset cannot honour {what}{colon}{advice}"
        )))
    }
}
