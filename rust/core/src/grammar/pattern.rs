//! A pattern of the regex crate on its way to llguidance, which reads a few things in another way.

use std::ops::Range;

use llguidance::regex_to_lark;
use regex_syntax::ast::parse::Parser;
use regex_syntax::ast::{self, AssertionKind, Ast, ErrorKind, GroupKind};

use super::sizes::PatternSizes;
use crate::error::{Error, Result};

const ANY_TEXT: &str = "(?s:.*)";

fn refusal(pattern: &str, error: &ast::Error) -> Error {
    Error::Invalid(format!("the pattern {pattern:.100?} cannot be used: {}", error.kind()))
}

/// The same pattern, without what llguidance would misread. Most faults are left for it to name.
pub fn for_llguidance(pattern: &str) -> Result<String> {
    match Parser::new().parse(pattern) {
        // llguidance would drop a backslash at the end.
        Err(error) if *error.kind() == ErrorKind::EscapeUnexpectedEof => {
            Err(refusal(pattern, &error))
        }
        Err(_) => Ok(pattern.into()),
        Ok(tree) => match ast::visit(&tree, StopGroup) {
            // Printing drops the white space and comments of `(?x)`, whose line breaks it would match.
            Ok(()) => Ok(tree.to_string()),
            Err(Range { start, end }) => {
                for_llguidance(&format!("{}({}", &pattern[..start], &pattern[end..]))
            }
        },
    }
}

/// Finds the opening of a group named `stop`, which llguidance takes for a look-ahead.
struct StopGroup;

impl ast::Visitor for StopGroup {
    type Output = ();
    type Err = Range<usize>;

    fn finish(self) -> Result<(), Self::Err> {
        Ok(())
    }

    fn visit_pre(&mut self, node: &Ast) -> Result<(), Self::Err> {
        if let Ast::Group(group) = node
            && let GroupKind::CaptureName { name, .. } = &group.kind
            && name.name == "stop"
        {
            return Err(group.span.start.offset..name.span.end.offset + 1);
        }
        Ok(())
    }
}

/// Lark for the texts in which a schema's `pattern` is found.
pub fn pattern_terminal(given: &str) -> Result<String> {
    PatternSizes::default().add(given)?;
    let mut pattern = for_llguidance(given)?;
    let tree = Parser::new().parse(&pattern).map_err(|error| refusal(given, &error))?;
    let mut places = Vec::new();
    for is_start in [true, false] {
        add_free_ends(&tree, is_start, &mut places);
    }
    places.sort_unstable();
    let cuts = || places.iter().copied();
    let ranges = [0].into_iter().chain(cuts()).zip(cuts().chain([pattern.len()]));
    pattern = ranges.map(|(start, end)| &pattern[start..end]).collect::<Vec<_>>().join(ANY_TEXT);
    Ok(format!("/(?:{})/", regex_to_lark(&pattern, "dw")))
}

/// Adds the offset at which each alternative starts, or ends, unless an anchor stands there.
fn add_free_ends(node: &Ast, is_start: bool, places: &mut Vec<usize>) {
    use AssertionKind::*;
    match node {
        Ast::Alternation(choice) => {
            choice.asts.iter().for_each(|inner| add_free_ends(inner, is_start, places));
        }
        Ast::Group(group) => add_free_ends(&group.ast, is_start, places),
        Ast::Concat(sequence) => {
            let mut items = sequence.asts.iter().filter(|item| !matches!(item, Ast::Flags(_)));
            let outer = if is_start { items.next() } else { items.next_back() };
            add_free_ends(outer.unwrap_or(&sequence.asts[0]), is_start, places);
        }
        Ast::Assertion(anchor)
            if matches!(
                (&anchor.kind, is_start),
                (StartLine | StartText, true) | (EndLine | EndText, false)
            ) => {}
        _ => places.push(if is_start { node.span().start } else { node.span().end }.offset),
    }
}
