//! State dicts, optimizer frames, trainer states and checkpoint folders.

use std::fs;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use weighbridge::checkpoint::{
    Algorithm, Checkpoint, Frame, LoadOptions, Optimizer, Slot, Target, TrainerState, Unmatched,
    load_state_dict, save_state_dict,
};
use weighbridge::{ConvertOptions, OpenOptions, Result, Tensor, Type};

fn filled(name: &str, dtype: Type, shape: &[u64], byte: u8) -> Tensor {
    let len = dtype.byte_len(shape.iter().product()).unwrap();
    Tensor::new(name, dtype, shape, vec![byte; len as usize]).unwrap()
}

fn state_dict(names: &[&str]) -> Vec<u8> {
    let tensors =
        Vec::from_iter(names.iter().map(|name| filled(name, Type::F16, &[2], name.as_bytes()[0])));
    let mut bytes = Vec::new();
    save_state_dict(&mut bytes, &tensors).unwrap();
    bytes
}

/// Loads into zeroed targets, and also returns the first byte of each.
fn load(
    stream: impl std::io::Read,
    wanted: &[(&str, Type, &[u64])],
    options: &LoadOptions,
) -> (Result<Unmatched>, Vec<u8>) {
    let mut buffers = vec![[0; 4]; wanted.len()];
    let targets = wanted.iter().zip(&mut buffers);
    let mut targets = Vec::from_iter(targets.map(|(w, bytes)| Target::new(w.0, w.1, w.2, bytes)));
    let outcome = load_state_dict(stream, &mut targets, options);
    (outcome, buffers.iter().map(|bytes| bytes[0]).collect())
}

fn half(name: &str) -> (&str, Type, &[u64]) {
    (name, Type::F16, &[2])
}

#[test]
fn several_state_dicts_share_a_stream() {
    let bytes = [state_dict(&["a", "b"]), state_dict(&["c"]), b"rest".into()].concat();
    let mut stream = &bytes[..];
    assert_eq!(load(&mut stream, &[half("b"), half("a")], &LoadOptions::new()).1, b"ba");
    assert_eq!(load(&mut stream, &[half("c")], &LoadOptions::new()).1, b"c");
    assert_eq!(stream, b"rest");
}

#[test]
fn the_first_alias_applies_once_and_a_lenient_load_says_what_it_left() {
    let options = LoadOptions::new().alias("a", "b").alias("a", "z").alias("b", "c").strict(false);
    let (outcome, bytes) =
        load(&state_dict(&["a", "b", "x"])[..], &[half("b"), half("c"), half("z")], &options);
    let unmatched = outcome.unwrap();
    assert_eq!((unmatched.stored, unmatched.targets), (vec!["x".into()], vec!["z".into()]));
    assert_eq!(bytes, b"ab\0");
}

#[test]
fn a_failed_state_dict_load_changes_nothing() {
    let (stored, strict) = (state_dict(&["a", "b"]), LoadOptions::new());
    let lenient = LoadOptions::new().strict(false);
    let cases = [
        ("duplicate_name", vec![half("a"), half("b"), half("b")], &lenient),
        ("unknown_name", vec![half("a")], &strict),
        ("duplicate_name", vec![half("a")], &lenient.clone().alias("b", "a")),
        ("dtype_mismatch", vec![half("a"), ("b", Type::BF16, &[2])], &lenient),
        ("shape_mismatch", vec![half("a"), ("b", Type::F16, &[2, 1])], &lenient),
        ("shape_mismatch", vec![half("a"), ("b", Type::F16, &[3])], &lenient),
        ("missing_entry", vec![half("a"), half("b"), half("c")], &strict),
    ];
    for (rule, wanted, options) in cases {
        let (outcome, bytes) = load(&stored[..], &wanted, options);
        assert_eq!(outcome.unwrap_err().rule().unwrap(), format!("checkpoint.{rule}"));
        assert_eq!(bytes, vec![0; wanted.len()]);
    }
    for len in 0..stored.len() {
        let (outcome, bytes) = load(&stored[..len], &[half("a"), half("b")], &lenient);
        assert!(outcome.is_err() && bytes == [0, 0]);
    }
}

#[test]
fn a_read_that_fails_halfway_changes_no_target() {
    let home = tempfile::tempdir().unwrap();
    let weights = vec![filled("a", Type::F16, &[2], 1), filled("b", Type::F16, &[2], 2)];
    Checkpoint::new(TrainerState::new(1, 1), weights).save(home.path()).unwrap();
    let checkpoint = Checkpoint::open(home.path()).unwrap();
    let file = fs::File::options().write(true).open(home.path().join("model.safetensors")).unwrap();
    file.set_len(file.metadata().unwrap().len() - 1).unwrap();
    let (mut a, mut b) = ([0; 4], [0; 4]);
    let mut targets =
        [Target::new("a", Type::F16, &[2], &mut a), Target::new("b", Type::F16, &[2], &mut b)];
    assert!(checkpoint.load_weights(&mut targets, &LoadOptions::new()).is_err());
    assert_eq!([a, b], [[0; 4]; 2]);
}

#[test]
fn a_bad_state_dict_is_not_written_at_all() {
    let cases = [
        ("", Type::F32, "invalid_name"),
        ("a\0", Type::F32, "invalid_name"),
        ("__metadata__", Type::F32, "invalid_name"),
        ("a", Type::F32, "duplicate_name"),
        ("b", Type::U8, "unsupported_dtype"),
    ];
    for (name, dtype, rule) in cases {
        let (tensors, mut out) =
            ([filled("a", Type::F32, &[1], 0), filled(name, dtype, &[1], 0)], Vec::new());
        let error = save_state_dict(&mut out, &tensors).unwrap_err();
        assert_eq!((error.rule().unwrap(), out.len()), (&*format!("checkpoint.{rule}"), 0));
    }
}

fn slot(name: &str, buffers: usize, byte: u8) -> Slot {
    let buffer = |number| (number <= buffers).then(|| filled("", Type::F32, &[2, 3], byte));
    let mut slot = Slot::new(name, 2, 3);
    (slot.step, slot.m, slot.v, slot.master) = (byte.into(), buffer(1), buffer(2), buffer(3));
    slot
}

/// One optimizer of each kind.
pub fn optimizers(byte: u8) -> Vec<Optimizer> {
    let muon = Algorithm::Muon { match_rms_adamw: true, nesterov: false, ns_steps: 5 };
    let sgd = |momentum| Algorithm::Sgd { momentum, dampening: 0.0, nesterov: false };
    let apollo = Algorithm::Apollo {
        rank: 2,
        update_proj_gap: 9,
        scale: 1.0,
        scale_by_tensor: false,
        correct_bias: true,
        scale_front: false,
        disable_norm_growth_limiter: false,
    };
    let kinds = [
        (muon, 1),
        (apollo, 3),
        (sgd(0.0), 0),
        (sgd(0.9), 1),
        (Algorithm::Adam, 2),
        (Algorithm::AdamW, 2),
    ];
    Vec::from_iter(kinds.map(|(algorithm, buffers)| {
        let mut optimizer = Optimizer::new(algorithm);
        optimizer.slots = vec![slot("a", buffers, byte), slot("b", buffers, byte + 1)];
        optimizer.fallback.extend([muon, apollo].contains(&algorithm).then(|| slot("a", 3, byte)));
        optimizer
    }))
}

pub fn bytes_of(frame: &Frame) -> Vec<u8> {
    let mut bytes = Vec::new();
    frame.write(&mut bytes).unwrap();
    bytes
}

#[test]
fn slots_load_by_name_in_any_order() {
    let (mut own, mut saved) = (Frame::Set(optimizers(0)), optimizers(5));
    saved.iter_mut().for_each(|optimizer| optimizer.slots.reverse());
    let stream = [bytes_of(&Frame::Set(saved)), b"rest".into()].concat();
    let mut stream = &stream[..];
    own.load(&Frame::read(&mut stream).unwrap()).unwrap();
    assert_eq!((bytes_of(&own), stream), (bytes_of(&Frame::Set(optimizers(5))), &b"rest"[..]));
}

#[test]
fn a_failed_optimizer_load_changes_nothing() {
    type Spoil = fn(&mut Vec<Optimizer>);
    let cases: [(&str, Spoil); 10] = [
        ("magic_mismatch", |set| set[5].algorithm = Algorithm::Adam),
        ("config_mismatch", |set| {
            set[3].algorithm = Algorithm::Sgd { momentum: 0.9, dampening: -0.0, nesterov: false }
        }),
        ("unknown_name", |set| set[5].slots[1].name = "c".into()),
        ("unknown_name", |set| set[0].fallback[0].name = "b".into()),
        ("duplicate_name", |set| set[5].slots[1].name = "a".into()),
        ("missing_entry", |set| set[5].slots.truncate(1)),
        ("shape_mismatch", |set| (set[5].slots[1].rows, set[5].slots[1].cols) = (3, 2)),
        ("shape_mismatch", |set| set.truncate(5)),
        ("dtype_mismatch", |set| set[5].slots[1].v = Some(filled("", Type::BF16, &[6], 0))),
        ("dtype_mismatch", |set| set[5].slots[1] = slot("b", 3, 0)),
    ];
    for (rule, spoil) in cases {
        let (mut own, mut saved) = (Frame::Set(optimizers(0)), optimizers(5));
        spoil(&mut saved);
        assert_eq!(
            own.load(&Frame::Set(saved)).unwrap_err().rule().unwrap(),
            format!("checkpoint.{rule}")
        );
        assert_eq!(bytes_of(&own), bytes_of(&Frame::Set(optimizers(0))));
    }
    let tensors = |shape: &[u64], byte| Frame::Tensors(vec![filled("w", Type::F32, shape, byte)]);
    let mut own = tensors(&[2, 3], 0);
    assert_eq!(
        own.load(&tensors(&[3, 2], 1)).unwrap_err().rule(),
        Some("checkpoint.shape_mismatch")
    );
    own.load(&tensors(&[2, 3], 1)).unwrap();
    assert_eq!(bytes_of(&own), bytes_of(&tensors(&[2, 3], 1)));
}

#[test]
fn the_version_follows_the_buffers() {
    let magic = |slot| {
        let mut optimizer = Optimizer::new(Algorithm::Adam);
        optimizer.slots.push(slot);
        bytes_of(&Frame::Optimizer(optimizer))[..4].to_vec()
    };
    let mut narrow = slot("a", 2, 0);
    narrow.m = Some(filled("", Type::BF16, &[6], 0));
    assert_eq!([slot("a", 2, 0), narrow, slot("a", 3, 0)].map(magic), [b"FZAD", b"FZD4", b"FZD5"]);
}

#[test]
fn a_bad_trainer_state_is_refused() {
    let parse = |rest: &str| {
        TrainerState::from_json(&format!(r#"{{"format": "fucina.training_checkpoint", {rest}}}"#))
    };
    let state =
        parse(r#""version": 1, "step": 2, "seed": 3, "lora_alpha": 16, "new": null"#).unwrap();
    assert_eq!((state.step, state.seed, state.lora_alpha), (2, 3, Some(16.0)));
    for field in
        [r#""step": -1"#, r#""step": 1.5"#, r#""data_seed": 1"#, r#""step": 1, "es_sigma": null"#]
    {
        let error = parse(&format!(r#""version": 1, "seed": 3, {field}"#)).unwrap_err();
        assert_eq!(error.rule(), Some("checkpoint.trainer_state"));
    }
    let newer = parse(r#""version": 2, "step": 2, "seed": 3"#).unwrap_err();
    assert_eq!(newer.rule(), Some("checkpoint.trainer_state_version"));
    let mut state = state;
    state.learning_rate = Some(f64::NAN);
    assert!(state.to_json().is_err());
}

#[test]
fn a_folder_opens_as_its_weights_and_shows_the_rest_when_asked() {
    let home = tempfile::tempdir().unwrap();
    let (folder, out) = (home.path().join("run"), home.path().join("out/"));
    let mut checkpoint =
        Checkpoint::new(TrainerState::new(4, 7), vec![filled("w", Type::F32, &[2], 1)]);
    checkpoint.optimizer = Some(Frame::Set(optimizers(1)));
    checkpoint.save(&folder).unwrap();

    let model = weighbridge::open(&folder).unwrap();
    assert_eq!((model.tensors().len(), model.notes()), (1, &[][..]));
    weighbridge::convert(&model, &out, &ConvertOptions::new()).unwrap();
    assert_eq!(fs::read_dir(&out).unwrap().count(), 1);
    let whole = model.with_training_state().unwrap();
    assert_eq!(whole.tensor("optimizer.0.fallback.a.master").unwrap().shape(), [2, 3]);
    assert_eq!(whole.metadata().get("trainer.step").unwrap().as_u64(), Some(4));

    // Saved over itself, and then as an adapter beside the model that stays.
    let mut reopened = Checkpoint::open(&folder).unwrap();
    reopened.save(&folder).unwrap();
    assert_eq!(
        fs::read(folder.join("optimizer.fucina")).unwrap(),
        bytes_of(&Frame::Set(optimizers(1)))
    );
    (reopened.state.lora_rank, reopened.weights) =
        (Some(1), vec![filled("lora", Type::F32, &[1], 0)]);
    reopened.save(&folder).unwrap();
    assert_eq!(Checkpoint::open(&folder).unwrap().weights[0].name(), "lora");
    assert!(folder.join("model.safetensors").exists());

    fs::write(folder.join("trainer_state.json"), "{\n  \"form").unwrap();
    assert_eq!(weighbridge::open(&folder).unwrap_err().rule(), Some("checkpoint.trainer_state"));
    fs::remove_file(folder.join("trainer_state.json")).unwrap();
    assert_eq!(weighbridge::open(&folder).unwrap_err().rule(), Some("checkpoint.uncommitted"));

    fs::write(out.join("trainer_state.json"), r#"{"global_step": 3}"#).unwrap();
    assert!(weighbridge::open(&out).is_ok() && Checkpoint::open(&out).is_err());
}

fn frames() -> Vec<Vec<u8>> {
    let tensors =
        Frame::Tensors(vec![filled("", Type::F32, &[2, 1], 1), filled("", Type::F32, &[], 1)]);
    let frames = optimizers(1).into_iter().map(Frame::Optimizer);
    frames.chain([Frame::Set(optimizers(1)), tensors]).map(|frame| bytes_of(&frame)).collect()
}

#[test]
fn every_truncation_of_a_frame_or_a_state_is_an_error() {
    for bytes in frames() {
        for len in 0..bytes.len() {
            assert!(Frame::read(&bytes[..len]).is_err());
            assert!(OpenOptions::new().open_bytes(bytes[..len].to_vec()).is_err());
        }
    }
    let text = TrainerState::new(10, 20).to_json().unwrap();
    assert!((0..text.len() - 1).all(|len| TrainerState::from_json(&text[..len]).is_err()));
}

proptest! {
    #![proptest_config(Config {
        cases: 2000,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn a_mutated_frame_is_an_error_or_is_written_back(
        sample in prop::sample::select(frames()),
        edits in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..4),
    ) {
        let mut bytes = sample;
        for (place, byte) in edits {
            *place.get_mut(&mut bytes) = byte;
        }
        let mut rest = &bytes[..];
        let frame = Frame::read(&mut rest);
        prop_assert_eq!(frame.is_ok(), OpenOptions::new().open_bytes(bytes.clone()).is_ok());
        if let Ok(frame) = frame {
            // Any master flag but zero is written as one.
            let again = bytes_of(&frame);
            prop_assert_eq!(again.len(), bytes.len() - rest.len());
            prop_assert!(again.iter().zip(&bytes).all(|(new, old)| new == old || *new == 1));
        }
    }

    #[test]
    fn a_trainer_state_comes_back_exactly_and_survives_mutation(
        (step, rate) in (any::<u64>(), any::<f64>().prop_filter("finite", |rate| rate.is_finite())),
        (place, byte) in (any::<prop::sample::Index>(), 0..128_u8),
    ) {
        let mut state = TrainerState::new(step, 1);
        state.learning_rate = Some(rate);
        let text = state.to_json().unwrap();
        prop_assert_eq!(TrainerState::from_json(&text).unwrap().to_json().unwrap(), &*text);
        let mut bytes = text.into_bytes();
        *place.get_mut(&mut bytes) = byte;
        if let Ok(mutated) = TrainerState::from_json(str::from_utf8(&bytes).unwrap()) {
            prop_assert_eq!(TrainerState::from_json(&mutated.to_json().unwrap()).unwrap(), mutated);
        }
    }
}
