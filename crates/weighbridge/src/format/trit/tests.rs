use super::*;
use crate::error::{Error, ErrorKind};
use crate::exec::{self, Workers};
use crate::model::planes::{self, join_beat, pack_rows};
use crate::model::{Part, SideFile};

/// A file's fields, to be changed one at a time and written without any check.
#[derive(Clone)]
struct File {
    magic: [u8; 4],
    version: u32,
    flags: u32,
    hash: u64,
    config_len: Option<u32>,
    config: Vec<u8>,
    count: Option<u32>,
    records: Vec<Record>,
    payload: Vec<u8>,
}

#[derive(Clone)]
struct Record {
    name: Vec<u8>,
    dtype: u8,
    reserved: [u8; 2],
    dims: Vec<u32>,
    scale: f32,
    flags: u32,
    offset: u64,
    len: u64,
}

impl File {
    /// The file of the specification's section 3.
    fn example() -> Self {
        let (name, dims, reserved) = (b"w".to_vec(), vec![2, 3], [0; 2]);
        let record =
            Record { name, dtype: 1, reserved, dims, scale: 0.5, flags: 0, offset: 0, len: 32 };
        Self {
            magic: *b"TRIT",
            version: 1,
            flags: 0,
            hash: 0x4a4a_bd58_b2e9_f860,
            config_len: None,
            config: br#"{"hidden_size":3}"#.to_vec(),
            count: None,
            records: vec![record],
            payload: [join_beat(1, 2), join_beat(6, 0)].concat(),
        }
    }

    /// The example with a second tensor, four `f32` called `x`, and no hash.
    fn with_dense() -> Self {
        let mut file = Self { hash: 0, ..Self::example() };
        let (name, dims, first) = (b"x".to_vec(), vec![4], file.records[0].clone());
        file.records.push(Record {
            name,
            dtype: 0,
            dims,
            scale: 1.0,
            offset: 64,
            len: 16,
            ..first
        });
        file.payload.resize(80, 0);
        file
    }

    /// Three rows of zeros, and no hash.
    fn zeros(columns: u32) -> Self {
        let len = 3 * 16 * columns.div_ceil(64) as usize;
        let mut file = Self { hash: 0, payload: vec![0; len], ..Self::example() };
        (file.records[0].dims, file.records[0].len) = (vec![3, columns], len as u64);
        file
    }

    fn bytes(&self) -> Vec<u8> {
        let mut out = [self.magic, self.version.to_le_bytes(), self.flags.to_le_bytes()].concat();
        out.extend(self.hash.to_le_bytes());
        out.extend(self.config_len.unwrap_or(self.config.len() as u32).to_le_bytes());
        out.extend(&self.config);
        out.extend(self.count.unwrap_or(self.records.len() as u32).to_le_bytes());
        for record in &self.records {
            out.extend((record.name.len() as u16).to_le_bytes());
            out.extend(&record.name);
            out.extend([[record.dtype, record.dims.len() as u8], record.reserved].concat());
            let words = record.dims.iter().copied().chain([record.scale.to_bits(), record.flags]);
            out.extend(words.flat_map(u32::to_le_bytes));
            out.extend([record.offset, record.len].map(u64::to_le_bytes).concat());
        }
        out.resize(out.len().next_multiple_of(64), 0);
        out.extend(&self.payload);
        out
    }

    fn source(&self) -> Source {
        Source::memory("test", self.bytes())
    }

    fn verify(&self) -> Result<String> {
        verify(&self.source())
    }
}

/// The checks that ran, or the first fault.
fn verify(source: &Source) -> Result<String> {
    let found = crate::inspect::verify::verify(&Trit.read(source)?, &Workers::new().threads(1))?;
    found.faults.into_iter().next().map_or(Ok(found.checks.join("\n")), Err)
}

fn written(model: &Model) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    exec::stream(&Trit.script(model, &WriteOptions::default())?, &mut bytes, &Workers::new())?;
    Ok(bytes)
}

fn place(error: &Error) -> (Option<&str>, Option<&str>) {
    (error.rule(), error.tensor())
}

#[test]
fn the_specifications_example_is_written_exactly() {
    let mut model = Model::new();
    model.side_files.push(SideFile::inline(CONFIG, *br#"{"hidden_size":3}"#));
    let data = Part::inline(Type::TRIT, pack_rows(&[1, -1, 0, 0, 1, 1], 3));
    model.push(planes::tensor("w", vec![2, 3], data, planes::scale_part(0.5))).unwrap();
    let bytes = written(&model).unwrap();
    assert_eq!((bytes.len(), bytes), (160, File::example().bytes()));
}

#[test]
fn every_prefix_of_the_example_is_an_error() {
    let bytes = File::example().bytes();
    for len in 0..bytes.len() {
        let error = Trit.read(&Source::memory("test", bytes[..len].to_vec())).unwrap_err();
        assert_eq!(error.rule(), Some(if len < 128 { "trit.truncated" } else { "trit.bounds" }));
    }
}

#[test]
fn each_check_at_open_has_its_rule_and_place() {
    type Break = fn(&mut File);
    let (w, x) = (Some("w"), Some("x"));
    let cases: &[(&str, Option<&str>, Break)] = &[
        ("magic", None, |f| f.magic = *b"TRIP"),
        ("v0", None, |f| f.version = 0),
        ("version", None, |f| f.version = 2),
        ("header_flags", None, |f| f.flags = 1 << 31),
        ("truncated", None, |f| f.config_len = Some(16 << 20)),
        ("config_length", None, |f| f.config_len = Some((16 << 20) + 1)),
        ("config_utf8", None, |f| f.config[2] = 0xff),
        ("tensor_count", None, |f| f.count = Some((1 << 20) + 1)),
        ("name_length", None, |f| f.records[0].name.clear()),
        ("name_length", None, |f| f.records[0].name = vec![b'a'; 1025]),
        ("name_utf8", Some("\\xff"), |f| f.records[0].name = vec![0xff]),
        ("duplicate", w, |f| f.records[1].name = b"w".to_vec()),
        ("dtype", w, |f| f.records[0].dtype = 3),
        ("rank", x, |f| f.records[1].dims.clear()),
        ("rank", x, |f| f.records[1].dims = vec![4, 1, 1, 1, 1]),
        ("reserved", w, |f| f.records[0].reserved = [1, 0]),
        ("reserved", w, |f| f.records[0].reserved = [0, 1]),
        ("tensor_flags", x, |f| f.records[1].flags = 4),
        ("overflow", x, |f| f.records[1].dims = vec![u32::MAX; 3]),
        ("overflow", x, |f| f.records[1].dims = vec![u32::MAX; 2]),
        ("scale", w, |f| f.records[0].scale = f32::NAN),
        ("scale", w, |f| f.records[0].scale = f32::INFINITY),
        ("scale", w, |f| f.records[0].scale = 0.0),
        ("scale", x, |f| f.records[1].scale = -1.0),
        ("alignment", x, |f| f.records[1].offset = 32),
        ("bounds", x, |f| f.records[1].offset = 128),
        ("bounds", x, |f| f.records[1].offset = u64::MAX - 63),
        ("overlap", x, |f| f.records[1].offset = 0),
        ("ternary_rank", w, |f| f.records[0].dims = vec![2, 3, 1]),
        ("ternary_columns", w, |f| (f.records[0].dims, f.records[0].len) = (vec![2, 0], 0)),
        ("ternary_length", w, |f| f.records[0].dims = vec![2, 65]),
        ("dense_length", x, |f| f.records[1].dtype = 2),
    ];
    Trit.read(&File::with_dense().source()).unwrap();
    for (rule, tensor, damage) in cases {
        let mut file = File::with_dense();
        damage(&mut file);
        let error = Trit.read(&file.source()).unwrap_err();
        assert_eq!(place(&error), (Some(&*format!("trit.{rule}")), *tensor), "{error}");
        let is_version = matches!(*rule, "v0" | "version");
        let kind = if is_version { ErrorKind::UnknownVersion } else { ErrorKind::Malformed };
        assert_eq!(error.kind(), kind, "{error}");
    }
}

#[test]
fn what_the_reference_reader_lets_pass_opens() {
    let mut file = File::with_dense();
    file.records[1].scale = 2.0;
    let empty =
        Record { name: b"a".to_vec(), dims: vec![0], offset: 0, len: 0, ..file.records[1].clone() };
    file.records.push(Record { scale: 1.0, ..empty });
    file.payload[40] = 0xab;
    file.payload.push(1);
    let model = Trit.read(&file.source()).unwrap();
    assert_eq!(Vec::from_iter(model.tensors().iter().map(Tensor::name)), ["w", "x", "a"]);
    assert_eq!(model.notes(), ["dense tensor 'x' has scale 2: it is ignored"]);
}

#[test]
fn a_weight_in_both_planes_is_placed_and_never_copied() {
    let mut file = File::zeros(130);
    file.payload[16 * 7..][..16].copy_from_slice(&join_beat(0b1100, 0b1000));
    let model = Trit.read(&file.source()).unwrap();
    for error in [file.verify().unwrap_err(), written(&model).unwrap_err()] {
        assert_eq!(place(&error), (Some("trit.planes_overlap"), Some("w")));
        assert!(error.to_string().contains("row 2, beat 1, column 67"), "{error}");
    }
}

#[test]
fn padding_bits_are_found_at_every_remainder() {
    for remainder in 1..64 {
        for (bit, plane) in
            [remainder - 1, remainder, 63].into_iter().flat_map(|b| [(b, 0), (b, 8)])
        {
            let mut file = File::zeros(64 + remainder);
            file.payload[16 * 3 + plane + bit as usize / 8] = 1 << (bit % 8);
            if bit < remainder {
                file.verify().unwrap();
                continue;
            }
            let error = file.verify().unwrap_err();
            assert_eq!(place(&error), (Some("trit.padding_bits"), Some("w")));
            assert!(error.to_string().contains("row 1 "), "{error}");
        }
    }
}

#[test]
fn either_hash_is_accepted_and_named() {
    let with_hash = |hash| File { hash, ..File::example() }.verify();
    assert!(with_hash(0x4a4a_bd58_b2e9_f860).unwrap().contains("hash: matches upstream"));
    assert!(with_hash(0x7a84_2d58_b2e9_f860).unwrap().contains("hash: matches standard"));
    assert!(with_hash(0).unwrap().contains("hash: absent"));
    assert_eq!(with_hash(1).unwrap_err().rule(), Some("trit.hash"));

    let mut appended = File::example();
    appended.payload.push(0);
    assert_eq!(appended.verify().unwrap_err().rule(), Some("trit.hash"));
}

#[test]
fn no_changed_byte_panics_and_none_in_the_payload_goes_unnoticed() {
    let bytes = File::example().bytes();
    for (at, change) in (0..bytes.len()).flat_map(|at| [(at, 0x01), (at, 0x80), (at, 0xff)]) {
        let mut changed = bytes.clone();
        changed[at] ^= change;
        let outcome = verify(&Source::memory("test", changed));
        assert!(outcome.is_err() || (24..128).contains(&at), "byte {at}");
    }
}

#[test]
fn the_writer_refuses_what_no_reader_would_open() {
    let floats = |name: &str, shape: &[u64]| {
        Tensor::new(name, Type::F32, shape, vec![0; 4 * shape.iter().product::<u64>() as usize])
    };
    let cases = [
        ("trit.name_length", floats("", &[1])),
        ("trit.name_length", floats(&"a".repeat(1025), &[1])),
        ("trit.rank", floats("a", &[])),
        ("trit.rank", floats("a", &[1; 5])),
        ("trit.axis", floats("a", &[0, 1 << 32])),
        ("trit.dtype", Tensor::new("a", Type::I32, &[1], [0; 4])),
        ("trit.dtype", Tensor::new("a", Type::TRIT, &[1, 64], [0; 16])),
    ];
    for (rule, tensor) in cases {
        assert_eq!(Trit.check_tensor(&tensor.unwrap()).unwrap_err().rule(), Some(rule));
    }
}
