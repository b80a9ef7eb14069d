//! GBNF over tokens. As in llama.cpp, a token rule matches a whole token where one begins, and a token that
//! any token rule names matches no text.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use llguidance::toktrie::{Recognizer, SimpleVob};
use regex_syntax::utf8::Utf8Sequences;

use super::automaton::{Automaton, DEAD, Item, Items, State};
use super::network::{Network, Node, TokenRule};
use super::syntax::refusal;
use crate::error::{Result, ensure};
use crate::grammar::matcher::Matcher;
use crate::grammar::tokens::{LONGEST_PLAIN, Tokens, is_plain};

const MOST_KEPT_MASKS: usize = 32;
/// The most states that are explored to show that any plain text may follow.
const MOST_EXPLORED: usize = 4 * LONGEST_PLAIN;

/// What does not change from one text to another.
struct Tables {
    tokens: Arc<Tokens>,
    /// Its number in the cache of masks.
    number: u64,
    /// The tokens that no text matches: those that a token rule names, and special ones that are not textual.
    opaque: SimpleVob,
    /// The tokens that nothing matches, not even a token rule.
    unusable: Vec<u32>,
    /// The special tokens that match their spellings.
    textual: Vec<u32>,
    /// The plain characters: for each run of encodings, for each of its bytes, one byte of each class.
    plain: Vec<Vec<Vec<u8>>>,
}

#[derive(Clone)]
pub struct Gbnf {
    tables: Arc<Tables>,
    automaton: Automaton,
    /// The items at the start, and after each token.
    history: Vec<Items>,
    /// The latest of those in the shared cache, which need no lock and no digest.
    masks: HashMap<State, Arc<SimpleVob>>,
}

/// Reads the bytes of the vocabulary's trie.
struct Walk<'a> {
    automaton: &'a mut Automaton,
    states: Vec<State>,
}

impl Recognizer for Walk<'_> {
    #[inline]
    fn pop_bytes(&mut self, count: usize) {
        self.states.truncate(self.states.len() - count);
    }

    fn collapse(&mut self) {}

    fn trie_finished(&mut self) {
        self.states.truncate(1);
    }

    #[inline]
    fn try_push_byte(&mut self, byte: u8) -> bool {
        let next = self.automaton.step(self.states[self.states.len() - 1], byte);
        self.states.extend((next != DEAD).then_some(next));
        next != DEAD
    }
}

fn plain_characters(network: &Network) -> Vec<Vec<Vec<u8>>> {
    let one_of_each_class = |bytes: &mut dyn Iterator<Item = u8>| {
        let mut bytes: Vec<_> = bytes.collect();
        bytes.dedup_by_key(|byte| network.byte_classes[*byte as usize]);
        bytes
    };
    let ascii = vec![one_of_each_class(&mut (0..0x80).filter(|&byte| is_plain(byte as char)))];
    let wider = Utf8Sequences::new('\u{80}', char::MAX).map(|sequence| {
        let ranges = sequence.as_slice().iter();
        ranges.map(|range| one_of_each_class(&mut (range.start..=range.end))).collect()
    });
    [ascii].into_iter().chain(wider).collect()
}

/// Those of the vocabulary that the rule lists.
fn add_listed(rule: &TokenRule, tokens: &Tokens, set: &mut SimpleVob) {
    let last = tokens.vocabulary.size() as u32 - 1;
    for range in rule.ids.iter().filter(|range| *range.start() <= last) {
        set.allow_range(*range.start()..=last.min(*range.end()));
    }
}

impl Gbnf {
    /// With `is_llama_cpp` a special token matches its spelling, and no token may begin with a NUL.
    pub fn new(source: &str, tokens: Arc<Tokens>, is_llama_cpp: bool) -> Result<Self> {
        let network = Network::new(source, &|name| tokens.named(name))?;
        let mut opaque = tokens.trie().alloc_token_set();
        network.token_rules.iter().for_each(|rule| add_listed(rule, &tokens, &mut opaque));
        let mut textual = tokens.specials.clone();
        textual.retain(|&token| !tokens.vocabulary.piece(token).is_empty());
        let mut unusable = tokens.vocabulary.spelling(&[]).to_vec();
        match is_llama_cpp {
            true => unusable.extend(tokens.vocabulary.starting_with(&[0])),
            false => textual.drain(..).for_each(|token| opaque.allow_token(token)),
        }
        unusable.sort_unstable();
        // Built now, so that no step has to.
        tokens.plain_text();
        let (plain, number) = (plain_characters(&network), tokens.masks.new_grammar());
        let tables = Tables { plain, number, tokens, opaque, unusable, textual }.into();
        let (automaton, history, masks) = (Automaton::new(network), Vec::new(), HashMap::default());
        let mut matcher = Self { tables, automaton, history, masks };
        let start = matcher.automaton.start();
        matcher.history.push(matcher.automaton.items(start).clone());
        let first_mask = matcher.automaton.end().and_then(|()| matcher.mask());
        first_mask.map_err(|_| refusal("it has too many ways to begin"))?;
        Ok(matcher)
    }

    /// Answers a question about the present state, within the limits on work and memory.
    fn ask<T>(&mut self, question: impl FnOnce(&mut Self, State) -> T) -> Result<T> {
        if self.automaton.begin() {
            self.masks.clear();
        }
        let state = self.automaton.state(&self.history[self.history.len() - 1]);
        let answer = question(self, state);
        self.automaton.end().map(|()| answer)
    }

    fn after_text(&mut self, state: State, text: &[u8]) -> State {
        let step =
            |state, &byte| Some(self.automaton.step(state, byte)).filter(|&next| next != DEAD);
        text.iter().try_fold(state, step).unwrap_or(DEAD)
    }

    fn token_rules(&self, state: State) -> impl Iterator<Item = (&TokenRule, Item)> {
        let Network { nodes, token_rules, .. } = &*self.automaton.network;
        let items = if token_rules.is_empty() { &[][..] } else { self.automaton.items(state) };
        items.iter().filter_map(|&(node, frame)| match nodes[node as usize] {
            Node::Token { rule, next } => Some((&token_rules[rule as usize], (next, frame))),
            _ => None,
        })
    }

    fn after_token(&mut self, state: State, token: u32) -> State {
        let tables = self.tables.clone();
        let text = tables.tokens.vocabulary.piece(token);
        if text.is_empty() || tables.unusable.binary_search(&token).is_ok() {
            return DEAD;
        }
        let as_text =
            if tables.opaque.is_allowed(token) { DEAD } else { self.after_text(state, text) };
        let matched = self.token_rules(state).filter(|entry| entry.0.matches(token));
        let mut items: Vec<_> = matched.map(|entry| entry.1).collect();
        if items.is_empty() {
            return as_text;
        }
        items.extend(&**self.automaton.items(as_text));
        self.automaton.after(items)
    }

    /// Whether any plain text of up to `LONGEST_PLAIN` characters may follow, if that is easy to show.
    fn takes_plain_text(&mut self, start: State) -> bool {
        let (tables, mut seen) = (self.tables.clone(), HashSet::from_iter([start]));
        let mut newest = vec![start];
        for _ in 0..LONGEST_PLAIN {
            let mut reached = Vec::new();
            for encodings in tables.plain.iter().filter(|_| !newest.is_empty()) {
                let mut states = newest.clone();
                for bytes in encodings {
                    let pairs =
                        states.iter().flat_map(|state| bytes.iter().map(move |b| (*state, *b)));
                    states = pairs.map(|(state, byte)| self.automaton.step(state, byte)).collect();
                    states.sort_unstable();
                    states.dedup();
                    if states[0] == DEAD || seen.len() + states.len() > MOST_EXPLORED {
                        return false;
                    }
                }
                reached.extend(states.into_iter().filter(|&state| seen.insert(state)));
            }
            newest = reached;
        }
        true
    }

    fn new_mask(&mut self, state: State) -> SimpleVob {
        let tables = self.tables.clone();
        let Tables { tokens, opaque, unusable, textual, .. } = &*tables;
        let (mut mask, trie) = match self.takes_plain_text(state) {
            true => (tokens.plain_text().mask.clone(), &tokens.plain_text().others),
            false => (tokens.trie().alloc_token_set(), tokens.trie()),
        };
        let mut walk = Walk { automaton: &mut self.automaton, states: vec![state] };
        trie.add_bias(&mut walk, &mut mask, &[]);
        for &token in textual {
            let is_allowed = self.after_text(state, tokens.vocabulary.piece(token)) != DEAD;
            mask.set(token as usize, is_allowed);
        }
        mask.sub(opaque);
        for (rule, _) in self.token_rules(state) {
            let mut listed = tokens.trie().alloc_token_set();
            add_listed(rule, tokens, &mut listed);
            mask.or(&if rule.is_negated { listed.negated() } else { listed });
        }
        unusable.iter().for_each(|&token| mask.disallow_token(token));
        mask
    }

    /// The forced text, and the state after it.
    fn forced(&mut self, mut state: State, most: usize) -> (Vec<u8>, State) {
        let (network, mut text) = (self.automaton.network.clone(), Vec::new());
        while text.len() < most {
            let only_byte = |item: &Item| match network.nodes[item.0 as usize] {
                Node::Bytes { low, high, .. } if low == high => Some(low),
                _ => None,
            };
            let mut bytes = self.automaton.items(state).iter().map(only_byte);
            let first =
                bytes.next().flatten().filter(|&byte| bytes.all(|other| other == Some(byte)));
            let Some(byte) = first else { break };
            text.push(byte);
            state = self.automaton.step(state, byte);
        }
        (text, state)
    }
}

impl Matcher for Gbnf {
    fn fork(&self) -> Box<dyn Matcher> {
        Box::new(self.clone())
    }

    fn size(&self) -> usize {
        self.automaton.size() + 2 * size_of_val(self.tables.opaque.as_slice())
    }

    fn consume(&mut self, token: u32) -> Result<()> {
        let next = self.ask(|matcher, state| matcher.after_token(state, token))?;
        ensure!(DeadEnd: next != DEAD, "the grammar failed: it does not allow token {token} here");
        self.history.push(self.automaton.items(next).clone());
        Ok(())
    }

    fn roll_back(&mut self, count: usize) -> bool {
        self.history.truncate(self.history.len() - count);
        true
    }

    fn allows(&mut self, tokens: &[u32]) -> Result<bool> {
        self.ask(|matcher, state| {
            tokens.iter().fold(state, |state, &token| matcher.after_token(state, token)) != DEAD
        })
    }

    fn is_accepting(&mut self) -> bool {
        self.history.last().is_some_and(Automaton::is_complete)
    }

    fn mask(&mut self) -> Result<SimpleVob> {
        let tables = self.tables.clone();
        let (state, new_key, mask) = self.ask(|matcher, state| {
            if let Some(known) = matcher.masks.get(&state) {
                return (state, None, known.clone());
            }
            let key = (tables.number, matcher.automaton.digest(state));
            match tables.tokens.masks.get(&key) {
                Some(shared) => (state, None, shared),
                None => (state, Some(key), matcher.new_mask(state).into()),
            }
        })?;
        if let Some(key) = new_key {
            tables.tokens.masks.keep(key, mask.clone());
        }
        if self.masks.len() == MOST_KEPT_MASKS {
            self.masks.clear();
        }
        self.masks.insert(state, mask.clone());
        Ok(SimpleVob::clone(&mask))
    }

    fn forced_bytes(&mut self, most: usize) -> Result<Vec<u8>> {
        self.ask(|matcher, state| matcher.forced(state, most).0)
    }

    fn unsettled(&mut self, tokens: &[u32]) -> usize {
        let tables = self.tables.clone();
        let unsettled = self.ask(|matcher, state| {
            let states = vec![matcher.forced(state, usize::MAX).1];
            let mut walk = Walk { automaton: &mut matcher.automaton, states };
            tables.tokens.trie().chop_tokens(&mut walk, tokens).0
        });
        unsettled.unwrap_or(tokens.len())
    }
}
