//! The limits that this library sets on its input, well above what real models need.
//!
//! They bound the memory and the work that a file can ask for. `docs/formats.md` lists them, beside
//! those that a format's own specification sets, which stay with that format.

use super::{Layout, Model, Tensor, Value, ValueType};
use crate::error::{Error, Result};
use crate::io::Source;

#[derive(Clone, Copy)]
pub(crate) struct Limit {
    rule: &'static str,
    what: &'static str,
    unit: &'static str,
    pub(crate) most: u64,
}

const BYTES: &str = "bytes";

macro_rules! limits {
    ($($(#[$doc:meta])* $name:ident = $most:expr, $unit:expr, $what:literal, $rule:literal;)*) => {
        $($(#[$doc])*
        pub(crate) const $name: Limit = Limit { rule: $rule, what: $what, unit: $unit, most: $most };)*
        #[cfg(test)]
        const ALL: &[Limit] = &[$($name),*];
    };
}

limits! {
    /// Real headers are up to some 15 MB, nearly all of it vocabulary.
    GGUF_HEADER = 256 << 20, BYTES, "a GGUF header", "gguf.header_size";
    GGUF_NESTING = 16, "levels", "arrays within arrays in GGUF", "gguf.nesting";
    HEADER = 256 << 20, BYTES, "a zTensor manifest, a .trit table, or Hurray's keys or index", "open.header_size";
    /// Kimi K2 has 140 thousand.
    TENSORS = 1 << 20, "tensors", "a model", "open.tensor_count";
    KEY_VALUES = 1 << 20, "values", "a model's keys, apart from plain arrays", "open.key_count";
    /// A vocabulary with its merges, scores and types has about a million.
    KEY_ELEMENTS = 1 << 25, "elements", "the arrays in a model's keys", "open.key_count";
    ENVELOPE = 1 << 22, "values", "an envelope", "envelope.size";
    SAFETENSORS_RANK = 64, "axes", "a shape in safetensors", "safetensors.rank";
    /// NumPy itself stops at 10,000 bytes.
    NPY_HEADER = 1 << 20, BYTES, "an array's header in NumPy", "npy.header";
    PICKLE = 128 << 20, BYTES, "a pickle", "pickle.size";
    /// Over 100,000 tensors.
    PICKLE_MEMORY = 192 << 20, BYTES, "a pickle's objects and memo", "pickle.size";
    /// Some 200,000 tensors.
    PICKLE_ENTRIES = 128 << 20, BYTES, "a pickle's shared containers, unfolded", "pickle.expansion";
    /// Over a million pieces, those of the optimizer included.
    CHECKPOINT_METADATA = 4 << 30, BYTES, "the objects of a distributed checkpoint's metadata", "pickle.size";
    PICKLE_NESTING = 64, "levels", "containers within containers in a pickle", "pickle.depth";
    /// The largest real tokenizer files are some 40 MB.
    SIDE_FILE = 256 << 20, BYTES, "a side file or an index", "side_file.size";
    /// Some two million values. The largest real indexes and vocabularies have 300 thousand.
    JSON_TREE = 256 << 20, BYTES, "a JSON file's values in memory", "side_file.json_size";
    /// Real models have a few dozen. It bounds what a server can make us ask for.
    SIDE_FILES = 4096, "files", "the side files of a folder", "side_file.count";
    /// GGUF cannot count more.
    SHARDS = 65_535, "files", "a split model", "open.shard_count";
    /// The largest real vocabularies have some 260 thousand tokens.
    TOKENS = 1 << 21, "tokens", "a vocabulary", "tokenizer.size";
    /// Only counted repeats can come near it: a plain character takes some 32 bytes.
    PATTERN = 256, "bytes a character", "a compiled pattern of an adapter", "lora.pattern_size";
    /// Real stacks have a few hundred.
    EXPERTS = 1 << 12, "experts", "a stack of experts", "tensor.expert_count";
    /// Real models have at most a few hundred. It sizes the lists that have an entry for each.
    LAYERS = 1 << 14, "layers", "a stack of layers", "arch.layer_count";
    /// Real heads have a few hundred. It sizes the rope's tables.
    HEAD = 1 << 16, "values", "one attention head", "arch.head_size";
    TENSORS_OF_A_SMALL_FILE = 1 << 30, BYTES, "the tensors of a file this small", "open.expansion";
    DENSE_FORM_OF_FEW_BYTES = 1 << 30, BYTES, "the dense form of so few bytes", "tensor.expansion";
}

/// Below this size, an expansion is held to a fixed limit.
const SMALL: u64 = 64 << 10;
/// zstd reaches 2^15. The rest is for tensors of zeros that share their bytes.
const MOST_EXPANSION: u64 = 1 << 20;

impl Limit {
    pub(crate) fn check(self, found: u64) -> Result<()> {
        if found <= self.most { Ok(()) } else { Err(self.refusal()) }
    }

    pub(crate) fn refusal(self) -> Error {
        let message = format!("this is past the limit of {} for {}", self.amount(), self.what);
        Error::over_limit(self.rule, message)
    }

    /// The same limit on memory, but lower for a file too small to have an honest need for it.
    pub(crate) fn for_file(self, source: &Source) -> Self {
        let mebibytes = 8 + (source.len() >> 10);
        Self { most: self.most.min(mebibytes.saturating_mul(1 << 20)), ..self }
    }

    /// The same limit on memory, for what takes some 30 times the bytes that `source` has for it.
    pub(crate) fn in_proportion_to(self, source: &Source) -> Self {
        let mebibytes = 8 + (source.len() >> 14);
        Self { most: self.most.min(mebibytes.saturating_mul(1 << 20)), ..self }
    }

    /// Checks what `stored` bytes stand for, where `self` is the limit for few of them.
    fn check_expansion(self, stored: u64, expanded: u64) -> Result<()> {
        if stored < SMALL {
            return self.check(expanded);
        }
        if expanded <= stored.saturating_mul(MOST_EXPANSION) {
            return Ok(());
        }
        let message = format!(
            "{stored} bytes stand for {expanded}, past the limit of {MOST_EXPANSION} times as many"
        );
        Err(Error::over_limit(self.rule, message))
    }

    fn amount(self) -> String {
        let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
        match units.iter().find(|unit| self.unit == BYTES && self.most.trailing_zeros() >= unit.0) {
            Some((shift, unit)) => format!("{} {unit}", self.most >> shift),
            None => format!("{} {}", self.most, self.unit),
        }
    }
}

/// Counts what a model's keys hold, since a value takes far more room in memory than in a file.
#[derive(Default)]
pub(crate) struct KeyCount {
    values: u64,
    elements: u64,
}

impl KeyCount {
    /// For keys, and for the items of maps, lists and arrays of arrays.
    pub(crate) fn add_values(&mut self, count: u64) -> Result<()> {
        self.values = self.values.saturating_add(count);
        KEY_VALUES.check(self.values)
    }

    /// For the elements of an array of numbers, bools or strings.
    pub(crate) fn add_elements(&mut self, count: u64) -> Result<()> {
        self.elements = self.elements.saturating_add(count);
        KEY_ELEMENTS.check(self.elements)
    }

    fn add(&mut self, value: &Value) -> Result<()> {
        self.add_values(1)?;
        match value {
            Value::Array(array) if array.element_type() == ValueType::Array => {
                array.iter().try_for_each(|item| self.add(&item))
            }
            Value::Array(array) => self.add_elements(array.len() as u64),
            Value::List(items) => items.iter().try_for_each(|item| self.add(item)),
            Value::Map(pairs) => pairs.iter().try_for_each(|(k, v)| self.add(k).and(self.add(v))),
            _ => Ok(()),
        }
    }
}

/// Refuses to write a model that has more tensors or keys than the readers take.
pub(crate) fn check_counts(model: &Model) -> Result<()> {
    fn count(tensor: &Tensor) -> u64 {
        tensor.parts.len().max(1) as u64 + tensor.members.iter().map(count).sum::<u64>()
    }
    TENSORS.check(model.tensors().iter().map(count).sum())?;
    let mut keys = KeyCount::default();
    let attributes = model.tensors().iter().flat_map(|tensor| tensor.attributes().iter());
    let mut all = model.metadata.iter().chain(attributes);
    all.try_for_each(|(key, value)| keys.add(value).map_err(|error| error.at_key(key)))
}

/// Refuses files whose compression, sharing or strides make far more of them than any model's do.
pub(crate) fn check_tensors_of_files(model: &Model) -> Result<()> {
    let stored = model.provenance.sources.iter().map(Source::len).fold(0, u64::saturating_add);
    check_expansion(stored, model.tensors())
}

/// The same, for `tensors` in files of `stored` bytes.
pub(crate) fn check_expansion(stored: u64, tensors: &[Tensor]) -> Result<()> {
    let expanded = tensors.iter().map(len_when_copied).fold(0, u64::saturating_add);
    TENSORS_OF_A_SMALL_FILE.check_expansion(stored, expanded)
}

/// Refuses to spell out a tensor whose dense form is out of all proportion to its bytes.
pub(crate) fn check_dense_form(tensor: &Tensor) -> Result<()> {
    DENSE_FORM_OF_FEW_BYTES.check_expansion(tensor.byte_len(), dense_len(tensor))
}

fn dense_len(tensor: &Tensor) -> u64 {
    let bits = u128::from(tensor.elements()) * u128::from(tensor.dtype.bits().unwrap_or(0));
    (bits / 8).try_into().unwrap_or(u64::MAX)
}

/// A sparse tensor counts as it is stored: it may well be vast, and is copied without its zeros.
fn len_when_copied(tensor: &Tensor) -> u64 {
    match tensor.layout {
        Layout::Placed { .. } | Layout::Paged { .. } => dense_len(tensor).max(tensor.byte_len()),
        _ if tensor.members.is_empty() => tensor.byte_len(),
        _ => tensor.members.iter().map(len_when_copied).fold(0, u64::saturating_add),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_lists_every_limit() {
        let page = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/formats.md");
        let page = std::fs::read_to_string(page).unwrap();
        for limit in ALL {
            let row = format!("| {} | `{}` |", limit.amount(), limit.rule);
            assert!(page.contains(&row), "{row}");
        }
    }

    #[test]
    fn a_limit_is_inclusive_and_its_refusal_names_it() {
        assert!(GGUF_HEADER.check(256 << 20).is_ok());
        assert_eq!(
            GGUF_HEADER.check((256 << 20) + 1).unwrap_err().to_string(),
            "this is past the limit of 256 MiB for a GGUF header [gguf.header_size]"
        );
        let allows =
            |stored, expanded| TENSORS_OF_A_SMALL_FILE.check_expansion(stored, expanded).is_ok();
        assert!(allows(0, 1 << 30) && !allows(SMALL - 1, (1 << 30) + 1));
        assert!(allows(SMALL, 64 << 30) && !allows(SMALL, (64 << 30) + 1));
    }
}
