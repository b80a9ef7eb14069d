//! Finds the end of a JSON object or array as it streams, and the strings in it that the model chose.

#[derive(Clone, Copy, Default)]
pub struct JsonReader {
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
}

/// Some bytes at the start of a text.
pub struct Stretch {
    pub length: usize,
    /// Whether they are inside a string that no schema dictates.
    pub is_free: bool,
    pub is_last: bool,
}

impl JsonReader {
    /// Reads the next stretch. There is none while the text may be the start of a `dictated` string, which
    /// are sorted.
    pub fn next(&mut self, text: &str, dictated: &[String]) -> Option<Stretch> {
        let stretch = |length, is_free, is_last| Some(Stretch { length, is_free, is_last });
        if self.is_in_string {
            let length = text.bytes().position(|byte| {
                let was_escaped = self.is_escaped;
                self.is_escaped = byte == b'\\' && !was_escaped;
                byte == b'"' && !was_escaped
            });
            self.is_in_string = length != Some(0);
            return stretch(length.unwrap_or(text.len()).max(1), self.is_in_string, false);
        }
        if text.starts_with('"') {
            let place = dictated.partition_point(|string| &string[..] <= text);
            if let Some(whole) = dictated[..place].last().filter(|whole| text.starts_with(*whole)) {
                return stretch(whole.len(), false, false);
            }
            self.is_in_string = !dictated.get(place).is_some_and(|longer| longer.starts_with(text));
            return stretch(1, false, false).filter(|_| self.is_in_string);
        }
        for (place, byte) in text.bytes().enumerate() {
            match byte {
                b'"' => return stretch(place, false, false),
                b'{' | b'[' => self.depth += 1,
                b'}' | b']' if self.depth <= 1 => return stretch(place + 1, false, true),
                b'}' | b']' => self.depth -= 1,
                _ => {}
            }
        }
        stretch(text.len(), false, false)
    }
}
