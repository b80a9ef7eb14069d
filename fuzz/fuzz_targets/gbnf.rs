//! Any text is read as GBNF or refused, and a grammar that is read agrees with itself: it accepts a token just
//! when its mask allows that.

#![no_main]

use std::sync::{Arc, LazyLock};

use tokendraw_core::grammar::Grammar;
use tokendraw_core::request::{Prompt, RequestSampler, RequestSpec};
use tokendraw_core::text::Vocabulary;
use tokendraw_core::{Error, ModelInfo, TokenTable};

const PIECES: [&str; 6] = ["ab", "\u{e9}", "a\"", "<x>", "<s>", "<end>"];
const END: u32 = 261;

static MODEL: LazyLock<ModelInfo> = LazyLock::new(|| {
    let pieces = (0..=255).map(|byte| vec![byte]).chain(PIECES.map(Vec::from));
    let mut table = TokenTable::new(Vocabulary::new(pieces).unwrap());
    table.special_tokens = vec![END - 1, END];
    let tokenizer = Some(Arc::new(table) as _);
    ModelInfo { eos_tokens: vec![END], tokenizer, ..ModelInfo::new(END as usize + 1) }
});

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((choices, rules)) = data.split_first_chunk::<8>() else { return };
    let mut spec = RequestSpec::new(Prompt::Tokens(vec![0]));
    let rules = format!("root ::= {}", String::from_utf8_lossy(rules));
    spec.options.grammars.push(Grammar::LlamaCppGbnf(rules).into());
    let mut sampler = match RequestSampler::new(&MODEL, spec) {
        Ok(sampler) => sampler,
        Err(error) => return assert!(matches!(error, Error::Invalid(_)), "{error:?}"),
    };
    for &choice in choices {
        // A grammar may be too ambiguous for the limits on work.
        let Ok(Some(mask)) = sampler.mask() else { return };
        let allows = |token: &u32| mask[*token as usize / 32] >> (token % 32) & 1 == 1;
        let (allowed, banned): (Vec<_>, Vec<_>) = (0..END).partition(allows);
        let pick = |tokens: &[u32]| tokens.iter().rev().cycle().nth(choice.into()).copied();
        assert!(pick(&banned).is_none_or(|token| sampler.accept(&[token]).is_err()));
        let Some(token) = pick(&allowed) else { return };
        if let Err(error) = sampler.accept(&[token]) {
            return assert!(!error.to_string().contains("does not allow"), "{error}");
        }
    }
});
