//! Shards written by several workers, or over several attempts.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use tempfile::TempDir;
use weighbridge::{
    ConvertOptions, ErrorKind, Lora, Mix, Model, Plan, Quantization, Report, Result, Type, Workers,
    convert, open,
};

use crate::support::{files_in, floats, model_of, noise, random, rule};

const NAMES: [&str; 4] = ["m.safetensors", "m/", "m.gguf", "m.zt"];

/// A source file, and a folder for the destination.
struct Job {
    home: TempDir,
    name: &'static str,
    options: ConvertOptions,
}

impl Job {
    /// Matrices of 16 KiB, two to a shard. `g` is tied to `a`, and `h` to `b`.
    fn new(name: &'static str) -> Self {
        let options = ConvertOptions::new().sync(false).max_shard_size(45_000);
        let options = if name.ends_with(".zt") { options.align(4096) } else { options };
        let job = Self { home: tempfile::tempdir().unwrap(), name, options };
        job.save_source(0);
        job
    }

    fn save_source(&self, seed: u64) {
        let names = ('a'..='h').zip([0, 1, 2, 3, 4, 5, 0, 1]);
        let matrix =
            |(name, n)| floats(&format!("{name}.weight"), &[16, 256], &noise(seed + n, 4096));
        let options = ConvertOptions::new().sync(false).force(true);
        convert(&model_of(names.map(matrix)), self.path("source.zt"), &options).unwrap();
    }

    fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    fn plan(&self, folder: &str, change: impl Fn(ConvertOptions) -> ConvertOptions) -> Plan {
        let mut model = open(self.path("source.zt")).unwrap();
        // It has the bytes of `a`, but is not tied to it.
        model.push(floats("i.weight", &[16, 256], &noise(0, 4096))).unwrap();
        Plan::new(&model, self.path(folder).join(self.name), &change(self.options.clone())).unwrap()
    }

    fn work(&self, worker: usize) -> Report {
        self.plan("out", |options| options).write_shards(worker, 3).unwrap()
    }

    fn finish(&self) -> Result<Report> {
        self.plan("out", |options| options.verify(true)).finish()
    }

    fn resume(&self) -> Result<Report> {
        self.plan("out", |options| options.resume(true)).run()
    }

    #[track_caller]
    fn assert_equals_one_process(&self) {
        self.plan("one", |options| options.force(true)).run().unwrap();
        let expected = tree(&self.path("one"));
        assert!(expected.len() >= 3 && tree(&self.path("out")) == expected, "{}", self.name);
    }

    /// The files on the shelf that are called `name`.
    fn waiting(&self, name: &str) -> Vec<PathBuf> {
        let paths = tree(&self.path("out")).into_keys().filter(|path| path.ends_with(name));
        paths.map(|path| self.path("out").join(path)).collect()
    }
}

/// Every file under `root`, hidden ones too.
fn tree(root: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let (mut files, mut folders) = (BTreeMap::new(), vec![root.to_owned()]);
    while let Some(folder) = folders.pop() {
        for path in files_in(&folder).iter().map(|name| folder.join(name)) {
            if path.is_dir() {
                folders.push(path);
            } else {
                files.insert(path.strip_prefix(root).unwrap().into(), fs::read(&path).unwrap());
            }
        }
    }
    files
}

#[test]
fn three_workers_in_any_order_give_the_bytes_of_one_process() {
    let changes: [fn(ConvertOptions) -> ConvertOptions; 2] =
        [|options| options, |options| options.dtype(Type::BF16).max_shard_size(25_000)];
    for (name, change) in NAMES.into_iter().flat_map(|name| changes.map(|change| (name, change))) {
        for order in [[1, 2, 3], [1, 3, 2], [2, 1, 3], [2, 3, 1], [3, 1, 2], [3, 2, 1]] {
            let mut job = Job::new(name);
            job.options = change(job.options).compress(name == "m.zt" && order[0] == 2);
            for worker in order {
                assert_eq!(rule(job.finish()), "shard.unfinished");
                assert!(job.work(worker).files().count() > 0);
            }
            job.finish().unwrap();
            job.assert_equals_one_process();
        }
    }
}

#[test]
fn workers_may_run_at_once_and_twice_and_beside_other_runs() {
    for name in NAMES {
        let job = &Job::new(name);
        std::thread::scope(|scope| {
            for worker in [1, 2, 3, 1, 2, 3] {
                scope.spawn(move || job.work(worker));
            }
        });
        let other = job.path("out/other.gguf");
        convert(&open(job.path("source.zt")).unwrap(), &other, &ConvertOptions::new()).unwrap();
        fs::remove_file(other).unwrap();
        job.finish().unwrap();
        job.assert_equals_one_process();
    }
}

#[test]
fn a_model_of_one_file_is_one_job() {
    for name in ["m.gguf", "m.zt", "m.npz", "m/"] {
        let mut job = Job::new(name);
        job.options = ConvertOptions::new().sync(false);
        assert_eq!([3, 2, 1].map(|worker| job.work(worker).files().count()), [0, 0, 1]);
        job.finish().unwrap();
        job.plan("one", |options| options).run().unwrap();
        assert!(tree(&job.path("out")) == tree(&job.path("one")), "{name}");
    }
}

#[test]
fn an_existing_destination_stays_whole_until_the_finish() {
    for name in NAMES {
        let mut job = Job::new(name);
        job.plan("out", |options| options.dtype(Type::F16).max_shard_size(60_000)).run().unwrap();
        let before = tree(&job.path("out"));
        assert_eq!(rule(job.plan("out", |options| options).write_shards(1, 3)), "output.exists");
        job.options = job.options.force(true);
        (1..=3).for_each(|worker| drop(job.work(worker)));
        let mut during = tree(&job.path("out"));
        during.retain(|path, _| !path.to_string_lossy().contains(".weigh-shards-"));
        assert!(during == before);
        if name == "m/" {
            assert_eq!(open(job.path("out/m")).unwrap().tensors()[0].dtype(), Type::F16);
        }
        job.finish().unwrap();
        assert!(!tree(&job.path("out")).keys().any(|path| path.ends_with("receipt")));
        // Where the old set has other names, one process leaves the same remains.
        job.plan("one", |options| options.dtype(Type::F16).max_shard_size(60_000)).run().unwrap();
        job.assert_equals_one_process();
    }
}

#[test]
fn a_torn_or_altered_shard_is_never_taken_for_finished() {
    let harms: [fn(&Path); 4] = [
        |path| fs::remove_file(path).unwrap(),
        |path| File::options().write(true).open(path).unwrap().set_len(100).unwrap(),
        |path| fs::write(path, [fs::read(path).unwrap(), vec![0]].concat()).unwrap(),
        |path| {
            let mut bytes = fs::read(path).unwrap();
            let middle = bytes.len() / 2;
            bytes[middle] ^= 1;
            fs::write(path, bytes).unwrap();
        },
    ];
    for name in NAMES {
        for (file, fault) in [("data", "shard.damaged"), ("receipt", "shard.unfinished")] {
            for harm in harms {
                let job = Job::new(name);
                (1..=3).for_each(|worker| drop(job.work(worker)));
                let waiting = job.waiting(file);
                harm(&waiting[1]);
                assert_eq!(rule(job.finish()), fault);
                let kept = format!("kept {} of {} shards", waiting.len() - 1, waiting.len());
                assert!(job.resume().unwrap().notes().iter().any(|note| note.starts_with(&kept)));
                job.assert_equals_one_process();
            }
        }
    }
}

#[test]
fn resuming_does_not_redo_a_finished_shard() {
    let stamp = SystemTime::UNIX_EPOCH + Duration::from_secs(1000);
    for name in NAMES {
        let job = Job::new(name);
        // A second thread could finish the third shard before it hears of the stop.
        let stop = Workers::new().threads(1).progress(|progress| match progress.done > 80_000 {
            true => ControlFlow::Break(()),
            false => ControlFlow::Continue(()),
        });
        let stopped = job.plan("out", |options| options.resume(true).workers(stop.clone())).run();
        assert_eq!(stopped.unwrap_err().kind(), ErrorKind::Cancelled);
        let finished = job.waiting("data");
        assert_eq!(finished.len(), 2);
        for path in &finished {
            File::options().write(true).open(path).unwrap().set_modified(stamp).unwrap();
        }
        let report = job.resume().unwrap();
        let is_kept = |path: &Path| path.metadata().unwrap().modified().unwrap() == stamp;
        assert_eq!(report.files().filter(|(path, _)| is_kept(path)).count(), 2);
        job.assert_equals_one_process();
    }
}

#[test]
fn shards_of_another_plan_are_refused() {
    let job = Job::new("m.gguf");
    job.work(1);
    let before = tree(&job.path("out"));
    let refused = |change: &dyn Fn(ConvertOptions) -> ConvertOptions, cause: &str| {
        let plan = || job.plan("out", |options| change(options).resume(true));
        for outcome in [plan().run(), plan().write_shards(2, 3), plan().finish()] {
            let error = outcome.unwrap_err();
            assert_eq!(error.rule(), Some("shard.other_plan"));
            assert!(error.to_string().contains(cause), "{error}");
        }
        assert!(tree(&job.path("out")) == before);
    };
    refused(&|options| options.dtype(Type::F16), "other options");
    refused(&|options| options.max_shard_size(80_000), "other options");

    // Other values behind the same length and the same time of change, and the reverse.
    let source = job.path("source.zt");
    let changed = source.metadata().unwrap().modified().unwrap();
    let set_time = |time| File::options().write(true).open(&source).unwrap().set_modified(time);
    job.save_source(7);
    set_time(changed).unwrap();
    refused(&|options| options, "another source");
    job.save_source(0);
    set_time(changed + Duration::from_secs(1)).unwrap();
    refused(&|options| options, "another source");

    // Neither the source's path nor the machine's resources are part of the plan.
    set_time(changed).unwrap();
    let moved = Job::new(job.name);
    for name in ["source.zt", "out"] {
        fs::rename(job.path(name), moved.path(name)).unwrap();
    }
    let workers = Workers::new().threads(3).memory(8 << 20);
    moved.plan("out", |o| o.resume(true).sync(true).workers(workers.clone())).run().unwrap();
    moved.assert_equals_one_process();
}

/// A GGUF model with tensors named after two matrices, and positive values.
fn two_layers(suffixes: &[(&str, &[u64])], seed: u64) -> Model {
    let names = [0, 1].map(|layer| format!("blk.{layer}.ffn_up.weight"));
    let mut model = model_of(names.iter().flat_map(|name| {
        suffixes.iter().map(move |(suffix, shape)| {
            let values = noise(seed, shape.iter().product::<u64>() as usize);
            let values = Vec::from_iter(values.iter().map(|value| value.abs() + 1.0));
            floats(&format!("{name}{suffix}"), shape, &values)
        })
    }));
    model.metadata_mut().set("general.architecture", "llama");
    model.metadata_mut().set("llama.block_count", 2_u32);
    model
}

#[test]
fn adapters_and_the_importance_matrix_are_part_of_the_plan() {
    let home = tempfile::tempdir().unwrap();
    let (path, base) = (|name| home.path().join(name), two_layers(&[("", &[16, 256])], 0));
    let plan = |adapter_seed, scale| {
        let mut adapter =
            two_layers(&[(".lora_a", &[2, 256]), (".lora_b", &[16, 2])], adapter_seed);
        adapter.metadata_mut().set("general.type", "adapter");
        adapter.metadata_mut().set("adapter.type", "lora");
        adapter.metadata_mut().set("adapter.lora.alpha", 2.0_f32);
        let quant = Quantization::new(Mix::Q4_K_M).pure(true).imatrix(path("imatrix.gguf"));
        let options = ConvertOptions::new().max_shard_size(1).quant(quant);
        let options = options.lora(Lora::new(&adapter).scale(scale));
        Plan::new(&base, path("m.gguf"), &options).unwrap()
    };
    let save_imatrix = |seed| {
        let mut imatrix = two_layers(&[(".in_sum2", &[1, 256]), (".counts", &[1, 1])], seed);
        imatrix.metadata_mut().set("imatrix.datasets", weighbridge::Array::from_iter(["text"]));
        imatrix.metadata_mut().set("imatrix.chunk_count", 1_u32);
        imatrix.metadata_mut().set("imatrix.chunk_size", 1_u32);
        convert(&imatrix, path("imatrix.gguf"), &ConvertOptions::new().force(true)).unwrap();
    };
    save_imatrix(1);
    plan(1, 1.0).write_shards(1, 2).unwrap();
    plan(1, 1.0).write_shards(2, 2).unwrap();
    assert_eq!(rule(plan(2, 1.0).finish()), "shard.other_plan");
    assert_eq!(rule(plan(1, 0.5).finish()), "shard.other_plan");
    save_imatrix(2);
    assert_eq!(rule(plan(1, 1.0).finish()), "shard.other_plan");
}

#[test]
fn a_damaged_source_keeps_the_plan_from_finishing() {
    let job = Job::new("m.safetensors");
    let mut bytes = fs::read(job.path("source.zt")).unwrap();
    bytes[3 << 16] ^= 1;
    fs::write(job.path("source.zt"), bytes).unwrap();
    let plan = || job.plan("out", |options| options.dtype(Type::BF16).max_shard_size(25_000));
    let outcomes = (1..=3).map(|worker| plan().write_shards(worker, 3));
    assert_eq!(Vec::from_iter(outcomes.filter(Result::is_err).map(rule)), ["zt.digest"]);
    assert_eq!(rule(plan().finish()), "shard.unfinished");
}

#[test]
fn workers_count_from_one() {
    let home = tempfile::tempdir().unwrap();
    let model = model_of([random("a", Type::F32, &[4])]);
    for (worker, workers) in [(0, 3), (4, 3), (0, 0)] {
        let plan = Plan::new(&model, home.path().join("m.gguf"), &ConvertOptions::new()).unwrap();
        assert_eq!(
            plan.write_shards(worker, workers).unwrap_err().kind(),
            ErrorKind::InvalidArgument
        );
    }
    assert!(files_in(home.path()).is_empty());
}
