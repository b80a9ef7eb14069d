//! The values of request bodies and settings. They are JSON's, with what a host's own objects add to it:
//! infinities, and keys that are not texts.

use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess};
use serde::ser::{Error as _, Serialize, Serializer};

use crate::error::{Error, Result, ensure};
use crate::limits::{MAX_BODY_BYTES, MAX_VOCABULARY};

/// A JSON value, such as a request's body. Make one with [`from_json`](Self::from_json), or from a
/// [`serde_json::Value`].
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Value {
    /// JSON's `null`.
    #[default]
    Null,
    /// `true` or `false`.
    Bool(bool),
    /// An integer. A host saturates one that does not fit.
    Int(i128),
    /// Any other number. Unlike JSON's, the number may be infinite.
    Float(f64),
    /// A string.
    Text(String),
    /// An array.
    List(Vec<Value>),
    /// An object's keys and values, in order. A key may be a token id as well as a text.
    Object(Vec<(Value, Value)>),
    /// A list that a host did not copy since it is too long, with its length if that is known.
    #[doc(hidden)]
    Overlong(Option<usize>),
    /// An object of a host's that is none of these, by the name of its type.
    #[doc(hidden)]
    Other(String),
}

impl Value {
    /// Parses a body. Bad JSON, or more than [`MAX_BODY_BYTES`], is an [`Error::Request`].
    pub fn from_json(json: &[u8]) -> Result<Self> {
        let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
        let read = match json.len() {
            ..=MAX_BODY_BYTES => serde_json::from_slice(json)
                .map_err(|error| format!("cannot be read as JSON: {error}")),
            length => Err(format!("may have {MAX_BODY_BYTES} bytes, got {length}")),
        };
        read.map_err(|problem| Error::Request {
            param: None,
            cause: Error::Invalid(format!("the body {problem}")).into(),
        })
    }

    /// Writes compact JSON. Fails for what JSON cannot hold, such as an infinity.
    pub fn to_json(&self) -> Result<String> {
        serde_json::to_string(self).map_err(|error| Error::Type(error.to_string()))
    }

    /// An object's value for `key`, or the last if the key is repeated. `None` for any other value.
    pub fn get(&self, key: &str) -> Option<&Self> {
        let Self::Object(entries) = self else { return None };
        entries.iter().rfind(|entry| entry.0.as_text() == Some(key)).map(|entry| &entry.1)
    }

    /// The string, if the value is one.
    pub fn as_text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    /// The number, if the value is an integer or a float.
    pub fn as_number(&self) -> Option<f64> {
        match *self {
            Self::Int(number) => Some(number as f64),
            Self::Float(number) => Some(number),
            _ => None,
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        match self {
            Self::Text(text) => text.is_empty(),
            Self::List(items) => items.is_empty(),
            Self::Object(entries) => entries.is_empty(),
            _ => false,
        }
    }

    /// Equality, where 1 is 1.0.
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        self == other || self.as_number().is_some_and(|number| other.as_number() == Some(number))
    }

    /// Other servers take 4.0 for an integer.
    pub(crate) fn whole(self) -> Self {
        match self {
            Self::Float(number) if number.fract() == 0.0 => Self::Int(number as i128),
            other => other,
        }
    }

    /// The start of its JSON, for an error.
    pub(crate) fn excerpt(&self) -> String {
        let text = match self {
            Self::Float(number) => format!("{number:?}"),
            Self::Text(text) => format!("{:?}", text.chars().take(60).collect::<String>()),
            _ => self.to_json().unwrap_or_else(|_| self.type_name().into()),
        };
        text.chars().take(62).collect()
    }

    fn type_name(&self) -> &str {
        match self {
            Self::Null => "null",
            Self::Bool(_) => "bool",
            Self::Int(_) => "int",
            Self::Float(_) => "float",
            Self::Text(_) => "str",
            Self::List(_) | Self::Overlong(_) => "list",
            Self::Object(_) => "dict",
            Self::Other(name) => name,
        }
    }

    pub(crate) fn wrong_type(&self, name: &str, expected: &str) -> Error {
        Error::Type(format!("{name} must be {expected}, got {}", self.type_name()))
    }

    pub(crate) fn number(&self, name: &str) -> Result<f64> {
        ensure!(
            !matches!(self, Self::Int(i128::MIN | i128::MAX)),
            "{name} is too large for a float"
        );
        self.as_number().ok_or_else(|| self.wrong_type(name, "a number"))
    }

    pub(crate) fn integer(&self, name: &str) -> Result<i128> {
        if let Self::Int(number) = self {
            Ok(*number)
        } else {
            Err(self.wrong_type(name, "an integer"))
        }
    }

    /// One that is too large for the machine becomes the largest.
    pub(crate) fn count(&self, name: &str) -> Result<usize> {
        let number = self.integer(name)?;
        ensure!(number >= 0, "{name} must be 0 or more, got {number}");
        Ok(number.try_into().unwrap_or(usize::MAX))
    }

    pub(crate) fn flag(&self, name: &str) -> Result<bool> {
        match *self {
            Self::Bool(is_on) => Ok(is_on),
            Self::Int(number @ (0 | 1)) => Ok(number == 1),
            _ => Err(self.wrong_type(name, "true or false")),
        }
    }

    pub(crate) fn text(&self, name: &str) -> Result<&str> {
        self.as_text().ok_or_else(|| self.wrong_type(name, "a text"))
    }

    pub(crate) fn id(&self, name: &str) -> Result<u32> {
        let Self::Int(id) = *self else {
            return Err(self.wrong_type(&format!("each id of {name}"), "an integer"));
        };
        let last = MAX_VOCABULARY as i128 - 1;
        ensure!((0..=last).contains(&id), "{name}: a token id must be from 0 to {last}, got {id}");
        Ok(id as u32)
    }

    /// Fails for a list or an object with more than `most` items.
    pub(crate) fn check_length(&self, name: &str, most: usize) -> Result<()> {
        let length = match self {
            Self::List(items) if items.len() > most => items.len().to_string(),
            Self::Object(entries) if entries.len() > most => entries.len().to_string(),
            Self::Overlong(Some(length)) if *length > most => length.to_string(),
            Self::Overlong(_) => "more, or too many in all".into(),
            _ => return Ok(()),
        };
        Err(Error::Invalid(format!("{name} may hold {most} items, got {length}")))
    }

    pub(crate) fn list(&self, name: &str, most: usize) -> Result<&[Self]> {
        self.check_length(name, most)?;
        if let Self::List(items) = self { Ok(items) } else { Err(self.wrong_type(name, "a list")) }
    }

    /// The entries of an object, or of a list of pairs.
    pub(crate) fn pairs(&self, name: &str, most: usize) -> Result<Vec<(&Self, &Self)>> {
        self.check_length(name, most)?;
        let pairs = match self {
            Self::Object(entries) => {
                Some(entries.iter().map(|(key, value)| (key, value)).collect())
            }
            Self::List(items) => items.iter().map(Self::as_pair).collect(),
            _ => None,
        };
        pairs.ok_or_else(|| {
            Error::Type(format!("{name} must map tokens to biases, or be a list of such pairs"))
        })
    }

    fn as_pair(&self) -> Option<(&Self, &Self)> {
        let Self::List(items) = self else { return None };
        if let [key, value] = &items[..] { Some((key, value)) } else { None }
    }

    /// JSON's keys are texts, so an id may be spelt as one.
    pub(crate) fn spelt_integer(&self) -> Option<Self> {
        let text = self.as_text()?.trim();
        let digits = text.strip_prefix('-').unwrap_or(text);
        let is_integer = !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
        is_integer.then(|| Self::Int(text.parse().unwrap_or(i128::MAX)))
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl From<serde_json::Value> for Value {
    fn from(json: serde_json::Value) -> Self {
        Self::deserialize(json).expect("any JSON is a value")
    }
}

impl From<u32> for Value {
    fn from(id: u32) -> Self {
        Self::Int(id.into())
    }
}

impl<T: Into<Value>> FromIterator<T> for Value {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        Self::List(items.into_iter().map(Into::into).collect())
    }
}

impl Serialize for Value {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Null => out.serialize_unit(),
            Self::Bool(is_on) => out.serialize_bool(*is_on),
            Self::Int(number) => out.serialize_i128(*number),
            Self::Float(number) if number.is_finite() => out.serialize_f64(*number),
            Self::Float(number) => Err(S::Error::custom(format!("JSON cannot hold {number}"))),
            Self::Text(text) => out.serialize_str(text),
            Self::List(items) => out.collect_seq(items),
            Self::Object(entries) => {
                out.collect_map(entries.iter().map(|(key, value)| (key, value)))
            }
            Self::Overlong(_) => Err(S::Error::custom("a list in it is too long")),
            Self::Other(name) => Err(S::Error::custom(format!("JSON cannot hold a {name}"))),
        }
    }
}

struct Visitor;

impl<'de> de::Visitor<'de> for Visitor {
    type Value = Value;

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, is_on: bool) -> Result<Value, E> {
        Ok(Value::Bool(is_on))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Value, E> {
        Ok(Value::Int(number.into()))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Value, E> {
        Ok(Value::Int(number.into()))
    }

    fn visit_f64<E>(self, number: f64) -> Result<Value, E> {
        Ok(Value::Float(number))
    }

    fn visit_str<E>(self, text: &str) -> Result<Value, E> {
        Ok(text.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| items.next_element::<Value>().transpose()).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| entries.next_entry().transpose())
            .collect::<Result<_, _>>()
            .map(Value::Object)
    }
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(Visitor)
    }
}
