//! A parsed body.

use std::ffi::c_char;
use std::sync::Arc;

use tokendraw_core::limits::{MAX_BODY_BYTES, MAX_HISTORY};
use tokendraw_core::request::{Parsed, Prompt, RequestSpec, parse_request};
use tokendraw_core::tools::ToolFormat;
use tokendraw_core::{Error, ModelInfo, Result, Value};

use crate::error::{bad_request, call, require, td_error, td_status};
use crate::model::td_model;
use crate::pointers::{
    Lent, free_handle, limited, new_handle, optional_string, out, shared, sized, td_text,
};
use crate::watermark::{self, td_watermark};

/// A parsed body, from which any number of samplers or a batch's requests can be made.
pub struct td_request {
    pub(crate) model: Arc<ModelInfo>,
    parsed: Parsed,
    info: td_request_info,
    _lent: Lent,
}

/// A request's body, and what only the host knows of it. `json` and `dialect` are required.
#[repr(C)]
pub struct td_body {
    pub size: usize,
    /// A JSON object of up to 4 MiB. docs/requests.md has its keys.
    pub json: td_text,
    /// "openai", "vllm", "llamacpp", "transformers" or "tokendraw".
    pub dialect: *const c_char,
    /// A JSON object with values for what the body leaves out, such as generation_config.json.
    pub defaults: td_text,
    /// The prompt's ids, in place of the body's prompt. A chat needs them: render it yourself.
    pub prompt: *const u32,
    pub prompt_length: usize,
    /// Whether the output may open with a thinking block. Grammars, stops and tools then wait for
    /// the answer.
    pub reasoning: bool,
    /// The end of a chat's prompt that its template added for the model's turn, since only that
    /// can open a thinking block. With NULL, it is all after the prompt's last special token.
    pub generation_prompt: *const c_char,
    /// How the model writes tool calls: "hermes", "qwen-xml", "llama3", "mistral", or a JSON
    /// object that describes a format. A body with tools needs this or its own `tool_format`.
    pub tool_format: *const c_char,
    /// Marks the output, unless it is NULL. No key of the JSON sets this.
    pub watermark: *const td_watermark,
}

/// What a body asks of its host.
#[repr(C)]
pub struct td_request_info {
    /// The outputs wanted: `n` for each prompt. Make a sampler or add a request for each.
    pub choices: usize,
    /// The body's, or its dialect's default. JSON with no prompt and no messages has none, and gets 2^24.
    pub max_tokens: usize,
    pub stream: bool,
    pub include_usage: bool,
    /// Whether it asks for logprobs, for how many of the likeliest tokens, and in which
    /// td_logprob_mode. A batch reports them. With a sampler, call td_sampler_logprobs.
    pub logprobs: bool,
    pub top_logprobs: usize,
    pub logprob_mode: u32,
    /// Its stop strings. A batch matches them. With a sampler, that is your work. Under a
    /// grammar, a batch stops at one only where the grammar may end.
    pub stops: *const td_text,
    pub stop_count: usize,
    /// The keys that nothing read: yours to honour, log or refuse. Labels such as "model" are among
    /// them, but for the dialect "tokendraw".
    pub unread: *const td_text,
    pub unread_count: usize,
}

impl td_request {
    fn new(model: Arc<ModelInfo>, mut parsed: Parsed) -> Self {
        // With no prompt in the body, nothing says which of a dialect's limits is meant.
        let max_tokens = *parsed.max_tokens.get_or_insert(MAX_HISTORY);
        let (mut lent, options) = (Lent::default(), &parsed.options);
        let mut texts = |texts: &[String]| {
            let texts = texts.iter().map(|text| lent.text(text)).collect();
            lent.list(texts)
        };
        let info = td_request_info {
            choices: parsed.prompts.len().max(1) * parsed.n,
            max_tokens,
            stream: parsed.stream,
            include_usage: parsed.include_usage,
            logprobs: options.logprobs.is_some(),
            top_logprobs: options.logprobs.map_or(0, |request| request.top),
            logprob_mode: options.logprobs.map_or(0, |request| request.mode as u32),
            stops: texts(&options.stop),
            stop_count: options.stop.len(),
            unread: texts(&parsed.unread),
            unread_count: parsed.unread.len(),
        };
        Self { model, parsed, info, _lent: lent }
    }

    pub(crate) fn spec(&self, choice: usize) -> Result<RequestSpec> {
        let (parsed, choices) = (&self.parsed, self.info.choices);
        require!(choice < choices, "choice must be below the request's {choices}, got {choice}");
        let prompt = parsed.prompts.get(choice / parsed.n).cloned();
        Ok(parsed.spec(choice, prompt.unwrap_or(Prompt::Tokens(Vec::new()))))
    }
}

fn tool_format(given: &str) -> Result<ToolFormat> {
    match given.starts_with('{') {
        true => ToolFormat::read(&Value::from_json(given.as_bytes())?),
        false => ToolFormat::named(given),
    }
}

/// Reads a body. Whether it fits the model is checked when a sampler or a batch takes it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn td_request_parse(
    model: *const td_model,
    body: *const td_body,
    request: *mut *mut td_request,
    error: *mut td_error,
) -> td_status {
    call!(error, {
        let (model, body) = (&shared("model", model)?.0, sized("body", body)?);
        let request = out("request", request)?;
        let dialect = optional_string("dialect", body.dialect)?.unwrap_or("").parse()?;
        let format =
            optional_string("tool_format", body.tool_format)?.map(tool_format).transpose()?;
        let generation_prompt = optional_string("generation_prompt", body.generation_prompt)?;
        let prompt = limited("prompt", body.prompt, body.prompt_length, MAX_HISTORY)?;
        let td_text { data, length } = body.defaults;
        let defaults = limited("defaults", data.cast::<u8>(), length, MAX_BODY_BYTES)?;
        let defaults = (!defaults.is_empty()).then(|| Value::from_json(defaults)).transpose();
        let defaults = defaults
            .map_err(|cause| Error::Invalid(format!("defaults cannot be used: {cause}")))?;
        let json = Value::from_json(body.json.bytes("json")?).map_err(bad_request)?;
        let mut parsed = parse_request(json, dialect, model.tokenizer.as_deref(), defaults)?;
        if !prompt.is_empty() {
            let count = parsed.prompts.len();
            require!(count < 2, "prompt can stand for one of the body's, and that has {count}");
            parsed.prompts = vec![Prompt::Tokens(prompt.into())];
        }
        let options = &mut parsed.options;
        (options.reasoning, options.generation_prompt) =
            (body.reasoning, generation_prompt.map(Into::into));
        options.watermark = watermark::optional(body.watermark);
        if let Some(tools) = &mut options.tools {
            tools.format = tools.format.take().or(format);
        }
        request.write(new_handle(td_request::new(model.clone(), parsed)));
        Ok(())
    })
}

/// The result lasts as long as the request. It is NULL only if `request` is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn td_request_get_info(request: *const td_request) -> *const td_request_info {
    // SAFETY: the header's contract.
    unsafe { shared("request", request) }.map_or(std::ptr::null(), |request| &request.info)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn td_request_free(request: *mut td_request) {
    // SAFETY: the header's contract.
    unsafe { free_handle(request) }
}
