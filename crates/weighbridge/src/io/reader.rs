//! Reading a header of unknown length forward, with every read checked against the source's end.

use super::Source;
use crate::error::{Error, Result};

const FIRST_READ: u64 = 16 << 10;
const LARGEST_READ: u64 = 4 << 20;

/// A buffered cursor over a [`Source`]. Reads grow, so a long header takes few requests.
pub(crate) struct Reader<'a> {
    source: &'a Source,
    /// The rule that a read past the end breaks.
    truncation_rule: &'static str,
    buffer: Vec<u8>,
    buffer_start: u64,
    consumed: usize,
}

impl<'a> Reader<'a> {
    pub(crate) fn new(source: &'a Source, start: u64, truncation_rule: &'static str) -> Self {
        Self { source, truncation_rule, buffer: Vec::new(), buffer_start: start, consumed: 0 }
    }

    pub(crate) fn position(&self) -> u64 {
        self.buffer_start + self.consumed as u64
    }

    pub(crate) fn remaining(&self) -> u64 {
        self.source.len().saturating_sub(self.position())
    }

    /// The next `len` bytes. Nothing is allocated for a length that the source cannot hold.
    pub(crate) fn take(&mut self, len: u64) -> Result<&[u8]> {
        if len > (self.buffer.len() - self.consumed) as u64 {
            self.refill(len)?;
        }
        let start = self.consumed;
        self.consumed += len as usize;
        Ok(&self.buffer[start..self.consumed])
    }

    pub(crate) fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        bytes.copy_from_slice(self.take(N as u64)?);
        Ok(bytes)
    }

    /// Passes over `len` bytes without reading them.
    pub(crate) fn skip(&mut self, len: u64) -> Result<()> {
        if len <= (self.buffer.len() - self.consumed) as u64 || len > self.remaining() {
            return self.take(len).map(drop);
        }
        *self = Self::new(self.source, self.position() + len, self.truncation_rule);
        Ok(())
    }

    fn refill(&mut self, len: u64) -> Result<()> {
        let position = self.position();
        if len > self.remaining() {
            let message = format!(
                "cut short in the header: at least {} bytes expected, {} present",
                u128::from(position) + u128::from(len),
                self.source.len()
            );
            return Err(Error::malformed(self.truncation_rule, message));
        }
        let ahead = (2 * self.buffer.len() as u64).clamp(FIRST_READ, LARGEST_READ);
        self.buffer = self.source.read_vec(position, len.max(ahead).min(self.remaining()))?;
        self.buffer_start = position;
        self.consumed = 0;
        Ok(())
    }
}
