//! The mixes' own promises. Equality with `llama-quantize` is in `tests/reference/test_mixes.py`.

use std::io::Write;

use super::*;
use crate::quant::{Floats, Loader, Policy, Typed, Types};

fn matrix(name: &str, shape: &[u64]) -> Tensor {
    let values = (0..shape.iter().product()).map(|i: u64| ((i * i % 97) as f32 - 48.0) / 64.0);
    let bytes: Vec<u8> = values.flat_map(f32::to_le_bytes).collect();
    Tensor::new(name, Type::F32, shape, bytes).unwrap()
}

fn model_of(tensors: &[(&str, &[u64])]) -> Model {
    let mut model = Model::new();
    model.extend(tensors.iter().map(|(name, shape)| Ok(matrix(name, shape)))).unwrap();
    model
}

fn llama(layers: u32, tensors: &[(&str, &[u64])]) -> Model {
    let mut model = model_of(tensors);
    model.metadata.set("general.architecture", "llama");
    model.metadata.set("llama.block_count", layers);
    model
}

struct Mixed {
    model: Model,
    fallbacks: Vec<Fallback>,
}

fn mixed(model: Model, options: impl Into<Quantization>) -> Result<Mixed> {
    let settings = Box::new(options.into());
    settings.check(&[settings.mix])?;
    let floats = Floats { dtype: None, loader: Loader::Unknown, is_mapped_here: false };
    let policy =
        Policy::Mixes { threads: 1, mixes: vec![settings.mix], settings, is_for_llama_cpp: true };
    let types = Types { floats, policy, allows_non_finite: false };
    let Typed { model, mut assignments, .. } = types.assign(model, false)?.0.remove(0)?;
    Ok(Mixed { model, fallbacks: assignments.remove(0).fallbacks })
}

fn rule_of(result: Result<Mixed>) -> String {
    result.err().expect("a refusal").rule().unwrap().to_owned()
}

fn types(model: &Model) -> Vec<String> {
    model.tensors().iter().map(|tensor| format!("{} {}", tensor.name, tensor.dtype)).collect()
}

fn older_imatrix(entries: &[(&str, &[f32])]) -> Vec<u8> {
    let number = |count: usize| (count as i32).to_le_bytes();
    let mut bytes = number(entries.len()).to_vec();
    for (name, sums) in entries {
        bytes.extend(number(name.len()).into_iter().chain(name.bytes()));
        bytes.extend(number(2).into_iter().chain(number(sums.len())));
        bytes.extend(sums.iter().flat_map(|sum| sum.to_le_bytes()));
    }
    bytes
}

fn with_imatrix(model: Model, bytes: &[u8]) -> Result<Mixed> {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    mixed(model, Quantization::new(Mix::Q4_0).imatrix(file.path()))
}

#[test]
fn each_fallback_is_reported() {
    let tensors: [(_, &[u64]); 3] =
        [("blk.0.c.weight", &[2, 20]), ("blk.0.b.weight", &[2, 96]), ("blk.0.a.weight", &[2, 256])];
    let Mixed { model, fallbacks } = mixed(llama(1, &tensors), Mix::Q4_K_M).unwrap();
    assert_eq!(types(&model), ["blk.0.a.weight q4_k", "blk.0.b.weight q5_0", "blk.0.c.weight f16"]);
    let reported: Vec<_> = fallbacks.iter().map(|f| (f.tensor(), f.wanted(), f.given())).collect();
    let expected =
        [("blk.0.b.weight", Type::Q4_K, Type::Q5_0), ("blk.0.c.weight", Type::Q4_K, Type::F16)];
    assert_eq!(reported, expected);
}

#[test]
fn foreign_names_get_the_base_type_and_keep_their_order_and_shapes() {
    let tensors: [(_, &[u64]); 4] =
        [("w", &[1, 2, 256]), ("conv", &[4, 3, 3]), ("q_norm.weight", &[2, 256]), ("b", &[256])];
    let Mixed { model, fallbacks } = mixed(model_of(&tensors), Mix::Q4_K_M).unwrap();
    assert_eq!(types(&model), ["w q4_k", "conv f32", "q_norm.weight f32", "b f32"]);
    assert_eq!(model.tensors()[0].shape, [1, 2, 256]);
    assert_eq!(fallbacks.len(), 1);
    assert!(model.notes()[0].contains("q4_k to every matrix"));
    let by_role = Quantization::new(Mix::Q8_0).leave_output_tensor(true);
    assert_eq!(rule_of(mixed(model_of(&tensors), by_role)), "mix.names");
}

#[test]
fn quantizing_twice_must_be_asked_for() {
    let once = mixed(llama(1, &[("blk.0.a.weight", &[2, 256])]), Mix::Q8_0).unwrap().model;
    assert!(mixed(once.clone(), Mix::Q8_0).is_ok());
    assert_eq!(rule_of(mixed(once.clone(), Mix::Q4_0)), "mix.requantize");
    assert!(mixed(once, Quantization::new(Mix::Q4_0).allow_requantize(true)).is_ok());
}

#[test]
fn pruning_shortens_the_keys_that_list_layers() {
    let mut model = llama(3, &[("blk.0.a", &[1]), ("blk.1.a", &[2]), ("blk.2.a", &[3])]);
    let widths = |list: &[u32]| Value::Array(list.iter().copied().collect());
    model.metadata.set("llama.feed_forward_length", widths(&[10, 20, 30]));
    let pruning = |layers: &[u64]| Quantization::new(Mix::COPY).prune_layers(layers.to_vec());
    let pruned = mixed(model.clone(), pruning(&[1])).unwrap().model;
    assert_eq!(pruned.tensor("blk.1.a").unwrap().shape, [3]);
    assert_eq!(pruned.metadata.unsigned("llama.block_count"), Some(2));
    assert_eq!(pruned.metadata.get("llama.feed_forward_length"), Some(&widths(&[10, 30])));
    assert_eq!(rule_of(mixed(model.clone(), pruning(&[3]))), "mix.prune");
    assert_eq!(rule_of(mixed(model, pruning(&[0, 1, 2]))), "mix.prune");
}

#[test]
fn a_bad_importance_matrix_is_refused() {
    let name = "blk.0.a.weight";
    let model = llama(1, &[(name, &[2, 256])]);
    let good = older_imatrix(&[(name, &[1.0; 256])]);
    assert!(with_imatrix(model.clone(), &good).is_ok());
    for len in 0..good.len() {
        assert!(rule_of(with_imatrix(model.clone(), &good[..len])).starts_with("imatrix."));
    }
    let bad: [(_, &[f32], _); 5] = [
        (name, &[1.0; 128], "imatrix.fit"),
        ("blk.9.a.weight", &[1.0; 256], "imatrix.fit"),
        (name, &[f32::NAN; 256], "imatrix.number"),
        (name, &[f32::INFINITY; 256], "imatrix.number"),
        (name, &[-1.0; 256], "imatrix.number"),
    ];
    for (name, sums, rule) in bad {
        assert_eq!(rule_of(with_imatrix(model.clone(), &older_imatrix(&[(name, sums)]))), rule);
    }
    assert_eq!(rule_of(mixed(model, Mix::Q2_K_S)), "mix.needs_imatrix");
}

#[test]
fn each_expert_has_its_own_importances_in_any_range() {
    let (name, shape) = ("blk.0.ffn_up_exps.weight", [3, 5, 96]);
    let sums: Vec<f32> = (0..3 * 96).map(|i| (i * 7 % 31) as f32).collect();
    let model = with_imatrix(llama(1, &[(name, &shape)]), &older_imatrix(&[(name, &sums)]));
    let part = model.unwrap().model.tensor(name).unwrap().data().unwrap().clone();

    let values = Values::of(&matrix(name, &shape)).unwrap().to_vec().unwrap();
    let mut expected = vec![0; part.len as usize];
    for (expert, out) in expected.chunks_mut(5 * 54).enumerate() {
        let means: Vec<_> = sums[96 * expert..][..96].iter().map(|sum| sum / 2.0).collect();
        crate::codec::encode_weighted(Type::Q4_0, &values[480 * expert..][..480], &means, out)
            .unwrap();
    }
    for start in (0..expected.len()).step_by(23) {
        let mut tail = vec![0; expected.len() - start];
        part.read_at(start as u64, &mut tail).unwrap();
        assert_eq!(tail, expected[start..]);
    }
}

#[test]
fn mixes_that_give_a_tensor_one_type_share_its_encoding() {
    let model = llama(1, &[("blk.0.a.weight", &[2, 256]), ("blk.0.b.weight", &[2, 96])]);
    let (mixes, settings) = (vec![Mix::Q8_0, Mix::Q6_K], Box::new(Mix::Q8_0.into()));
    let floats = Floats { dtype: None, loader: Loader::Unknown, is_mapped_here: false };
    let policy = Policy::Mixes { threads: 1, mixes, settings, is_for_llama_cpp: true };
    let types = Types { floats, policy, allows_non_finite: false };
    let (_, originals) = types.assign(model, true).unwrap();
    assert_eq!(Vec::from_iter(originals.iter().map(|it| it.variants.len())), [2, 1]);
}
