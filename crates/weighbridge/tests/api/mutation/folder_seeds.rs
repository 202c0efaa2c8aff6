//! Sound inputs for the targets that take a folder.

use std::fs;
use std::sync::LazyLock;

use serde_json::{Value as Json, json};
use weighbridge::{ConvertOptions, Format, Type};

use super::seeds::{in_pieces, unpadded, with_keys};
use super::targets::exercise::options;
use super::targets::input::{Folder, NEXT_FILE, NEXT_FOLDER, PAGE};
use crate::support::{bytes_of, bytes_with, files_in, model_of, random};

pub fn file(name: &str, content: impl AsRef<[u8]>) -> Vec<u8> {
    [NEXT_FILE, name.as_bytes(), b"\n", content.as_ref()].concat()
}

pub fn json_file(name: &str, content: Json) -> Vec<u8> {
    file(name, content.to_string())
}

pub fn shards() -> Vec<Vec<u8>> {
    let sharded = |name: &str, options: ConvertOptions| {
        let folder = Folder::new(&[]);
        weighbridge::convert(&with_keys(), folder.path(name), &options.max_shard_size(8)).unwrap();
        let files = files_in(&folder.path("")).into_iter().flat_map(|name| {
            let bytes = fs::read(folder.path(&name)).unwrap();
            match name.rsplit('.').next() {
                Some("safetensors") => file(&name, in_pieces(&bytes)),
                Some("zt") => file(&name, unpadded(&bytes)),
                _ => file(&name, bytes),
            }
        });
        Vec::from_iter(files)
    };
    let options = ConvertOptions::new().sync(false);
    let whole = bytes_of(&with_keys(), Format::GGUF);
    let (front, back) = whole.split_at(40);
    vec![
        sharded("model.safetensors", options.clone()),
        sharded("model.gguf", options.clone()),
        sharded("model.zt", options.align(PAGE as u64)),
        [file("model.gguf.part1of2", front), file("model.gguf.part2of2", back)].concat(),
    ]
}

pub fn records() -> Vec<Vec<u8>> {
    let home = json!({"Written": {"file": 0, "offset": 4096, "len": 8, "compressed": false}});
    let receipt = json!({"sha256": null, "blobs": [[home, "xxh3:0000000000000000"]]});
    let layer = |kind: &str| {
        let digest = format!("sha256:{}", "0".repeat(64));
        json!({"mediaType": format!("application/vnd.ollama.image.{kind}"), "digest": digest})
    };
    let manifest = json!({"layers": [layer("model"), layer("adapter")]});
    let journal = json!([["old"], ["model.safetensors"]]);
    [format!("r{receipt}"), format!("j{journal}"), format!("m{manifest}")].map(Vec::from).into()
}

/// One of each kind that the mapping reads.
pub fn tokenizers() -> [Vec<u8>; 6] {
    let added = json!([{"id": 3, "content": "<s>", "special": true}]);
    let frame = json!({
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
    });
    let (vocab, merges) = (json!({"a": 0, "b": 1, "ab": 2}), json!([["a", "b"]]));
    let settings = json!({
        "bos_token": "<s>", "eos_token": {"content": "<s>"}, "add_bos_token": true,
        "added_tokens_decoder": {"3": {"content": "<s>", "special": true}},
        "chat_template": [{"name": "default", "template": "{{x}}"}],
    });
    let byte_level = json!({
        "added_tokens": added, "normalizer": {"type": "NFC"}, "post_processor": frame,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "ByteLevel"}]},
        "model": {"vocab": vocab, "merges": merges},
    });
    let pieces = json!({
        "pre_tokenizer": {"type": "Metaspace", "prepend_scheme": "first"},
        "model": {"type": "BPE", "byte_fallback": true, "vocab": vocab, "merges": ["a b"]},
    });
    let words = json!({
        "normalizer": {"type": "BertNormalizer", "lowercase": true},
        "model": {"continuing_subword_prefix": "##", "vocab": {"a": 0, "##b": 1}},
    });
    let sentencepiece = b"\x0a\x0c\x0a\x03<s>\x15\0\0\x80\xbf\x18\x03\x0a\x03\x0a\x01a\
        \x12\x02\x18\x02\x1a\x02\x18\0";
    [
        [json_file("tokenizer.json", byte_level), json_file("tokenizer_config.json", settings)],
        [json_file("tokenizer.json", pieces), file("chat_template.jinja", "{{x}}")],
        [json_file("tokenizer.json", words), json_file("special_tokens_map.json", json!({}))],
        [file("tokenizer.model", sentencepiece), json_file("added_tokens.json", json!({"z": 3}))],
        [json_file("vocab.json", vocab), file("merges.txt", "#version: 0.2\na b\n")],
        [file("vocab.txt", "[PAD]\n[CLS]\na\n##b\n"), file("generation_config.json", "{}")],
    ]
    .map(|files| files.concat())
}

pub fn config(family: &str) -> Json {
    let scaling = match family {
        "llama" => json!({"rope_type": "llama3", "factor": 8.0}),
        "qwen2" => json!({"type": "yarn", "factor": 4, "original_max_position_embeddings": 2}),
        "phi3" => json!({"type": "longrope", "long_factor": [2], "short_factor": [1]}),
        _ => Json::Null,
    };
    let experts = if family == "qwen3_moe" { "num_experts" } else { "num_local_experts" };
    json!({
        "model_type": family, "vocab_size": 4, "hidden_size": 4, "intermediate_size": 6,
        "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 2,
        "max_position_embeddings": 8, "query_pre_attn_scalar": 2, "sliding_window": 8,
        experts: 2, "num_experts_per_tok": 1, "moe_intermediate_size": 6, "norm_topk_prob": true,
        "hidden_act": if family == "bert" { "gelu" } else { "silu" }, "rope_scaling": scaling,
    })
}

/// The tensors that a checkpoint with these files needs, learnt from the mapping's refusals.
pub fn tensors_for(files: &[u8]) -> Vec<u8> {
    let mut lines = vec!["unknown F32 1".to_owned()];
    loop {
        let tensors = file("tensors", lines[usize::from(lines.len() > 1)..].join("\n"));
        let model = Folder::new(&[files, &tensors].concat()).open().unwrap();
        let Err(error) = bytes_with(&model, Format::GGUF, &options()) else {
            return tensors;
        };
        let before = lines.clone();
        for fault in error.causes().iter().chain([&error]) {
            let (Some(name), text) = (fault.tensor(), fault.to_string()) else { continue };
            let axes = match text.split_once("the settings give [") {
                Some((_, rest)) => rest.split(']').next().unwrap().replace(',', ""),
                // The embeddings' rows outrank the config, so the first guess is its vocabulary.
                None if fault.rule() == Some("arch.missing") => "4".into(),
                None => continue,
            };
            lines.retain(|line| !line.starts_with(&format!("{name} ")));
            lines.push(format!("{name} F32 {axes}"));
        }
        assert_ne!(lines, before, "{error}");
    }
}

/// A checkpoint of each kind of mapping, with the tokenizers in turn.
pub fn checkpoints() -> Vec<Vec<u8>> {
    const FAMILIES: [&str; 10] = [
        "llama",
        "mixtral",
        "bert",
        "phi3",
        "gpt2",
        "qwen2",
        "gpt_oss",
        "gemma3_text",
        "qwen3_moe",
        "gemma2",
    ];
    static MADE: LazyLock<Vec<Vec<u8>>> = LazyLock::new(|| {
        let checkpoint = |(family, tokenizer)| {
            let files = [json_file("config.json", config(family)), tokenizer].concat();
            [tensors_for(&files), files].concat()
        };
        FAMILIES.into_iter().zip(tokenizers().into_iter().cycle()).map(checkpoint).collect()
    });
    MADE.clone()
}

pub fn mapping() -> Vec<Vec<u8>> {
    checkpoints()
}

pub fn card() -> Vec<Vec<u8>> {
    let block = "Qwen/Qwen3-30B-A3B-Instruct-v1.5
---
license: apache-2.0
language: &all
\t- no
\t- 'en'
tags: *all
base_model: https://huggingface.co/bigscience/bloom-7b1
description: >-
  Folded
  text
---
# Café
";
    let flow = r#"mixtral-8x7B-mini-fp16
---
{license: "mit\u0021", version: ~, datasets: [a/b-1_5k, {name: x, url: y}], model_name: !!str z}
---"#;
    vec![block.into(), flow.into()]
}

pub fn adapter() -> Vec<Vec<u8>> {
    const Q: &str = "base_model.model.model.layers.0.self_attn.q_proj";
    let peft = |use_dora: bool, more: &str| {
        let config = json!({
            "peft_type": "LORA", "r": 2, "lora_alpha": 4, "use_dora": use_dora, "use_rslora": true,
            "rank_pattern": {"q_.roj": 1}, "alpha_pattern": {"q_proj": 8},
            "modules_to_save": ["norm"], "init_lora_weights": "gaussian", "fan_in_fan_out": false,
        });
        let pair = format!("{Q}.lora_A.weight F32 1 4\n{Q}.lora_B.weight F32 4 1\n{more}");
        [json_file("adapter_config.json", config), file("tensors", pair)].concat()
    };
    let fucina = [
        file("tensors", "layers.0.q.lora_a F32 1 4\nlayers.0.q.lora_b F32 4 1"),
        json_file(
            "trainer_state.json",
            json!({
                "format": "fucina.training_checkpoint", "version": 1, "step": 0, "seed": 0,
                "lora_rank": 1, "lora_alpha": 2,
            }),
        ),
    ];
    let factor = |half, shape| random(&format!("blk.0.attn_q.weight.{half}"), Type::F32, shape);
    let mut ggml = model_of([factor("lora_a", &[1, 4]), factor("lora_b", &[4, 1])]);
    for (key, value) in [("general.type", "adapter"), ("adapter.type", "lora")] {
        ggml.metadata_mut().set(key, value);
    }
    ggml.metadata_mut().set("adapter.lora.alpha", 2.0_f32);

    let base = checkpoints().swap_remove(0);
    let mapped = file("base.gguf", bytes_of(&Folder::new(&base).open().unwrap(), Format::GGUF));
    let pairs = [
        (peft(false, "base_model.model.model.norm.weight F32 4"), &base),
        (peft(false, ""), &mapped),
        (fucina.concat(), &mapped),
        (file("adapter.gguf", bytes_of(&ggml, Format::GGUF)), &mapped),
        (peft(true, &format!("{Q}.lora_magnitude_vector F32 4")), &base),
    ];
    pairs.map(|(adapter, base)| [&adapter, NEXT_FOLDER, base].concat()).into()
}
