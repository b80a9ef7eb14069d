//! How each type of setting is read from a [`Value`] and written back.

use indexmap::IndexMap;

use super::order::Stage;
use crate::error::{Error, Result, ensure};
use crate::limits::{
    MAX_BREAKER_LENGTH, MAX_BREAKERS, MAX_IDS, MAX_NAMES, MAX_NESTED_IDS, check_ids,
};
use crate::value::Value;

/// Something that ends a DRY match.
pub type Breaker = Phrase;

/// A piece of output that a setting names, such as a DRY breaker or a reasoning tag.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Phrase {
    /// A text, which needs a vocabulary to be found in tokens.
    Text(String),
    /// Exactly these token ids, in order.
    Tokens(Vec<u32>),
}

impl Phrase {
    /// Checks its ids, and returns its length in bytes or ids.
    pub(super) fn checked_length(&self, name: &str, vocab_size: usize) -> Result<usize> {
        match self {
            Self::Text(text) => Ok(text.len()),
            Self::Tokens(tokens) => check_ids(name, tokens, vocab_size).map(|()| tokens.len()),
        }
    }

    pub(crate) fn bytes(&self) -> Option<&[u8]> {
        if let Self::Text(text) = self { Some(text.as_bytes()) } else { None }
    }

    pub(crate) fn tokens(&self) -> Option<&[u32]> {
        if let Self::Tokens(tokens) = self { Some(tokens) } else { None }
    }
}

/// Which penalties see the prompt as well as the tokens after it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PromptScope {
    /// Whether `repeat_penalty` sees the prompt.
    pub repeat: bool,
    /// Whether `frequency_penalty` sees the prompt.
    pub frequency: bool,
    /// Whether `presence_penalty` sees the prompt.
    pub presence: bool,
    /// Whether DRY looks for repeats in the prompt.
    pub dry: bool,
}

const PENALTIES: [&str; 4] = ["repeat", "frequency", "presence", "dry"];

/// How a setting is written where it has to be text, as in a command's flag.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FieldKind {
    Number,
    Integer,
    Flag,
    Text,
    Names,
    Json,
}

#[doc(hidden)]
pub struct FieldInfo {
    pub name: &'static str,
    /// The heading that it stands under, and what it does.
    pub family: &'static str,
    pub help: &'static str,
    pub kind: FieldKind,
}

pub(super) trait Field: Sized {
    const KIND: FieldKind;
    /// The kind of a list of these.
    const LIST_KIND: FieldKind = FieldKind::Json;

    fn read(name: &str, value: &Value) -> Result<Self>;

    fn write(&self) -> Value;
}

macro_rules! scalar_fields {
    ($($type:ty: $kind:ident, $read:ident, $write:expr;)+) => {$(
        impl Field for $type {
            const KIND: FieldKind = FieldKind::$kind;

            fn read(name: &str, value: &Value) -> Result<Self> {
                value.$read(name)
            }

            fn write(&self) -> Value {
                $write(*self)
            }
        }
    )+};
}

scalar_fields! {
    f64: Number, number, Value::Float;
    usize: Integer, count, |count| Value::Int(count as i128);
    bool: Flag, flag, Value::Bool;
    u32: Integer, id, Value::from;
}

impl<T: Field> Field for Option<T> {
    const KIND: FieldKind = T::KIND;

    fn read(name: &str, value: &Value) -> Result<Self> {
        (*value != Value::Null).then(|| T::read(name, value)).transpose()
    }

    fn write(&self) -> Value {
        self.as_ref().map_or(Value::Null, T::write)
    }
}

impl<T: Field> Field for Vec<T> {
    const KIND: FieldKind = T::LIST_KIND;

    fn read(name: &str, value: &Value) -> Result<Self> {
        value.list(name, usize::MAX)?.iter().map(|item| T::read(name, item)).collect()
    }

    fn write(&self) -> Value {
        self.iter().map(T::write).collect()
    }
}

impl Field for Phrase {
    const KIND: FieldKind = FieldKind::Text;

    fn read(name: &str, value: &Value) -> Result<Self> {
        match value {
            Value::Text(text) => Ok(Self::Text(text.clone())),
            Value::List(_) => Field::read(name, value).map(Self::Tokens),
            _ => Err(value.wrong_type(name, "a text or token ids")),
        }
    }

    fn write(&self) -> Value {
        match self {
            Self::Text(text) => Value::Text(text.clone()),
            Self::Tokens(tokens) => tokens.write(),
        }
    }
}

impl Field for Stage {
    const KIND: FieldKind = FieldKind::Text;
    const LIST_KIND: FieldKind = FieldKind::Names;

    fn read(name: &str, value: &Value) -> Result<Self> {
        value.text(&format!("each of {name}"))?.parse()
    }

    fn write(&self) -> Value {
        self.name().into()
    }
}

impl Field for PromptScope {
    const KIND: FieldKind = FieldKind::Names;

    fn read(name: &str, value: &Value) -> Result<Self> {
        let mut sees = [false; 4];
        for item in value.list(name, usize::MAX)? {
            let item = item.text(&format!("each of {name}"))?;
            let place = PENALTIES.iter().position(|known| *known == item).ok_or_else(|| {
                Error::Invalid(format!(
                    "{name} must hold names among {PENALTIES:?}, got {item:.60?}"
                ))
            })?;
            sees[place] = true;
        }
        let [repeat, frequency, presence, dry] = sees;
        Ok(Self { repeat, frequency, presence, dry })
    }

    fn write(&self) -> Value {
        let sees = [self.repeat, self.frequency, self.presence, self.dry];
        PENALTIES.into_iter().zip(sees).filter(|entry| entry.1).map(|entry| entry.0).collect()
    }
}

/// Biases come as an object or as pairs, and those of one token add up.
impl Field for Vec<(u32, f64)> {
    const KIND: FieldKind = FieldKind::Json;

    fn read(name: &str, value: &Value) -> Result<Self> {
        let mut summed = IndexMap::<u32, f64, foldhash::fast::RandomState>::default();
        let values = format!("each value of {name}");
        for (key, bias) in value.pairs(name, usize::MAX)? {
            let spelt = key.spelt_integer();
            ensure!(
                spelt.is_some() || key.as_text().is_none(),
                "{name} must have token ids for keys, got {}",
                key.excerpt()
            );
            *summed.entry(spelt.as_ref().unwrap_or(key).id(name)?).or_default() +=
                bias.number(&values)?;
        }
        Ok(summed.into_iter().collect())
    }

    fn write(&self) -> Value {
        Value::Object(
            self.iter().map(|&(token, bias)| (token.into(), Value::Float(bias))).collect(),
        )
    }
}

/// As in llama.cpp, -1 is the whole history.
pub(super) fn read_window(name: &str, value: &Value) -> Result<Option<usize>> {
    if *value == Value::Int(-1) { Ok(None) } else { Field::read(name, value) }
}

/// As in vLLM, a negative count is off.
pub(super) fn read_top_k(name: &str, value: &Value) -> Result<usize> {
    Ok(value.integer(name)?.try_into().unwrap_or(0))
}

/// The limits on a setting's lists. What was stored before a limit came is exempt from it.
pub(crate) fn check_limits(field: &str, name: &str, value: &Value) -> Result<()> {
    let most = match field {
        "dry_breakers" => MAX_BREAKERS,
        "logit_bias" => return value.check_length(name, MAX_IDS),
        "banned_sequences" | "eos_tokens" | "stop_tokens" => MAX_IDS,
        _ if field.starts_with("reasoning_") => MAX_IDS,
        _ => MAX_NAMES,
    };
    value.check_length(name, most)?;
    let Value::List(items) = value else { return Ok(()) };
    let (each, mut total) = (format!("each of {name}"), 0);
    for item in items {
        item.check_length(&each, most)?;
        let length = match item {
            Value::List(ids) => ids.len(),
            Value::Text(text) => text.len(),
            _ => 0,
        };
        total += length;
        ensure!(total <= MAX_NESTED_IDS, "{name} may hold {MAX_NESTED_IDS} ids in all, got more");
        ensure!(
            field != "dry_breakers" || length <= MAX_BREAKER_LENGTH,
            "{each} may hold {MAX_BREAKER_LENGTH} bytes or ids, got {length}"
        );
    }
    Ok(())
}

/// Declares the struct of settings, with its defaults, its table of fields and its form as values.
macro_rules! settings {
    ($(#[$about:meta])* pub struct $struct:ident {$(
        $family:literal {$(
            $(#[doc = $help:literal])+
            $field:ident: $type:ty = $default:expr $(=> $read:ident)?,
        )+}
    )+}) => {
        $(#[$about])*
        #[derive(Clone, Debug, PartialEq)]
        pub struct $struct {$($(
            $(#[doc = $help])+
            pub $field: $type,
        )+)+}

        impl Default for $struct {
            fn default() -> Self {
                Self { $($($field: $default,)+)+ }
            }
        }

        impl $struct {
            #[doc(hidden)]
            pub const FIELDS: &[FieldInfo] = &[$($(FieldInfo {
                name: stringify!($field),
                family: $family,
                help: concat!($($help),+),
                kind: <$type as Field>::KIND,
            },)+)+];

            /// Like `set`, with no limit on the size of a list. Errors call the field `name`.
            #[doc(hidden)]
            pub fn restore(&mut self, field: &str, name: &str, value: &Value) -> Result<()> {
                match field {
                    $($(stringify!($field) => {
                        self.$field = [$($read as fn(&str, &Value) -> _,)? Field::read][0](name, value)?
                    })+)+
                    _ => return Err(Error::Type(format!("there is no setting {field:.60?}"))),
                }
                Ok(())
            }

            /// The fields that are not at their defaults.
            #[doc(hidden)]
            pub fn changes(&self) -> Vec<(&'static str, Value)> {
                let (default, mut changes) = (Self::default(), Vec::new());
                $($(if self.$field != default.$field {
                    changes.push((stringify!($field), self.$field.write()));
                })+)+
                changes
            }

            /// Every field.
            #[doc(hidden)]
            pub fn values(&self) -> Vec<(&'static str, Value)> {
                vec![$($((stringify!($field), self.$field.write()),)+)+]
            }
        }
    };
}
pub(super) use settings;
