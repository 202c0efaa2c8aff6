//! Fucina's own frames, state dicts and trainer states: their fields, and their bytes written back.

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};
use weighbridge::checkpoint::{
    Algorithm, Checkpoint, Frame, LoadOptions, Optimizer, Slot, Target, TrainerState,
    load_state_dict, save_state_dict,
};
use weighbridge::{Tensor, Type};

fn fucina() -> PathBuf {
    super::fixtures().join("fucina")
}

/// Each file of a section of `expected.json`: its name, its bytes and what it holds.
fn expected(section: &str, count: usize) -> Vec<(String, Vec<u8>, Value)> {
    let all: Value =
        serde_json::from_slice(&fs::read(fucina().join("expected.json")).unwrap()).unwrap();
    let files = all[section].as_object().unwrap();
    assert_eq!(files.len(), count);
    let read = |name: &String| fs::read(fucina().join(name)).unwrap();
    files.iter().map(|(name, fields)| (name.clone(), read(name), fields.clone())).collect()
}

fn values(tensor: &Tensor) -> Vec<f64> {
    tensor.to_f32().unwrap().into_iter().map(f64::from).collect()
}

fn buffer(tensor: &Option<Tensor>) -> Value {
    match tensor {
        Some(tensor) => json!({"dtype": tensor.dtype().to_string(), "values": values(tensor)}),
        None => json!({"dtype": "f32", "values": []}),
    }
}

fn slots(slots: &[Slot], algorithm: Algorithm) -> Value {
    let fields = |slot: &Slot| {
        let (step, m, v) = (slot.step, buffer(&slot.m), buffer(&slot.v));
        let mut fields = match algorithm {
            Algorithm::Muon { .. } => json!({"momentum": m}),
            Algorithm::Sgd { .. } => json!({"step": step, "buf": m}),
            Algorithm::Apollo { .. } => {
                json!({"step": step, "seed": slot.seed, "prev_norm": f64::from(slot.prev_norm), "m": m, "v": v})
            }
            _ => json!({"step": step, "m": m, "v": v}),
        };
        (fields["name"], fields["rows"], fields["cols"]) =
            (json!(slot.name), json!(slot.rows), json!(slot.cols));
        slot.master.iter().for_each(|master| fields["master"] = json!(values(master)));
        fields
    };
    slots.iter().map(fields).collect()
}

/// The magic number that a new optimizer with these slots is given.
fn magic(algorithm: Algorithm, slots: &[Slot], fallback: &[Slot]) -> String {
    let (mut fresh, mut bytes) = (Optimizer::new(algorithm), Vec::new());
    (fresh.slots, fresh.fallback) = (slots.into(), fallback.into());
    Frame::Optimizer(fresh).write(&mut bytes).unwrap();
    String::from_utf8_lossy(&bytes[..4]).into()
}

fn optimizer(optimizer: &Optimizer) -> Value {
    let Optimizer { algorithm, slots: own, fallback, .. } = optimizer;
    let mut fields =
        json!({"magic": magic(*algorithm, own, fallback), "slots": slots(own, *algorithm)});
    match *algorithm {
        Algorithm::Muon { match_rms_adamw, nesterov, ns_steps } => {
            fields["config"] = json!({"scale": u8::from(match_rms_adamw), "nesterov": u8::from(nesterov), "ns_steps": ns_steps});
            fields["fallback"] = json!({
                "magic": magic(Algorithm::AdamW, fallback, &[]),
                "slots": slots(fallback, Algorithm::AdamW),
            });
        }
        Algorithm::Sgd { momentum, dampening, nesterov } => {
            fields["config"] = json!({
                "momentum": f64::from(momentum),
                "dampening": f64::from(dampening),
                "nesterov": u8::from(nesterov),
            });
        }
        Algorithm::Apollo {
            rank,
            update_proj_gap,
            scale,
            scale_by_tensor,
            correct_bias,
            scale_front,
            disable_norm_growth_limiter,
        } => {
            fields["config"] = json!({
                "rank": rank,
                "update_proj_gap": update_proj_gap,
                "scale": f64::from(scale),
                "scale_type": u8::from(scale_by_tensor),
                "correct_bias": u8::from(correct_bias),
                "scale_front": u8::from(scale_front),
                "disable_norm_growth_limiter": u8::from(disable_norm_growth_limiter),
            });
            fields["fallback_slots"] = slots(fallback, Algorithm::AdamW);
        }
        _ => {}
    }
    fields
}

#[test]
fn every_frame_gives_its_fields_and_its_bytes() {
    for (name, bytes, fields) in expected("frames", 20) {
        let frame = Frame::read(&bytes[..]).unwrap();
        let found = match &frame {
            Frame::Optimizer(one) => optimizer(one),
            Frame::Set(all) => {
                json!({"magic": "FZO3", "members": Value::from_iter(all.iter().map(optimizer))})
            }
            Frame::Tensors(all) => {
                let tensors = all.iter().map(|t| json!({"shape": t.shape(), "values": values(t)}));
                json!({"magic": "FZT1", "tensors": Value::from_iter(tensors)})
            }
            other => panic!("{other:?}"),
        };
        assert_eq!(found, fields, "{name}");
        let mut written = Vec::new();
        frame.write(&mut written).unwrap();
        assert!(written == bytes, "{name}");
        assert!(weighbridge::open(fucina().join(&name)).unwrap().notes().is_empty());
    }
}

#[test]
fn every_state_dict_gives_its_values_and_its_bytes() {
    for (name, bytes, entries) in expected("state_dicts", 2) {
        let entries = entries.as_object().unwrap();
        let mut buffers = Vec::from_iter(entries.iter().map(|(name, entry)| {
            let dtype: Type = entry["dtype"].as_str().unwrap().parse().unwrap();
            let shape: Vec<u64> = serde_json::from_value(entry["shape"].clone()).unwrap();
            let len = dtype.byte_len(shape.iter().product()).unwrap();
            (name, dtype, shape, vec![0; len as usize])
        }));
        let mut targets =
            Vec::from_iter(buffers.iter_mut().map(|b| Target::new(b.0, b.1, &b.2, &mut b.3)));
        load_state_dict(&bytes[..], &mut targets, &LoadOptions::new()).unwrap();

        let tensors =
            Vec::from_iter(buffers.into_iter().map(|b| Tensor::new(b.0, b.1, &b.2, b.3).unwrap()));
        for tensor in &tensors {
            let found = match tensor.dtype() {
                Type::I64 => {
                    json!(bytemuck::pod_collect_to_vec::<u8, i64>(&tensor.view().unwrap()))
                }
                _ => json!(values(tensor)),
            };
            assert_eq!(found, entries[tensor.name()]["values"], "{name}");
        }
        let mut written = Vec::new();
        save_state_dict(&mut written, &tensors).unwrap();
        assert!(written == bytes, "{name}");
    }
}

#[test]
fn every_trainer_state_gives_its_fields_and_its_bytes() {
    for (name, bytes, fields) in expected("trainer_states", 3) {
        let text = String::from_utf8(bytes).unwrap();
        let state = TrainerState::from_json(&text).unwrap();
        assert_eq!(
            (Some(state.step), Some(state.seed)),
            (fields["step"].as_u64(), fields["seed"].as_u64())
        );
        macro_rules! check {
            ($read:ident: $($field:ident)*) => {
                $(assert_eq!(state.$field, fields[stringify!($field)].$read(), "{name}");)*
            };
        }
        check!(as_u64: lora_rank accum_steps data_seed data_epoch data_index es_population es_noise
            es_antithetic es_anchor_decay es_iteration);
        check!(as_f64: lora_alpha lora_dropout_p learning_rate es_sigma es_alpha es_anchor_lambda
            es_ternary_flip_rate es_ternary_update_fraction es_ternary_update_decay);
        assert_eq!(state.to_json().unwrap(), text);
    }
}

#[test]
fn every_checkpoint_is_saved_as_the_same_files() {
    let files = |folder: PathBuf| -> std::collections::BTreeMap<_, _> {
        let entries = fs::read_dir(folder).unwrap().map(Result::unwrap);
        entries.map(|entry| (entry.file_name(), fs::read(entry.path()).unwrap())).collect()
    };
    for name in ["checkpoint_full", "checkpoint_lora"] {
        let home = tempfile::tempdir().unwrap();
        Checkpoint::open(fucina().join(name)).unwrap().save(home.path().join(name)).unwrap();
        assert!(files(home.path().join(name)) == files(fucina().join(name)), "{name}");
    }
}
