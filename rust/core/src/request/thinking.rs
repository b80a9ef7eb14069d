//! A request's thinking tags, and where its prompt leaves the thinking.

use super::constraints::space_after_tag;
use crate::error::{Result, ensure};
use crate::model::{Encoding, Tokenizer};
use crate::sampling::{Phrase, Sampler, Settings};
use crate::text::{Needle, Place, Scanner, Tags, Vocabulary};

/// Where a prompt ends, beside a thinking block.
#[derive(Clone, Copy, PartialEq)]
pub enum PromptEnd {
    /// The output may open a block.
    Before,
    Inside,
    /// The prompt has just closed one, and may have white space after the tag.
    After {
        has_space: bool,
    },
}

pub struct Thinking {
    /// The start tag and the end tag. Tags that are ids may have no text.
    pub tags: Option<[String; 2]>,
    /// Whether the output is one block and then the answer. Under a budget alone, blocks come anywhere.
    pub is_single: bool,
    pub prompt_end: PromptEnd,
    /// The first of the prompt's tokens that can open a block.
    turn_start: usize,
}

/// A budget whose tags are ids needs no more of a tokenizer than that it exists.
fn knows_bytes(tokenizer: &dyn Tokenizer) -> Result<bool> {
    let mut is_known = false;
    tokenizer.with_tables(&mut |_, _| {
        is_known = true;
        Ok(())
    })?;
    Ok(is_known)
}

fn text_of(tag: &Phrase, vocabulary: &Vocabulary) -> Option<String> {
    let bytes = match tag {
        Phrase::Text(text) => text.clone().into(),
        Phrase::Tokens(tokens) => {
            tokens.iter().flat_map(|&token| vocabulary.piece(token)).copied().collect()
        }
    };
    String::from_utf8(bytes).ok().filter(|text| !text.trim().is_empty())
}

impl Thinking {
    /// Leaves the settings' tags and message as the sampler must read them.
    pub fn new(
        tokenizer: &dyn Tokenizer,
        settings: &mut Settings,
        prompt: &[u32],
        generation_prompt: Option<&str>,
        is_single: bool,
    ) -> Result<Self> {
        let specials = tokenizer.special_tokens()?;
        let vocabulary =
            (is_single || knows_bytes(tokenizer)?).then(|| tokenizer.spellings()).transpose()?;
        if let Phrase::Text(message) = &settings.reasoning_message
            && specials.iter().any(|special| message.contains(&special.1))
        {
            settings.reasoning_message =
                Phrase::Tokens(tokenizer.encode(message, Encoding::Plain)?);
        }
        let Settings { reasoning_start: start, reasoning_end: end, .. } = settings;
        let tags = vocabulary.as_deref().and_then(|vocabulary| {
            Some([text_of(start, vocabulary)?.trim_start().into(), text_of(end, vocabulary)?])
        });
        ensure!(
            tags.is_some() || !is_single,
            "with reasoning, reasoning_start and reasoning_end must spell more than white space"
        );
        let mut thinking = Self { tags, is_single, prompt_end: PromptEnd::Before, turn_start: 0 };
        for (place, tag) in [start, end].into_iter().enumerate() {
            let is_spelling = |special: &&(u32, String)| tag.bytes() == Some(special.1.as_bytes());
            match (&thinking.tags, specials.iter().rfind(is_spelling)) {
                // The budget must find the very block that the sections do, and those go by the text.
                (Some(tags), _) if is_single => *tag = Phrase::Text(tags[place].clone()),
                (_, Some(special)) => *tag = Phrase::Tokens(vec![special.0]),
                _ => {}
            }
        }
        if let (Some(tags), Some(vocabulary)) = (&thinking.tags, &vocabulary) {
            let is_in_tag = |spelling: &String| tags.iter().any(|tag| tag.contains(spelling));
            let ends_turn = specials.iter().filter(|special| !is_in_tag(&special.1));
            let turn_ends: foldhash::HashSet<_> = ends_turn.map(|special| special.0).collect();
            let mut uncovered = generation_prompt.map_or(usize::MAX, str::len);
            let is_earlier = |&token: &u32| {
                let is_covered = uncovered == 0;
                uncovered = uncovered.saturating_sub(vocabulary.piece(token).len());
                is_covered || turn_ends.contains(&token)
            };
            thinking.turn_start = prompt.iter().rposition(is_earlier).map_or(0, |place| place + 1);
            thinking.prompt_end = prompt_end(tags, &prompt[thinking.turn_start..], vocabulary);
        }
        Ok(thinking)
    }

    /// The end tag, if constraints see only what follows it.
    pub fn end_before_answer(&self) -> Option<&str> {
        self.tags.as_ref().filter(|_| self.is_single).map(|[_, end]| &end[..])
    }

    /// Has the budget of a new sampler start where the prompt leaves off, which is the one before healing.
    pub fn begin(&self, sampler: &mut Sampler, prompt: &[u32]) {
        let end =
            if self.is_single { prompt.len() } else { sampler.prompt_len().min(prompt.len()) };
        let single = self.is_single.then_some(self.prompt_end == PromptEnd::Before);
        if self.is_single || self.turn_start > 0 {
            sampler.begin_reasoning(&prompt[self.turn_start.min(end)..end], single);
        }
    }

    pub fn section_tags(&self) -> Tags {
        self.tags.as_ref().map_or_else(Tags::default, |tags| section_tags(tags, !self.is_single))
    }
}

fn section_tags(tags: &[String; 2], reopens: bool) -> Tags {
    let [thinking_start, thinking_end] =
        tags.each_ref().map(|tag| Some(Needle::new(tag.as_bytes())));
    Tags { thinking_start, thinking_end, reopens, ..Tags::default() }
}

fn prompt_end(tags: &[String; 2], turn: &[u32], vocabulary: &Vocabulary) -> PromptEnd {
    let (anywhere, mut scanner) = (section_tags(tags, true), Scanner::new(Place::Prose));
    let text: Vec<_> = turn.iter().flat_map(|&token| vocabulary.piece(token)).copied().collect();
    scanner.push(&anywhere, &text, |_, _| {});
    match space_after_tag(turn, tags[1].as_bytes(), vocabulary) {
        _ if scanner.place == Place::Thinking => PromptEnd::Inside,
        Some(has_space) => PromptEnd::After { has_space },
        None => PromptEnd::Before,
    }
}
