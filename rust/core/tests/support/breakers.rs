//! The breaker table against its definition: a flat list of every sequence. The fuzzer runs it too.

use std::sync::Arc;

use tokendraw_core::sampling::{Breaker, Breakers, Encode, Plan, Sampler, Settings};
use tokendraw_core::text::Vocabulary;

use super::Dice;

/// Few letters, so that texts overlap. The last has two bytes, which a token may split.
fn text(dice: &mut Dice, most: usize) -> String {
    (0..=dice.below(most)).map(|_| dice.pick(&['a', 'a', 'a', 'b', 'b', 'é'])).collect()
}

/// Takes the longest or the shortest token that fits, again and again. Empty if none does.
fn tokenise(pieces: &[Vec<u8>], mut rest: &[u8], longest: bool) -> Vec<u32> {
    let mut tokens = Vec::new();
    while !rest.is_empty() {
        let fitting =
            (0..).zip(pieces).filter(|(_, piece)| !piece.is_empty() && rest.starts_with(piece));
        let rank = |piece: &[u8]| if longest { rest.len() - piece.len() } else { piece.len() };
        let Some((token, piece)) = fitting.min_by_key(|(_, piece)| rank(piece)) else {
            return Vec::new();
        };
        tokens.push(token);
        rest = &rest[piece.len()..];
    }
    tokens
}

fn sequences(pieces: &[Vec<u8>], breaker: &Breaker, has_encode: bool) -> Vec<Vec<u32>> {
    let text = match breaker {
        Breaker::Tokens(tokens) => return vec![tokens.clone()],
        Breaker::Text(text) => text.as_bytes(),
    };
    let mut sequences = Vec::new();
    for (token, piece) in (0..).zip(pieces) {
        if piece.windows(text.len()).any(|part| part == text) {
            sequences.push(vec![token]);
            continue;
        }
        for split in (1..text.len()).filter(|&split| piece.ends_with(&text[..split])) {
            let is_encoded = has_encode && std::str::from_utf8(&text[split..]).is_ok();
            let tail = tokenise(pieces, &text[split..], !is_encoded);
            sequences.extend((!tail.is_empty()).then(|| [&[token], &tail[..]].concat()));
        }
    }
    sequences
}

pub fn check_breakers(dice: &mut Dice) {
    let pieces: Vec<Vec<u8>> = (0..=dice.below(14))
        .map(|_| {
            let bytes = text(dice, 5).into_bytes();
            bytes[dice.below(2)..bytes.len().min(dice.pick(&[1, 2, 3, 9]))].into()
        })
        .collect();
    let ids = |dice: &mut Dice, most| -> Vec<u32> {
        (0..=dice.below(most)).map(|_| dice.below(pieces.len()) as u32).collect()
    };
    let breakers: Vec<_> = (0..dice.below(6))
        .map(|_| match dice.below(4) {
            0 => Breaker::Tokens(ids(dice, 3)),
            _ => Breaker::Text(text(dice, 6)),
        })
        .collect();
    let encode: Encode = &|text| Ok(tokenise(&pieces, text.as_bytes(), false));
    let encode = dice.one_in(2).then_some(encode);
    let table = Breakers::new(&Vocabulary::new(&pieces).unwrap(), &breakers, encode).unwrap();
    let all: Vec<_> =
        breakers.iter().flat_map(|breaker| sequences(&pieces, breaker, encode.is_some())).collect();

    for token in 0..pieces.len() as u32 {
        assert_eq!(table.is_whole(token), all.contains(&vec![token]), "{pieces:?} {breakers:?}");
    }
    let mut window = Vec::new();
    for _ in 0..6 {
        let is_planted = !all.is_empty() && dice.one_in(3);
        window.extend(if is_planted { all[dice.below(all.len())].clone() } else { ids(dice, 4) });
        let end_of_breaker = |start: usize| {
            let fitting = all.iter().filter(|sequence| window[start..].starts_with(sequence));
            fitting.map(|sequence| start + sequence.len()).max()
        };
        let (end, most) = ((0..window.len()).rev().find_map(end_of_breaker), dice.below(12));
        let since = end.map_or(most, |end| most.min(window.len() - end));
        assert_eq!(table.tokens_since(&window, most), since, "{pieces:?} {breakers:?} {window:?}");
    }

    // The saved table acts as the built one, and as the flat list.
    let settings = Settings { dry_multiplier: 1.0, dry_allowed_length: 0, ..Settings::default() };
    let plan = Plan::new(settings).unwrap();
    let flat: Vec<_> = all.into_iter().map(Breaker::Tokens).collect();
    let flat = Breakers::new(&Vocabulary::new(&pieces).unwrap(), &flat, None).unwrap();
    window.extend_from_within(..dice.below(window.len()));
    let [built, flat] = [table, flat]
        .map(|table| Sampler::new(plan.clone(), 1, &window, Some(Arc::new(table))).unwrap());
    let loaded = Sampler::from_bytes(plan, &built.to_bytes().unwrap()).unwrap();
    let row = |sampler: &Sampler| sampler.process(&vec![0.0; pieces.len()][..]).unwrap();
    assert_eq!([row(&built), row(&loaded)], [row(&flat), row(&flat)]);
    assert_eq!(loaded.to_bytes().unwrap(), built.to_bytes().unwrap());
}
