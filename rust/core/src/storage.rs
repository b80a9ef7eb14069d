//! The envelope of everything that is saved: an 8-byte tag, a version, the fields and a CRC-32.
//!
//! All numbers are little-endian, and a list is its length followed by its items.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use crate::{Error, Result, Value};

/// More levels than JSON text may have.
const DEEPEST_VALUE: usize = 256;

/// One kind of saved thing, and the newest version of its format.
#[derive(Clone, Copy)]
pub struct Kind {
    pub name: &'static str,
    pub tag: [u8; 8],
    pub version: u32,
}

impl Kind {
    pub fn damaged(&self, why: impl std::fmt::Display) -> Error {
        Error::Damaged(format!("the saved {} is damaged: {why}", self.name))
    }

    fn check_tag(&self, bytes: &[u8]) -> Result<()> {
        if bytes.starts_with(&self.tag) {
            return Ok(());
        }
        Err(Error::Damaged(format!(
            "this is not a saved tokendraw {}, or its start is damaged",
            self.name
        )))
    }

    /// Reads a file, giving up at once on one of another kind.
    pub fn load<T>(&self, path: &Path, parse: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
        let io_error = |source| Error::Io { path: path.into(), source };
        let read = || {
            let mut file = File::open(path).map_err(io_error)?;
            let mut bytes = Vec::new();
            (&mut file).take(self.tag.len() as u64).read_to_end(&mut bytes).map_err(io_error)?;
            self.check_tag(&bytes)?;
            file.read_to_end(&mut bytes).map_err(io_error)?;
            parse(&bytes)
        };
        read().map_err(|error| match error {
            Error::Damaged(why) => Error::Damaged(format!("{}: {why}", path.display())),
            other => other,
        })
    }
}

pub struct Writer(Vec<u8>);

impl Writer {
    pub fn new(kind: Kind) -> Self {
        Self([&kind.tag[..], &kind.version.to_le_bytes()].concat())
    }

    pub fn u32(&mut self, value: u32) {
        self.0.extend(value.to_le_bytes());
    }

    pub fn size(&mut self, value: usize) {
        self.u64(value as u64);
    }

    pub fn u64(&mut self, value: u64) {
        self.0.extend(value.to_le_bytes());
    }

    pub fn f64(&mut self, value: f64) {
        self.u64(value.to_bits());
    }

    /// Another saved thing, in its own envelope. It is empty if there is none.
    pub fn nested(&mut self, bytes: &[u8]) {
        self.size(bytes.len());
        self.0.extend(bytes);
    }

    pub fn list(&mut self, values: &[u32]) {
        self.size(values.len());
        self.0.extend(values.iter().flat_map(|value| value.to_le_bytes()));
    }

    pub fn optional<T>(&mut self, value: Option<T>, write: impl FnOnce(T, &mut Self)) {
        self.u32(value.is_some().into());
        if let Some(value) = value {
            write(value, self);
        }
    }

    pub fn text(&mut self, text: &str) {
        self.nested(text.as_bytes());
    }

    /// A number for its type, and then its content. JSON would lose infinities, and keys that are ids.
    pub fn value(&mut self, value: &Value) {
        match value {
            Value::Null | Value::Overlong(_) | Value::Other(_) => self.u32(0),
            Value::Bool(is_on) => self.u32(1 + u32::from(*is_on)),
            Value::Int(number) => {
                self.0.extend(3u32.to_le_bytes().into_iter().chain(number.to_le_bytes()))
            }
            Value::Float(number) => {
                self.0.extend(4u32.to_le_bytes().into_iter().chain(number.to_le_bytes()))
            }
            Value::Text(text) => {
                self.u32(5);
                self.text(text);
            }
            Value::List(items) => {
                self.u32(6);
                self.size(items.len());
                items.iter().for_each(|item| self.value(item));
            }
            Value::Object(entries) => {
                self.u32(7);
                self.size(entries.len());
                entries
                    .iter()
                    .flat_map(|(key, value)| [key, value])
                    .for_each(|each| self.value(each));
            }
        }
    }

    pub fn finish(mut self) -> Vec<u8> {
        self.u32(crc32fast::hash(&self.0));
        self.0
    }
}

#[derive(Clone)]
pub struct Reader<'a> {
    kind: Kind,
    version: u32,
    rest: &'a [u8],
}

impl<'a> Reader<'a> {
    /// Checks the envelope and runs `parse`, which must use up every field.
    pub fn parse<T>(
        kind: Kind,
        bytes: &'a [u8],
        parse: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        kind.check_tag(bytes)?;
        let mut reader = Self { kind, version: 0, rest: &bytes[kind.tag.len()..] };
        let version = reader.u32()?;
        let (fields, checksum) =
            reader.rest.split_last_chunk().ok_or_else(|| kind.damaged("it is cut short"))?;
        if crc32fast::hash(&bytes[..bytes.len() - checksum.len()]) != u32::from_le_bytes(*checksum)
        {
            return Err(kind.damaged("its checksum does not match, so it was cut or altered"));
        }
        if !(1..=kind.version).contains(&version) {
            return Err(Error::Damaged(format!(
                "the saved {} has format version {version}, and this tokendraw reads up to {}",
                kind.name, kind.version
            )));
        }
        (reader.version, reader.rest) = (version, fields);
        let value = parse(&mut reader).map_err(|error| match error {
            Error::Invalid(why) => kind.damaged(why),
            other => other,
        })?;
        if reader.rest.is_empty() {
            Ok(value)
        } else {
            Err(kind.damaged("it has bytes past its end"))
        }
    }

    /// The version of the format that is being read.
    pub fn version(&self) -> u32 {
        self.version
    }

    fn take<const SIZE: usize>(&mut self) -> Result<[u8; SIZE]> {
        let (bytes, rest) =
            self.rest.split_first_chunk().ok_or_else(|| self.kind.damaged("it is cut short"))?;
        self.rest = rest;
        Ok(*bytes)
    }

    pub fn u32(&mut self) -> Result<u32> {
        self.take().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Result<u64> {
        self.take().map(u64::from_le_bytes)
    }

    pub fn f64(&mut self) -> Result<f64> {
        self.take().map(f64::from_le_bytes)
    }

    pub fn optional<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<Option<T>> {
        (self.u32()? > 0).then(|| read(self)).transpose()
    }

    pub fn text(&mut self) -> Result<&'a str> {
        str::from_utf8(self.nested()?)
            .map_err(|_| self.kind.damaged("it has a text that is not UTF-8"))
    }

    pub fn value(&mut self) -> Result<Value> {
        self.value_within(DEEPEST_VALUE)
    }

    fn value_within(&mut self, levels: usize) -> Result<Value> {
        let levels =
            levels.checked_sub(1).ok_or_else(|| self.kind.damaged("it is nested too deeply"))?;
        Ok(match self.u32()? {
            0 => Value::Null,
            flag @ (1 | 2) => Value::Bool(flag == 2),
            3 => Value::Int(self.take().map(i128::from_le_bytes)?),
            4 => Value::Float(self.f64()?),
            5 => self.text()?.into(),
            6 => (0..self.count()?).map(|_| self.value_within(levels)).collect::<Result<_>>()?,
            7 => {
                let count = self.count()?;
                let entry = |_| Ok((self.value_within(levels)?, self.value_within(levels)?));
                Value::Object((0..count).map(entry).collect::<Result<_>>()?)
            }
            other => return Err(self.kind.damaged(format!("it has a value of type {other}"))),
        })
    }

    /// A time or a count, which is never negative, and never so large that arithmetic on it fails.
    pub fn amount(&mut self) -> Result<f64> {
        let value = self.f64()?;
        if value == 0.0 || (1e-100..=1e100).contains(&value) {
            return Ok(value);
        }
        Err(self.kind.damaged(format!("it has {value:e} for a time or a count")))
    }

    pub fn nested(&mut self) -> Result<&'a [u8]> {
        let size = self.size()?;
        self.rest.split_off(..size).ok_or_else(|| self.kind.damaged("it is cut short"))
    }

    pub fn size(&mut self) -> Result<usize> {
        Ok(usize::try_from(self.u64()?).unwrap_or(usize::MAX))
    }

    /// The length of a list, which must fit in the bytes that are left.
    pub fn count(&mut self) -> Result<usize> {
        let count = self.size()?;
        if count > self.rest.len() / 4 {
            return Err(self
                .kind
                .damaged(format!("it claims {count} items in {} bytes", self.rest.len())));
        }
        Ok(count)
    }

    pub fn list(&mut self) -> Result<Vec<u32>> {
        (0..self.count()?).map(|_| self.u32()).collect()
    }
}

/// Replaces the file at `path` whole, or leaves it as it was. It writes through symbolic links,
/// and a file that is replaced keeps its permissions.
#[doc(hidden)]
pub fn write_atomically(path: &Path, bytes: &[u8]) -> Result<()> {
    let write = || {
        let old = match path.metadata() {
            Ok(old) if !old.is_file() && !old.is_dir() => {
                return Err(io::Error::new(ErrorKind::InvalidInput, "not a regular file"));
            }
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            old => old.ok(),
        };
        let target = end_of_links(path);
        let folder =
            target.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
        let temporary = tempfile::Builder::new().make_in(folder, create_private)?;
        // The plain file's errors keep their number, which the wrapper's would lose.
        let mut file = temporary.as_file();
        if let Some(old) = old.filter(|old| old.is_file()) {
            file.set_permissions(old.permissions())?;
        }
        file.write_all(bytes)?;
        file.sync_all()?;
        temporary.persist(target)?;
        Ok(())
    };
    write().map_err(|source| Error::Io { path: path.into(), source })
}

/// A saved file holds users' text, so only its owner may open a new one.
fn create_private(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.write(true).create_new(true).open(path)
}

/// Unlike `canonicalize`, it follows a link to a file that does not exist yet.
fn end_of_links(path: &Path) -> PathBuf {
    /// More than any system follows, so only a loop that was made just now gets this far.
    const MOST_LINKS: usize = 256;
    let next = |link: &PathBuf| Some(link.parent()?.join(link.read_link().ok()?));
    std::iter::successors(Some(path.into()), next).take(MOST_LINKS).last().unwrap_or_default()
}
