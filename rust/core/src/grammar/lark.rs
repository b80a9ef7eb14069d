//! A Lark grammar on its way to llguidance: its size is checked, and its schemas and token names are mended.

use super::schema::Schema;
use super::sizes::{PatternSizes, at_most, count_operators, json_extent};
use super::tokens::Tokens;
use crate::error::Result;
use crate::limits::{MAX_GRAMMAR_CHARACTERS, MAX_GRAMMAR_OPERATORS, MAX_LARK_LEVELS};

#[derive(Clone, Copy, PartialEq)]
enum Atom {
    /// Names, brackets and operators.
    Bare,
    /// A comment or a string.
    Quoted,
    Pattern,
    TokenName,
    Schema,
}

/// The length of what opens with a quote and runs to the next one. One left open runs on to `limit`.
fn quoted_length(text: &str, quote: u8, limit: Option<u8>) -> usize {
    let mut bytes = text.bytes().enumerate().skip(1);
    while let Some((place, byte)) = bytes.next() {
        if byte == quote || Some(byte) == limit {
            return place + 1;
        } else if byte == b'\\' {
            bytes.next();
        }
    }
    text.len()
}

fn atoms(mut rest: &str) -> impl Iterator<Item = (Atom, &str)> {
    let mut is_after_json = false;
    std::iter::from_fn(move || {
        let first = rest.chars().next()?;
        let until = |end: fn(char) -> bool| {
            rest[first.len_utf8()..].find(end).map_or(rest.len(), |place| place + first.len_utf8())
        };
        let (atom, length) = match first {
            '{' if is_after_json => (Atom::Schema, json_extent(rest).0),
            '#' => (Atom::Quoted, until(|next| next == '\n')),
            '/' if rest.starts_with("//") => (Atom::Quoted, until(|next| next == '\n')),
            '"' => (Atom::Quoted, quoted_length(rest, b'"', Some(b'\n'))),
            '/' => (Atom::Pattern, quoted_length(rest, b'/', None)),
            '<' => match until(|next| next == '<' || next == '>' || next.is_whitespace()) {
                end if rest[end..].starts_with('>') => (Atom::TokenName, end + 1),
                end => (Atom::Bare, end),
            },
            _ => (Atom::Bare, until(|next| "{#/\"<".contains(next))),
        };
        let text;
        (text, rest) = rest.split_at(length);
        is_after_json = atom == Atom::Bare && text.trim_end().ends_with("%json");
        Some((atom, text))
    })
}

pub fn pattern_sizes(grammar: &str) -> Result<PatternSizes> {
    let mut sizes = PatternSizes::default();
    let mut patterns = atoms(grammar).filter(|atom| atom.0 == Atom::Pattern);
    patterns.try_for_each(|atom| sizes.add(atom.1)).map(|()| sizes)
}

/// Any rule might lead to any other from its deepest bracket, so their depths add up.
fn levels(bare: &str) -> usize {
    let (mut earlier_rules, mut deepest, mut depth) = (0, 0, 0usize);
    for mark in bare.chars().filter(|&mark| "[](){}:".contains(mark)) {
        match mark {
            ':' => earlier_rules += std::mem::take(&mut deepest),
            '(' | '[' | '{' => depth += 1,
            _ => depth = depth.saturating_sub(1),
        }
        deepest = deepest.max(depth + 1);
    }
    earlier_rules + deepest
}

/// Adds its embedded schemas to `schemas`.
pub fn prepare(
    grammar: &str,
    tokens: Option<&Tokens>,
    schemas: &mut Vec<(String, Schema)>,
) -> Result<String> {
    at_most("a grammar may hold {} characters", grammar.chars().count(), MAX_GRAMMAR_CHARACTERS)?;
    let (mut sizes, mut prepared, mut bare) =
        (pattern_sizes(grammar)?, String::new(), String::new());
    for (atom, text) in atoms(grammar) {
        match (atom, tokens.filter(|_| atom == Atom::TokenName).and_then(|all| all.named(text))) {
            (Atom::Schema, _) => {
                let schema = Schema::read(text, &mut sizes)?;
                prepared += &schema.json.to_string();
                schemas.push((format!("the grammar's schema {}", schemas.len() + 1), schema));
            }
            // llguidance knows only special tokens by name, and `<think>` is often an ordinary one.
            (_, Some(token)) if !text.starts_with("<[") => prepared += &format!("<[{token}]>"),
            _ => prepared += text,
        }
        bare += if atom == Atom::Bare { text } else { " " };
    }
    let deepest_schema = schemas.iter().map(|schema| schema.1.depth).max().unwrap_or(0);
    let levels = levels(&bare) + 2 * deepest_schema;
    at_most("a grammar may hold {} rules and levels of brackets", levels, MAX_LARK_LEVELS)?;
    let operators = count_operators(&bare).0;
    at_most("a grammar may hold {} groups and repeats", operators, MAX_GRAMMAR_OPERATORS)?;
    Ok(prepared)
}
