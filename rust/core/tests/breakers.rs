//! The breaker table and its cache stay small, whatever a request asks for.

use std::sync::Arc;

use tokendraw_core::sampling::{Breaker, BreakerTables, Breakers};
use tokendraw_core::text::Vocabulary;

/// Every byte, and then 20,000 tokens that end with "e".
fn vocabulary() -> Vocabulary {
    let words = (0..20_000).map(|word| format!("{word}e").into_bytes());
    Vocabulary::new((0..=255).map(|byte| vec![byte]).chain(words)).unwrap()
}

fn long_breakers(set: usize) -> Vec<Breaker> {
    (0..256).map(|number| Breaker::Text(format!("e{set:03}{number:x<996}"))).collect()
}

#[test]
fn tokens_that_start_the_same_breakers_share_their_tails() {
    let table = Breakers::new(&vocabulary(), &long_breakers(0), None).unwrap();
    assert!(table.bytes() < 2 << 20, "{}", table.bytes());
    let tail = format!("000{:x<996}", 77).into_bytes().into_iter().map(u32::from);
    let window: Vec<_> = [5000].into_iter().chain(tail).chain([1, 2]).collect();
    assert_eq!((table.tokens_since(&window, 9), table.tokens_since(&window[1..], 9)), (2, 9));
}

#[test]
fn the_cache_is_bounded_in_bytes() {
    let cache = BreakerTables::new(vocabulary().into());
    let get = |set| cache.get(&long_breakers(set), None).unwrap();
    let tables: Vec<_> = (0..20).map(|set| Arc::downgrade(&get(set))).collect();
    let kept: Vec<_> = tables.iter().filter_map(|table| table.upgrade()).collect();
    assert!(kept.len() < 20 && Arc::ptr_eq(&get(19), kept.last().unwrap()));
    assert!(kept.iter().map(|table| table.bytes()).sum::<usize>() <= BreakerTables::BYTES_KEPT);
}

#[test]
fn too_much_to_tokenise_is_refused_before_any_is() {
    let vocabulary = Vocabulary::new((1..=64).map(|length| " ".repeat(length))).unwrap();
    let breakers: Vec<_> =
        (0..1024).map(|number| Breaker::Text(format!("{number:1024}"))).collect();
    let error = Breakers::new(&vocabulary, &breakers, Some(&|_| unreachable!())).unwrap_err();
    assert!(error.to_string().starts_with("dry_breakers may leave 8388608 bytes"), "{error}");
}
