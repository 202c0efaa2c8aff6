//! Hand-sized merges with exact results, and one case for each refusal.

use serde_json::json;

use super::*;
use crate::model::SideFile;

const Q: &str = "model.layers.0.self_attn.q_proj.weight";
const EMBED: &str = "model.embed_tokens.weight";

fn tensor(name: &str, shape: &[u64], values: &[f32]) -> Tensor {
    let count = shape.iter().product::<u64>() as usize;
    let bytes = values.iter().cycle().take(count).flat_map(|value| value.to_le_bytes());
    Tensor::new(name, Type::F32, shape, Vec::from_iter(bytes)).unwrap()
}

fn model(tensors: impl IntoIterator<Item = Tensor>) -> Model {
    let mut model = Model::new();
    model.extend(tensors.into_iter().map(Ok)).unwrap();
    model
}

fn with_file(mut model: Model, name: &str, content: impl ToString) -> Model {
    model.side_files.push(SideFile::inline(name, content.to_string()));
    model
}

fn base() -> Model {
    model([tensor(Q, &[2, 32], &[1.0]), tensor(EMBED, &[3, 2], &[1.0])])
}

/// Adds `[1, 2]ᵀ · [1, …]` to `Q`.
fn pair() -> Vec<Tensor> {
    let name = |half| format!("base_model.model.{}", Q.replace("weight", half));
    vec![
        tensor(&name("lora_A.weight"), &[1, 32], &[1.0]),
        tensor(&name("lora_B.weight"), &[2, 1], &[1.0, 2.0]),
    ]
}

fn peft(tensors: Vec<Tensor>, settings: serde_json::Value) -> Model {
    let mut config = json!({"peft_type": "LORA", "r": 1, "lora_alpha": 1});
    config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    with_file(model(tensors), peft::CONFIG, config)
}

fn saving(name: &str, shape: &[u64], value: f32, settings: serde_json::Value) -> Model {
    peft([pair(), vec![tensor(name, shape, &[value])]].concat(), settings)
}

fn merged(base: Model, adapters: &[Lora]) -> Result<Model> {
    merge(base, schemes::decoded, adapters, Afterwards::Stored, &arch::Options::default())
}

fn values(model: &Model, name: &str) -> Vec<f32> {
    model.tensor(name).unwrap().to_f32().unwrap()
}

fn rule(base: Model, adapter: &Model) -> String {
    merged(base, &[Lora::new(adapter)]).unwrap_err().rule().unwrap().to_owned()
}

#[test]
fn adapters_add_up_each_with_its_scale() {
    let (plain, patterned) =
        (peft(pair(), json!({})), peft(pair(), json!({"alpha_pattern": {"q_.roj": 8}})));
    let model = merged(base(), &[Lora::new(&plain).scale(-0.5), Lora::new(&patterned)]).unwrap();
    assert_eq!(values(&model, Q), [[8.5; 32], [16.0; 32]].concat());
    assert_eq!(model.tensors().len(), 2);
}

#[test]
fn a_setting_that_is_not_implemented_is_refused_by_name() {
    let settings = json!({
        "lora_bias": true, "layer_replication": [[0, 1]],
        "alora_invocation_tokens": [5], "use_qalora": true,
        "init_lora_weights": "pissa_niter_4", "peft_type": "IA3", "arrow_config": {"top_k": 3},
    });
    for (name, value) in settings.as_object().unwrap() {
        let error = merged(base(), &[Lora::new(&peft(pair(), json!({name: value})))]).unwrap_err();
        assert_eq!(error.rule(), Some("lora.option"));
        assert!(error.to_string().contains(name), "{error}");
    }
    let off = json!({"lora_bias": false, "layer_replication": null, "use_later": false, "tag": 1});
    let adapter = [Lora::new(&peft(pair(), off))];
    assert_eq!(merged(base(), &adapter).unwrap_err().rule(), Some("lora.option"));
    let options = arch::Options { allow_loss: vec!["tag".into()], ..Default::default() };
    let model = merge(base(), schemes::decoded, &adapter, Afterwards::Stored, &options).unwrap();
    assert_eq!(model.notes(), ["ignored the unknown setting 'tag' of adapter_config.json"]);
}

#[test]
fn an_adapter_that_does_not_fit_is_refused() {
    let [a, b] = <[Tensor; 2]>::try_from(pair()).unwrap();
    let elsewhere = pair().into_iter().map(|t| t.renamed(&t.name.replace("q_proj", "z_proj")));
    let extra = |piece| vec![a.clone(), b.clone(), b.renamed(&b.name.replace("B.weight", piece))];
    let cases = [
        ("lora.pair", peft(vec![a.clone()], json!({}))),
        ("lora.pair", peft(vec![b.clone()], json!({}))),
        ("lora.pair", peft(pair(), json!({"use_dora": true}))),
        ("lora.tensor", peft(extra("B.bias"), json!({}))),
        ("lora.config", peft(extra("magnitude_vector"), json!({}))),
        ("lora.config", peft(pair(), json!({"r": 2}))),
        ("lora.config", peft(pair(), json!({"rank_pattern": {"(": 1}}))),
        ("lora.config", model(pair())),
        ("lora.target", peft(elsewhere.collect(), json!({}))),
        ("lora.target", saving("score.weight", &[2], 1.0, json!({}))),
        ("lora.shape", saving(Q, &[2, 31], 1.0, json!({}))),
        ("lora.shape", saving(EMBED, &[3, 3], 1.0, json!({}))),
        ("lora.shape", peft(vec![a.clone(), tensor(&b.name, &[3, 1], &[1.0])], json!({}))),
        ("lora.shape", peft(vec![a.clone(), tensor(&b.name, &[], &[1.0])], json!({}))),
        ("lora.empty", base()),
    ];
    for (index, (expected, adapter)) in cases.into_iter().enumerate() {
        assert_eq!(rule(base(), &adapter), expected, "case {index}");
    }
}

#[test]
fn a_diverged_adapter_is_refused_as_it_is_read() {
    for spoilt in 0..2 {
        let mut tensors = pair();
        tensors[spoilt] = tensor(&tensors[spoilt].name, &tensors[spoilt].shape, &[1.0, f32::NAN]);
        let model = merged(base(), &[Lora::new(&peft(tensors, json!({})))]).unwrap();
        assert_eq!(model.tensor(Q).unwrap().to_f32().unwrap_err().rule(), Some("lora.non_finite"));
    }
}

#[test]
fn a_quantized_base_keeps_its_type_once_that_is_allowed() {
    let base = model([tensor(Q, &[2, 32], &[127.0]).cast(Type::Q8_0).unwrap()]);
    let adapter = peft(pair(), json!({"lora_alpha": 127}));
    assert_eq!(rule(base.clone(), &adapter), "lora.quantized_base");
    let model = merged(base, &[Lora::new(&adapter).allow_requantize(true)]).unwrap();
    assert_eq!(model.tensor(Q).unwrap().dtype, Type::Q8_0);
    assert_eq!(values(&model, Q), [[254.0; 32], [381.0; 32]].concat());
}

#[test]
fn a_saved_copy_unties_the_head_and_a_shared_one_does_not() {
    let config = json!({"architectures": ["XForCausalLM"], "vocab_size": 3});
    let base = with_file(base(), "config.json", config);
    let config = |model: &Model| {
        model.side_file("config.json").unwrap().json::<serde_json::Value>().unwrap()
    };

    let grown =
        merged(base.clone(), &[Lora::new(&saving(EMBED, &[4, 2], 2.0, json!({})))]).unwrap();
    assert_eq!((values(&grown, EMBED), grown.tensors().len()), (vec![2.0; 8], 2));
    assert_eq!(config(&grown), json!({"architectures": ["XForCausalLM"], "vocab_size": 4}));

    let copy = json!({"modules_to_save": ["embed_tokens"]});
    let untied =
        merged(base.clone(), &[Lora::new(&saving(EMBED, &[3, 2], 2.0, copy.clone()))]).unwrap();
    assert_eq!(
        (values(&untied, EMBED), values(&untied, "lm_head.weight")),
        (vec![2.0; 6], vec![1.0; 6])
    );
    assert_eq!(config(&untied)["tie_word_embeddings"], false);
    // The head would have fewer rows than the embeddings.
    assert_eq!(rule(base, &saving(EMBED, &[4, 2], 2.0, copy)), "lora.shape");
}

#[test]
fn two_adapters_may_save_one_tensor_only_with_equal_values() {
    let lora = |value| Lora::new(&saving(EMBED, &[3, 2], value, json!({})));
    assert_eq!(values(&merged(base(), &[lora(2.0), lora(2.0)]).unwrap(), EMBED), [2.0; 6]);
    assert_eq!(merged(base(), &[lora(2.0), lora(3.0)]).unwrap_err().rule(), Some("lora.conflict"));
}

#[test]
fn no_file_of_the_base_outranks_the_adapters() {
    let settings = json!({"eos_token": "old", "chat_template": "old"});
    let base = with_file(
        with_file(base(), "tokenizer_config.json", settings),
        "special_tokens_map.json",
        "{}",
    );
    let files = |brought: &[(&str, &str)]| {
        let adapter = brought
            .iter()
            .fold(peft(pair(), json!({})), |model, file| with_file(model, file.0, file.1));
        let model = merged(base.clone(), &[Lora::new(&adapter)]).unwrap();
        let text = |file: &SideFile| file.text().unwrap().replace([' ', '\n', '"'], "");
        Vec::from_iter(model.side_files.iter().map(|file| format!("{}={}", file.name, text(file))))
    };
    assert_eq!(
        files(&[("chat_template.jinja", "new"), ("README.md", "")]),
        [
            "chat_template.jinja=new",
            "special_tokens_map.json={}",
            "tokenizer_config.json={eos_token:old}"
        ]
    );
    assert_eq!(
        files(&[("tokenizer.json", "new"), ("tokenizer_config.json", r#"{"eos_token": "new"}"#)]),
        ["tokenizer.json=new", "tokenizer_config.json={eos_token:new,chat_template:old}"]
    );
}

#[test]
fn a_gguf_adapter_changes_each_expert_of_a_stack() {
    let name = "blk.0.ffn_up_exps.weight";
    let a = tensor(&format!("{name}.lora_a"), &[2, 1, 2], &[1.0, 2.0, 3.0, 4.0]);
    let mut adapter = model([a, tensor(&format!("{name}.lora_b"), &[2, 1, 1], &[1.0, 10.0])]);
    adapter.metadata.set("general.type", "adapter");
    adapter.metadata.set("adapter.type", "lora");
    adapter.metadata.set("general.architecture", "one");
    adapter.metadata.set(suffixed::ALPHA, 2.0_f32);
    let mut base = model([tensor(name, &[2, 1, 2], &[0.5])]);
    assert_eq!(
        values(&merged(base.clone(), &[Lora::new(&adapter)]).unwrap(), name),
        [2.5, 4.5, 60.5, 80.5]
    );
    assert_eq!(rule(model([tensor(name, &[1, 2], &[0.5])]), &adapter), "lora.shape");
    assert_eq!(rule(model([tensor(name, &[3, 1, 2], &[0.5])]), &adapter), "lora.shape");
    base.metadata.set("general.architecture", "another");
    assert_eq!(rule(base, &adapter), "lora.target");
}
