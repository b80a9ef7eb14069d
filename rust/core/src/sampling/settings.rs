//! What a user can ask of the sampler. `docs/settings.md` gives each rule.

use super::fields::{
    Breaker, Field, FieldInfo, Phrase, PromptScope, check_limits, read_top_k, read_window, settings,
};
use super::order::{Place, Stage};
use crate::error::{Error, Result, ensure};
use crate::limits::{
    MAX_BREAKERS, MAX_LOOP_LENGTH, MAX_MESSAGE, MAX_TAG, MAX_VOCABULARY, check_ids, check_size,
};
use crate::value::Value;

// Each field's comment is also the help of the command's flag.
settings! {
    /// The sampler's settings. The default samples the model's own distribution.
    pub struct Settings {
        "temperature" {
            /// divide the logits by this; 0 is greedy
            temperature: f64 = 1.0,
            /// dynamic temperature: the entropy moves it by up to this; 0 is off
            dynatemp_range: f64 = 0.0,
            /// the power of the normalised entropy in dynamic temperature
            dynatemp_exponent: f64 = 1.0,
            /// quadratic sampling: lower a logit by this times its squared distance from the best;
            /// 0 is off
            smoothing_factor: f64 = 0.0,
            /// above 1, add a cubic term to quadratic sampling
            smoothing_curve: f64 = 1.0,
        }
        "truncation" {
            /// keep the N likeliest tokens; 0 is off
            top_k: usize = 0 => read_top_k,
            /// nucleus sampling: keep the likeliest tokens up to this total probability; 1 is off
            top_p: f64 = 1.0,
            /// keep tokens with at least this share of the best one's probability; 0 is off
            min_p: f64 = 0.0,
            /// keep logits within this many standard deviations of the best; 0 is off
            top_n_sigma: f64 = 0.0,
            /// locally typical sampling: keep this mass of the tokens whose surprise is nearest the
            /// entropy; 1 is off
            typical_p: f64 = 1.0,
            /// keep tokens with at least this probability; 0 is off
            epsilon_cutoff: f64 = 0.0,
            /// like epsilon_cutoff, but lower where the entropy is high; 0 is off
            eta_cutoff: f64 = 0.0,
            /// tail-free sampling: cut where the sorted probabilities flatten; 1 is off
            tail_free: f64 = 1.0,
            /// keep tokens with at least this times the best probability squared; 0 is off
            top_a: f64 = 0.0,
            /// keep the likeliest tokens up to this share of the entropy (default: off)
            top_h: Option<f64> = None,
            /// the fewest tokens that top-p, min-p, typical, epsilon, eta, tail-free and top-a
            /// leave
            min_keep: usize = 1,
        }
        "repetition penalties" {
            /// divide a seen token's logit by this, or multiply it if negative; 1 is off
            repeat_penalty: f64 = 1.0,
            /// subtract this from a logit for each time its token was seen
            frequency_penalty: f64 = 0.0,
            /// subtract this from the logit of every token that was seen
            presence_penalty: f64 = 0.0,
            /// how many of the last tokens these three see (default: all)
            penalty_window: Option<usize> = None => read_window,
            /// which of repeat, frequency, presence and dry see the prompt
            prompt_counts_for: PromptScope = PromptScope { repeat: true, dry: true, ..PromptScope::default() },
            /// ban a token that would repeat an n-gram of this length; 0 is off
            no_repeat_ngram: usize = 0,
        }
        "DRY (Don't Repeat Yourself)" {
            /// the penalty on a token that would extend a repeated sequence; 0 is off
            dry_multiplier: f64 = 0.0,
            /// the penalty grows by this factor with each further repeated token
            dry_base: f64 = 1.75,
            /// the length of a repeat at which the penalty starts
            dry_allowed_length: usize = 2,
            /// how many of the last tokens are searched for repeats (default: all)
            dry_window: Option<usize> = None => read_window,
            /// sequence breakers: texts or lists of ids that a repeat cannot cross
            dry_breakers: Vec<Breaker> = ["\n", ":", "\"", "*"].map(|text| Breaker::Text(text.into())).into(),
        }
        "XTC (Exclude Top Choices)" {
            /// the chance, at each token, of dropping the top choices; 0 is off
            xtc_probability: f64 = 0.0,
            /// tokens this likely are top choices; the least likely of them stays
            xtc_threshold: f64 = 0.1,
        }
        "adaptive sampling" {
            /// Mirostat version 1 or 2, which holds the surprise near a target; 0 is off
            mirostat: usize = 0,
            /// Mirostat's target surprise, in bits
            mirostat_tau: f64 = 5.0,
            /// Mirostat's learning rate
            mirostat_eta: f64 = 0.1,
            /// adaptive-p: favour tokens near this probability (default: off)
            adaptive_target: Option<f64> = None,
            /// the decay of adaptive-p's running average
            adaptive_decay: f64 = 0.9,
        }
        "bias, bans and the order of stages" {
            /// numbers to add to logits, by token id
            logit_bias: Vec<(u32, f64)> = Vec::new(),
            /// sequences of token ids that may not appear
            banned_sequences: Vec<Vec<u32>> = Vec::new(),
            /// never draw ids from this one up (default: the model's)
            vocab_size: Option<usize> = None,
            /// the stages, in the order in which they run
            order: Vec<Stage> = Stage::DEFAULT_ORDER.into(),
        }
        "ending" {
            /// the end tokens' ids; an empty list ignores them (default: the model's)
            eos_tokens: Option<Vec<u32>> = None,
            /// more ids that end the text too
            stop_tokens: Vec<u32> = Vec::new(),
            /// ban the end tokens until the output has this many tokens
            min_tokens: usize = 0,
            /// whether min_tokens holds back stop strings and loops too
            min_tokens_holds_stops: bool = false,
            /// end the text once a block of tokens comes N times in a row; 0 is off
            loop_repeats: usize = 0,
            /// the fewest tokens in such a block
            loop_min_length: usize = 1,
            /// the most tokens in such a block
            loop_max_length: usize = 64,
        }
        "reasoning budget" {
            /// close the model's thinking after this many tokens (default: off)
            reasoning_budget: Option<usize> = None,
            /// the tag that opens the thinking
            reasoning_start: Phrase = Phrase::Text("<think>".into()),
            /// the tag that closes it
            reasoning_end: Phrase = Phrase::Text("</think>".into()),
            /// text to put before the end tag when the budget is spent
            reasoning_message: Phrase = Phrase::Text(String::new()),
        }
    }
}

impl Settings {
    /// Sets one field from a value. Errors call the field `name`. [`Plan::new`](super::Plan::new) checks the
    /// settings as a whole.
    pub fn set(&mut self, field: &str, name: &str, value: &Value) -> Result<()> {
        check_limits(field, name, value)?;
        self.restore(field, name, value)
    }

    /// The tokens that end a text: `eos_tokens`, and then `stop_tokens`.
    pub fn end_tokens(&self) -> Vec<u32> {
        [self.eos_tokens.as_deref().unwrap_or_default(), &self.stop_tokens].concat()
    }

    /// Whether the repeat, frequency or presence penalty is on.
    pub fn has_penalties(&self) -> bool {
        let neutral = self.repeat_penalty == 1.0
            && self.frequency_penalty == 0.0
            && self.presence_penalty == 0.0;
        !neutral && self.penalty_window != Some(0)
    }

    /// Whether DRY is on, in which case text breakers need a vocabulary.
    pub fn has_dry(&self) -> bool {
        self.dry_multiplier != 0.0 && self.dry_window != Some(0)
    }

    /// `order`, with each stage that has a place of its own put there, or else last.
    pub fn full_order(&self) -> Vec<Stage> {
        let mut order = self.order.clone();
        for (stage, place) in Stage::PLACED.iter().filter(|entry| !self.order.contains(&entry.0)) {
            let (Place::Before(neighbour) | Place::After(neighbour)) = place;
            let mut index =
                order.iter().position(|other| other == neighbour).unwrap_or(order.len());
            if matches!(place, Place::After(_)) && index < order.len() {
                let is_second =
                    *stage == Stage::TopA && order.get(index + 1) == Some(&Stage::TailFree);
                index += 1 + usize::from(is_second);
            }
            order.insert(index, *stage);
        }
        order
    }

    /// In the order in which they come in a text, each with its field's name.
    pub(crate) fn reasoning_phrases(&self) -> [(&'static str, &Phrase); 3] {
        [
            ("reasoning_start", &self.reasoning_start),
            ("reasoning_message", &self.reasoning_message),
            ("reasoning_end", &self.reasoning_end),
        ]
    }

    pub(crate) fn validate(&self) -> Result<()> {
        self.validate_numbers()?;
        self.validate_tokens()?;
        for stage in Stage::all() {
            let (name, times) =
                (stage.name(), self.order.iter().filter(|other| **other == stage).count());
            ensure!(times <= 1, "order must name each stage once, got {name:?} {times} times");
        }
        Ok(())
    }

    fn validate_numbers(&self) -> Result<()> {
        macro_rules! each {
            ($($field:ident),+ => $test:expr, $expected:literal) => {$(
                ensure!($test(self.$field), "{} must be {}, got {}", stringify!($field), $expected, self.$field);
            )+};
        }
        let is_probability = |value: f64| (0.0..=1.0).contains(&value);
        each!(temperature, top_n_sigma => |value: f64| !value.is_nan(), "a number");
        each!(
            dynatemp_range, dynatemp_exponent, repeat_penalty, frequency_penalty, presence_penalty,
            dry_multiplier, dry_base, mirostat_tau, mirostat_eta, smoothing_factor, smoothing_curve,
            top_a => f64::is_finite, "a finite number"
        );
        each!(
            top_p, min_p, typical_p, epsilon_cutoff, eta_cutoff, xtc_probability, xtc_threshold,
            tail_free => is_probability, "from 0 to 1"
        );
        each!(repeat_penalty => |value| value > 0.0, "above 0");
        each!(dry_base, dynatemp_range, smoothing_factor, top_a => |value| value >= 0.0, "0 or more");
        each!(adaptive_decay => |value| (0.0..1.0).contains(&value), "0 or more and below 1");
        each!(mirostat => |version| version <= 2, "0, 1 or 2");
        each!(loop_repeats => |repeats| repeats != 1, "0, or 2 or more");
        check_size("loop_max_length", self.loop_max_length, MAX_LOOP_LENGTH)?;
        each!(loop_min_length => |length| (1..=self.loop_max_length).contains(&length), "from 1 to loop_max_length");
        if let Some(share) = self.top_h {
            ensure!(is_probability(share), "top_h must be from 0 to 1, got {share}");
        }
        if let Some(target) = self.adaptive_target {
            ensure!(is_probability(target), "adaptive_target must be from 0 to 1, got {target}");
            ensure!(
                self.mirostat == 0,
                "mirostat and adaptive_target each make the final draw: set only one"
            );
        }
        Ok(())
    }

    fn validate_tokens(&self) -> Result<()> {
        let vocab_size = self.vocab_size.unwrap_or(MAX_VOCABULARY);
        check_size("vocab_size", vocab_size, MAX_VOCABULARY)?;
        check_ids("eos_tokens", self.eos_tokens.as_deref().unwrap_or_default(), vocab_size)?;
        check_ids("stop_tokens", &self.stop_tokens, vocab_size)?;
        let mut biased = foldhash::HashSet::default();
        for &(token, bias) in &self.logit_bias {
            ensure!(
                biased.insert(token),
                "logit_bias must name each token once, got {token} twice"
            );
            check_ids("logit_bias", &[token], vocab_size)?;
            ensure!(
                bias < f64::INFINITY,
                "logit_bias must be finite or -inf, got {bias} for token {token}"
            );
        }
        for sequence in &self.banned_sequences {
            ensure!(!sequence.is_empty(), "banned_sequences must not hold an empty sequence");
            check_ids("banned_sequences", sequence, vocab_size)?;
        }
        let count = self.dry_breakers.len();
        ensure!(
            count <= MAX_BREAKERS,
            "dry_breakers may hold {MAX_BREAKERS} breakers, got {count}"
        );
        for breaker in &self.dry_breakers {
            let length = breaker.checked_length("dry_breakers", vocab_size)?;
            check_size("the length of each of dry_breakers", length, MAX_BREAKERS)?;
        }
        let lengths = [1..=MAX_TAG, 0..=MAX_MESSAGE, 1..=MAX_TAG];
        for ((name, phrase), allowed) in self.reasoning_phrases().into_iter().zip(lengths) {
            let length = phrase.checked_length(name, vocab_size)?;
            ensure!(length >= *allowed.start(), "{name} must not be empty");
            ensure!(
                length <= *allowed.end(),
                "{name} may hold {} bytes or ids, got {length}",
                allowed.end()
            );
        }
        Ok(())
    }
}
