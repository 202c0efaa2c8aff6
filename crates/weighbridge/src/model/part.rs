//! One run of bytes of a tensor, and the one primitive: fill this buffer with this range of it.

use std::any::Any;
use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use super::{Digest, DigestAlgorithm, Inputs, Name, Stretch, Type};
use crate::error::{Error, Result};
use crate::io::{Scratch, Source, View, zeroed};

/// Bytes that are computed when asked for.
///
/// The bytes must depend on the range alone, never on how a caller cuts it up, and the memory used
/// must not grow with the range or the part.
pub(crate) trait Fill: Send + Sync {
    /// Every range asked for starts and ends on a multiple of this, or at the end of the part. It
    /// sizes buffers, so it must stay within a few MiB.
    fn granule(&self) -> usize {
        1
    }

    /// Writes all of `out`, which is not empty, lies within the part, and may be unaligned.
    fn fill(&self, offset: u64, out: &mut [u8]) -> Result<()>;

    /// Does now whatever long reading the first fill would need. `advance` hears of each run of
    /// elements read, and may stop it.
    fn measure(&self, _advance: &dyn Fn(u64) -> Result<()>) -> Result<()> {
        Ok(())
    }

    /// Tells which stored bytes filling `stretch` will read, so that they can be fetched ahead.
    fn inputs(&self, _stretch: Stretch, _inputs: Inputs) {}

    /// For one of the tensors that a quantized matrix is written as: how many weights it holds.
    fn packed_weights(&self) -> Option<u64> {
        None
    }

    /// Itself, if it offers a higher layer more than this trait does.
    fn as_any(&self) -> Option<&dyn Any> {
        None
    }
}

#[derive(Clone)]
pub(crate) enum Data {
    Extent { source: Source, offset: u64 },
    Encoded(Arc<Encoded>),
    Computed(Arc<dyn Fill>),
}

/// Bytes that are stored in another form, such as compressed.
pub(crate) struct Encoded {
    name: String,
    stored: Part,
    /// Serves any range, and its granule is only a hint. `None` for an unknown encoding.
    decoder: Option<Box<dyn Fill>>,
}

/// What a format demands of a part's bytes. Decoding, verifying and converting check it; a plain
/// read does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ContentRule {
    ZerosAndOnes,
    /// An odd number of 4-bit values leaves half a byte over.
    LastNibbleZero,
}

/// Equal for parts that are the same bytes of the same source, as tied weights are. It holds an
/// address, so it means something only while such a part lives.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct PartIdentity {
    address: usize,
    offset: u64,
    len: u64,
}

/// A typed run of bytes: a tensor's elements, or its scales or indices.
#[derive(Clone)]
pub struct Part {
    pub(crate) role: Cow<'static, str>,
    pub(crate) dtype: Type,
    pub(crate) len: u64,
    pub(crate) data: Data,
    pub(crate) rule: Option<ContentRule>,
    /// The tensor to name when the bytes turn out to be wrong. Few parts have one, so it is a
    /// thin pointer.
    pub(crate) owner: Option<Arc<Name>>,
    /// Private, so that no part over other bytes can inherit it.
    digest: Option<Digest>,
}

impl Part {
    /// The role of a part that holds the elements themselves.
    pub(crate) const DATA: &str = "data";

    /// What the part is to its tensor. A dense tensor's only part is `data`.
    pub fn role(&self) -> &str {
        &self.role
    }

    /// The type of the values in it.
    pub fn dtype(&self) -> Type {
        self.dtype
    }

    /// Its length in bytes.
    pub fn byte_len(&self) -> u64 {
        self.len
    }

    /// The digest that the file states for these bytes. Reading does not check it; verifying and
    /// converting do.
    pub fn digest(&self) -> Option<&Digest> {
        self.digest.as_ref()
    }

    /// The name of the encoding and the bytes as stored, if the part is compressed or otherwise
    /// encoded. This works for an encoding that nothing here can decode.
    pub fn encoded(&self) -> Option<(&str, &Part)> {
        match &self.data {
            Data::Encoded(encoded) => Some((&encoded.name, &encoded.stored)),
            _ => None,
        }
    }

    /// Fills `buffer` with the bytes from `offset` on.
    pub fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        if offset.checked_add(buffer.len() as u64).is_none_or(|end| end > self.len) {
            let (wanted, len) = (buffer.len(), self.len);
            return Err(Error::invalid(format!("cannot read {wanted} bytes at {offset} of {len}")));
        }
        let outcome = match &self.data {
            Data::Encoded(encoded) => encoded.decoder().and_then(|d| d.fill(offset, buffer)),
            _ if buffer.is_empty() => Ok(()),
            Data::Extent { source, offset: start } => {
                source.read_within(*start..start + self.len, start + offset, buffer)
            }
            Data::Computed(fill) => self.fill_any_range(&**fill, offset, buffer),
        };
        outcome.map_err(|error| self.blame(error))
    }

    /// Copies all of it into memory.
    pub fn to_vec(&self) -> Result<Vec<u8>> {
        let mut bytes = zeroed(self.len)?;
        self.read_at(0, &mut bytes)?;
        Ok(bytes)
    }

    /// Borrows the bytes from their file or from memory, without a copy. It is an error if they
    /// are not stored as they are, or not on this machine.
    pub fn view(&self) -> Result<View> {
        let view = match &self.data {
            Data::Extent { source, offset } => source.view(*offset, self.len)?,
            Data::Encoded(_) | Data::Computed(_) => None,
        };
        view.ok_or_else(|| {
            Error::unsupported("part.view", "these bytes cannot be borrowed, only read")
        })
    }

    /// A range of `source`, which the caller has checked to lie within it.
    pub(crate) fn extent(dtype: Type, source: &Source, offset: u64, len: u64) -> Self {
        Self::new(dtype, len, Data::Extent { source: source.clone(), offset })
    }

    /// All of `source`, as bytes.
    pub(crate) fn whole(source: &Source) -> Self {
        Self::extent(Type::U8, source, 0, source.len())
    }

    pub(crate) fn inline(dtype: Type, bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        let source = Source::memory("memory", bytes);
        Self::extent(dtype, &source, 0, source.len())
    }

    pub(crate) fn computed(dtype: Type, len: u64, fill: impl Fill + 'static) -> Self {
        Self::new(dtype, len, Data::Computed(Arc::new(fill)))
    }

    /// The `len` bytes that `stored` decodes to. `decoder` must serve any range, even an empty one.
    pub(crate) fn decoded_from(
        stored: Part,
        encoding: &str,
        len: u64,
        decoder: Option<Box<dyn Fill>>,
    ) -> Self {
        let (dtype, stored) = (stored.dtype, stored.with_dtype(Type::U8));
        let encoded = Encoded { name: encoding.to_owned(), stored, decoder };
        Self::new(dtype, len, Data::Encoded(Arc::new(encoded)))
    }

    fn new(dtype: Type, len: u64, data: Data) -> Self {
        Self { role: Self::DATA.into(), dtype, len, data, rule: None, owner: None, digest: None }
    }

    /// `len` of its bytes from `start` on, if it has them. A stored extent stays borrowable, and
    /// only the whole keeps its digest.
    pub(crate) fn range(&self, start: u64, len: u64) -> Option<Part> {
        start.checked_add(len).filter(|&end| end <= self.len)?;
        Some(match &self.data {
            _ if len == self.len => self.clone(),
            Data::Extent { source, offset } => {
                Self::extent(self.dtype, source, offset + start, len)
            }
            _ => Self::computed(self.dtype, len, Window { whole: self.clone(), start }),
        })
    }

    /// The same bytes, taken as another type.
    pub(crate) fn with_dtype(self, dtype: Type) -> Self {
        Self { dtype, ..self }
    }

    pub(crate) fn with_digest(self, digest: Option<Digest>) -> Self {
        Self { digest, ..self }
    }

    /// Succeeds unless the part is in an encoding that nothing here can decode.
    pub(crate) fn check_decodable(&self) -> Result<()> {
        match &self.data {
            Data::Encoded(encoded) => encoded.decoder().map(drop),
            _ => Ok(()),
        }
    }

    /// Holds `bytes`, which were read at `offset`, to the part's rule.
    pub(crate) fn check_content(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let is_last = offset + bytes.len() as u64 == self.len;
        let problem = match self.rule {
            Some(ContentRule::ZerosAndOnes) if bytes.iter().fold(0, |any, b| any | b) > 1 => {
                "a bool is neither 0 nor 1"
            }
            Some(ContentRule::LastNibbleZero) if is_last && bytes.last() > Some(&0xf) => {
                "the half byte after its last value is not zero"
            }
            _ => return Ok(()),
        };
        Err(self.blame(Error::malformed("zt.layout_data", problem)))
    }

    /// Reads a range and holds it to the part's rule.
    pub(crate) fn read_checked(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.read_at(offset, buffer)?;
        self.check_content(offset, buffer)
    }

    /// The algorithm of the digest that it states, if that can be checked here.
    pub(crate) fn stated_algorithm(&self) -> Option<DigestAlgorithm> {
        self.digest()?.algorithm()
    }

    /// Succeeds unless the part states another digest by the algorithm of `found`.
    pub(crate) fn check_digest(&self, found: &Digest) -> Result<()> {
        match self.digest().filter(|stated| stated.algorithm() == found.algorithm()) {
            Some(stated) => stated.check(found).map_err(|error| self.blame(error)),
            None => Ok(()),
        }
    }

    /// Says whose bytes these are, and which file they come from.
    fn blame(&self, mut error: Error) -> Error {
        if let Data::Extent { source, .. } = &self.encoded().map_or(self, |(_, stored)| stored).data
        {
            error = error.in_file(source);
        } else if self.digest.is_some() {
            // A checksum that is combined from pieces does not tell which of them is damaged.
            let mut files = indexmap::IndexSet::new();
            self.inputs(0..self.len, &mut |source, _| _ = files.insert(source.to_string()));
            let files = Vec::from_iter(files.iter().map(String::as_str));
            if !files.is_empty() {
                error = error.in_file(super::abridged(&files, "files"));
            }
        }
        match &self.owner {
            Some(name) => error.in_tensor(name),
            None => error,
        }
    }

    /// Shows all of it to `visit`, in pieces that stay in cache and have passed its rule.
    pub(crate) fn scan(&self, mut visit: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let step = (128_usize << 10).next_multiple_of(self.granule());
        let mut buffer = Scratch::new(self.len.min(step as u64) as usize);
        // An empty part is read too: its encoding may be broken.
        for offset in (0..self.len.max(1)).step_by(step) {
            let piece = &mut buffer.bytes()[..(self.len - offset).min(step as u64) as usize];
            self.read_checked(offset, piece)?;
            visit(piece)?;
        }
        Ok(())
    }

    /// Reads all of it on this thread, for its digest.
    pub(crate) fn hash(&self, algorithm: DigestAlgorithm) -> Result<Digest> {
        let mut hasher = algorithm.hasher();
        self.scan(|piece| {
            hasher.update(piece);
            Ok(())
        })?;
        Ok(hasher.finish())
    }

    /// Whether reading the bytes again costs no computing and no request.
    pub(crate) fn is_local_extent(&self) -> bool {
        matches!(&self.data, Data::Extent { source, .. } if source.is_local())
    }

    pub(crate) fn with_role(self, role: impl Into<Cow<'static, str>>) -> Self {
        Self { role: role.into(), ..self }
    }

    /// Ranges that start and end on multiples of this cost no extra work.
    pub(crate) fn granule(&self) -> usize {
        match &self.data {
            Data::Extent { .. } => 1,
            Data::Encoded(encoded) => encoded.decoder().map_or(1, Fill::granule),
            Data::Computed(fill) => fill.granule(),
        }
    }

    pub(crate) fn identity(&self) -> PartIdentity {
        let (address, offset) = match &self.data {
            Data::Extent { source, offset } => (source.identity(), *offset),
            Data::Encoded(encoded) => (Arc::as_ptr(encoded) as usize, 0),
            Data::Computed(fill) => (Arc::as_ptr(fill).cast::<()>() as usize, 0),
        };
        PartIdentity { address, offset, len: self.len }
    }

    /// Serves ragged ends by computing their whole granule aside.
    fn fill_any_range(&self, fill: &dyn Fill, mut offset: u64, mut out: &mut [u8]) -> Result<()> {
        let granule = fill.granule();
        while !out.is_empty() {
            let skip = (offset % granule as u64) as usize;
            let reaches_end = offset + out.len() as u64 == self.len;
            let whole = if reaches_end { out.len() } else { out.len() - out.len() % granule };
            let done = if skip == 0 && whole > 0 {
                fill.fill(offset, &mut out[..whole])?;
                whole
            } else {
                let start = offset - skip as u64;
                let mut aside = Scratch::new((self.len - start).min(granule as u64) as usize);
                fill.fill(start, aside.bytes())?;
                let len = out.len().min(granule - skip);
                out[..len].copy_from_slice(&aside.bytes()[skip..][..len]);
                len
            };
            offset += done as u64;
            out = &mut out[done..];
        }
        Ok(())
    }
}

struct Window {
    whole: Part,
    start: u64,
}

impl Fill for Window {
    fn fill(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.whole.read_at(self.start + offset, out)
    }

    fn inputs(&self, stretch: Stretch, inputs: Inputs) {
        self.whole.inputs(self.start + stretch.start..self.start + stretch.end, inputs);
    }
}

impl Encoded {
    fn decoder(&self) -> Result<&dyn Fill> {
        self.decoder.as_deref().ok_or_else(|| {
            Error::unsupported(
                "zt.unknown_encoding",
                format!("the encoding '{}' is unknown", self.name),
            )
        })
    }
}

impl fmt::Debug for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Part({:?}, {}, {} bytes)", self.role, self.dtype, self.len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Byte `i` is `i`, in granules of 7 that it insists on.
    struct Counting;

    impl Fill for Counting {
        fn granule(&self) -> usize {
            7
        }

        fn fill(&self, offset: u64, out: &mut [u8]) -> Result<()> {
            let end = offset + out.len() as u64;
            assert!(offset.is_multiple_of(7) && (end.is_multiple_of(7) || end == 31));
            out.iter_mut().zip(offset..).for_each(|(byte, index)| *byte = index as u8);
            Ok(())
        }
    }

    #[test]
    fn every_range_of_a_computed_part_is_served() {
        let part = Part::computed(Type::U8, 31, Counting);
        for start in 0..=31_u8 {
            for end in start..=31 {
                let mut out = vec![0xff; usize::from(end - start)];
                part.read_at(start.into(), &mut out).unwrap();
                assert_eq!(out, Vec::from_iter(start..end));
            }
        }
        assert!(part.read_at(30, &mut [0; 2]).is_err());
        assert!(part.read_at(u64::MAX, &mut [0; 2]).is_err());
    }
}
