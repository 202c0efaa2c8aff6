//! From an input to the files that it stands for.
//!
//! Marks in an input part its pieces and stand for padding, so that a mutation which adds or
//! removes bytes does not move everything after it out of place.

use std::fs;
use std::path::PathBuf;

use serde_json::{Map, json};
use weighbridge::{Model, Result};

/// Parts a header from its data.
pub const NEXT_PIECE: &[u8] = b"\n<data>";
/// Parts the files of a folder. Each has its name on its first line.
pub const NEXT_FILE: &[u8] = b"\n<file>";
pub const NEXT_FOLDER: &[u8] = b"\n<folder>";
/// Stands for zeros up to the next multiple of [`PAGE`].
pub const PADDING: &[u8] = b"<pad\0>";
pub const PAGE: usize = 4096;

const MOST_PIECES: usize = 32;
const LARGEST_TENSOR: u64 = 1 << 14;

pub fn split_once<'a>(input: &'a [u8], mark: &[u8]) -> (&'a [u8], &'a [u8]) {
    find(input, mark).map_or((input, &[]), |at| (&input[..at], &input[at + mark.len()..]))
}

fn find(input: &[u8], mark: &[u8]) -> Option<usize> {
    input.windows(mark.len()).position(|window| window[0] == mark[0] && window == mark)
}

fn split_at_marks<'a>(mut input: &'a [u8], mark: &[u8]) -> Vec<&'a [u8]> {
    let mut pieces = Vec::new();
    while let Some(at) = find(input, mark).filter(|_| pieces.len() < MOST_PIECES) {
        pieces.push(&input[..at]);
        input = &input[at + mark.len()..];
    }
    pieces.push(input);
    pieces
}

pub fn split(input: &[u8]) -> Vec<&[u8]> {
    split_at_marks(input, NEXT_PIECE)
}

pub fn padded(input: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for piece in split_at_marks(input, PADDING) {
        bytes.resize(bytes.len().next_multiple_of(PAGE), 0);
        bytes.extend(piece);
    }
    bytes
}

pub fn framed(header: &[u8], data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header, data].concat()
}

pub fn safetensors(input: &[u8]) -> Vec<u8> {
    match split(input)[..] {
        [header, data] => framed(header, data),
        _ => input.to_vec(),
    }
}

/// The `u64` that starts `back` bytes before the end.
fn word_from_end(bytes: &[u8], back: usize) -> Option<usize> {
    let word = bytes[bytes.len().checked_sub(back)?..].first_chunk()?;
    u64::from_le_bytes(*word).try_into().ok()
}

/// Makes the footer's length and hash those of all that lies between the manifest's start and it.
pub fn zt(input: &[u8]) -> Vec<u8> {
    const FOOTER: usize = 40;
    let mut bytes = padded(input);
    let end = bytes.len().saturating_sub(FOOTER);
    if let Some(start) = word_from_end(&bytes, FOOTER).filter(|start| (1..end).contains(start)) {
        let words = [(end - start) as u64, twox_hash::XxHash3_64::oneshot(&bytes[start..end])];
        bytes[end + 8..end + 24].copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
    }
    bytes
}

/// Gives a file that has a CRC the right one.
pub fn repair_hurray(bytes: &mut [u8]) -> Option<()> {
    let (start, len) = (word_from_end(bytes, 40)?, word_from_end(bytes, 32)?);
    let crc = crc32c::crc32c(bytes.get(start..)?.get(..len)?);
    let (is_file, end) = (bytes.starts_with(b"HRRYFILE"), bytes.len());
    let stated = &mut bytes[end - 12..end - 8];
    (is_file && stated != [0; 4]).then(|| stated.copy_from_slice(&crc.to_le_bytes()))
}

/// The storage that every pickle's tensors are views of.
pub fn torch_storage() -> Vec<u8> {
    (0..12_u8).flat_map(|number| f32::from(number).to_le_bytes()).collect()
}

pub fn torch_archive(pickle: &[u8]) -> Vec<u8> {
    zip(&[("m/data.pkl", pickle), ("m/data/0", &torch_storage())])
}

/// An archive of stored entries, without checksums.
pub fn zip(files: &[(&str, &[u8])]) -> Vec<u8> {
    let entries = files.iter().map(|&(name, bytes)| (name, bytes, bytes.len() as u32));
    zip_with(0, &Vec::from_iter(entries))
}

/// Each entry is a name, the bytes as `method` stores them, and the length that they claim.
pub fn zip_with(method: u8, entries: &[(&str, &[u8], u32)]) -> Vec<u8> {
    let (mut archive, mut directory) = (Vec::new(), Vec::new());
    for &(name, stored, len) in entries {
        let words = [0, stored.len() as u32, len, name.len() as u32].map(u32::to_le_bytes);
        let fields = [&[20, 0, 0, 0, method, 0, 0, 0, 0x21, 0], words.as_flattened()].concat();
        let (name, offset) = (name.as_bytes(), (archive.len() as u32).to_le_bytes());
        directory.extend([&b"PK\x01\x02\x14\0"[..], &fields, &[0; 10], &offset, name].concat());
        archive.extend([&b"PK\x03\x04"[..], &fields, name, stored].concat());
    }
    let words = [0, entries.len() as u32 * 0x1_0001, directory.len() as u32, archive.len() as u32];
    let end = [b"PK\x05\x06", words.map(u32::to_le_bytes).as_flattened(), &[0; 2]].concat();
    [archive, directory, end].concat()
}

/// A safetensors file from lines of a name, a type and the lengths of axes. The type `TEXT`
/// stands for the bytes of the rest of the line.
fn listed_tensors(lines: &[u8]) -> Vec<u8> {
    let (mut header, mut data) = (Map::new(), Vec::new());
    for line in String::from_utf8_lossy(lines).lines().take(128) {
        let mut words = line.splitn(3, ' ');
        let (Some(name), Some(dtype)) = (words.next(), words.next()) else { continue };
        let rest = words.next().unwrap_or_default();
        let (dtype, shape, text) = match dtype {
            "TEXT" => ("U8", vec![rest.len() as u64], rest),
            _ => (dtype, rest.split(' ').filter_map(|word| word.parse().ok()).collect(), ""),
        };
        let widths = [("64", 8), ("32", 4), ("16", 2)];
        let width = widths.iter().find(|row| dtype.ends_with(row.0)).map_or(1, |row| row.1);
        let len = shape.iter().copied().fold(width, u64::saturating_mul);
        if len <= LARGEST_TENSOR && !header.contains_key(name) {
            let start = data.len();
            data.extend(text.bytes());
            // Floats are small and finite, and zero is an index that always exists.
            data.resize(start + len as usize, if dtype.contains('F') { 0x3c } else { 0 });
            let entry =
                json!({"dtype": dtype, "shape": shape, "data_offsets": [start, data.len()]});
            header.insert(name.to_owned(), entry);
        }
    }
    framed(json!(header).to_string().as_bytes(), &data)
}

/// A temporary folder.
pub struct Folder(tempfile::TempDir);

impl Folder {
    /// Writes the files of `input`. The one called `tensors` becomes `model.safetensors`.
    pub fn new(input: &[u8]) -> Self {
        let folder = Self(tempfile::tempdir().expect("a temporary folder"));
        for file in split_at_marks(input, NEXT_FILE) {
            let (name, content) = split_once(file, b"\n");
            // A name must stay in the folder, so a space stands for its one possible `/`.
            let name = String::from_utf8_lossy(name);
            let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
            let is_name = |name: &str| !name.starts_with("..") && name.chars().all(is_plain);
            let (inner, name) = name.split_once(' ').unwrap_or(("", &name));
            if !(is_name(inner) && is_name(name)) {
                continue;
            }
            let (name, content) = match name {
                "tensors" => ("model.safetensors", listed_tensors(content)),
                _ if name.ends_with(".safetensors") => (name, safetensors(content)),
                _ if name.ends_with(".zt") => (name, zt(content)),
                _ if name.ends_with(".pt") || name.ends_with(".distcp") => {
                    (name, torch_archive(content))
                }
                _ => (name, content.to_vec()),
            };
            let inner = folder.path(inner);
            // A name may be empty, too long or taken.
            let _ = fs::create_dir_all(&inner).and_then(|()| fs::write(inner.join(name), content));
        }
        folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn file(&self, name: &str, content: &[u8]) -> PathBuf {
        fs::write(self.path(name), content).expect("a temporary file");
        self.path(name)
    }

    pub fn open(&self) -> Result<Model> {
        super::exercise::shown(weighbridge::open(self.0.path()))
    }
}
