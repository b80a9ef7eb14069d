//! The one table of a body's keys: what each means, which dialects read it, and when it does nothing.
//! `docs/requests.md` shows it, and a test keeps the two alike.

use std::str::FromStr;
use std::sync::LazyLock;

use foldhash::HashMap;

use crate::error::{Error, Result};
use crate::value::Value;

/// Whose API a body is written for. The dialect decides which keys are read, and their defaults.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// OpenAI's completions and chat completions.
    OpenAi,
    /// vLLM's server and its `SamplingParams`.
    Vllm,
    /// llama.cpp's server.
    LlamaCpp,
    /// The `GenerationConfig` of transformers.
    Transformers,
    /// The example server's mix of the others, with every setting under its own name.
    Tokendraw,
}

impl Dialect {
    /// Every dialect.
    pub const ALL: [Self; 5] =
        [Self::OpenAi, Self::Vllm, Self::LlamaCpp, Self::Transformers, Self::Tokendraw];
    /// The names that [`str::parse`] takes, in the order of [`ALL`](Self::ALL).
    pub const NAMES: [&str; 5] = ["openai", "vllm", "llamacpp", "transformers", "tokendraw"];

    /// The name of its system, for errors.
    pub(super) fn system(self) -> &'static str {
        ["OpenAI", "vLLM", "llama.cpp", "transformers", "tokendraw"][self as usize]
    }
}

impl FromStr for Dialect {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let place = Self::NAMES.iter().position(|known| *known == name).ok_or_else(|| {
            Error::Invalid(format!("dialect must be one of {:?}, got {name:.60?}", Self::NAMES))
        })?;
        Ok(Self::ALL[place])
    }
}

/// The values at which a key asks for nothing. Clients send many keys at those.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Off {
    Never,
    /// 0, or false.
    Zero,
    /// 1, or true.
    One,
    Negative,
    NotPositive,
    /// An empty text, list or object.
    Empty,
    Words(&'static [&'static str]),
    /// An object with none of its counts above 0.
    NoPattern,
}

impl Off {
    pub(super) fn holds(self, value: &Value) -> bool {
        let number =
            if let Value::Bool(is_on) = *value { Some(is_on.into()) } else { value.as_number() };
        match (self, value) {
            (Self::Never, _) => false,
            (Self::Zero, _) => number == Some(0.0),
            (Self::One, _) => number == Some(1.0),
            (Self::Negative, _) => number.is_some_and(|number| number < 0.0),
            (Self::NotPositive, _) => number.is_some_and(|number| number <= 0.0),
            (Self::Empty, _) => value.is_empty(),
            (Self::Words(_), Value::List(items)) => items.iter().all(|item| self.holds(item)),
            (Self::Words(words), _) => value.as_text().is_some_and(|word| words.contains(&word)),
            (Self::NoPattern, Value::Object(_)) => {
                ["max_pattern_size", "min_count"].into_iter().all(|name| {
                    value.get(name).is_none_or(|count| count.as_number().unwrap_or(0.0) == 0.0)
                })
            }
            (Self::NoPattern, _) => value.is_empty(),
        }
    }
}

/// What a dialect that does not read a key does with it, unless it is off.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Otherwise {
    /// It would change the tokens, so it is an error, with this advice. Our own dialect leaves it unread,
    /// for the server to refuse with all the others.
    Refused(&'static str),
    /// The same, and our own dialect does not know it even at its off value.
    Foreign,
    Unread,
    /// A label or a hint, which our own dialect passes over.
    Label,
}

#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct Key {
    pub name: &'static str,
    /// A field of `Settings`, or else our own name for what it asks.
    pub meaning: &'static str,
    /// Whether it is about the request, and not about sampling. A preset passes over those.
    pub is_option: bool,
    readers: u8,
    pub off: Off,
    pub otherwise: Otherwise,
}

impl Key {
    pub fn find(name: &str) -> Option<&'static Self> {
        static BY_NAME: LazyLock<HashMap<&str, &Key>> =
            LazyLock::new(|| KEYS.iter().map(|key| (key.name, key)).collect());
        BY_NAME.get(name).copied()
    }

    pub fn is_read_by(&self, dialect: Dialect) -> bool {
        self.readers & 1 << dialect as u8 != 0
    }

    /// Whether at this value it asks for a way of sampling that is otherwise off.
    pub fn turns_on_sampling(&self, value: &Value) -> bool {
        !(self.is_option || self.off == Off::Never || self.off.holds(value))
    }

    const fn means(self, meaning: &'static str) -> Self {
        Self { meaning, ..self }
    }

    const fn by(self, readers: u8) -> Self {
        Self { readers, ..self }
    }

    const fn off(self, off: Off) -> Self {
        Self { off, ..self }
    }

    const fn or(self, otherwise: Otherwise) -> Self {
        Self { otherwise, ..self }
    }
}

const OPENAI: u8 = 1 << Dialect::OpenAi as u8;
const VLLM: u8 = 1 << Dialect::Vllm as u8;
const LLAMA: u8 = 1 << Dialect::LlamaCpp as u8;
const HF: u8 = 1 << Dialect::Transformers as u8;
const OURS: u8 = 1 << Dialect::Tokendraw as u8;
const PEERS: u8 = OPENAI | VLLM | LLAMA | HF;
const ALL: u8 = PEERS | OURS;

/// A key about sampling, which every dialect reads unless the row says otherwise.
const fn key(name: &'static str) -> Key {
    Key {
        name,
        meaning: name,
        is_option: false,
        readers: ALL,
        off: Off::Never,
        otherwise: Refused(""),
    }
}

/// It only tunes a stage that llama.cpp has and the other peers refuse.
const fn tuning(name: &'static str) -> Key {
    key(name).by(LLAMA | OURS).or(Unread)
}

/// A way of sampling that we do not have.
const fn unsupported(name: &'static str, off: Off) -> Key {
    key(name).by(0).off(off)
}

const fn option(name: &'static str) -> Key {
    Key { is_option: true, ..key(name).or(Unread) }
}

/// It asks for something that is the host's to do, if the host can.
const fn hosts(name: &'static str, off: Off) -> Key {
    option(name).by(0).off(off)
}

const fn label(name: &'static str) -> Key {
    option(name).by(0).or(Label)
}

use Off::{Empty, Negative, Never, NoPattern, NotPositive, One, Words, Zero};
use Otherwise::{Foreign, Label, Refused, Unread};

const AS_PROCESSORS: Otherwise = Refused("pass them to generate as processors");

#[doc(hidden)]
#[rustfmt::skip]
pub const KEYS: &[Key] = &[
    key("temperature"),
    key("temp").means("temperature"),
    key("do_sample").off(One),
    key("dynatemp_range").by(LLAMA | OURS).off(Zero),
    tuning("dynatemp_exponent"),
    key("smoothing_factor").off(Zero),
    key("smoothing_curve"),
    key("top_k"),
    key("top_p"),
    key("min_p"),
    key("top_n_sigma").by(LLAMA | OURS).off(NotPositive),
    key("nsigma").means("top_n_sigma").by(0).off(NotPositive).or(Foreign),
    key("typical_p").by(LLAMA | HF | OURS).off(One),
    key("typ_p").means("typical_p").by(LLAMA | OURS).off(One),
    key("typical").means("typical_p").by(0).off(One).or(Foreign),
    key("epsilon_cutoff").by(HF | OURS).off(Zero),
    key("eta_cutoff").by(HF | OURS).off(Zero),
    key("tail_free").off(One),
    key("tfs").means("tail_free").off(One),
    key("tfs_z").means("tail_free").off(One),
    key("top_a").off(Zero),
    key("top_h").by(HF | OURS).off(One),
    key("min_keep"),
    key("repeat_penalty").by(LLAMA | OURS).off(One),
    key("repetition_penalty").means("repeat_penalty").by(ALL & !LLAMA).off(One),
    key("penalty_repeat").means("repeat_penalty").off(One),
    key("rep_pen").means("repeat_penalty").by(0).off(One).or(Foreign),
    key("frequency_penalty").by(ALL & !HF).off(Zero),
    key("penalty_freq").means("frequency_penalty").off(Zero),
    key("presence_penalty").by(ALL & !HF).off(Zero),
    key("penalty_present").means("presence_penalty").off(Zero),
    key("penalty_window"),
    key("repeat_last_n").means("penalty_window"),
    key("penalty_last_n").means("penalty_window"),
    key("rep_pen_range").means("penalty_window").by(0).off(Zero).or(Foreign),
    key("repetition_penalty_range").means("penalty_window").by(0).off(Zero).or(Foreign),
    key("prompt_counts_for"),
    key("no_repeat_ngram").off(Zero),
    key("no_repeat_ngram_size").means("no_repeat_ngram").by(HF | OURS).off(Zero),
    key("dry_multiplier").by(LLAMA | OURS).off(Zero),
    tuning("dry_base"),
    tuning("dry_allowed_length"),
    tuning("dry_window"),
    tuning("dry_penalty_last_n").means("dry_window"),
    tuning("dry_breakers"),
    tuning("dry_sequence_breakers").means("dry_breakers"),
    key("xtc_probability").by(LLAMA | OURS).off(Zero),
    tuning("xtc_threshold"),
    key("mirostat").by(LLAMA | OURS).off(Zero),
    key("mirostat_mode").means("mirostat").by(LLAMA | OURS).off(Zero),
    tuning("mirostat_tau"),
    tuning("mirostat_eta"),
    key("adaptive_target").by(LLAMA | OURS).off(Negative),
    tuning("adaptive_decay"),
    key("logit_bias").by(ALL & !HF).off(Empty),
    key("logit_bias_type").by(LLAMA).or(Unread),
    key("sequence_bias").by(HF).off(Empty),
    key("banned_sequences").off(Empty),
    key("bad_words").by(VLLM | OURS).off(Empty),
    key("bad_words_ids").by(HF).off(Empty),
    key("suppress_tokens").by(HF).off(Empty),
    key("custom_token_bans").by(0).off(Empty).or(Foreign),
    key("vocab_size"),
    key("order"),
    key("samplers"),
    key("eos_tokens"),
    key("eos_token_id"),
    key("ignore_eos").off(Zero),
    key("ban_eos_token").by(0).off(Zero).or(Foreign),
    key("stop_tokens").off(Empty),
    key("stop_token_ids").means("stop_tokens").off(Empty),
    key("min_tokens").by(OPENAI | VLLM | OURS).off(Zero),
    key("min_new_tokens").means("min_tokens").by(HF | OURS).off(Zero),
    key("min_length").by(HF).off(Zero).or(Refused("it counts the prompt, so give min_new_tokens")),
    key("min_tokens_holds_stops"),
    key("loop_repeats").off(Zero),
    key("loop_min_length"),
    key("loop_max_length"),
    key("repetition_detection").by(OPENAI | VLLM | OURS).off(NoPattern),
    key("reasoning_budget").off(Negative),
    key("reasoning_budget_tokens").means("reasoning_budget").by(LLAMA | OURS).off(Negative),
    key("thinking_budget_tokens").means("reasoning_budget").by(LLAMA | OURS).off(Negative),
    key("thinking_token_budget").means("reasoning_budget").by(OPENAI | VLLM | OURS).off(Negative),
    key("reasoning_start"),
    key("reasoning_budget_start_tag").means("reasoning_start").off(Empty),
    key("reasoning_end"),
    key("reasoning_budget_end_tag").means("reasoning_end").off(Empty),
    key("reasoning_budget_end_tags").off(Empty),
    key("reasoning_message"),
    key("reasoning_budget_message").means("reasoning_message").by(LLAMA | OURS).off(Empty),
    key("n"),
    key("n_cmpl").means("n"),
    key("best_of").by(OPENAI | VLLM | OURS).or(Unread),
    key("token_healing").means("heal_prompt").off(Zero),

    unsupported("allowed_token_ids", Empty).or(Refused("pass them to the sampler as a mask")),
    unsupported("logits_processor", Empty).or(AS_PROCESSORS),
    unsupported("logits_processors", Empty).or(AS_PROCESSORS),
    unsupported("prefix_allowed_tokens_fn", Empty),
    unsupported("use_beam_search", Zero),
    unsupported("num_beams", One),
    unsupported("num_beam_groups", One),
    unsupported("diversity_penalty", Zero),
    unsupported("penalty_alpha", Zero),
    unsupported("guidance_scale", One),
    unsupported("dola_layers", Empty),
    unsupported("assistant_ensemble_weight", Empty),
    unsupported("encoder_repetition_penalty", One),
    unsupported("encoder_no_repeat_ngram_size", Zero),
    unsupported("exponential_decay_length_penalty", Empty),
    unsupported("remove_invalid_values", Zero),
    unsupported("begin_suppress_tokens", Empty),
    unsupported("forced_bos_token_id", Empty),
    unsupported("forced_eos_token_id", Empty),
    unsupported("forced_decoder_ids", Empty),
    unsupported("force_words_ids", Empty),
    unsupported("constraints", Empty),
    unsupported("trace_decode_token_ids", Empty),
    unsupported("watermarking", Zero),
    unsupported("watermarking_config", Empty),
    unsupported("skew", Zero).or(Foreign),

    option("prompt"),
    option("messages"),
    option("seed"),
    option("max_completion_tokens").means("max_tokens"),
    option("max_tokens"),
    option("n_predict").means("max_tokens"),
    option("max_new_tokens").means("max_tokens").by(PEERS),
    option("max_output_tokens").means("max_tokens").by(PEERS),
    option("num_return_sequences").means("n").by(HF).off(One),
    option("stop").off(Empty),
    option("stop_strings").means("stop").by(PEERS).off(Empty),
    option("banned_strings").off(Empty),
    option("banned_strings_ignore_case"),
    option("heal_prompt").off(Zero),
    option("logprobs"),
    option("n_probs").means("logprobs").by(LLAMA).off(Zero),
    option("top_logprobs"),
    option("logprob_mode"),
    option("post_sampling_probs").by(LLAMA).off(Zero),
    option("cache_salt"),
    option("prediction").off(Empty),
    option("stream"),
    option("stream_options.include_usage"),
    option("tools").off(Empty),
    option("tool_choice").off(Words(&["none", "auto"])),
    option("parallel_tool_calls"),
    option("tool_format"),
    option("chat_template_kwargs").off(Empty),
    option("reasoning_effort"),
    option("response_format.type"),
    option("response_format.schema"),
    option("response_format.json_schema.schema"),
    option("json_schema"),
    option("guided_json"),
    option("structured_outputs.json"),
    option("structured_outputs.json_object").off(Zero),
    option("regex").by(PEERS).off(Empty),
    option("guided_regex"),
    option("structured_outputs.regex"),
    option("guided_choice"),
    option("structured_outputs.choice"),
    option("grammar").off(Empty),
    option("guided_grammar"),
    option("structured_outputs.grammar"),
    option("grammar_after"),
    option("add_special_tokens"),
    hosts("structured_outputs.disable_additional_properties", Zero).or(Refused("")),
    hosts("structured_outputs.whitespace_pattern", Never).or(Refused("")),
    hosts("structured_outputs.structural_tag", Never).or(Refused("")),
    hosts("grammar_lazy", Zero).or(Refused("give grammar_after")),
    hosts("grammar_triggers", Empty).or(Refused("give grammar_after")),

    hosts("functions", Empty),
    hosts("function_call", Words(&["none", "auto"])),
    hosts("documents", Empty),
    hosts("add_generation_prompt", One),
    hosts("continue_final_message", Zero),
    hosts("include_reasoning", One),
    hosts("include_stop_str_in_output", Zero),
    hosts("echo", Zero),
    hosts("suffix", Empty),
    hosts("modalities", Words(&["text"])),
    hosts("verbosity", Words(&["medium"])),
    hosts("length_penalty", One),
    hosts("priority", Zero),
    hosts("lora", Empty),
    hosts("vllm_xargs", Empty),
    hosts("preserved_tokens", Empty),
    hosts("response_fields", Empty),
    hosts("n_indent", Zero),
    hosts("n_discard", Zero),
    hosts("t_max_predict_ms", Negative),
    hosts("timings_per_token", Zero),
    hosts("return_progress", Zero),
    hosts("return_tokens", Zero),
    hosts("return_token_ids", Zero),
    hosts("return_tokens_as_token_ids", Zero),
    hosts("return_token_offsets", Zero),
    hosts("return_prompt_text", Zero),
    hosts("return_weight_versions", Zero),
    hosts("routed_experts_prompt_start", Zero),
    hosts("stream_options.continuous_usage_stats", Zero),

    label("model"), label("user"), label("metadata"), label("store"), label("service_tier"),
    label("safety_identifier"),
    label("prompt_cache_key"), label("prompt_cache_retention"), label("prompt_cache_options"),
    label("request_id"), label("session_id"), label("cache_prompt"), label("id_slot"),
    label("n_cache_reuse"), label("n_keep"), label("stream_interval"), label("skip_special_tokens"),
    label("spaces_between_special_tokens"), label("guided_decoding_backend"), label("mm_payload"),
    label("stream_options.include_obfuscation"), label("structured_outputs.disable_any_whitespace"),
    label("response_format.json_schema.name"), label("response_format.json_schema.description"),
    label("response_format.json_schema.strict"),
];

/// The keys of these objects count as keys of the body, under names such as "stream_options.include_usage".
pub(super) const NESTED: [&str; 4] =
    ["stream_options", "structured_outputs", "response_format", "response_format.json_schema"];
