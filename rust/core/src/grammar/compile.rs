//! From a grammar's source to a matcher at the start of a text.

use std::sync::Arc;

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use serde_json::json;

use super::forced::ForcedTexts;
use super::gbnf::{self, Gbnf};
use super::guidance::Guidance;
use super::lark;
use super::matcher::Matcher;
use super::pattern::for_llguidance;
use super::schema::Schema;
use super::sizes::{PatternSizes, at_most};
use super::source::{CallGrammar, Grammar, lark_string};
use super::tokens::Tokens;
use crate::error::{Error, Result, ensure};
use crate::limits::{MAX_GRAMMAR_CHARACTERS, MAX_GRAMMAR_CHOICES};

/// llguidance recurses once for each level of a grammar, and those at our limits take about 4 MiB.
const STACK_BYTES: usize = 32 << 20;
/// What a byte of source takes once it is compiled, beside what the matcher counts.
const BYTES_OF_A_SOURCE_BYTE: usize = 32;

pub struct Compiled {
    pub start: Box<dyn Matcher>,
    /// Whether forced text must come in the tokenizer's own tokens.
    pub is_canonical: bool,
    pub is_gbnf: bool,
    /// The special tokens that match their spellings, and those spellings in ordinary tokens.
    pub textual: Vec<u32>,
    pub spellings: Vec<Vec<u32>>,
    pub forced_texts: ForcedTexts,
    /// About how many bytes it takes.
    pub size: usize,
}

/// The caller's own stack may be small, and an overflow would end the process.
pub fn on_deep_stack<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work);
        let thread = thread.map_err(|error| {
            Error::Callback(format!("no thread could be started for a grammar: {error}").into())
        })?;
        thread.join().unwrap_or_else(|panic| Err(Error::from_panic(&*panic)))
    })
}

/// A grammar in llguidance's terms, with the schemas in it, which can say where an error lies.
struct Translated {
    grammar: TopLevelGrammar,
    schemas: Vec<(String, Schema)>,
}

impl Grammar {
    /// Fails for any fault that shows without a tokenizer. A request checks its grammar anyway.
    pub fn check(&self) -> Result<()> {
        on_deep_stack(|| match self {
            Self::Gbnf(rules) | Self::LlamaCppGbnf(rules) => gbnf::check(rules),
            _ => {
                let Translated { grammar, schemas } = self.translate(None)?;
                Guidance::check(grammar).map_err(|cause| self.refusal(&cause, &schemas))
            }
        })
    }

    fn source_bytes(&self) -> usize {
        match self {
            Self::JsonSchema(text)
            | Self::Regex(text)
            | Self::Lark(text)
            | Self::Gbnf(text)
            | Self::LlamaCppGbnf(text) => text.len(),
            Self::Choice(options) => options.iter().map(String::len).sum(),
            Self::Calls(calls) => {
                calls.lark.len() + calls.schemas.iter().map(|schema| schema.1.len()).sum::<usize>()
            }
        }
    }

    fn refusal(&self, cause: &str, schemas: &[(String, Schema)]) -> Error {
        // llguidance does not say which of several schemas it could not take.
        let alone = |(name, schema): &(String, Schema)| {
            let cause = Guidance::check(TopLevelGrammar::from_json_schema(schema.json.clone()));
            cause.err().map(|cause| format!("{name} cannot be used: {}", schema.explain(&cause)))
        };
        let name = match self {
            Self::JsonSchema(_) => "schema",
            Self::Regex(_) => "pattern",
            Self::Choice(_) => "options",
            Self::Calls(_) => "tools",
            _ => "grammar",
        };
        let whole = || format!("the {name} cannot be used: {cause}");
        Error::Invalid(schemas.iter().find_map(alone).unwrap_or_else(whole))
    }

    fn translate(&self, tokens: Option<&Tokens>) -> Result<Translated> {
        let (mut sizes, mut schemas) = (PatternSizes::default(), Vec::new());
        let grammar = match self {
            Self::JsonSchema(text) => {
                let schema = Schema::read(text, &mut sizes)?.with_options(layout());
                let grammar = TopLevelGrammar::from_json_schema(schema.json.clone());
                schemas.push(("the schema".into(), schema));
                grammar
            }
            Self::Regex(pattern) => {
                sizes.add(pattern)?;
                TopLevelGrammar::from_regex(&for_llguidance(pattern)?)
            }
            Self::Choice(options) => TopLevelGrammar::from_lark(choice(options)?),
            Self::Lark(text) => {
                TopLevelGrammar::from_lark(lark::prepare(text, tokens, &mut schemas)?)
            }
            Self::Calls(calls) => return translate_calls(calls),
            Self::Gbnf(_) | Self::LlamaCppGbnf(_) => unreachable!("GBNF has its own matcher"),
        };
        Ok(Translated { grammar, schemas })
    }
}

/// Free white space would let a weak model pad the text without end.
fn layout() -> serde_json::Value {
    json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": "})
}

fn choice(options: &[String]) -> Result<String> {
    ensure!(!options.is_empty(), "options must hold at least one string, got none");
    at_most("options may hold {} items", options.len(), MAX_GRAMMAR_CHOICES)?;
    let characters = options.iter().map(|option| option.chars().count()).sum();
    at_most("options may hold {} characters", characters, MAX_GRAMMAR_CHARACTERS)?;
    let quoted: Vec<_> = options.iter().map(|option| lark_string(option)).collect();
    Ok(format!("start: OPTION\nOPTION: {}", quoted.join(" | ")))
}

fn translate_calls(calls: &CallGrammar) -> Result<Translated> {
    let mut options = layout();
    // Some templates write every character beyond ASCII as an escape.
    options["json_allow_general_unicode_escapes"] = true.into();
    let (mut sizes, mut schemas) = (lark::pattern_sizes(&calls.lark)?, Vec::new());
    let mut grammar = TopLevelGrammar::from_lark(calls.lark.clone());
    for (place, (name, text)) in calls.schemas.iter().enumerate() {
        let named = |error| Error::Invalid(format!("{name} cannot be used: {error}"));
        let schema = Schema::read(text, &mut sizes).map_err(named)?.with_options(options.clone());
        grammar.grammars.push(GrammarWithLexer {
            name: Some(format!("schema{place}")),
            ..GrammarWithLexer::from_json_schema(schema.json.clone())
        });
        schemas.push((name.clone(), schema));
    }
    Ok(Translated { grammar, schemas })
}

impl Compiled {
    pub fn new(grammar: &Grammar, tokens: &Arc<Tokens>) -> Result<Self> {
        let start: Box<dyn Matcher> = match grammar {
            Grammar::Gbnf(rules) => Box::new(Gbnf::new(rules, tokens.clone(), false)?),
            Grammar::LlamaCppGbnf(rules) => Box::new(Gbnf::new(rules, tokens.clone(), true)?),
            _ => {
                let Translated { grammar: own, schemas } = grammar.translate(Some(tokens))?;
                let has_own_terminals = matches!(grammar, Grammar::Lark(_) | Grammar::Calls(_))
                    || schemas.iter().any(|schema| schema.1.has_own_options);
                let matcher = Guidance::new(own, tokens, has_own_terminals)?;
                Box::new(matcher.map_err(|cause| grammar.refusal(&cause, &schemas))?)
            }
        };
        let markup = if let Grammar::Calls(calls) = grammar { &calls.markup[..] } else { "" };
        let spelt = |&token: &u32| {
            let text = str::from_utf8(tokens.vocabulary.piece(token)).ok()?;
            (!text.is_empty() && markup.contains(text)).then_some(())?;
            Some((token, tokens.spell(text.as_bytes())?))
        };
        let (textual, spellings) = tokens.specials.iter().filter_map(spelt).unzip();
        Ok(Self {
            is_canonical: !matches!(grammar, Grammar::LlamaCppGbnf(_) | Grammar::Calls(_)),
            is_gbnf: matches!(grammar, Grammar::Gbnf(_) | Grammar::LlamaCppGbnf(_)),
            forced_texts: ForcedTexts::default(),
            size: start.size() + grammar.source_bytes() * BYTES_OF_A_SOURCE_BYTE,
            start,
            textual,
            spellings,
        })
    }
}
