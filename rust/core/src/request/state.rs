//! A request as bytes, so that it can go on in another batch.
//!
//! The state has what the request was built from, and then its progress. Restoring builds the request again and
//! replays its tokens, so the format holds nothing of a grammar engine's or a parser's insides.
//! `docs/compatibility.md` has the layout.

use super::build::{Callbacks, RequestBuilder};
use super::origin::Origin;
use super::spec::{Prompt, RequestOptions};
use crate::Salt;
use crate::batch::Request;
use crate::error::{Error, Result, ensure};
use crate::grammar::{Grammar, GrammarSpec};
use crate::limits::{MAX_CALLBACKS, MAX_KEYS, MAX_PATTERN_BYTES, check_ids};
use crate::model::{ModelInfo, Tokenizer};
use crate::sampling::{LogprobRequest, Phrase, Settings, Watermark};
use crate::storage::{Kind, Reader, Writer};
use crate::text::Detokenizer;
use crate::tools::{ToolChoice, ToolFormat, Tools};
use crate::value::Value;

const SAVED: Kind = Kind { name: "request", tag: *b"tdrawREQ", version: 1 };
/// A tokenizer that shows no bytes is known by how it decodes this many of the prompt's last tokens.
const PROBED_TOKENS: usize = 64;

fn tokenizer_checksum(detokenizer: &Detokenizer, prompt: &[u32]) -> Result<u32> {
    Ok(match detokenizer {
        Detokenizer::Bytes(vocabulary) | Detokenizer::ByteFallback(vocabulary, _) => {
            vocabulary.checksum()
        }
        Detokenizer::Callback(tokenizer) => {
            let text = tokenizer.decode(&prompt[prompt.len().saturating_sub(PROBED_TOKENS)..])?;
            crc32fast::hash(text.as_bytes())
        }
    })
}

fn write_texts(texts: &[String], writer: &mut Writer) {
    writer.size(texts.len());
    texts.iter().for_each(|text| writer.text(text));
}

fn read_texts(reader: &mut Reader) -> Result<Vec<String>> {
    let count = reader.count()?;
    ensure!(count <= MAX_PATTERN_BYTES, "it has a list of {count} texts");
    (0..count).map(|_| reader.text().map(Into::into)).collect()
}

fn write_grammar(GrammarSpec { grammar, after, .. }: &GrammarSpec, writer: &mut Writer) {
    let (kind, texts) = match grammar {
        Grammar::Choice(texts) => ("choice", &texts[..]),
        Grammar::JsonSchema(text) => ("json_schema", std::slice::from_ref(text)),
        Grammar::Regex(text) => ("regex", std::slice::from_ref(text)),
        Grammar::Lark(text) => ("lark", std::slice::from_ref(text)),
        Grammar::Gbnf(text) => ("gbnf", std::slice::from_ref(text)),
        Grammar::LlamaCppGbnf(text) => ("llamacpp_gbnf", std::slice::from_ref(text)),
        Grammar::Calls(_) => unreachable!("only tools make this grammar, and they are stored"),
    };
    writer.text(kind);
    write_texts(texts, writer);
    writer.optional(after.as_deref(), |after, writer| writer.text(after));
}

fn read_grammar(reader: &mut Reader) -> Result<GrammarSpec> {
    let grammar = match (reader.text()?, read_texts(reader)?) {
        ("choice", texts) => Grammar::Choice(texts),
        ("json_schema", texts) => Grammar::JsonSchema(texts.concat()),
        ("regex", texts) => Grammar::Regex(texts.concat()),
        ("lark", texts) => Grammar::Lark(texts.concat()),
        ("gbnf", texts) => Grammar::Gbnf(texts.concat()),
        ("llamacpp_gbnf", texts) => Grammar::LlamaCppGbnf(texts.concat()),
        (kind, _) => {
            return Err(Error::Invalid(format!("it has a grammar of the kind {kind:.60?}")));
        }
    };
    Ok(GrammarSpec { grammar, after: reader.optional(Reader::text)?.map(Into::into), key: None })
}

fn write_tools(tools: &Tools, writer: &mut Writer) {
    writer.value(&tools.definitions);
    writer.value(&tools.choice.to_value());
    writer.u32(tools.is_parallel.into());
    writer.optional(tools.format.as_ref(), ToolFormat::store);
}

fn read_tools(reader: &mut Reader) -> Result<Tools> {
    let none = || Error::Invalid("its list of tools is empty".into());
    let mut tools = Tools::read(reader.value()?)?.ok_or_else(none)?;
    (tools.choice, tools.is_parallel) = (ToolChoice::read(&reader.value()?)?, reader.u32()? > 0);
    tools.format = reader.optional(ToolFormat::load)?;
    Ok(tools)
}

fn write_options(request: &Request, writer: &mut Writer) {
    let Origin { shared_options: options, reasoning, generation_prompt, grammars, .. } =
        &*request.origin;
    write_texts(&options.stop, writer);
    write_texts(&options.banned_strings, writer);
    for flag in [options.banned_strings_ignore_case, options.heal_prompt, *reasoning] {
        writer.u32(flag.into());
    }
    writer.optional(generation_prompt.as_deref(), |text, writer| writer.text(text));
    writer.optional(options.logprobs, |request, writer| {
        writer.size(request.top);
        writer.text(request.mode.name());
        writer.u32(request.survivors.into());
    });
    writer.size(options.grammars.len() + grammars.len());
    options.grammars.iter().chain(grammars).for_each(|grammar| write_grammar(grammar, writer));
    writer.optional(options.tools.as_ref(), write_tools);
    writer.optional(request.drafting.prediction.as_ref(), |own, writer| writer.list(own.tokens()));
    writer.optional(options.width, |width, writer| writer.size(width));
}

fn read_options(reader: &mut Reader) -> Result<RequestOptions> {
    let logprobs = |reader: &mut Reader| {
        let request = LogprobRequest::new(reader.size()?, reader.text()?.parse()?);
        Ok(LogprobRequest { survivors: reader.u32()? > 0, ..request })
    };
    let grammars = |reader: &mut Reader| {
        let count = reader.count()?;
        ensure!(count <= 2 * MAX_CALLBACKS, "it has {count} grammars");
        (0..count).map(|_| read_grammar(reader)).collect()
    };
    Ok(RequestOptions {
        stop: read_texts(reader)?,
        banned_strings: read_texts(reader)?,
        banned_strings_ignore_case: reader.u32()? > 0,
        heal_prompt: reader.u32()? > 0,
        reasoning: reader.u32()? > 0,
        generation_prompt: reader.optional(Reader::text)?.map(Into::into),
        logprobs: reader.optional(logprobs)?,
        grammars: grammars(reader)?,
        tools: reader.optional(read_tools)?,
        prediction: reader.optional(Reader::list)?.map(Phrase::Tokens),
        width: reader.optional(Reader::size)?,
        ..RequestOptions::default()
    })
}

fn read_settings(reader: &mut Reader) -> Result<Settings> {
    let (mut settings, fields) = (Settings::default(), reader.value()?);
    for (name, value) in fields.pairs("its settings", MAX_KEYS)? {
        let name = name.text("a setting's name")?;
        settings.restore(name, name, value)?;
    }
    Ok(settings)
}

/// The state is sound, but does not fit where it is to go on. The reader would take `Invalid` for damage.
fn misfit(problem: String) -> Error {
    Error::Shape(format!("the request cannot be restored: {problem}"))
}

fn check_watermark(stored: Option<u64>, given: Option<&Watermark>, seed: u64) -> Result<()> {
    let problem = match (stored, given.map(|watermark| watermark.check_value(seed))) {
        (stored, given) if stored == given => return Ok(()),
        (Some(_), None) => "it had a watermark, which must be given again",
        (None, _) => "it had no watermark, and one is given",
        _ => "it had a watermark with another key or context",
    };
    Err(misfit(problem.into()))
}

/// Reads the first fields, and returns the model as the request knew it, with the prompt.
fn read_model(reader: &mut Reader, model: &ModelInfo) -> Result<(ModelInfo, Vec<u32>)> {
    let (vocab_size, eos_tokens, prompt) = (reader.size()?, reader.list()?, reader.list()?);
    let (stored, own_size) = (reader.optional(Reader::u32)?, model.vocab_size);
    if vocab_size != own_size {
        return Err(misfit(format!(
            "it is from another vocabulary, of {vocab_size} tokens and not {own_size}"
        )));
    }
    let model = ModelInfo { eos_tokens, ..model.clone() };
    model.validate().and_then(|()| check_ids("its prompt", &prompt, vocab_size))?;
    let detokenizer = model.tokenizer.as_deref().map(Tokenizer::detokenizer).transpose()?.flatten();
    let own = detokenizer.map(|own| tokenizer_checksum(&own, &prompt)).transpose()?;
    let problem = match (stored, own) {
        (Some(_), None) => "it had a tokenizer, and there is none here",
        (None, Some(_)) => "it had no tokenizer, and there is one here",
        _ if stored != own => "it is from another vocabulary, whose tokens are spelt differently",
        _ => return Ok((model, prompt)),
    };
    Err(misfit(problem.into()))
}

impl Request {
    /// The whole request, for [`restore`](Self::restore). The bytes hold its text in the clear.
    pub fn export(&self) -> Result<Vec<u8>> {
        let (origin, mut writer) = (&*self.origin, Writer::new(SAVED));
        let fed = &self.tokens()[..self.sampler().prompt_len()];
        let prompt = origin.whole_prompt.as_deref().unwrap_or(fed);
        let checksum = origin.detokenizer.as_ref().map(|own| tokenizer_checksum(own, prompt));
        writer.size(origin.vocab_size);
        writer.list(&origin.eos_tokens);
        writer.list(prompt);
        writer.optional(checksum.transpose()?, |checksum, writer| writer.u32(checksum));
        writer.u64(self.seed());
        writer.size(self.limit - fed.len());
        writer.optional(Some(self.salt()).filter(|salt| !salt.is_none()), Salt::write);
        let check = self.sampler().watermark().map(|watermark| watermark.check_value(self.seed()));
        writer.optional(check, |check, writer| writer.u64(check));
        let fields = origin.settings.values().into_iter().map(|(name, value)| (name.into(), value));
        writer.value(&Value::Object(fields.collect()));
        write_options(self, &mut writer);
        origin.callbacks.iter().for_each(|&count| writer.size(count));
        self.write_progress(&mut writer);
        Ok(writer.finish())
    }

    /// A request that goes on as the exported one would have, for
    /// [`Batch::insert`](crate::batch::Batch::insert). Any thread may make it. The host's own constraints and
    /// processors cannot be stored, so `callbacks` must have them again. Nor is the key of its `watermark`.
    pub fn restore(
        state: &[u8],
        model: &ModelInfo,
        mut callbacks: Callbacks,
        watermark: Option<&Watermark>,
    ) -> Result<Self> {
        let restored = Reader::parse(SAVED, state, |reader| {
            let (model, prompt) = read_model(reader, model)?;
            let (seed, max_tokens) = (reader.u64()?, reader.size()?);
            let salt = reader.optional(Salt::read)?;
            check_watermark(reader.optional(Reader::u64)?, watermark, seed)?;
            let settings = read_settings(reader)?;
            let options = RequestOptions { watermark: watermark.cloned(), ..read_options(reader)? };
            let is_stored = |given: &GrammarSpec| {
                let mut stored = options.grammars.iter();
                stored.any(|own| (&own.grammar, &own.after) == (&given.grammar, &given.after))
            };
            callbacks.constraints.retain(|given| !given.grammar().is_some_and(is_stored));
            if callbacks.constraints.iter().any(|given| given.grammar().is_some()) {
                return Err(misfit("it was not made with the grammar that is given".into()));
            }
            let given = [callbacks.constraints.len(), callbacks.processors.len()];
            for (name, given) in ["constraints of its host's", "processors"].into_iter().zip(given)
            {
                let had = reader.size()?;
                if had != given {
                    return Err(misfit(format!(
                        "it had {had} {name}, which must be given again, and got {given}"
                    )));
                }
            }
            let length = prompt.len() + reader.clone().count()?;
            if length > model.longest_sequence() - usize::from(length > prompt.len())
                || prompt.len() > model.longest_prompt()
            {
                return Err(misfit(format!("its {length} tokens do not fit the context")));
            }
            let mut builder = RequestBuilder::new(options)?;
            builder.salt = salt.unwrap_or_default();
            let own = builder.own_options(Some(seed), max_tokens);
            let mut request =
                builder.build(&model, Prompt::Tokens(prompt), settings, own, callbacks)?;
            request.read_progress(reader).map(|()| request)
        });
        restored.map_err(|error| match error {
            Error::Type(_) | Error::Request { .. } | Error::DeadEnd(_) => SAVED.damaged(error),
            other => other,
        })
    }
}
