//! Reading a file or a stream forward, from something that cannot seek.
//!
//! The text's own sequential reader fails on upstream's padding. This one skips zeros between
//! tensors, where no buffer can be, and then holds what it has read against the index.

use std::collections::VecDeque;
use std::io::{self, Read};

use super::describe::{self, Located};
use super::descriptor::{self, Descriptor, PREFIX_LEN};
use super::directory::{Directory, Header, Place};
use super::wire::{self, HEADER_LEN, WORD};
use crate::error::{Error, Result, require};
use crate::io::{ByteSource, Source};
use crate::model::{Layout, Metadata, Tensor};

/// The keys and the index are held in memory, so an endless stream has to end somewhere.
const LONGEST_TAIL: u64 = 1 << 30;

/// Reads a Hurray file or stream from a pipe or a socket, holding one tensor in memory at a time.
///
/// A file's names and keys come last, so each tensor is named by a number: its place in
/// [`names`](Self::names). The index comes last too. If it shows that the file was not laid out for
/// reading forward, the last item is an error, and the tensors before it must be discarded.
/// Tensors and keys are given as stored: no envelope is opened.
///
/// ```
/// use weighbridge::{ConvertOptions, Format, Model, StreamReader, Tensor, Type};
///
/// let mut model = Model::new();
/// model.push(Tensor::new("w", Type::I8, &[2], [1, 2])?)?;
/// let mut file = Vec::new();
/// weighbridge::write(&model, Format::HURRAY, &mut file, &ConvertOptions::new())?;
///
/// let mut reader = StreamReader::new(file.as_slice());
/// for tensor in &mut reader {
///     assert_eq!(tensor?.to_f32()?, [1.0, 2.0]);
/// }
/// assert_eq!(reader.names(), ["w"]);
/// # Ok::<(), weighbridge::Error>(())
/// ```
pub struct StreamReader<R> {
    input: R,
    position: u64,
    /// The header of a file, and its bytes.
    header: Option<(Header, Vec<u8>)>,
    /// Where a file's descriptors were found. In a stream only their number matters.
    places: Vec<Place>,
    descriptors: u64,
    /// Members of groups, not yet given out.
    waiting: VecDeque<Tensor>,
    has_ended: bool,
    names: Vec<String>,
    metadata: Metadata,
}

impl<R: Read> StreamReader<R> {
    /// Nothing is read until the first tensor is asked for.
    pub fn new(input: R) -> Self {
        Self {
            input,
            position: 0,
            header: None,
            places: Vec::new(),
            descriptors: 0,
            waiting: VecDeque::new(),
            has_ended: false,
            names: Vec::new(),
            metadata: Metadata::new(),
        }
    }

    /// A file's names, once its last tensor has been passed. A stream has none.
    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// A file's keys, once its last tensor has been passed. A stream has none.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// Appends up to `len` bytes. The buffer grows only as they arrive.
    fn read_up_to(&mut self, len: u64, bytes: &mut Vec<u8>) -> Result<u64> {
        let read = self.input.by_ref().take(len).read_to_end(bytes)? as u64;
        self.position += read;
        Ok(read)
    }

    fn read(&mut self, len: u64, bytes: &mut Vec<u8>) -> Result<()> {
        require(self.read_up_to(len, bytes)? == len, "hurray.truncated", "the input is cut short")
    }

    fn skip_to_multiple_of(&mut self, alignment: u64) -> Result<()> {
        let mut padding = Vec::new();
        self.read(self.position.next_multiple_of(alignment) - self.position, &mut padding)?;
        if padding.iter().any(|&byte| byte != 0) { Err(needs_seeking()) } else { Ok(()) }
    }

    /// The first word of the next descriptor, if there is another.
    fn next_start(&mut self) -> Result<Option<Vec<u8>>> {
        let mut word = Vec::new();
        if self.header.is_none() {
            if self.read_up_to(WORD, &mut word)? == 0 {
                return Ok(None);
            }
            if self.position > WORD || word != wire::FILE_MAGIC {
                return Ok(Some(word));
            }
            self.read(HEADER_LEN - WORD, &mut word)?;
            self.header = Some((Header::parse(&word)?, std::mem::take(&mut word)));
        }
        self.skip_to_multiple_of(WORD)?;
        let from = self.position;
        while word.iter().all(|&byte| byte == 0) {
            if self.position - from > LONGEST_TAIL {
                return Err(needs_seeking());
            }
            word.clear();
            self.read(WORD, &mut word)?;
        }
        // Read as a count, the magic is more keys than their section can hold.
        if word.starts_with(wire::MAGIC) {
            return Ok(Some(word));
        }
        self.read_tail(word).map(|()| None)
    }

    fn next_located(&mut self) -> Result<Option<Located>> {
        let Some(mut bytes) = self.next_start()? else { return Ok(None) };
        let start = self.position - bytes.len() as u64;
        self.read((PREFIX_LEN - bytes.len()) as u64, &mut bytes)?;
        self.read((descriptor::stated_len(&bytes)? - PREFIX_LEN) as u64, &mut bytes)?;
        let descriptor = Descriptor::parse(&bytes)?;

        let alignment = self.header.as_ref().map_or(1, |(header, _)| header.alignment);
        let (mut buffers, mut offsets, mut data) = (Vec::new(), Vec::new(), None);
        for &len in &descriptor.buffer_lens {
            self.skip_to_multiple_of(alignment)?;
            data.get_or_insert(self.position);
            buffers.resize(buffers.len().next_multiple_of(WORD as usize), 0);
            offsets.push(buffers.len() as u64);
            self.read(len, &mut buffers)?;
        }
        if self.header.is_some() {
            let (data, descriptor_len) = (data.unwrap_or(self.position), bytes.len() as u32);
            self.places.push(Place {
                descriptor: start,
                descriptor_len,
                data,
                data_len: self.position - data,
            });
        }
        let name = self.descriptors.to_string().into();
        self.descriptors += 1;
        Ok(Some(Located { name, descriptor, source: Source::memory("stream", buffers), offsets }))
    }

    fn read_tail(&mut self, mut tail: Vec<u8>) -> Result<()> {
        let start = self.position - tail.len() as u64;
        if self.read_up_to(LONGEST_TAIL, &mut tail)? == LONGEST_TAIL {
            return Err(needs_seeking());
        }
        let header = self.header.as_ref().map_or(Vec::new(), |(_, bytes)| bytes.clone());
        let source = Source::custom("stream", Ends { header, start, tail });
        let directory = Directory::read(&source)?;
        let entries = directory.entries()?;
        let agrees = |(&(_, stated), &found): (&(&str, Place), &Place)| {
            found
                == Place {
                    data: if found.data_len == 0 { found.data } else { stated.data },
                    ..stated
                }
        };
        if entries.len() != self.places.len() || !entries.iter().zip(&self.places).all(agrees) {
            return Err(needs_seeking());
        }
        self.names = entries.iter().map(|&(name, _)| name.to_owned()).collect();
        self.metadata = directory.metadata(&source)?;
        Ok(())
    }
}

impl<R: Read> Iterator for StreamReader<R> {
    type Item = Result<Tensor>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            match self.waiting.pop_front() {
                Some(group) if group.layout == Layout::Group => {
                    group
                        .members
                        .into_iter()
                        .rev()
                        .for_each(|member| self.waiting.push_front(member));
                }
                Some(tensor) => return Some(Ok(tensor)),
                None if self.has_ended => return None,
                None => match describe::next_tensor(&mut || self.next_located()).transpose() {
                    Some(Ok(tensor)) => self.waiting.push_back(tensor),
                    last => {
                        self.has_ended = true;
                        return last;
                    }
                },
            }
        }
    }
}

fn needs_seeking() -> Error {
    Error::unsupported(
        "hurray.forward",
        "this file's tensors are not where reading forward finds them",
    )
    .with_hint("save it, and open it by name")
}

/// A file of which only the header and the tail are known. The rest reads as zeros.
struct Ends {
    header: Vec<u8>,
    start: u64,
    tail: Vec<u8>,
}

impl ByteSource for Ends {
    fn size(&self) -> u64 {
        self.start + self.tail.len() as u64
    }

    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        for (byte, at) in buffer.iter_mut().zip(offset..) {
            *byte = match at.checked_sub(self.start) {
                Some(at) => self.tail[at as usize],
                None => self.header.get(at as usize).copied().unwrap_or(0),
            };
        }
        Ok(())
    }
}
