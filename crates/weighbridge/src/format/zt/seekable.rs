//! The encoding `zt.zstd-seekable/1`: independent zstd frames, then a table of their sizes.
//!
//! A read decodes only the frames that it touches, each into a buffer of exactly its stated size,
//! so a frame that would expand further fails where it stands.

use std::cell::RefCell;
use std::sync::OnceLock;

use zstd::bulk::{Compressor, Decompressor};
use zstd::zstd_safe;

use crate::error::{Error, Result};
use crate::io::{Cached, Scratch, sized};
use crate::model::{Fill, Part};

pub(crate) const ENCODING: &str = "zt.zstd-seekable/1";
/// The content of each frame that is written here, but a part's last.
pub(crate) const FRAME_LEN: usize = 1 << 20;
const LEVEL: i32 = 3;
const LARGEST_FRAME: usize = 16 << 20;

const SKIPPABLE_MAGIC: u32 = 0x184d_2a5e;
const SEEKABLE_MAGIC: u32 = 0x8f92_eab1;
const TABLE_HEAD_LEN: u64 = 8;
const TABLE_TAIL_LEN: u64 = 9;
const ENTRY_CHECKSUMS: u8 = 0x80;
/// Of a frame's header. Encoders must clear it and zstd ignores it, so damage there would not show.
const UNUSED_BIT: u8 = 0x10;

thread_local! {
    static COMPRESSOR: RefCell<Option<Compressor<'static>>> = const { RefCell::new(None) };
    static DECOMPRESSOR: RefCell<Decompressor<'static>> = RefCell::default();
}

/// Compresses one frame's content.
pub(crate) fn compress(content: &[u8]) -> Result<Vec<u8>> {
    COMPRESSOR.with_borrow_mut(|slot| {
        let mut compressor = slot.take().map_or_else(|| Compressor::new(LEVEL), Ok)?;
        compressor.include_checksum(true)?;
        Ok(slot.insert(compressor).compress(content)?)
    })
}

/// The table that ends a part whose frames have these stored and decoded sizes.
pub(crate) fn table(frames: &[[u32; 2]]) -> Vec<u8> {
    let count = frames.len() as u32;
    let head = [SKIPPABLE_MAGIC, 8 * count + TABLE_TAIL_LEN as u32];
    let words = [&head, frames.as_flattened(), &[count]].concat();
    [bytemuck::cast_slice(&words), &[0][..], &SEEKABLE_MAGIC.to_le_bytes()].concat()
}

/// The most that `len` bytes can take once encoded.
pub(crate) fn stored_bound(len: u64) -> u64 {
    let per_frame = zstd_safe::compress_bound(FRAME_LEN) - FRAME_LEN + 8;
    let overhead = len.div_ceil(FRAME_LEN as u64) * per_frame as u64;
    len.saturating_add(overhead + TABLE_HEAD_LEN + TABLE_TAIL_LEN)
}

/// The `len` bytes that `stored` decodes to. Nothing is read until they are.
pub(crate) fn decoded(stored: Part, len: u64) -> Part {
    let (frames, recent) = Default::default();
    let decoder = Decoder { stored: stored.clone(), len, frames, recent };
    Part::decoded_from(stored, ENCODING, len, Some(Box::new(decoder)))
}

struct Decoder {
    stored: Part,
    len: u64,
    frames: OnceLock<Frames>,
    /// The frames that are being read in pieces.
    recent: Cached<Vec<u8>>,
}

struct Frames {
    /// The content of every frame but the last. Not zero.
    len: u64,
    /// Where each frame starts, and where the last one ends.
    bounds: Vec<u64>,
}

impl Decoder {
    fn frames(&self) -> Result<&Frames> {
        if let Some(frames) = self.frames.get() {
            return Ok(frames);
        }
        let frames = self.read_table()?;
        Ok(self.frames.get_or_init(|| frames))
    }

    fn read_table(&self) -> Result<Frames> {
        let word = |bytes: &[u8], at: usize| bytemuck::pod_read_unaligned::<u32>(&bytes[at..][..4]);
        let no_table = || fault("the compressed data does not end in a seek table");
        let mut tail = [0; TABLE_TAIL_LEN as usize];
        let tail_start = self.stored.len.checked_sub(TABLE_TAIL_LEN).ok_or_else(no_table)?;
        self.stored.read_at(tail_start, &mut tail)?;
        if word(&tail, 5) != SEEKABLE_MAGIC || tail[4] & !ENTRY_CHECKSUMS != 0 {
            return Err(no_table());
        }
        let (count, entry_len) = (u64::from(word(&tail, 0)), if tail[4] == 0 { 8 } else { 12 });
        let entries_start = tail_start.checked_sub(count * entry_len).ok_or_else(no_table)?;
        let table_start = entries_start.checked_sub(TABLE_HEAD_LEN).ok_or_else(no_table)?;
        let mut head = [0; TABLE_HEAD_LEN as usize];
        self.stored.read_at(table_start, &mut head)?;
        if word(&head, 0) != SKIPPABLE_MAGIC
            || u64::from(word(&head, 4)) != self.stored.len - entries_start
        {
            return Err(no_table());
        }

        let mut entries = crate::io::zeroed(count * entry_len)?;
        self.stored.read_at(entries_start, &mut entries)?;
        let len = if count == 0 { 1 } else { u64::from(word(&entries, 4)) };
        if len == 0 || len > LARGEST_FRAME as u64 {
            return Err(fault(format!("a frame holds {len} bytes, not 1 byte to 16 MiB")));
        }
        let (mut bounds, mut end, mut left) = (vec![0], 0, self.len);
        for entry in entries.chunks_exact(entry_len as usize) {
            let (stored, content) = (word(entry, 0), u64::from(word(entry, 4)));
            if content == 0 || content != left.min(len) {
                return Err(self.wrong_length());
            }
            if stored as usize > 2 * LARGEST_FRAME {
                return Err(fault(format!("a frame takes {stored} bytes to hold {content}")));
            }
            left -= content;
            end += u64::from(stored);
            bounds.push(end);
        }
        if left > 0 {
            return Err(self.wrong_length());
        }
        if end != table_start {
            return Err(fault("the seek table does not match the length of the frames"));
        }
        Ok(Frames { len, bounds })
    }

    fn wrong_length(&self) -> Error {
        fault(format!("the seek table does not list equal frames of {} bytes in all", self.len))
    }

    /// Fills `content`, which has the frame's stated size.
    fn decode(&self, frames: &Frames, index: u64, content: &mut [u8]) -> Result<()> {
        let [start, end] = [0, 1].map(|next| frames.bounds[index as usize + next]);
        let mut frame = Scratch::new((end - start) as usize);
        self.stored.read_at(start, frame.bytes())?;
        if frame.bytes().get(4).is_some_and(|descriptor| descriptor & UNUSED_BIT != 0) {
            return Err(fault(format!("the header of frame {index} is damaged")));
        }
        let stated = content.len();
        let decoded = DECOMPRESSOR.with_borrow_mut(|zstd| {
            zstd.decompress_to_buffer(frame.bytes(), content).map_err(|error| error.to_string())
        });
        let problem = match decoded {
            Ok(len) if len == stated => return Ok(()),
            Ok(len) => format!("it holds {len}"),
            Err(problem) => problem,
        };
        Err(fault(format!("frame {index} does not decode to its stated {stated} bytes: {problem}")))
    }

    /// Copies a piece of a frame of `len` bytes, and keeps the frame for the next piece.
    fn copy_piece(&self, index: u64, len: usize, skip: usize, out: &mut [u8]) -> Result<()> {
        let content = self.recent.get(index, || {
            let mut content = vec![0; len];
            self.decode(self.frames()?, index, &mut content)?;
            Ok(sized(content))
        })?;
        out.copy_from_slice(&content[skip..][..out.len()]);
        Ok(())
    }
}

impl Fill for Decoder {
    fn granule(&self) -> usize {
        // A table that cannot be read is reported by `fill`.
        let len = self.frames().map_or(1, |frames| frames.len as usize);
        if len.is_power_of_two() { len.min(4 * FRAME_LEN) } else { 1 }
    }

    fn fill(&self, mut offset: u64, mut out: &mut [u8]) -> Result<()> {
        let frames = self.frames()?;
        while !out.is_empty() {
            let (index, skip) = (offset / frames.len, (offset % frames.len) as usize);
            let len = frames.len.min(self.len - index * frames.len) as usize;
            let (piece, rest) = out.split_at_mut(out.len().min(len - skip));
            if piece.len() == len {
                self.decode(frames, index, piece)?;
            } else {
                self.copy_piece(index, len, skip, piece)?;
            }
            offset += piece.len() as u64;
            out = rest;
        }
        Ok(())
    }
}

fn fault(message: impl Into<String>) -> Error {
    Error::malformed("zt.encoding", message)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Type;

    /// Frames of `contents`, each with the size that the table is to state for it.
    fn encoded(contents: &[(&[u8], u32)]) -> Vec<u8> {
        let frames = Vec::from_iter(contents.iter().map(|frame| compress(frame.0).unwrap()));
        let sizes = frames.iter().zip(contents).map(|(bytes, frame)| [bytes.len() as u32, frame.1]);
        [frames.concat(), table(&Vec::from_iter(sizes))].concat()
    }

    fn part(bytes: Vec<u8>, len: u64) -> Part {
        decoded(Part::inline(Type::U8, bytes), len)
    }

    #[test]
    fn every_range_is_served() {
        let text = b"abcdefghijklm";
        let part = part(encoded(&[(&text[..5], 5), (&text[5..10], 5), (&text[10..], 3)]), 13);
        for start in 0..=13 {
            for end in start..=13 {
                let mut out = vec![0; end - start];
                part.read_at(start as u64, &mut out).unwrap();
                assert_eq!(out, text[start..end]);
            }
        }
    }

    #[test]
    fn a_slice_decodes_only_its_frames() {
        let mut bytes = encoded(&[(b"abcd", 4), (b"efgh", 4)]);
        bytes[10] ^= 1;
        let (part, mut out) = (part(bytes, 8), [0; 3]);
        part.read_at(5, &mut out).unwrap();
        assert_eq!(&out, b"fgh");
        assert_eq!(part.read_at(3, &mut out).unwrap_err().rule(), Some("zt.encoding"));
    }

    #[test]
    fn sizes_must_be_as_stated() {
        let zeros = vec![0; 1 << 20];
        for (contents, len) in [
            (&[(&zeros[..], 8)][..], 8),
            (&[(&zeros[..4], 8)], 8),
            (&[(&zeros[..8], 8)], 4),
            (&[(&zeros[..8], 8)], 16),
            (&[(&zeros[..2], 2), (&zeros[..6], 6)], 8),
            (&[(&zeros[..8], 1 << 30)], 1 << 30),
            (&[(&zeros[..8], 8)], 0),
        ] {
            let error = part(encoded(contents), len).read_at(0, &mut vec![0; len.min(1) as usize]);
            assert_eq!(error.unwrap_err().rule(), Some("zt.encoding"));
        }
    }
}
