//! Cache salts. Requests share cached prefixes and drafts only with requests of the same salt.

use sha2::{Digest, Sha256};

use crate::error::{Result, ensure};
use crate::limits::MAX_SALT;
use crate::storage::{Reader, Writer};

/// A cache salt. Requests share drafts and compiled grammars only with requests of the same salt.
///
/// A salt is often an API key, so only its SHA-256 is kept. The default is no salt, which is a salt of its
/// own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Salt(Option<[u8; 32]>);

impl Salt {
    /// Hashes a secret of at most [`MAX_SALT`] bytes.
    pub fn new(secret: &[u8]) -> Result<Self> {
        ensure!(
            secret.len() <= MAX_SALT,
            "cache_salt may hold {MAX_SALT} bytes, got {}",
            secret.len()
        );
        Ok(Self(Some(Sha256::digest(secret).into())))
    }

    /// Whether this is the default, which requests with no `cache_salt` share.
    pub fn is_none(self) -> bool {
        self.0.is_none()
    }

    pub(crate) fn write(self, writer: &mut Writer) {
        writer.nested(&self.0.unwrap_or_default());
    }

    pub(crate) fn read(reader: &mut Reader) -> Result<Self> {
        let digest = reader.nested()?.try_into().ok();
        ensure!(digest.is_some(), "it has a salt that is not 32 bytes long");
        Ok(Self(digest))
    }
}
