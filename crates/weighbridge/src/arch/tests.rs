//! Both directions on made-up models. The bytes themselves are held against the reference
//! converter's in `tests/reference`.

use serde_json::{Value as Json, json};

use super::keys::ARCHITECTURE;
use super::mapping::Mapping;
use super::*;
use crate::error::ErrorKind;
use crate::families::{FAMILIES, REGISTRY, from_gguf, places};
use crate::model::{Settings, Tensor, Type, json_file};

const LAYER: &str = "model.layers.1.mlp.up_proj.weight";

/// These can be made up from a few sizes. `tests/reference/catalog` has a model of every family.
#[rustfmt::skip]
const MODEL_TYPES: [&str; 22] = [
    "llama", "mistral", "mixtral", "ministral3", "granite", "smollm3", "qwen2", "qwen3",
    "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text", "gemma2", "gemma3_text", "gemma4_text",
    "deepseek_v2", "deepseek_v3", "glm4_moe", "phi3", "gpt_oss", "gpt2", "bert", "bitnet",
];

fn to_gguf(model: Model, options: &Options) -> Result<Model> {
    export::to_gguf(&REGISTRY, model, options).map(|mapped| mapped.model)
}

fn tokenizer_file() -> SideFile {
    let definition = json!({
        "added_tokens": [{"id": 3, "content": "<|end|>", "special": true}],
        "pre_tokenizer": {"type": "ByteLevel"},
        "model": {"vocab": {"a": 0, "b": 1, "ab": 2}, "merges": [["a", "b"]]},
    });
    json_file("tokenizer.json", &definition)
}

fn edit_file(model: &mut Model, name: &str, changes: Json) {
    let mut settings = Settings::read(model, name).unwrap();
    settings.0.extend(changes.as_object().unwrap().clone());
    model.side_files.retain(|file| file.name != name);
    model.side_files.push(json_file(name, &settings.0));
}

fn edit_tensors(model: &mut Model, edit: impl Fn(Tensor) -> Option<Tensor>) {
    let tensors = model.take_tensors();
    model.extend(tensors.into_iter().filter_map(edit).map(Ok)).unwrap();
}

/// Small whole numbers, which every change keeps exactly; ternary where the family wants that.
fn filled(slot: &slots::Slot, name: &str, shape: &[u64], seed: usize) -> Tensor {
    let spread = slot.steps.iter().find_map(|step| match step.operation {
        Operation::Custom { .. } => Some(3),
        // The one rate of decay whose logarithm is whole.
        Operation::Exp => Some(1),
        _ => None,
    });
    let count = shape.iter().product::<u64>() as usize;
    let values = (seed..seed + count).map(|index| (index % spread.unwrap_or(251)) as f32 - 1.0);
    Tensor::new(name, Type::F32, shape, Vec::from_iter(values.flat_map(f32::to_le_bytes))).unwrap()
}

/// The sizes that only some families have.
fn own_settings(model_type: &str) -> Json {
    match model_type {
        "deepseek_v2" | "deepseek_v3" | "glm4_moe" => json!({
            "num_local_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 6,
            "first_k_dense_replace": 1, "n_group": 3, "topk_group": 2, "kv_lora_rank": 5,
            "q_lora_rank": 7, "qk_nope_head_dim": 3, "qk_rope_head_dim": 2, "v_head_dim": 4,
            "norm_topk_prob": model_type != "deepseek_v2",
        }),
        "llama" => json!({"attention_bias": true, "mlp_bias": true}),
        "qwen3_5_text" | "qwen3_5_moe_text" => json!({
            "full_attention_interval": 2, "linear_key_head_dim": 3, "linear_value_head_dim": 3,
            "linear_num_key_heads": 2, "linear_num_value_heads": 6, "partial_rotary_factor": 1,
            "moe_intermediate_size": 6, "shared_expert_intermediate_size": 5,
        }),
        "gemma4_text" | "gemma4_unified_text" => json!({
            "num_hidden_layers": 3, "num_kv_shared_layers": 1,
            "layer_types": ["sliding_attention", "full_attention", "full_attention"],
            "global_head_dim": 8, "hidden_size_per_layer_input": 3, "enable_moe_block": true,
            "attention_k_eq_v": true, "num_global_key_value_heads": 2,
        }),
        _ => json!({}),
    }
}

/// A checkpoint of `model_type` that converts, with `changes` to its config after that.
fn checkpoint(model_type: &str, changes: Json) -> Model {
    let mut model = Model::new();
    let settings = json!({
        "model_type": model_type, "vocab_size": 6, "hidden_size": 8, "intermediate_size": 12,
        "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 32,
        "num_key_value_heads": if ["gpt2", "bert"].contains(&model_type) { 2 } else { 1 },
        "head_dim": 4, "query_pre_attn_scalar": 4, "num_local_experts": 11,
        "moe_intermediate_size": (model_type == "qwen3_moe").then_some(6), "norm_topk_prob": true,
        "sliding_window": 32, "hidden_act": if model_type == "bert" { "gelu" } else { "silu" },
        "tie_word_embeddings": model_type != "gpt_oss",
    });
    model.side_files = vec![json_file(SideFile::CONFIG, &settings), tokenizer_file()];
    if model_type == "bert" {
        edit_file(&mut model, SideFile::CONFIG, json!({"architectures": ["BertModel"]}));
    }
    edit_file(&mut model, SideFile::CONFIG, own_settings(model_type));
    let mut mapping = Mapping::of_checkpoint(&REGISTRY, &model).unwrap();
    let text = &mut mapping.parts[0];
    text.config.mtp_layers = u64::from(["glm4_moe", "qwen3_5_moe_text"].contains(&model_type));
    let mut slots = text.slots(4).unwrap();
    slots.retain(|slot| {
        slot.condition().and_then(|it| text.config.settings.flag(it)) != Some(false)
    });
    slots.extend((model_type == "gpt_oss").then(|| text.head_slot().unwrap()));
    let mut mapped = Model::new();
    for slot in slots.iter().filter(|slot| slot.alternative.is_none()) {
        for (name, shape) in &slot.targets {
            mapped.push(filled(slot, name, shape, mapped.tensors().len())).unwrap();
        }
    }
    let tensors = import::tensors(&mapped, &mut mapping);
    model.extend(tensors.unwrap().into_iter().map(Ok)).unwrap();
    edit_file(&mut model, SideFile::CONFIG, changes);
    model
}

fn contents(model: &Model) -> Vec<(String, Vec<u64>, Vec<u8>)> {
    let content =
        |t: &Tensor| (t.name().into(), t.shape.clone(), t.data().unwrap().to_vec().unwrap());
    model.tensors().iter().map(content).collect()
}

fn refusal(model: Model) -> Error {
    to_gguf(model, &Options::default()).unwrap_err()
}

#[test]
fn a_checkpoint_goes_there_and_back() {
    for model_type in MODEL_TYPES {
        let (original, options) = (checkpoint(model_type, json!({})), Options::default());
        let mapped = to_gguf(original.clone(), &options).unwrap();
        assert!(is_mapped(&mapped) && mapped.side_files.is_empty());
        let back = from_gguf(mapped.clone(), &options).unwrap();
        assert_eq!(contents(&back), contents(&original), "{model_type}");
        let again = to_gguf(back, &options).unwrap();
        assert_eq!(contents(&again), contents(&mapped));
        for key in ["tokenizer.ggml.tokens", "tokenizer.ggml.merges", ARCHITECTURE] {
            assert_eq!(again.metadata.get(key), Some(mapped.metadata.get(key).unwrap()));
        }
    }
}

#[test]
fn a_lost_setting_is_refused_by_name_until_allowed() {
    let irregular = ["full_attention", "sliding_attention"];
    let cases = [
        ("mistral", "sliding_window", json!({"sliding_window": 8})),
        ("mixtral", "sliding_window", json!({"sliding_window": 8})),
        (
            "qwen2",
            "sliding_window",
            json!({"sliding_window": 8, "use_sliding_window": true, "max_window_layers": 1}),
        ),
        ("qwen3_moe", "norm_topk_prob", json!({"norm_topk_prob": false})),
        ("gemma2", "query_pre_attn_scalar", json!({"query_pre_attn_scalar": 16})),
        ("gemma2", "final_logit_softcapping", json!({"final_logit_softcapping": null})),
        ("gemma3_text", "query_pre_attn_scalar", json!({"query_pre_attn_scalar": 16})),
        ("gemma3_text", "attn_logit_softcapping", json!({"attn_logit_softcapping": 50})),
        ("gpt_oss", "layer_types", json!({"layer_types": irregular})),
        ("gpt_oss", "swiglu_limit", json!({"swiglu_limit": 5})),
        ("llama", "per_layer_config", json!({"per_layer_config": {"0": {"hidden_act": "gelu"}}})),
        ("llama", "hidden_act", json!({"hidden_act": "gelu"})),
        ("llama", "partial_rotary_factor", json!({"partial_rotary_factor": 0.5})),
        ("llama", "rope_scaling", json!({"rope_scaling": {"type": "dynamic", "factor": 2}})),
        ("qwen3", "rope_scaling", json!({"rope_parameters": {"rope_type": "llama3"}})),
        ("smollm3", "no_rope_layers", json!({"no_rope_layers": [1, 0]})),
        ("smollm3", "no_rope_layers", json!({"no_rope_layer_interval": 2})),
        ("deepseek_v2", "topk_method", json!({"topk_method": "group_limited_greedy"})),
        ("deepseek_v2", "norm_topk_prob", json!({"norm_topk_prob": true})),
        ("deepseek_v3", "scoring_func", json!({"scoring_func": "softmax"})),
        ("deepseek_v3", "rope_interleave", json!({"rope_interleave": false})),
        ("deepseek_v3", "rope_scaling", json!({"rope_scaling": {"type": "yarn", "factor": 2}})),
        ("deepseek_v3", "rope_scaling", json!({"rope_scaling": {"type": "linear", "factor": 2}})),
        ("qwen3_5_text", "mrope_section", json!({"rope_parameters": {"mrope_section": [2, 0, 0]}})),
        (
            "gemma4_text",
            "use_bidirectional_attention",
            json!({"use_bidirectional_attention": "all"}),
        ),
        ("gemma4_text", "num_kv_shared_layers", json!({"num_kv_shared_layers": 2})),
        ("gemma4_text", "rope_scaling", json!({"rope_parameters": {"rope_type": "linear"}})),
        ("gpt2", "scale_attn_weights", json!({"scale_attn_weights": false})),
        ("bert", "position_embedding_type", json!({"position_embedding_type": "relative_key"})),
        ("bitnet", "hidden_act", json!({"hidden_act": "relu2"})),
    ];
    for (model_type, setting, changes) in cases {
        let model = checkpoint(model_type, changes);
        let error = refusal(model.clone());
        assert_eq!(error.kind(), ErrorKind::Refused);
        assert!(error.to_string().contains(&format!("`allow_loss` as {setting}")), "{error}");
        let options = Options { allow_loss: vec![setting.into()], ..Options::default() };
        let mapped = to_gguf(model.clone(), &options).unwrap();
        assert!(mapped.notes().iter().any(|note| note.starts_with(&format!("dropped {setting}"))));
        let [ours, theirs] = compare(&REGISTRY, model, mapped, &mut Vec::new()).unwrap();
        assert_eq!(contents(&ours), contents(&theirs));
        assert!(ours.metadata.get(setting).is_some());
    }
}

#[test]
fn a_setting_without_effect_is_ignored() {
    let cases = [
        ("qwen2", json!({"sliding_window": 8, "use_sliding_window": false})),
        ("qwen2", json!({"sliding_window": 8, "use_sliding_window": true, "max_window_layers": 2})),
        ("llama", json!({"sliding_window": 8, "rope_scaling": null, "attention_dropout": 0.5})),
        ("gpt_oss", json!({"swiglu_limit": 7})),
        // transformers does not read these for these classes.
        ("gemma2", json!({"sliding_window_pattern": 1, "hidden_act": "relu"})),
        ("mixtral", json!({"moe_intermediate_size": 3, "made_up": true})),
        ("bert", json!({"head_dim": 3, "num_key_value_heads": 1})),
    ];
    for (model_type, changes) in cases {
        let keys = |changes| {
            to_gguf(checkpoint(model_type, changes), &Options::default()).unwrap().metadata
        };
        assert_eq!(keys(changes), keys(json!({})));
    }
}

#[test]
fn an_unknown_class_is_named_with_the_nearest_family_and_a_way_round() {
    let cases = [("gpt2", "ZzzForCausalLM", "(gpt2)"), ("llama", "LlamaishForCausalLM", "(llama)")];
    for (tensors, class, nearest) in cases {
        let unknown = json!({"architectures": [class], "model_type": "zzz"});
        let error = refusal(checkpoint(tensors, unknown));
        assert_eq!(error.rule(), Some("arch.unknown"));
        let parts = [class, nearest, "convert_hf_to_gguf.py", "--quant"];
        assert!(parts.iter().all(|part| error.to_string().contains(part)), "{error}");
    }
}

#[test]
fn tensors_that_do_not_fit_are_errors() {
    let fault = |model_type, name: &str, edit: &dyn Fn(Tensor) -> Option<Tensor>| {
        let mut model = checkpoint(model_type, json!({}));
        edit_tensors(
            &mut model,
            |tensor| if tensor.name() == name { edit(tensor) } else { Some(tensor) },
        );
        let error = refusal(model);
        assert_eq!(error.tensor(), Some(name), "{error}");
        error.rule().unwrap().to_owned()
    };
    let of = |dtype, shape: &[u64]| Tensor::new(LAYER, dtype, shape, [0; 96]).ok();
    assert_eq!(fault("llama", LAYER, &|_| None), "arch.missing");
    assert_eq!(
        fault("qwen3_moe", "model.layers.0.mlp.experts.4.up_proj.weight", &|_| None),
        "arch.missing"
    );
    assert_eq!(fault("llama", LAYER, &|t| Some(Tensor { shape: vec![8, 12], ..t })), "arch.shape");
    assert_eq!(fault("llama", LAYER, &|_| of(Type::U8, &[12, 8])), "arch.packed");

    let mut model = checkpoint("llama", json!({}));
    model.push(model.tensor(LAYER).unwrap().renamed("model.layers.2.mlp.up_proj.weight")).unwrap();
    assert_eq!(refusal(model).rule(), Some("arch.unmapped"));
    let untied = refusal(checkpoint("llama", json!({"tie_word_embeddings": false})));
    assert_eq!(untied.tensor(), Some("lm_head.weight"));
}

#[test]
fn a_head_is_dropped_only_if_it_is_the_embeddings() {
    let with_head = |model_type, amount: f32| {
        let mut model = checkpoint(model_type, json!({}));
        let embeddings = model.tensor("model.embed_tokens.weight").unwrap();
        let values =
            embeddings.to_f32().unwrap().into_iter().flat_map(|x| f32::to_le_bytes(x + amount));
        let head = Tensor::new("lm_head.weight", Type::F32, &[6, 8], Vec::from_iter(values));
        model.push(head.unwrap()).unwrap();
        to_gguf(model, &Options::default()).map(|mapped| mapped.get("output.weight").is_some())
    };
    assert!(with_head("llama", 1.0).unwrap());
    assert!(!with_head("gemma2", 0.0).unwrap());
    assert!(with_head("gemma2", 1.0).unwrap_err().to_string().contains("tie_word_embeddings"));
}

#[test]
fn tokens_without_a_row_are_refused_unless_they_were_added() {
    let mut model = checkpoint("llama", json!({}));
    edit_file(&mut model, "added_tokens.json", json!({"<a>": 4, "<b>": 5, "<image>": 6}));
    assert!(to_gguf(model.clone(), &Options::default()).unwrap().notes()[0].contains("<image>"));
    edit_file(&mut model, "tokenizer.json", json!({"model": {"vocab": {"a": 4_000_000_000_u32}}}));
    assert!(refusal(model).to_string().contains("`allow_loss` as vocab_size"));
}

#[test]
fn the_way_back_lists_the_keys_that_it_drops() {
    let mut mapped = to_gguf(checkpoint("llama", json!({})), &Options::default()).unwrap();
    mapped.metadata.set("llama.tensor_data_layout", "reference");
    let back = from_gguf(mapped, &Options::default()).unwrap();
    assert_eq!(
        back.notes(),
        [
            "not carried into a checkpoint: general.name, general.size_label, llama.tensor_data_layout"
        ]
    );
}

#[test]
fn the_way_back_refuses_keys_that_no_config_gives() {
    use crate::model::{Array, Value};
    let cases: [(_, _, Value); 7] = [
        ("granite", "granite.rope.scaling.finetuned", false.into()),
        ("deepseek_v2", "deepseek2.expert_weights_norm", true.into()),
        ("deepseek_v3", "deepseek2.nextn_predict_layers", 1_u32.into()),
        ("glm4_moe", "glm4moe.expert_gating_func", 1_u32.into()),
        ("gemma4_text", "gemma4.rope.scaling.factor", 2.0_f32.into()),
        ("gemma4_text", "gemma4.feed_forward_length", Array::from_iter([12, 6, 12_i32]).into()),
        (
            "gemma4_text",
            "gemma4.attention.sliding_window_pattern",
            Array::from_iter([true; 3]).into(),
        ),
    ];
    for (model_type, key, value) in cases {
        let mut mapped = to_gguf(checkpoint(model_type, json!({})), &Options::default()).unwrap();
        mapped.metadata.set(key, value);
        let error = from_gguf(mapped, &Options::default()).unwrap_err();
        assert!(error.rule() == Some("arch.key") && error.to_string().contains(key), "{error}");
    }
}

#[test]
fn groups_of_experts_are_written_only_where_they_narrow_the_choice() {
    let groups = |model_type, changes| {
        let mapped = to_gguf(checkpoint(model_type, changes), &Options::default()).unwrap();
        mapped.metadata.unsigned("deepseek2.expert_group_count")
    };
    assert_eq!(groups("deepseek_v3", json!({})), Some(3));
    assert_eq!(groups("deepseek_v3", json!({"topk_group": 3})), None);
    assert_eq!(groups("deepseek_v2", json!({"topk_method": "greedy"})), None);
}

#[test]
fn an_adapter_does_not_cross_a_split() {
    let cases = [
        ("deepseek_v3", "layers.0.self_attn.kv_b_proj.weight"),
        ("gpt_oss", "layers.0.mlp.experts.gate_up_proj"),
    ];
    for (model_type, name) in cases {
        let model = checkpoint(model_type, json!({}));
        let (places, rows) = (places(&model).unwrap(), model.tensor(&format!("model.{name}")));
        let crossed = places.of_hugging_face(name).unwrap().0[0].reorder(rows.unwrap(), true);
        assert_eq!(crossed.unwrap_err().rule(), Some("lora.target"));
    }
}

#[test]
fn no_value_of_a_setting_or_key_panics() {
    let values = json!([0, 3, -0.5, 4_294_967_295_u32, "x", null, []]);
    let ropes = ["linear", "yarn", "llama3", "longrope"];
    let (options, mut refused) = (Options::default(), 0);
    for (model_type, rope) in MODEL_TYPES.iter().zip(ropes.iter().cycle()) {
        let sound = checkpoint(model_type, json!({}));
        let names = Mapping::of_checkpoint(&REGISTRY, &sound)
            .unwrap()
            .text()
            .settings
            .0
            .clone()
            .into_iter()
            .map(|(name, _)| name);
        let others =
            ["layer_types", "sliding_window_pattern", "partial_rotary_factor", "text_config"];
        let names = Vec::from_iter(names.chain(others.map(String::from)));
        for value in values.as_array().unwrap() {
            let scaling = json!({"rope_type": rope, "factor": value, "long_factor": value});
            let changes = names.iter().map(|name| json!({name: value}));
            for changes in changes.chain([json!({"rope_scaling": scaling})]) {
                let mut model = sound.clone();
                edit_file(&mut model, SideFile::CONFIG, changes);
                refused += usize::from(to_gguf(model, &options).is_err());
            }
        }
        let mapped = to_gguf(sound, &options).unwrap();
        for (key, _) in mapped.metadata.iter() {
            let values = [0_u32.into(), 3_u32.into(), u64::MAX.into(), f32::NAN.into(), "x".into()];
            for value in values.map(Some::<crate::model::Value>).into_iter().chain([None]) {
                let mut model = mapped.clone();
                model.metadata.remove(key);
                value.into_iter().for_each(|value| model.metadata.set(key, value));
                refused += usize::from(from_gguf(model, &options).is_err());
            }
        }
    }
    assert!(refused > 500);
}

#[test]
fn an_adapter_follows_the_order_of_its_weight() {
    let cases = [
        ("llama", "layers.0.self_attn.q_proj.weight"),
        ("qwen3_5_text", "layers.0.linear_attn.in_proj_qkv.weight"),
        ("qwen3_5_text", "layers.0.linear_attn.out_proj.weight"),
    ];
    for (model_type, name) in cases {
        let model = checkpoint(model_type, json!({}));
        let (places, weight) =
            (places(&model).unwrap(), model.tensor(&format!("model.{name}")).unwrap());
        let place = places.of_hugging_face(name).unwrap().0[0];
        let mapped = to_gguf(model.clone(), &Options::default()).unwrap();
        let values = |tensor: &Tensor| tensor.to_f32().unwrap();
        let cross = |tensor: &Tensor, to_gguf| {
            place.reorder_columns(&place.reorder(tensor, to_gguf)?, to_gguf)
        };
        let there = cross(weight, true).unwrap();
        assert_ne!(values(&there), values(weight));
        assert_eq!(values(&there), values(mapped.tensor(&place.gguf).unwrap()));
        assert_eq!(values(&cross(&there, false).unwrap()), values(weight));
    }
}

/// Llama with a second stack, which has the rules `second`.
fn two_stacks(second: &'static [&'static [Rule]]) -> (&'static Registry, Model) {
    let llama = FAMILIES.iter().find(|it| it.classes.contains(&"LlamaForCausalLM")).unwrap();
    let components = vec![
        Component { ..llama.components[0] },
        Component {
            config: &["decoder"],
            prefix: "decoder.",
            stack: ["block.", "dec.blk."],
            key_prefix: "decoder.",
            rules: second,
            head: Head::None,
            ..llama.components[0]
        },
    ];
    let family: &Family = Box::leak(Box::new(Family { components: components.leak(), ..**llama }));
    let registry = Box::leak(Box::new(Registry { families: vec![family].leak(), ..REGISTRY }));
    let decoder = json!({
        "num_hidden_layers": 1, "hidden_size": 2, "num_attention_heads": 1, "vocab_size": 6,
    });
    let mut model = checkpoint("llama", json!({"decoder": decoder}));
    let values = Vec::from_iter([1.0, 2.0].into_iter().flat_map(f32::to_le_bytes));
    model
        .push(Tensor::new("decoder.block.0.norm.weight", Type::F32, &[2], values).unwrap())
        .unwrap();
    (registry, model)
}

const NORM: Rule = rule("#.norm", "#.attn_norm", &[Dim::Hidden]);

#[test]
fn each_component_has_its_own_settings_names_and_keys() {
    const RULES: &[&[Rule]] = &[&[NORM.with(&[Operation::Scale(2.0), Operation::Add(1.0)])]];
    let (registry, model) = two_stacks(RULES);
    let mapped = export::to_gguf(registry, model, &Options::default()).unwrap().model;
    assert_eq!(mapped.tensor("dec.blk.0.attn_norm.weight").unwrap().to_f32().unwrap(), [3.0, 5.0]);
    let layers = ["llama.block_count", "llama.decoder.block_count"];
    assert_eq!(layers.map(|key| mapped.metadata.unsigned(key)), [Some(2), Some(1)]);

    let back = import::from_gguf(registry, mapped, &Options::default()).unwrap();
    assert_eq!(back.tensor("decoder.block.0.norm.weight").unwrap().to_f32().unwrap(), [1.0, 2.0]);
    let config = back.config().unwrap().unwrap();
    assert_eq!([&config["hidden_size"], &config["decoder"]["hidden_size"]], [8, 2]);
}

#[test]
fn custom_code_without_an_inverse_refuses_the_way_back() {
    const CUSTOM: Operation = code(&[&[Dim::Hidden]], |tensors, _| Ok(tensors));
    const RULES: &[&[Rule]] = &[&[NORM.with(&[CUSTOM])]];
    let (registry, model) = two_stacks(RULES);
    let mapped = export::to_gguf(registry, model, &Options::default()).unwrap().model;
    let error = import::from_gguf(registry, mapped, &Options::default()).unwrap_err();
    assert_eq!(error.rule(), Some("arch.inverse"));
}

#[test]
fn a_field_that_the_family_does_not_classify_stops_it() {
    let start = r#""llama": {"aliases": {}, "defaults": {"#;
    let classes = REGISTRY.classes.replace(start, &format!(r#"{start}"new_field": 1, "#)).leak();
    let registry = Box::leak(Box::new(Registry { classes, ..REGISTRY }));
    let refusal = export::to_gguf(registry, checkpoint("llama", json!({})), &Options::default());
    assert!(refusal.err().unwrap().to_string().contains("new_field"));
}

#[test]
fn every_order_of_four_axes_moves_each_element_to_its_place() {
    let shape = [2, 3, 4, 5];
    let tensor = from_values(&shape, (0..120).map(|index| index as f32)).unwrap();
    let strides = [60, 20, 5, 1];
    let orders = (0..256).map(|digits: usize| [0, 2, 4, 6].map(|shift| digits >> shift & 3));
    for axes in orders.filter(|axes| (0..4).all(|axis| axes.contains(&axis))) {
        let mut expected = vec![0.0];
        for axis in axes {
            let along =
                |start: f32| (0..shape[axis]).map(move |at| start + (at * strides[axis]) as f32);
            expected = expected.into_iter().flat_map(along).collect();
        }
        let permuted = permute(&tensor, &axes).unwrap();
        assert_eq!(permuted.shape, axes.map(|axis| shape[axis]));
        assert_eq!(permuted.to_f32().unwrap(), expected, "{axes:?}");
    }
}

#[test]
fn every_field_of_every_config_class_is_classified() {
    let texts = REGISTRY.families.iter().flat_map(|family| family.components);
    let all = texts.chain(REGISTRY.projectors.iter().flat_map(|projector| projector.components));
    let faults = all.filter_map(|component| {
        let configured = configured::Configured::new(&REGISTRY, component, &Settings::default());
        Some(format!("{}: {}", component.model_type, configured.err()?))
    });
    assert_eq!(Vec::from_iter(faults), [""; 0]);
}
