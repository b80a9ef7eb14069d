//! Reads GBNF into a tree for each rule.

use std::ops::RangeInclusive;

use indexmap::IndexMap;

use crate::error::{Error, Result};
use crate::grammar::sizes::at_most;
use crate::limits::{MAX_GBNF_NESTING, MAX_GRAMMAR_CHARACTERS};

/// The most repeats that may follow one item, as in `a+?`. Each is a level of the tree.
const MOST_STACKED_REPEATS: usize = 8;

pub type Ranges = Vec<RangeInclusive<u32>>;

pub enum TokenSet {
    Ids(Ranges),
    /// One token, by its text.
    Named(String),
}

pub enum Expression {
    /// One character, by code points.
    Class {
        ranges: Ranges,
        is_negated: bool,
    },
    /// Code points, which an escape can make invalid.
    Text(Vec<u32>),
    Token {
        set: TokenSet,
        is_negated: bool,
    },
    /// By its place among the rules.
    Rule(usize),
    Sequence(Vec<Expression>),
    Choice(Vec<Expression>),
    Repeat {
        item: Box<Expression>,
        least: usize,
        most: Option<usize>,
    },
}

/// By name. A rule that is named but never defined has no body.
pub type Rules<'a> = IndexMap<&'a str, Option<Expression>>;

pub fn refusal(problem: impl std::fmt::Display) -> Error {
    Error::Invalid(format!("the grammar cannot be used: {problem}"))
}

/// As in llama.cpp, a rule's last definition counts.
pub fn read(source: &str) -> Result<Rules<'_>> {
    at_most("a grammar may hold {} characters", source.chars().count(), MAX_GRAMMAR_CHARACTERS)?;
    let rest = source.trim_start_matches('\u{feff}');
    let mut reader = Reader { source, rest, rules: Rules::new() };
    loop {
        reader.skip_space(true);
        if reader.rest.is_empty() {
            return Ok(reader.rules);
        }
        let rule = reader.rule().ok_or_else(|| reader.expected("a rule's name"))?;
        reader.skip_space(false);
        reader.require("::=")?;
        reader.skip_space(true);
        reader.rules[rule] = Some(reader.choice(0)?);
        if !(reader.rest.is_empty() || reader.rest.starts_with(['\r', '\n'])) {
            return Err(reader.expected("the end of the line"));
        }
    }
}

struct Reader<'a> {
    source: &'a str,
    rest: &'a str,
    rules: Rules<'a>,
}

impl<'a> Reader<'a> {
    fn fault(&self, problem: &str) -> Error {
        let line = self.source[..self.source.len() - self.rest.len()].matches('\n').count() + 1;
        match self.rest.chars().take(30).collect::<String>() {
            found if found.is_empty() => refusal(format!("{problem} at its end, in line {line}")),
            found => refusal(format!("{problem} in line {line}, at {found:?}")),
        }
    }

    fn expected(&self, what: &str) -> Error {
        self.fault(&format!("it needs {what}"))
    }

    fn take(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    fn require(&mut self, text: &str) -> Result<()> {
        if self.take(text) { Ok(()) } else { Err(self.expected(&format!("`{text}`"))) }
    }

    fn take_while(&mut self, is_part: impl Fn(char) -> bool) -> &'a str {
        let taken;
        let length = self.rest.find(|character| !is_part(character)).unwrap_or(self.rest.len());
        (taken, self.rest) = self.rest.split_at(length);
        taken
    }

    /// Outside brackets, a line break ends a rule.
    fn skip_space(&mut self, crosses_lines: bool) {
        let is_break = |character| character == '\r' || character == '\n';
        loop {
            self.take_while(|next| {
                next == ' ' || next == '\t' || (crosses_lines && is_break(next))
            });
            if !self.take("#") {
                return;
            }
            self.take_while(|next| !is_break(next));
        }
    }

    fn rule(&mut self) -> Option<usize> {
        let name = self.take_while(|next| next.is_ascii_alphanumeric() || "-_".contains(next));
        let entry =
            Some(name).filter(|name| !name.is_empty()).map(|name| self.rules.entry(name))?;
        let place = entry.index();
        entry.or_default();
        Some(place)
    }

    fn number(&mut self) -> Result<u32> {
        let before = self.rest;
        self.take_while(|next| next.is_ascii_digit()).parse().map_err(|_| {
            self.rest = before;
            self.expected("a number below 2^32")
        })
    }

    fn character(&mut self) -> Result<u32> {
        let mut characters = self.rest.chars();
        let first = characters.next().ok_or_else(|| self.expected("a closing quote or bracket"))?;
        let code = match (first == '\\').then(|| characters.next()) {
            None => Some(first as u32),
            Some(Some('t')) => Some('\t' as u32),
            Some(Some('r')) => Some('\r' as u32),
            Some(Some('n')) => Some('\n' as u32),
            Some(Some(own @ ('\\' | '"' | '[' | ']' | '-'))) => Some(own as u32),
            Some(Some(kind @ ('x' | 'u' | 'U'))) => {
                let length = if kind == 'x' {
                    2
                } else if kind == 'u' {
                    4
                } else {
                    8
                };
                (0..length)
                    .try_fold(0, |code, _| Some(code << 4 | characters.next()?.to_digit(16)?))
            }
            Some(_) => None,
        };
        let code = code.ok_or_else(|| self.fault("it has an unknown or unfinished escape"))?;
        self.rest = characters.as_str();
        Ok(code)
    }

    fn choice(&mut self, depth: usize) -> Result<Expression> {
        let mut options = vec![self.sequence(depth)?];
        while self.take("|") {
            self.skip_space(true);
            options.push(self.sequence(depth)?);
        }
        Ok(if options.len() == 1 { options.remove(0) } else { Expression::Choice(options) })
    }

    fn sequence(&mut self, depth: usize) -> Result<Expression> {
        let mut items = Vec::new();
        while let Some(mut item) = self.item(depth)? {
            for stacked in 0.. {
                self.skip_space(depth > 0);
                let Some((least, most)) = self.repeat(depth > 0)? else { break };
                if stacked == MOST_STACKED_REPEATS {
                    return Err(self.fault("it has too many repeats of one item"));
                }
                item = Expression::Repeat { item: item.into(), least, most };
            }
            items.push(item);
        }
        Ok(Expression::Sequence(items))
    }

    fn repeat(&mut self, crosses_lines: bool) -> Result<Option<(usize, Option<usize>)>> {
        for (sign, bounds) in [("*", (0, None)), ("+", (1, None)), ("?", (0, Some(1)))] {
            if self.take(sign) {
                return Ok(Some(bounds));
            }
        }
        if !self.take("{") {
            return Ok(None);
        }
        let bound = |reader: &mut Self| {
            reader.skip_space(crosses_lines);
            let bound = (!reader.rest.starts_with('}')).then(|| reader.number()).transpose()?;
            reader.skip_space(crosses_lines);
            Ok::<_, Error>(bound.map(|bound| bound as usize))
        };
        let least = bound(self)?.ok_or_else(|| self.expected("a number"))?;
        let most = if self.take(",") { bound(self)? } else { Some(least) };
        if most.is_some_and(|most| most < least) {
            return Err(self.fault("a repeat's upper bound is below its lower one"));
        }
        self.require("}").map(|()| Some((least, most)))
    }

    fn item(&mut self, depth: usize) -> Result<Option<Expression>> {
        Ok(Some(if self.take("\"") {
            let mut text = Vec::new();
            while !self.take("\"") {
                text.push(self.character()?);
            }
            Expression::Text(text)
        } else if self.take("[") {
            self.class()?
        } else if self.take(".") {
            Expression::Class { ranges: Vec::new(), is_negated: true }
        } else if self.rest.starts_with(['<', '!']) {
            Expression::Token { is_negated: self.take("!"), set: self.token_set()? }
        } else if self.take("(") {
            if depth == MAX_GBNF_NESTING {
                return Err(self.fault(&format!("it is nested more than {MAX_GBNF_NESTING} deep")));
            }
            self.skip_space(true);
            let group = self.choice(depth + 1)?;
            self.require(")").map(|()| group)?
        } else {
            return Ok(self.rule().map(Expression::Rule));
        }))
    }

    fn class(&mut self) -> Result<Expression> {
        let (is_negated, mut ranges) = (self.take("^"), Vec::new());
        while !self.take("]") {
            let low = self.character()?;
            let is_range = !self.rest.starts_with("-]") && self.take("-");
            ranges.push(low..=if is_range { self.character()? } else { low });
        }
        // llama.cpp reads `[]` and `[^]` as the empty text.
        Ok(match ranges.is_empty() {
            true => Expression::Text(Vec::new()),
            false => Expression::Class { ranges, is_negated },
        })
    }

    fn token_set(&mut self) -> Result<TokenSet> {
        self.require("<")?;
        if !self.take("[") {
            let name = self.take_while(|next| next != '>');
            return self.require(">").map(|()| TokenSet::Named(format!("<{name}>")));
        }
        let mut ranges = Vec::new();
        while ranges.is_empty() || self.take(",") {
            let low = self.number()?;
            let high = if self.take("-") { self.number()? } else { low };
            if high < low {
                return Err(self.fault("a range of tokens ends before it begins"));
            }
            ranges.push(low..=high);
        }
        self.require("]>").map(|()| TokenSet::Ids(ranges))
    }
}
