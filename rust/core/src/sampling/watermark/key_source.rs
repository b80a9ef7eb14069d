//! Keys from a file or the environment, read alike by every program that marks or detects.

use std::env::var_os;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::key::{Watermark, check_context, trimmed};
use crate::error::{Error, Result, ensure};
use crate::limits::MAX_WATERMARK_KEY;

const KEY: &str = "TOKENDRAW_WATERMARK_KEY";
const KEY_FILE: &str = "TOKENDRAW_WATERMARK_KEY_FILE";
/// The key, and room for white space around it.
const MOST_BYTES: usize = 2 * MAX_WATERMARK_KEY;

impl Watermark {
    /// The key is the file's one line of UTF-8 text, without a byte order mark or white space around it.
    pub fn from_file(path: impl AsRef<Path>, context: usize) -> Result<Self> {
        check_context(context)?;
        let (path, mut bytes) = (path.as_ref(), Vec::new());
        File::open(path)
            .and_then(|file| file.take(MOST_BYTES as u64 + 1).read_to_end(&mut bytes))
            // What cannot be opened may be the key itself, given in the wrong place.
            .map_err(|source| Error::Io { path: "the watermark's key file".into(), source })?;
        Self::from_line(&bytes, context)
            .map_err(|why| Error::Invalid(format!("{}: {why}", path.display())))
    }

    /// The key in `TOKENDRAW_WATERMARK_KEY`, or in the file that `TOKENDRAW_WATERMARK_KEY_FILE` names. `None` if
    /// neither is set. An empty one is an error, so that a secret that is missing never turns marking off.
    pub fn from_env(context: usize) -> Result<Option<Self>> {
        check_context(context)?;
        let invalid = |message: String| Err(Error::Invalid(message));
        match (var_os(KEY), var_os(KEY_FILE)) {
            (Some(_), Some(_)) => invalid(format!("set {KEY} or {KEY_FILE}, not both")),
            (Some(key), None) if Path::new(&key).is_file() => invalid(format!(
                "{KEY} names a file, which is no secret: set {KEY_FILE} to it instead"
            )),
            (Some(key), None) => Self::from_line(key.as_encoded_bytes(), context)
                .map_or_else(|why| invalid(format!("{KEY}: {why}")), |mark| Ok(Some(mark))),
            (None, Some(path)) if path.is_empty() => invalid(format!("{KEY_FILE} is empty")),
            (None, Some(path)) => Self::from_file(path, context).map(Some),
            (None, None) => Ok(None),
        }
    }

    fn from_line(bytes: &[u8], context: usize) -> Result<Self> {
        ensure!(
            bytes.len() <= MOST_BYTES,
            "a watermark's key may have {MAX_WATERMARK_KEY} bytes, and this has more"
        );
        let line = str::from_utf8(bytes).ok().map(trimmed);
        let key = line.filter(|line| !line.contains(char::is_control)).ok_or_else(|| {
            let why = "a watermark's key must be one line of UTF-8 text, such as `openssl rand -hex 32` prints";
            Error::Invalid(why.into())
        })?;
        Self::new(key.as_bytes(), context)
    }
}
