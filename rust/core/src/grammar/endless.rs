//! A guard against forced text that has no end.
//!
//! In `/a+/ "a"` the first terminal takes every "a", so one more is always forced. llguidance forces
//! bytes for as long as that lasts, and none of its limits counts them. Only another thread can stop it.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use llguidance::TokenParser;
use llguidance::toktrie::Recognizer;

/// llguidance's own limits end any other forced text far sooner.
const DEADLINE: Duration = Duration::from_secs(1);

/// After an error, the parser is of no more use.
pub fn force_bytes_in_time(parser: &mut TokenParser) -> Result<(), String> {
    if !begins_forced_text(parser) {
        return Ok(());
    }
    let (handle, (done, waiting)) = (parser.enable_cancellation(), channel::<()>());
    let watch = move || {
        let is_late = waiting.recv_timeout(DEADLINE) == Err(RecvTimeoutError::Timeout);
        is_late.then(|| handle.cancel()).is_some()
    };
    let watchdog = std::thread::Builder::new()
        .spawn(watch)
        .map_err(|error| format!("no thread could be started for it: {error}"))?;
    parser.parser.force_bytes();
    drop(done);
    match watchdog.join() {
        Ok(false) => Ok(()),
        _ => Err("it forces text without end, since a greedy terminal takes what should follow it"
            .into()),
    }
}

/// Most steps force nothing new, and so need no thread.
fn begins_forced_text(TokenParser { parser, .. }: &mut TokenParser) -> bool {
    if !parser.currently_forced_bytes().is_empty() || parser.is_accepting() {
        return false;
    }
    parser.with_recognizer(|recognizer| {
        recognizer.trie_started("begins_forced_text");
        let fits =
            |&byte: &u8| recognizer.try_push_byte(byte).then(|| recognizer.pop_bytes(1)).is_some();
        let choices = (0..=u8::MAX).filter(fits).take(2).count();
        recognizer.trie_finished();
        choices < 2
    })
}
