//! Finding out, while a blob goes by once, whether an earlier one has the same bytes.
//!
//! No hash is trusted. The earlier blobs form a tree: each hangs from the one that it follows
//! longest, at the first byte where they differ. A new blob is compared with one of them at a time
//! and changes over at each fork, so the cost is linear in its length however alike they all are.
//! Most blobs leave the tree within their first bytes.

use std::collections::HashMap;
use std::sync::Arc;

use crate::error::Result;
use crate::format::Home;
use crate::io::Scratch;
use crate::model::Part;

const FIRST_READ: usize = 64;
const LARGEST_READ: usize = 128 << 10;

/// A place in the tree.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Fork {
    /// For the first blob of this length.
    Root(u64),
    /// For the first that follows `parent` up to `offset`, and has `byte` there.
    Branch { parent: usize, offset: u64, byte: u8 },
}

/// What the bytes so far have shown.
#[derive(Clone, Copy)]
pub(super) enum Search {
    /// They are those of this blob.
    Following(usize),
    /// No earlier blob starts so.
    New(Fork),
}

#[derive(Default)]
pub(super) struct Sharing {
    blobs: Vec<(Part, Home)>,
    forks: HashMap<Fork, usize>,
    /// Blobs of other files, by length. They join the tree when their length first comes up.
    waiting: HashMap<u64, Vec<(usize, Part)>>,
}

impl Sharing {
    pub(super) fn new(existing: &Arc<[Part]>) -> Self {
        let mut sharing = Self::default();
        for (index, part) in existing.iter().enumerate() {
            if part.len > 0 && part.check_decodable().is_ok() {
                sharing.waiting.entry(part.len).or_default().push((index, part.clone()));
            }
        }
        sharing
    }

    /// Starts the search for a blob of `len` bytes.
    pub(super) fn begin(&mut self, len: u64) -> Result<Search> {
        for (index, part) in self.waiting.remove(&len).unwrap_or_default() {
            let (mut search, mut offset) = (self.at(Fork::Root(len)), 0);
            while offset < len && matches!(search, Search::Following(_)) {
                let mut piece = Scratch::new(piece_len(offset).min((len - offset) as usize));
                part.read_at(offset, piece.bytes())?;
                search = self.advance(search, offset, piece.bytes())?;
                offset += piece.bytes().len() as u64;
            }
            if let Search::New(fork) = search {
                self.add(fork, part, Home::Existing(index));
            }
        }
        Ok(self.at(Fork::Root(len)))
    }

    /// Takes the blob's next `bytes`, which start at `start`.
    pub(super) fn advance(&self, mut search: Search, start: u64, bytes: &[u8]) -> Result<Search> {
        let mut done = 0;
        while let Search::Following(parent) = search
            && done < bytes.len()
        {
            let offset = start + done as u64;
            let ours = &bytes[done..bytes.len().min(done + piece_len(offset))];
            let mut theirs = Scratch::new(ours.len());
            self.blobs[parent].0.read_at(offset, theirs.bytes())?;
            if ours == theirs.bytes() {
                done += ours.len();
                continue;
            }
            let same = ours.iter().zip(theirs.bytes()).take_while(|(a, b)| a == b).count();
            search =
                self.at(Fork::Branch { parent, offset: offset + same as u64, byte: ours[same] });
            done += same + 1;
        }
        Ok(search)
    }

    /// Adds a blob where its search left the tree. `bytes` reads it again.
    pub(super) fn add(&mut self, fork: Fork, bytes: Part, home: Home) {
        self.forks.insert(fork, self.blobs.len());
        self.blobs.push((bytes, home));
    }

    pub(super) fn blob(&self, index: usize) -> &(Part, Home) {
        &self.blobs[index]
    }

    fn at(&self, fork: Fork) -> Search {
        self.forks.get(&fork).map_or(Search::New(fork), |&index| Search::Following(index))
    }
}

/// The longer two blobs have agreed, the more is read at once.
fn piece_len(offset: u64) -> usize {
    offset.clamp(FIRST_READ as u64, LARGEST_READ as u64) as usize
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::Type;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: prop::test_runner::RngSeed::Fixed(3),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        /// The blobs are zeros but for a byte or two, so that they are often equal or nearly so.
        #[test]
        fn finds_exactly_the_first_equal_blob(
            marks in prop::collection::vec((0..4_usize, 0..4_usize, 0..3_u8), 1..30),
            existing in 0..10_usize,
            cut in 1..200_usize,
        ) {
            let blobs = Vec::from_iter(marks.iter().map(|&(a, b, byte)| {
                let mut blob = vec![0; 200];
                (blob[a * 64], blob[b * 66]) = (byte, 1);
                blob
            }));
            let parts = Vec::from_iter(blobs.iter().map(|blob| Part::inline(Type::U8, blob.clone())));
            let mut sharing = Sharing::new(&parts[..existing.min(parts.len())].into());
            for (index, blob) in blobs.iter().enumerate().skip(existing) {
                let search = sharing.begin(200).unwrap();
                let search = sharing.advance(search, 0, &blob[..cut]).unwrap();
                let found = match sharing.advance(search, cut as u64, &blob[cut..]).unwrap() {
                    Search::Following(earlier) => Some(sharing.blob(earlier).1),
                    Search::New(fork) => {
                        sharing.add(fork, parts[index].clone(), Home::Existing(index));
                        None
                    }
                };
                let first = blobs[..index].iter().position(|other| other == blob);
                prop_assert_eq!(found, first.map(Home::Existing));
            }
        }
    }
}
