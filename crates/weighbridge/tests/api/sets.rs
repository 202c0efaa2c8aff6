//! Several mixes in one run.

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::atomic::Ordering;

use weighbridge::{
    ConvertOptions, ErrorKind, Format, Lora, Mix, Model, Quantization, Report, Result, SetPlan,
    Type, Value, Workers,
};

use crate::hurray::kinds::{KINDS, Maker, Random};
use crate::support::{bytes_of, counted, files_in, floats, model_of, noise, random, rule};

const MIXES: [Mix; 5] = [Mix::Q8_0, Mix::Q4_0, Mix::Q5_1, Mix::F16, Mix::BF16];

/// The embedding takes more than one job, and `ffn_up` falls back.
fn model() -> Model {
    let mut model = model_of([
        random("token_embd.weight", Type::BF16, &[4200, 32]),
        random("blk.0.ffn_down_exps.weight", Type::BF16, &[3, 5, 96]),
        random("blk.0.ffn_up.weight", Type::F32, &[3, 7]),
        random("blk.0.attn_norm.weight", Type::F32, &[5]),
        random("blk.0.attn_q.weight", Type::F16, &[0, 32]),
        random("output.weight", Type::F16, &[2, 256]),
    ]);
    model.metadata_mut().set("general.architecture", "llama");
    model.metadata_mut().set("llama.block_count", 1_u32);
    model
}

fn run(
    model: &Model,
    folder: &Path,
    mixes: &[Mix],
    options: &ConvertOptions,
) -> Result<Vec<Report>> {
    SetPlan::new(model, folder.join("{quant}.gguf"), mixes, &options.clone().sync(false))?.run()
}

#[test]
fn each_file_is_the_one_made_alone() {
    let mut adapter = model_of([
        random("output.weight.lora_a", Type::F32, &[1, 256]),
        random("output.weight.lora_b", Type::F32, &[2, 1]),
    ]);
    adapter.metadata_mut().set("general.type", "adapter");
    adapter.metadata_mut().set("adapter.type", "lora");
    let cases = [
        ConvertOptions::new().lora(Lora::new(&adapter)).workers(Workers::new().threads(3)),
        ConvertOptions::new().max_shard_size(1500).verify(true),
        ConvertOptions::new().dtype(Type::F16).align(256).workers(Workers::new().memory(1)),
    ];
    for options in cases {
        let [together, alone] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let reports = run(&model(), together.path(), &MIXES, &options).unwrap();
        for mix in MIXES {
            let path = alone.path().join(format!("{mix}.gguf"));
            weighbridge::convert(&model(), path, &options.clone().quant(mix).sync(false)).unwrap();
        }
        assert_eq!(files_in(together.path()), files_in(alone.path()));
        for (path, len) in reports.iter().flat_map(Report::files) {
            let expected = std::fs::read(alone.path().join(path.file_name().unwrap())).unwrap();
            assert!(std::fs::read(path).unwrap() == expected, "{path:?}");
            assert_eq!(len, expected.len() as u64);
        }
    }
}

#[test]
fn a_wrapped_tensor_keeps_its_bytes_however_many_values_it_has() {
    let sparse = KINDS.iter().find(|kind| kind.0.starts_with("CSR")).unwrap().1;
    for rows in [0, 600] {
        let (random, folder) = (&mut Random::new(0), tempfile::tempdir().unwrap());
        let model = model_of([sparse(&mut Maker { random, name: "t", rows, columns: 256 }).tensor]);
        let (options, mut alone) = (ConvertOptions::new().wrap(true).quant(Mix::COPY), Vec::new());
        run(&model, folder.path(), &[Mix::COPY], &options).unwrap();
        weighbridge::write(&model, Format::GGUF, &mut alone, &options).unwrap();
        assert!(std::fs::read(folder.path().join("copy.gguf")).unwrap() == alone, "{rows}");
    }
}

#[test]
fn a_refusal_of_several_mixes_gives_the_reason() {
    let folder = tempfile::tempdir().unwrap();
    let model = model_of(["a", "b"].map(|name| random(name, Type::F32, &[2, 256])));
    let mixes = [Mix::Q8_0, Mix::IQ2_XXS, Mix::IQ1_S];
    let text = run(&model, folder.path(), &mixes, &ConvertOptions::new()).unwrap_err().to_string();
    for piece in ["tensor 'a': iq1_s needs an importance matrix", "the option `imatrix`"] {
        assert_eq!(text.matches(piece).count(), 1, "{text}");
    }
}

#[test]
fn pruning_recounts_the_dense_and_the_drafting_layers() {
    let mut model = model();
    let (dense, drafting) = ("llama.leading_dense_block_count", "llama.nextn_predict_layers");
    let (kinds, list_of) = ("llama.attention.recurrent_layers", |list: &[bool]| {
        Value::Array(list.iter().copied().collect())
    });
    for (key, count) in [("llama.block_count", 4_u32), (dense, 2), (drafting, 1)] {
        model.metadata_mut().set(key, count);
    }
    model.metadata_mut().set(kinds, list_of(&[true, false, true, false]));
    let pruning = |layers: &[u64]| Quantization::new(Mix::COPY).prune_layers(layers.to_vec());
    let cases: [(_, _, &[bool]); 3] = [
        (pruning(&[1, 3]), [1, 0], &[true, true]),
        (pruning(&[2]), [2, 1], &[true, false, false]),
        (pruning(&[1]).override_kv(dense, 2_u32), [2, 1], &[true, true, false]),
    ];
    for (quant, counts, list) in cases {
        let folder = tempfile::tempdir().unwrap();
        // The first case leaves only recurrent layers.
        let options = ConvertOptions::new().quant(quant).allow_loss("layer_numbers");
        run(&model, folder.path(), &[Mix::COPY], &options).unwrap();
        let written = weighbridge::open(folder.path().join("copy.gguf")).unwrap();
        let key = |name| written.metadata().get(name).cloned();
        assert_eq!([dense, drafting].map(key), counts.map(|count| Some(Value::U32(count))));
        assert_eq!(key(kinds), Some(list_of(list)));
    }
}

#[test]
fn the_source_is_read_once() {
    let (model, read) = counted(bytes_of(&model(), Format::GGUF));
    let folder = tempfile::tempdir().unwrap();
    read.store(0, Ordering::Relaxed);
    run(&model, folder.path(), &MIXES, &ConvertOptions::new()).unwrap();
    let stored: u64 = model.tensors().iter().map(|tensor| tensor.byte_len()).sum();
    assert_eq!(read.load(Ordering::Relaxed), stored);
}

#[test]
fn errors_are_those_of_the_written_weights() {
    let (name, folder) = ("blk.0.ffn_down_exps.weight", tempfile::tempdir().unwrap());
    let importances = Vec::from_iter(noise(1, 3 * 96).into_iter().map(|x| x * x));
    let matrix = model_of([
        floats(&format!("{name}.in_sum2"), &[3, 96], &importances),
        floats(&format!("{name}.counts"), &[3, 1], &[1.0; 3]),
    ]);
    std::fs::write(folder.path().join("matrix"), bytes_of(&matrix, Format::GGUF)).unwrap();
    let quant = Quantization::new(Mix::Q4_0).imatrix(folder.path().join("matrix"));
    let (model, options) = (model(), ConvertOptions::new().quant(quant));

    for report in run(&model, folder.path(), &MIXES, &options).unwrap() {
        let written = weighbridge::open(report.files().next().unwrap().0).unwrap();
        let (mut squares, mut count) = (0.0, 0.0);
        for (tensor, &error) in written.tensors().iter().zip(report.tensor_errors().unwrap()) {
            let before = model.tensor(tensor.name()).unwrap().to_f32().unwrap();
            let (mut lost, mut whole) = (0.0, f64::MIN_POSITIVE);
            for (at, (&a, b)) in before.iter().zip(tensor.to_f32().unwrap()).enumerate() {
                let weight =
                    if tensor.name() == name { importances[at / 480 * 96 + at % 96] } else { 1.0 };
                lost += f64::from(weight * (a - b) * (a - b));
                whole += f64::from(weight * a * a);
            }
            let expected = (lost / whole).sqrt();
            assert!((error - expected).abs() <= 1e-4 * expected, "{}: {error}", tensor.name());
            squares += before.len() as f64 * error * error;
            count += before.len() as f64;
        }
        assert!((report.relative_error().unwrap() - (squares / count).sqrt()).abs() < 1e-12);
    }
}

#[test]
fn a_refusal_or_a_failure_leaves_no_file() {
    let (folder, options) = (tempfile::tempdir().unwrap(), ConvertOptions::new());
    let outcome = |model: &Model, mixes: &[Mix]| run(model, folder.path(), mixes, &options);
    assert_eq!(rule(outcome(&model(), &[])), "set.options");
    assert_eq!(rule(outcome(&model(), &[Mix::Q8_0, Mix::Q8_0])), "set.options");
    let plan = |pattern| SetPlan::new(&model(), folder.path().join(pattern), &MIXES, &options);
    assert_eq!(rule(plan("model.gguf")), "set.options");
    assert_eq!(rule(plan("{quant}.safetensors")), "safetensors.dtype");
    let mut late = model();
    late.push(floats("blk.0.zz.weight", &[1, 512], &[f32::NAN; 512])).unwrap();
    late.push(random("blk.0.attn_k.weight", Type::F32, &[2, 256])).unwrap();
    assert_eq!(rule(outcome(&late, &[Mix::Q8_0, Mix::IQ2_XXS])), "mix.needs_imatrix");
    let mut late = model();
    late.push(floats("blk.0.zz.weight", &[2, 32], &[f32::NAN; 64])).unwrap();
    assert_eq!(rule(outcome(&late, &[Mix::Q8_0, Mix::F16])), "codec.non_finite");
    let stopped = options.clone().workers(Workers::new().progress(|_| ControlFlow::Break(())));
    let error = run(&model(), folder.path(), &MIXES, &stopped).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Cancelled);
    assert_eq!(files_in(folder.path()), [""; 0]);

    std::fs::write(folder.path().join("bf16.gguf"), "old").unwrap();
    assert_eq!(rule(outcome(&model(), &MIXES)), "output.exists");
    assert_eq!(files_in(folder.path()), ["bf16.gguf"]);
}
