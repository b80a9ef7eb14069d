//! One request: its sampler, its text, its grammar and its limits.

use std::sync::Arc;

use super::constraint::{Constraint, MaskedRows};
use super::step::{Entry, FinishReason, Output};
use crate::error::{Error, Result, ensure};
use crate::limits::{MAX_HISTORY, MAX_WIDTH};
use crate::sampling::{LogprobRequest, Sampler, Settings};
use crate::speculation::Logits;
use crate::speculation::drafter::Shares;
use crate::speculation::speculator::Drafting;
use crate::speculation::verify::{Rule, Verification, Verified, verify};
use crate::text::{Detokenizer, StopStrings, TextStream};

pub struct Options {
    pub max_tokens: usize,
    /// Without one, the text is empty.
    pub detokenizer: Option<Detokenizer>,
    pub stops: Arc<StopStrings>,
    pub constraint: Option<Box<dyn Constraint>>,
    pub logprobs: Option<LogprobRequest>,
    pub rule: Rule,
    /// A fixed number of draft nodes, in place of a share of the step's budget.
    pub width: Option<usize>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            max_tokens: usize::MAX,
            detokenizer: None,
            stops: Arc::default(),
            constraint: None,
            logprobs: None,
            rule: Rule::Match,
            width: None,
        }
    }
}

pub struct Request {
    pub(super) sampler: Sampler,
    pub(super) drafting: Drafting,
    /// The longest that its text may get, with the prompt.
    limit: usize,
    text: Option<TextStream>,
    constraint: Option<Box<dyn Constraint>>,
    logprobs: Option<LogprobRequest>,
    /// How many of its tokens the host holds.
    pub(super) held: usize,
    /// What went wrong while it was drafting. Its next output carries it.
    failure: Option<Error>,
}

/// The tokens of one step, which the sampler has committed and nothing else has seen.
#[derive(Default)]
pub(super) struct Drawn {
    pub verified: Verified,
    pub recycled: Vec<(usize, Shares)>,
    /// Whether the grammar can only end here, where the settings ban the end tokens.
    is_complete: bool,
}

impl Request {
    /// The sampler holds the prompt.
    pub fn new(sampler: Sampler, options: Options) -> Result<Self> {
        let Options { max_tokens, detokenizer, stops, constraint, logprobs, rule, width } = options;
        let prompt = sampler.history();
        ensure!(!prompt.is_empty(), "prompt must have at least one token, got none");
        ensure!(
            width.is_none_or(|width| width <= MAX_WIDTH),
            "width must be at most {MAX_WIDTH}, got {}",
            width.unwrap_or(0)
        );
        Ok(Self {
            limit: prompt.len().saturating_add(max_tokens).min(MAX_HISTORY),
            text: detokenizer
                .map(|detokenizer| TextStream::new(detokenizer, prompt, stops))
                .transpose()?,
            drafting: Drafting::new(width, rule),
            held: 0,
            failure: None,
            sampler,
            constraint,
            logprobs,
        })
    }

    /// The prompt and every token since.
    pub fn tokens(&self) -> &[u32] {
        self.sampler.history()
    }

    pub fn seed(&self) -> u64 {
        self.sampler.seed()
    }

    /// How many of its tokens the host has yet to feed.
    pub fn unfed(&self) -> usize {
        self.tokens().len() - self.held
    }

    /// How many more tokens it may get.
    pub fn remaining(&self) -> usize {
        self.limit - self.tokens().len()
    }

    /// Up to `most` tokens that its grammar is sure of.
    pub(super) fn forced(&mut self, most: usize, vocab_size: usize) -> Result<Vec<u32>> {
        let Some(constraint) = self.constraint.as_mut().filter(|_| most > 0) else {
            return Ok(Vec::new());
        };
        match constraint.forced() {
            Ok(tokens) => Ok(tokens
                .into_iter()
                .take(most)
                .take_while(|&token| (token as usize) < vocab_size)
                .collect()),
            Err(interrupt @ Error::Interrupt(_)) => Err(interrupt),
            Err(error) => {
                self.failure = Some(error);
                Ok(Vec::new())
            }
        }
    }

    /// Verifies its draft. This changes the sampler alone, so it can run on any thread and be undone.
    pub(super) fn draw(
        &mut self,
        entry: &Entry,
        logits: &dyn Logits,
        vocab_size: usize,
    ) -> Result<Drawn> {
        if self.failure.is_some() {
            return Ok(Drawn::default());
        }
        let distributions: Vec<_> = entry.draft.distributions.iter().collect();
        let verification = Verification {
            draft: &entry.draft.tree,
            // Any other draft was not sampled.
            rule: if distributions.is_empty() { Rule::Match } else { self.drafting.rule },
            distributions: &distributions,
            max_tokens: self.remaining(),
            logprobs: self.logprobs,
        };
        let mut rows = MaskedRows::new(logits, entry.first_row, self.constraint.as_mut());
        let (verified, is_complete) = match verify(&mut self.sampler, &mut rows, verification) {
            Err(error @ Error::Logits(_)) => {
                let depth = rows
                    .depth_of_completion(&self.sampler.settings().eos_tokens, vocab_size)
                    .ok_or(error)?;
                let verified = verify(
                    &mut self.sampler,
                    &mut rows,
                    Verification { max_tokens: depth, ..verification },
                )?;
                let is_there = verified.path.len() == depth;
                (verified, is_there)
            }
            other => (other?, false),
        };
        let (mut recycled, mut is_deferred) = (Vec::new(), false);
        for row in entry.recycling.rows(entry.draft.tree.len(), &verified.path) {
            // Only rows that the text reaches may fail it, as in plain decoding.
            match logits.row(entry.first_row + row).and_then(|row| Shares::of(row, vocab_size)) {
                Ok(shares) => recycled.push((row, shares)),
                Err(interrupt @ Error::Interrupt(_)) => return Err(interrupt),
                Err(Error::Deferred) => is_deferred = true,
                Err(_) => {}
            }
        }
        if is_deferred {
            self.sampler.restore(entry.position);
            return Err(Error::Deferred);
        }
        Ok(Drawn { verified, recycled, is_complete })
    }

    /// Turns the drawn tokens into an output, up to whatever ends the text.
    pub(super) fn emit(&mut self, drawn: &mut Drawn) -> Result<Output> {
        if let Some(error) = self.failure.take() {
            return Err(error);
        }
        let Verified { tokens, path, logprobs } = &mut drawn.verified;
        let (mut output, start) = (Output::default(), self.tokens().len() - tokens.len());
        let (ends, mut is_ended) = (&self.sampler.settings().eos_tokens, false);
        let Settings { min_tokens, min_tokens_holds_stops, .. } = *self.sampler.settings();
        let stops_from = self.sampler.prompt_len().saturating_add(if min_tokens_holds_stops {
            min_tokens
        } else {
            0
        });
        for count in 1..=tokens.len() {
            let mut may_end_before = |count: usize, tail: &str| match &mut self.constraint {
                Some(constraint) => constraint.may_end_before(&tokens[..count], tail),
                None => Ok(true),
            };
            // An end token may be ordinary text too, which is all that it is to an unfinished grammar.
            is_ended = ends.contains(&tokens[count - 1]) && may_end_before(count - 1, "")?;
            if let Some(text) = self.text.as_mut().filter(|_| !is_ended) {
                let may_stop =
                    |tail: &str| Ok(start + count > stops_from && may_end_before(count, tail)?);
                output.stop_string =
                    text.push(tokens[count - 1], &mut output.text, may_stop)?.map(Into::into);
            }
            if count <= path.len() {
                output.drafted_bytes = output.text.len();
            }
            if is_ended || output.stop_string.is_some() {
                tokens.truncate(count);
                path.truncate(count);
                logprobs.truncate(count);
                break;
            }
        }
        self.sampler.restore(start + tokens.len());
        if let Some(constraint) = &mut self.constraint {
            constraint.accept(&tokens[..tokens.len() - usize::from(is_ended)])?;
        }
        if is_ended || drawn.is_complete || output.stop_string.is_some() {
            output.finish_reason = Some(FinishReason::Stop);
        } else if self.remaining() == 0 {
            output.finish_reason = Some(FinishReason::Length);
        }
        if let (Some(text), Some(_), None) =
            (&mut self.text, output.finish_reason, &output.stop_string)
        {
            text.finish(&mut output.text);
        }
        if output.finish_reason.is_none() {
            // The last token is fed in the next step, even if it was a node.
            path.truncate(tokens.len().saturating_sub(1));
        }
        self.held = start + path.len();
        Ok(Output {
            tokens: tokens.clone(),
            path: path.clone(),
            logprobs: std::mem::take(logprobs),
            ..output
        })
    }
}
