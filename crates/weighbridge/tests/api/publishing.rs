//! A destination appears whole or stays as it was, with the same bytes however the work is shared.

use std::fs;
use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};

use weighbridge::{
    ByteSource, ConvertOptions, ErrorKind, Format, Mix, Model, OpenOptions, Plan, Type, Workers,
    convert, open,
};

use crate::support::*;

fn sample() -> Model {
    model_of(["a", "b"].map(|name| random(name, Type::BF16, &[700, 256])))
}

fn force() -> ConvertOptions {
    ConvertOptions::new().force(true)
}

#[test]
fn bytes_do_not_depend_on_threads_or_memory() {
    let model = model_of(
        [Type::Q4_K, Type::Q8_0, Type::F16]
            .map(|dtype| random(&dtype.to_string(), dtype, &[1001, 256])),
    );
    let expected = bytes_of(&model, Format::GGUF);
    for (threads, memory) in [(1, 1), (3, 4 << 20), (8, 1 << 30)] {
        let options = ConvertOptions::new().workers(Workers::new().threads(threads).memory(memory));
        assert!(bytes_with(&model, Format::GGUF, &options).unwrap() == expected);
    }
}

#[test]
fn a_plan_writes_nothing_and_knows_the_size() {
    let home = tempfile::tempdir().unwrap();
    let path = home.path().join("deep/a.gguf");
    let plan = Plan::new(&sample(), &path, &ConvertOptions::new().dtype(Type::F32)).unwrap();
    let size = plan.report().byte_len();
    assert!(files_in(home.path()).is_empty());
    plan.run().unwrap();
    assert_eq!(path.metadata().unwrap().len(), size);
}

#[test]
fn what_exists_is_kept_without_force_and_after_any_failure() {
    let poisoned = floats("bad", &[1, 32], &[f32::NAN; 32]).cast(Type::Q8_0).unwrap();
    let poisoned = model_of([sample().tensors()[0].clone(), poisoned]);
    let cancel = Workers::new().progress(|progress| {
        if progress.done > 1000 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    for shard_size in [1000, 1 << 30] {
        let home = tempfile::tempdir().unwrap();
        let path = home.path().join("a.gguf");
        fs::write(&path, "old").unwrap();
        let run = |model: &Model, options: ConvertOptions| {
            convert(model, &path, &options.max_shard_size(shard_size)).unwrap_err()
        };
        assert_eq!(run(&sample(), ConvertOptions::new()).kind(), ErrorKind::AlreadyExists);
        assert_eq!(run(&poisoned, force()).tensor(), Some("bad"));
        assert_eq!(run(&sample(), force().workers(cancel.clone())).kind(), ErrorKind::Cancelled);
        assert_eq!(files_in(home.path()), ["a.gguf"]);
        assert_eq!(fs::read(&path).unwrap(), b"old");
    }
}

#[test]
fn replacing_a_folder_drops_old_shards_and_keeps_other_files() {
    let home = tempfile::tempdir().unwrap();
    let folder = home.path().join("m/");
    convert(&sample(), &folder, &ConvertOptions::new().max_shard_size(1000)).unwrap();
    fs::create_dir(folder.join("logs")).unwrap();
    fs::write(folder.join("logs/run.log"), "mine").unwrap();
    assert_eq!(rule(convert(&sample(), &folder, &ConvertOptions::new())), "output.exists");
    convert(&sample(), &folder, &force()).unwrap();
    assert_eq!(files_in(&folder), ["logs", "model.safetensors"]);
    assert_eq!(fs::read(folder.join("logs/run.log")).unwrap(), b"mine");
    assert_eq!(files_in(home.path()), ["m"]);
}

#[test]
#[cfg(unix)]
fn an_input_is_never_the_output() {
    let home = tempfile::tempdir().unwrap();
    let path = |name: &str| home.path().join(name);
    convert(&sample(), path("m/"), &force()).unwrap();
    std::os::unix::fs::symlink(path("m/model.safetensors"), path("soft.safetensors")).unwrap();
    fs::hard_link(path("m/model.safetensors"), path("hard.safetensors")).unwrap();
    let model = open(path("m")).unwrap();
    for name in ["m/", "m/model.safetensors", "soft.safetensors", "hard.safetensors"] {
        assert_eq!(rule(convert(&model, path(name), &force().dtype(Type::F16))), "output.is_input");
    }
}

#[test]
#[cfg(unix)]
fn modes_follow_the_umask() {
    let home = tempfile::tempdir().unwrap();
    let mode = |name: &str| home.path().join(name).metadata().unwrap().permissions();
    convert(&sample(), home.path().join("m/"), &force()).unwrap();
    fs::create_dir(home.path().join("folder")).unwrap();
    fs::write(home.path().join("file"), "").unwrap();
    assert_eq!((mode("m"), mode("m/model.safetensors")), (mode("folder"), mode("file")));
}

#[test]
fn an_input_that_shrinks_is_an_error() {
    let home = tempfile::tempdir().unwrap();
    let source = home.path().join("a.gguf");
    convert(&sample(), &source, &force()).unwrap();
    let model = open(&source).unwrap();
    fs::File::options().write(true).open(&source).unwrap().set_len(5000).unwrap();
    assert_eq!(rule(convert(&model, home.path().join("b.gguf"), &force())), "io.shrunk");
    assert_eq!(files_in(home.path()), ["a.gguf"]);
}

#[test]
fn a_cast_spares_integers_and_overflows_only_if_that_is_allowed() {
    let steps = weighbridge::Tensor::new("steps", Type::I64, &[1], [1; 8]).unwrap();
    let model = model_of([floats("w", &[4], &[70000.0, -1e9, 65519.0, f32::INFINITY]), steps]);
    let options = force().dtype(Type::F16);
    assert_eq!(
        rule(weighbridge::write(&model, Format::GGUF, Vec::new(), &options)),
        "cast.overflow"
    );
    let options = options.allow_loss("non_finite");
    let report = weighbridge::write(&model, Format::GGUF, Vec::new(), &options).unwrap();
    assert_eq!(Vec::from_iter(report.tensors().iter().map(|t| t.dtype())), [Type::F16, Type::I64]);
}

#[test]
fn overflows_from_f64_and_into_a_type_without_infinity_are_refused() {
    let cast = |value: f64, dtype| {
        let tensor = weighbridge::Tensor::new("w", Type::F64, &[1], value.to_le_bytes()).unwrap();
        weighbridge::write(&model_of([tensor]), Format::ZT, Vec::new(), &force().dtype(dtype))
    };
    for (value, dtype) in [(1e300, Type::F32), (1e300, Type::BF16), (f64::INFINITY, Type::F8_E4M3)]
    {
        assert_eq!(rule(cast(value, dtype)), "cast.overflow", "{dtype}");
    }
    cast(f64::INFINITY, Type::F32).unwrap();
}

#[test]
fn new_weights_never_join_another_models_tokenizer() {
    let home = tempfile::tempdir().unwrap();
    fs::write(home.path().join("tokenizer.model.v3"), "old").unwrap();
    assert_eq!(rule(convert(&sample(), home.path().join(""), &force())), "output.stale");
}

#[test]
fn new_weights_never_join_a_checkpoints_optimizer() {
    let home = tempfile::tempdir().unwrap();
    fs::write(home.path().join("optimizer.fucina"), "FZO3").unwrap();
    assert_eq!(rule(convert(&sample(), home.path().join(""), &force())), "output.is_checkpoint");
}

/// Permissions would not stop root, but a link to itself stops everyone.
#[cfg(unix)]
#[test]
fn a_folder_that_cannot_be_listed_is_not_taken_for_an_empty_one() {
    let home = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink("loop", home.path().join("loop")).unwrap();
    let planned = Plan::new(&sample(), home.path().join("loop/"), &force());
    assert_eq!(planned.err().map(|error| error.kind()), Some(ErrorKind::Io));
}

/// On a network file system each page fault is a round trip.
#[cfg(target_os = "linux")]
#[test]
fn a_file_is_converted_without_being_mapped() {
    let home = tempfile::tempdir().unwrap();
    let path = home.path().join("unmapped.safetensors");
    convert(&sample(), &path, &force()).unwrap();
    let is_mapped = || fs::read_to_string("/proc/self/maps").unwrap().contains("unmapped.safet");
    let model = open(&path).unwrap();
    let workers = Workers::new().progress(move |_| match is_mapped() {
        true => ControlFlow::Break(()),
        false => ControlFlow::Continue(()),
    });
    for options in [force(), force().dtype(Type::F32)] {
        convert(&model, home.path().join("out.gguf"), &options.workers(workers.clone())).unwrap();
    }
    let _view = model.tensors()[0].parts()[0].view().unwrap();
    assert!(is_mapped());
}

#[test]
fn a_source_is_read_in_order_and_in_large_pieces() {
    struct Recorded(Vec<u8>, Arc<Mutex<Vec<(u64, usize)>>>);
    impl ByteSource for Recorded {
        fn size(&self) -> u64 {
            self.0.len() as u64
        }

        fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> std::io::Result<()> {
            self.1.lock().unwrap().push((offset, buffer.len()));
            buffer.copy_from_slice(&self.0[offset as usize..][..buffer.len()]);
            Ok(())
        }
    }
    let model = model_of(["a", "b"].map(|name| random(name, Type::BF16, &[2048, 1024])));
    let reads = Arc::new(Mutex::new(Vec::new()));
    let source = Recorded(bytes_of(&model, Format::SAFETENSORS), reads.clone());
    let model = OpenOptions::new().open_source("model.safetensors", source).unwrap();
    let options = ConvertOptions::new().workers(Workers::new().threads(1));
    for options in [options.clone(), options.quant(Mix::Q8_0)] {
        reads.lock().unwrap().clear();
        bytes_with(&model, Format::GGUF, &options).unwrap();
        let reads = reads.lock().unwrap();
        assert!(reads.len() >= 2 && reads.is_sorted(), "{reads:?}");
        let mean_len = reads.iter().map(|&(_, len)| len).sum::<usize>() / reads.len();
        assert!(mean_len >= 32 << 10, "{reads:?}");
    }
}
