//! The types of number that a host's array may hold.

use tokendraw_core::Format;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Element {
    Float(Format),
    Signed(usize),
    Unsigned(usize),
    Bool,
}

impl Element {
    pub fn size(self) -> usize {
        match self {
            Self::Float(format) => format.size(),
            Self::Signed(size) | Self::Unsigned(size) => size,
            Self::Bool => 1,
        }
    }

    pub fn name(self) -> String {
        match self {
            Self::Float(Format::BF16) => "bfloat16".into(),
            Self::Float(format) => format!("float{}", 8 * format.size()),
            Self::Signed(size) => format!("int{}", 8 * size),
            Self::Unsigned(size) => format!("uint{}", 8 * size),
            Self::Bool => "bool".into(),
        }
    }
}
