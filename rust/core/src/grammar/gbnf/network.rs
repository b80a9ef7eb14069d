//! A grammar's rules as one graph over bytes, in which a rule is called like a function.
//!
//! Each expression is laid down from its end: it is given the node that follows it, and returns its first.
//! A counted repeat calls its item as a rule, so nested repeats add up and do not multiply.

use regex_syntax::hir::{ClassUnicode, ClassUnicodeRange};
use regex_syntax::utf8::Utf8Sequences;

use super::syntax::{self, Expression, Ranges, Rules, TokenSet, refusal};
use crate::error::Result;
use crate::grammar::sizes::{at_most, longest_paths};
use crate::limits::MAX_GBNF_NODES;

pub type NodeId = u32;
/// The end of every rule. Rule number `n` begins at node `n + 1`.
pub const RETURN: NodeId = 0;

pub enum Node {
    Return,
    Bytes {
        low: u8,
        high: u8,
        next: NodeId,
    },
    /// `rule` is a place in [`Network::token_rules`].
    Token {
        rule: u32,
        next: NodeId,
    },
    Fork(Box<[NodeId]>),
    Call {
        callee: NodeId,
        next: NodeId,
    },
}

pub struct TokenRule {
    pub ids: Ranges,
    pub is_negated: bool,
}

impl TokenRule {
    pub fn matches(&self, token: u32) -> bool {
        self.ids.iter().any(|range| range.contains(&token)) != self.is_negated
    }
}

pub struct Network {
    pub nodes: Vec<Node>,
    pub token_rules: Vec<TokenRule>,
    pub root: NodeId,
    /// Bytes of one class lead from any state to the same one.
    pub byte_classes: [u8; 256],
}

/// All that can be checked with no vocabulary.
pub fn check(source: &str) -> Result<()> {
    Network::new(source, &|_| Some(0)).map(drop)
}

impl Network {
    pub fn new(source: &str, token_named: &dyn Fn(&str) -> Option<u32>) -> Result<Self> {
        let rules = syntax::read(source)?;
        let root = rules.get_index_of("root").filter(|&root| rules[root].is_some());
        let root = root.ok_or_else(|| refusal("none of its rules is named root"))?;
        let nodes = (0..=rules.len()).map(|_| Node::Return).collect();
        let mut builder = Builder { nodes, token_rules: Vec::new(), token_named };
        for (place, (name, body)) in rules.iter().enumerate() {
            let missing = || refusal(format!("the rule {name:.100} is not defined"));
            let first = builder.lay(body.as_ref().ok_or_else(missing)?, RETURN)?;
            builder.nodes[place + 1] = Node::Fork([first].into());
        }
        let Builder { nodes, token_rules, .. } = builder;
        refuse_left_recursion(&nodes, &rules)?;
        Ok(Self { byte_classes: byte_classes(&nodes), nodes, token_rules, root: root as u32 + 1 })
    }
}

fn byte_classes(nodes: &[Node]) -> [u8; 256] {
    let mut begins_class = [false; 257];
    for node in nodes {
        if let Node::Bytes { low, high, .. } = *node {
            (begins_class[low as usize], begins_class[high as usize + 1]) = (true, true);
        }
    }
    let mut class = 0;
    std::array::from_fn(|byte| {
        class += u8::from(byte > 0 && begins_class[byte]);
        class
    })
}

struct Builder<'a> {
    nodes: Vec<Node>,
    token_rules: Vec<TokenRule>,
    token_named: &'a dyn Fn(&str) -> Option<u32>,
}

impl Builder<'_> {
    fn add(&mut self, node: Node) -> Result<NodeId> {
        self.nodes.push(node);
        let limit = "a grammar may hold {} bytes, ranges and counted repeats";
        at_most(limit, self.nodes.len(), MAX_GBNF_NODES).map(|()| self.nodes.len() as u32 - 1)
    }

    fn lay(&mut self, expression: &Expression, next: NodeId) -> Result<NodeId> {
        match expression {
            Expression::Class { ranges, is_negated } => self.class(ranges, *is_negated, next),
            Expression::Text(codes) => {
                codes.iter().try_rfold(next, |next, &code| self.class(&[code..=code], false, next))
            }
            Expression::Token { set, is_negated } => {
                let ids = match set {
                    TokenSet::Ids(ids) => ids.clone(),
                    TokenSet::Named(name) => {
                        let missing =
                            || refusal(format!("the vocabulary has no token {name:.100}"));
                        vec![(self.token_named)(name).map(|id| id..=id).ok_or_else(missing)?]
                    }
                };
                self.token_rules.push(TokenRule { ids, is_negated: *is_negated });
                self.add(Node::Token { rule: self.token_rules.len() as u32 - 1, next })
            }
            Expression::Rule(place) => self.add(Node::Call { callee: *place as u32 + 1, next }),
            Expression::Sequence(items) => {
                items.iter().try_rfold(next, |next, item| self.lay(item, next))
            }
            Expression::Choice(options) => {
                let firsts = options.iter().map(|option| self.lay(option, next));
                let firsts = firsts.collect::<Result<_>>()?;
                self.add(Node::Fork(firsts))
            }
            Expression::Repeat { item, least, most } => self.repeat(item, *least, *most, next),
        }
    }

    fn repeat(
        &mut self,
        item: &Expression,
        mut least: usize,
        most: Option<usize>,
        end: NodeId,
    ) -> Result<NodeId> {
        let callee = (most.unwrap_or(least) > 1).then(|| self.lay(item, RETURN)).transpose()?;
        let once = |builder: &mut Self, next| match callee {
            Some(callee) => builder.add(Node::Call { callee, next }),
            None => builder.lay(item, next),
        };
        let mut next = end;
        match most {
            Some(most) => {
                for _ in least..most {
                    let first = once(self, next)?;
                    next = self.add(Node::Fork([first, end].into()))?;
                }
            }
            None => {
                let again = self.add(Node::Return)?;
                let first = once(self, again)?;
                self.nodes[again as usize] = Node::Fork([first, end].into());
                (next, least) = if least == 0 { (again, 0) } else { (first, least - 1) };
            }
        }
        (0..least).try_fold(next, |next, _| once(self, next))
    }

    fn class(
        &mut self,
        ranges: &[std::ops::RangeInclusive<u32>],
        is_negated: bool,
        next: NodeId,
    ) -> Result<NodeId> {
        // Surrogates, and code points past the last, are in no text.
        let within = |range: &std::ops::RangeInclusive<u32>| {
            let is_in_range = |character: &char| range.contains(&(*character as u32));
            let low = char::from_u32(*range.start()).or(Some('\u{e000}')).filter(is_in_range)?;
            let high = [char::from_u32(*range.end()), Some(char::MAX), Some('\u{d7ff}')];
            Some(ClassUnicodeRange::new(low, high.into_iter().flatten().find(is_in_range)?))
        };
        let mut class = ClassUnicode::new(ranges.iter().filter_map(within));
        if is_negated {
            class.negate();
        }
        let mut firsts = Vec::new();
        for sequence in
            class.iter().flat_map(|range| Utf8Sequences::new(range.start(), range.end()))
        {
            firsts.push(sequence.as_slice().iter().try_rfold(next, |next, bytes| {
                self.add(Node::Bytes { low: bytes.start, high: bytes.end, next })
            })?);
        }
        if let [first] = firsts[..] { Ok(first) } else { self.add(Node::Fork(firsts.into())) }
    }
}

/// For each node, whether its rule can end from there with no more text.
fn can_end_at_once(nodes: &[Node]) -> Vec<bool> {
    let mut users = Vec::new();
    for (user, node) in nodes.iter().enumerate() {
        match node {
            Node::Fork(options) => users.extend(options.iter().map(|&option| (option, user))),
            Node::Call { callee, next } => users.extend([(*callee, user), (*next, user)]),
            _ => {}
        }
    }
    users.sort_unstable();
    let (mut can_end, mut found) = (vec![false; nodes.len()], vec![RETURN]);
    can_end[RETURN as usize] = true;
    while let Some(node) = found.pop() {
        let first = users.partition_point(|entry| entry.0 < node);
        for &(_, user) in users[first..].iter().take_while(|entry| entry.0 == node) {
            let is_ready = match nodes[user] {
                Node::Call { callee, next } => can_end[callee as usize] && can_end[next as usize],
                _ => true,
            };
            if is_ready && !std::mem::replace(&mut can_end[user], true) {
                found.push(user as u32);
            }
        }
    }
    can_end
}

/// A rule that calls itself before any text would be expanded for ever. llama.cpp refuses it too.
fn refuse_left_recursion(nodes: &[Node], rules: &Rules) -> Result<()> {
    let can_end = can_end_at_once(nodes);
    let called = nodes.iter().filter_map(|node| match node {
        Node::Call { callee, .. } => Some(*callee),
        _ => None,
    });
    let callees: indexmap::IndexSet<_> = (1..=rules.len() as u32).chain(called).collect();
    // But for the end, a node belongs to one callee, so none is visited twice.
    let mut is_seen = vec![false; nodes.len()];
    let mut first_calls = |&start: &NodeId| {
        let (mut waiting, mut calls) = (vec![start], Vec::new());
        while let Some(node) = waiting.pop() {
            match &nodes[node as usize] {
                _ if std::mem::replace(&mut is_seen[node as usize], true) => {}
                Node::Fork(options) => waiting.extend(options),
                Node::Call { callee, next } => {
                    calls.extend(callees.get_index_of(callee));
                    waiting.extend(can_end[*callee as usize].then_some(next));
                }
                _ => {}
            }
        }
        calls
    };
    let calls: Vec<_> = callees.iter().map(&mut first_calls).collect();
    let lengths = longest_paths(&calls);
    let is_endless = |callee: &usize| lengths[*callee].is_none();
    let first = (0..calls.len()).find(is_endless);
    let way =
        std::iter::successors(first, |&callee| calls[callee].iter().copied().find(is_endless));
    // After that many calls the way is in a cycle, and every cycle has a named rule.
    match way.skip(calls.len()).take(calls.len()).find_map(|callee| rules.get_index(callee)) {
        Some((name, _)) => Err(refusal(format!("the rule {name:.100} is left-recursive"))),
        None => Ok(()),
    }
}
