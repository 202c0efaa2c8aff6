//! Digests of bytes, written `algorithm:hex`.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use sha2::{Digest as _, Sha256};
use twox_hash::XxHash3_64;

use crate::error::{Error, Result};

/// A hash function. It prints as its name and parses from it in any letter case.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct DigestAlgorithm(Function);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Function {
    Xxh3,
    Sha256,
    Crc32,
}

impl DigestAlgorithm {
    /// The 64-bit XXH3. It finds accidents at the speed of memory, but collisions can be made.
    pub const XXH3: Self = Self(Function::Xxh3);
    /// SHA-256.
    pub const SHA256: Self = Self(Function::Sha256);
    /// Zip's checksum. Files state it, but it is too weak to be asked for.
    pub(crate) const CRC32: Self = Self(Function::Crc32);

    const ALL: [Self; 2] = [Self::XXH3, Self::SHA256];

    pub(crate) fn hasher(self) -> Hasher {
        Hasher(match self.0 {
            Function::Xxh3 => State::Xxh3(Box::default()),
            Function::Sha256 => State::Sha256(Box::default()),
            Function::Crc32 => State::Crc32(crc32fast::Hasher::new()),
        })
    }

    pub(crate) fn of(self, bytes: &[u8]) -> Digest {
        let mut hasher = self.hasher();
        hasher.update(bytes);
        hasher.finish()
    }

    fn name(self) -> &'static str {
        match self.0 {
            Function::Xxh3 => "xxh3",
            Function::Sha256 => "sha256",
            // Not plain `crc32`, which a .zt could state with another meaning.
            Function::Crc32 => "zip-crc32",
        }
    }

    fn hex_digits(self) -> usize {
        match self.0 {
            Function::Xxh3 => 16,
            Function::Sha256 => 64,
            Function::Crc32 => 8,
        }
    }
}

impl fmt::Display for DigestAlgorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl fmt::Debug for DigestAlgorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DigestAlgorithm {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|known| known.name().eq_ignore_ascii_case(name)).ok_or_else(
            || {
                Error::invalid(format!("there is no digest algorithm '{name}'"))
                    .with_hint("the algorithms are xxh3 and sha256")
            },
        )
    }
}

/// A digest with the name of its algorithm. It prints as `algorithm:hex`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Digest(Arc<str>);

impl Digest {
    /// The algorithm, if this library has it. A file may name any.
    pub fn algorithm(&self) -> Option<DigestAlgorithm> {
        DigestAlgorithm::ALL
            .into_iter()
            .chain([DigestAlgorithm::CRC32])
            .find(|known| known.name() == self.halves().0)
    }

    /// The value in lower-case hexadecimal.
    pub(crate) fn hex(&self) -> &str {
        self.halves().1
    }

    pub(crate) fn crc32(value: u32) -> Self {
        Self(format!("{}:{value:08x}", DigestAlgorithm::CRC32).into())
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }

    /// `None` unless `text` is a name, a colon, and as many lower-case digits as the name needs.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (name, hex) = text.split_once(':')?;
        let digest = Self(text.into());
        let is_hex = hex.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'));
        let fits = digest.algorithm().is_none_or(|known| known.hex_digits() == hex.len());
        (is_hex && fits && !name.is_empty() && !hex.is_empty()).then_some(digest)
    }

    /// Succeeds if `found`, which was computed from the bytes, is this stated digest.
    pub(crate) fn check(&self, found: &Digest) -> Result<()> {
        if self == found {
            return Ok(());
        }
        let message = format!("the data is damaged: its digest is {found}, not the stated {self}");
        let is_zip = self.algorithm() == Some(DigestAlgorithm::CRC32);
        Err(Error::malformed(if is_zip { "zip.crc" } else { "zt.digest" }, message))
    }

    fn halves(&self) -> (&str, &str) {
        self.0.split_once(':').unwrap_or_default()
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&crate::error::escape(&self.0))
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A digest in the making.
pub(crate) struct Hasher(State);

enum State {
    Xxh3(Box<XxHash3_64>),
    Sha256(Box<Sha256>),
    Crc32(crc32fast::Hasher),
}

impl Hasher {
    pub(crate) fn update(&mut self, bytes: &[u8]) {
        match &mut self.0 {
            State::Xxh3(state) => std::hash::Hasher::write(state, bytes),
            State::Sha256(state) => state.update(bytes),
            State::Crc32(state) => state.update(bytes),
        }
    }

    pub(crate) fn finish(self) -> Digest {
        let text = match self.0 {
            State::Crc32(state) => return Digest::crc32(state.finalize()),
            State::Xxh3(state) => format!("xxh3:{:016x}", std::hash::Hasher::finish(&state)),
            State::Sha256(state) => {
                let bytes = state.finalize().into_iter();
                bytes.fold("sha256:".to_owned(), |text, byte| text + &format!("{byte:02x}"))
            }
        };
        Digest(text.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn published_vectors() {
        assert_eq!(DigestAlgorithm::XXH3.of(b"").as_str(), "xxh3:2d06800538d394c2");
        let abc = DigestAlgorithm::SHA256.of(b"abc");
        assert_eq!(abc.hex(), "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
    }

    #[test]
    fn parsing_is_strict_but_admits_unknown_algorithms() {
        for bad in ["xxh3:2D06800538D394C2", "xxh3:2d06", "2d06", ":2d06", "blake3:", "a:../b"] {
            assert_eq!(Digest::parse(bad), None, "{bad}");
        }
        assert_eq!(Digest::parse("blake3:00ff").unwrap().algorithm(), None);
    }
}
