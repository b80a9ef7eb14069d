//! Puts a request's thinking, constraints and tools together.

use std::sync::Arc;

use super::constraints::{ConstraintContext, blame_grammar};
use super::thinking::{PromptEnd, Thinking};
use crate::batch::{AllOf, Answer, Constraint, Sections};
use crate::error::Result;
use crate::grammar::Grammar;
use crate::text::{Layout, Place, Tags, WHITE_SPACE};
use crate::tools::{CallParser, CallPlan, ToolChoice, Tools, call_grammar};

type Constraints = Vec<Box<dyn Constraint>>;

/// Tools, as far as they can be prepared with no model.
pub struct Calls {
    plan: Arc<CallPlan>,
    /// None if no tool may be called.
    grammar: Option<Grammar>,
}

impl Calls {
    pub fn new(tools: Tools, has_bans: bool) -> Result<Self> {
        let prepare = || {
            let plan = CallPlan::new(tools, has_bans)?;
            let grammar = (plan.choice != ToolChoice::None).then(|| call_grammar(&plan));
            Ok(Self { grammar: grammar.transpose()?, plan: plan.into() })
        };
        prepare().map_err(|error| blame_grammar(Some("tools"), error))
    }
}

/// Returns the constraints on the whole output, and how its text is laid out. Those given are on the answer.
pub fn arrange(
    context: &ConstraintContext,
    thinking: Option<&Thinking>,
    calls: Option<&Calls>,
    constraints: Constraints,
    seed: u64,
) -> Result<(Constraints, Option<Layout>)> {
    let thinking = thinking.filter(|thinking| thinking.tags.is_some());
    if thinking.is_none() && calls.is_none() {
        return Ok((constraints, None));
    }
    let mut tags = thinking.map_or_else(Tags::default, Thinking::section_tags);
    let prompt_end = thinking.map(|thinking| thinking.prompt_end);
    if tags.reopens {
        let is_open = prompt_end == Some(PromptEnd::Inside);
        let start = if is_open { Place::Thinking } else { Place::Opening { may_think: true } };
        let tags = Tags { gap: WHITE_SPACE.into(), ..tags }.into();
        return Ok((constraints, Some(Layout { tags, start, calls: None, has_message: false })));
    }
    let (tokenizer, vocab_size) = (context.tokenizer()?, context.model.vocab_size);
    let vocabulary = tokenizer.spellings()?;
    let answer = if calls.is_some_and(|calls| calls.plan.choice.requires_call()) {
        Answer::Absent
    } else if constraints.is_empty() {
        Answer::Free
    } else {
        Answer::constrained(Box::new(AllOf { constraints, vocab_size }), &vocabulary)?
    };
    tags.gap = answer.gap();
    if let Some(calls) = calls {
        let is_constrained = matches!(answer, Answer::Constrained { .. });
        (tags.call_openers, tags.call_tag) = calls.plan.triggers(is_constrained);
    }
    let may_think = prompt_end == Some(PromptEnd::Before);
    let start = match prompt_end {
        Some(PromptEnd::Inside) => Place::Thinking,
        // White space at the start of a free answer is its own.
        None | Some(PromptEnd::Before) if answer.is_free() => Place::Opening { may_think },
        None | Some(PromptEnd::After { has_space: true })
            if !answer.is_free() && tags.call_openers.is_empty() =>
        {
            Place::Prose
        }
        _ => Place::Gap { may_think },
    };
    // One seed may serve every turn of a chat, and its calls' ids must all differ.
    let id_seed = || seed ^ u64::from(crc32fast::hash(bytemuck::cast_slice(context.prompt))) << 16;
    let parser = calls.map(|calls| CallParser::new(calls.plan.clone(), id_seed()));
    let tags = Arc::new(tags);
    let layout = Layout { tags: tags.clone(), start, calls: parser, has_message: true };
    if answer.is_free() && calls.is_none() {
        return Ok((Vec::new(), Some(layout)));
    }
    let grammar = calls.and_then(|calls| calls.grammar.as_ref());
    let call_constraint =
        grammar.map(|grammar| context.start(grammar, Some("tools"))).transpose()?;
    // A stop token that is ordinary text, such as a line break, is only text until the answer may end.
    let banned_ends = (!answer.is_free() && thinking.is_some()).then(|| {
        let specials = tokenizer.special_tokens()?.into_iter().map(|special| special.0);
        let never_text = specials.chain(context.model.eos_tokens.iter().copied());
        Ok(never_text.filter(|token| context.end_tokens.contains(token)).collect())
    });
    let (tokens, banned_ends) = ((vocabulary, vocab_size), banned_ends.transpose()?);
    let sections = Sections::new((tags, start), tokens, answer, call_constraint, banned_ends);
    Ok((vec![Box::new(sections)], Some(layout)))
}
