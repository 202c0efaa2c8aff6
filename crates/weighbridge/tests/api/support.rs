//! Small models, and files made by hand so that a test can break any field of them.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use weighbridge::{ByteSource, ConvertOptions, Format, Model, OpenOptions, Result, Tensor, Type};

/// Seeded values in -1..1.
pub fn noise(seed: u64, count: usize) -> Vec<f32> {
    let mut state = seed;
    let next = |_| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 40) as f32 / (1 << 23) as f32 - 1.0
    };
    (0..count).map(next).collect()
}

pub fn floats(name: &str, shape: &[u64], values: &[f32]) -> Tensor {
    let bytes = Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes()));
    Tensor::new(name, Type::F32, shape, bytes).unwrap()
}

pub fn random(name: &str, dtype: Type, shape: &[u64]) -> Tensor {
    let seed = name.bytes().map(u64::from).sum();
    floats(name, shape, &noise(seed, shape.iter().product::<u64>() as usize)).cast(dtype).unwrap()
}

pub fn model_of(tensors: impl IntoIterator<Item = Tensor>) -> Model {
    let mut model = Model::new();
    tensors.into_iter().for_each(|tensor| model.push(tensor).unwrap());
    model
}

pub fn bytes_with(model: &Model, format: Format, options: &ConvertOptions) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    weighbridge::write(model, format, &mut bytes, options)?;
    Ok(bytes)
}

pub fn bytes_of(model: &Model, format: Format) -> Vec<u8> {
    bytes_with(model, format, &ConvertOptions::new()).unwrap()
}

pub fn open_bytes(bytes: impl Into<Vec<u8>>) -> Result<Model> {
    OpenOptions::new().open_bytes(bytes.into())
}

/// Opens `bytes` as a file called `name`, whose extension picks the reader if content cannot.
pub fn open_named(name: &str, bytes: &[u8]) -> Result<Model> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(name), bytes).unwrap();
    weighbridge::open(folder.path().join(name))
}

struct Counted(Vec<u8>, Arc<AtomicU64>);

impl ByteSource for Counted {
    fn size(&self) -> u64 {
        self.0.len() as u64
    }

    fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.1.fetch_add(buffer.len() as u64, Ordering::Relaxed);
        buffer.copy_from_slice(&self.0[offset as usize..][..buffer.len()]);
        Ok(())
    }
}

/// Opens `bytes` as if they were not local, with a count of how many have been read.
pub fn counted(bytes: Vec<u8>) -> (Model, Arc<AtomicU64>) {
    let count = Arc::new(AtomicU64::new(0));
    (OpenOptions::new().open_source("remote", Counted(bytes, count.clone())).unwrap(), count)
}

#[track_caller]
pub fn rule<T>(outcome: Result<T>) -> String {
    let error = outcome.err().expect("it should fail");
    error.rule().unwrap_or_else(|| panic!("no rule in: {error}")).to_owned()
}

pub fn data(model: &Model, name: &str) -> Vec<u8> {
    model.tensor(name).unwrap().data().unwrap().to_vec().unwrap()
}

pub fn names(model: &Model) -> Vec<&str> {
    model.tensors().iter().map(Tensor::name).collect()
}

/// The names in a folder, hidden ones too.
pub fn files_in(folder: &Path) -> Vec<String> {
    let entries = std::fs::read_dir(folder).unwrap();
    let mut names =
        Vec::from_iter(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()));
    names.sort();
    names
}
