//! Every kind of side file gives the same result however it was saved, or names the cause.

use serde_json::json;
use weighbridge::checkpoint::{Algorithm, Checkpoint, Frame, Optimizer, TrainerState};
use weighbridge::{Model, Tensor, Type};

use crate::command::Shell;

const MAPPED: &str = "convert m - --format gguf";
const MERGES: &str = "convert merges - --format gguf";
const WORDS: &str = "convert words - --format gguf";

/// Each file, and a command whose output it bears on.
const KINDS: [(&str, &str); 18] = [
    ("m/config.json", MAPPED),
    ("m/generation_config.json", MAPPED),
    ("m/model.safetensors.index.json", MAPPED),
    ("m/tokenizer.json", MAPPED),
    ("m/tokenizer_config.json", MAPPED),
    ("m/special_tokens_map.json", MAPPED),
    ("m/chat_template.jinja", MAPPED),
    ("m/additional_chat_templates/tools.jinja", MAPPED),
    ("merges/added_tokens.json", MERGES),
    ("merges/chat_template.json", MERGES),
    ("merges/quantize_config.json", MERGES),
    ("merges/vocab.json", MERGES),
    ("merges/merges.txt", MERGES),
    ("words/vocab.txt", WORDS),
    ("adapter/adapter_config.json", "convert m - --format gguf --lora adapter"),
    ("run/trainer_state.json", "meta run"),
    ("template.jinja", "meta a.gguf --set-file template=template.jinja -o set.gguf --force"),
    ("types.txt", "convert m - --format gguf --quant q8_0 --tensor-type-file types.txt"),
];

fn weights(shapes: &[(String, &[u64])]) -> Model {
    let mut model = Model::new();
    for (name, shape) in shapes {
        let count = shape.iter().product::<u64>();
        let bytes = Vec::from_iter((0..count).flat_map(|at| (at as f32 / 512.0).to_le_bytes()));
        model.push(Tensor::new(name, Type::F32, shape, bytes).unwrap()).unwrap();
    }
    model
}

fn llama() -> Model {
    let layer = |name: &str| format!("model.layers.0.{name}.weight");
    let mut shapes = vec![
        ("model.embed_tokens.weight".to_owned(), &[6, 32][..]),
        ("model.norm.weight".to_owned(), &[32]),
        (layer("input_layernorm"), &[32]),
        (layer("post_attention_layernorm"), &[32]),
    ];
    let attention = ["q", "k", "v", "o"].map(|name| layer(&format!("self_attn.{name}_proj")));
    let mlp = ["gate", "up", "down"].map(|name| layer(&format!("mlp.{name}_proj")));
    shapes.extend(attention.into_iter().chain(mlp).map(|name| (name, &[32, 32][..])));
    weights(&shapes)
}

/// A folder with every file of [`KINDS`], in UTF-8 with LF.
fn files() -> Shell {
    let shell = Shell::new();
    let write = |name: &str, json: serde_json::Value| shell.write(name, format!("{json:#}\n"));
    shell.save(&llama(), "whole.safetensors");
    for folder in ["m", "merges", "words"] {
        shell.run(
            0,
            &format!("convert whole.safetensors {folder}/ --max-shard-size 20KB --no-sync"),
        );
        let config = json!({
            "model_type": "llama", "vocab_size": 6, "hidden_size": 32, "intermediate_size": 32,
            "num_hidden_layers": 1, "num_attention_heads": 2, "tie_word_embeddings": true,
        });
        write(&format!("{folder}/config.json"), config);
    }
    let vocabulary = json!({"a": 0, "é": 1, "aé": 2, "<s>": 3});
    let tokenizer = json!({
        "added_tokens": [{"id": 3, "content": "<s>", "special": true}],
        "pre_tokenizer": {"type": "ByteLevel"},
        "model": {"vocab": vocabulary, "merges": [["a", "é"]]},
    });
    write("m/tokenizer.json", tokenizer);
    write("m/generation_config.json", json!({"eos_token_id": 3, "temperature": 0.5}));
    write("m/tokenizer_config.json", json!({"bos_token": "<s>"}));
    write("m/special_tokens_map.json", json!({"pad_token": "<s>"}));
    write("merges/vocab.json", vocabulary);
    shell.write("merges/merges.txt", "#version: 0.2\na é\n");
    shell.write("words/vocab.txt", "[UNK]\né\n\u{2028}\n##a\n");
    write("merges/added_tokens.json", json!({"<é>": 4}));
    write("merges/chat_template.json", json!({"chat_template": "{{ 'é' }}"}));
    write("merges/quantize_config.json", json!({"bits": 4, "group_size": 32}));
    std::fs::create_dir(shell.path("m/additional_chat_templates")).unwrap();
    for (template, _) in KINDS.iter().filter(|(name, _)| name.ends_with(".jinja")) {
        shell.write(template, "{{ 'é' }}\n{{ messages }}\n");
    }
    shell.write("types.txt", "attn_q=q4_0\nffn_up=q5_0\n");

    let factor = |half| format!("base_model.model.model.layers.0.mlp.up_proj.lora_{half}.weight");
    let adapter = weights(&[(factor("A"), &[1, 32]), (factor("B"), &[32, 1])]);
    shell.save(&adapter, "adapter/adapter_model.safetensors");
    write("adapter/adapter_config.json", json!({"peft_type": "LORA", "r": 1, "lora_alpha": 3}));

    let mut checkpoint = Checkpoint::new(TrainerState::new(2, 7), adapter.tensors().to_vec());
    checkpoint.optimizer = Some(Frame::Optimizer(Optimizer::new(Algorithm::AdamW)));
    checkpoint.save(shell.path("run")).unwrap();
    shell
}

fn result(shell: &Shell, command: &str) -> Vec<u8> {
    let printed = shell.run(0, command).bytes;
    if command.contains("set.gguf") { shell.read("set.gguf") } else { printed }
}

/// Calls `check(command, name, the usual result)` with each file whose name has `ending` saved anew in turn.
fn with_each(
    shell: &Shell,
    ending: &str,
    save: impl Fn(&str) -> Vec<u8>,
    check: impl Fn(&str, &str, Vec<u8>),
) {
    for (name, command) in KINDS.into_iter().filter(|(name, _)| name.ends_with(ending)) {
        let (original, expected) = (shell.read(name), result(shell, command));
        shell.write(name, save(str::from_utf8(&original).unwrap()));
        check(command, name, expected);
        shell.write(name, original);
    }
}

fn gives_the_same(ending: &str, save: impl Fn(&str) -> Vec<u8>) {
    let shell = files();
    with_each(&shell, ending, save, |command, name, expected| {
        assert!(result(&shell, command) == expected, "{name}");
    });
}

fn is_refused(ending: &str, save: impl Fn(&str) -> Vec<u8>, cause: &str) {
    let shell = files();
    with_each(&shell, ending, save, |command, name, _| {
        let errors = shell.run(2, command).errors;
        let file = name.rsplit('/').next().unwrap();
        assert!(errors.contains(file) && errors.contains(cause), "{name}: {errors}");
    });
}

fn utf16(text: &str, order: fn(u16) -> [u8; 2]) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(order).collect()
}

#[test]
fn with_a_byte_order_mark() {
    gives_the_same("", |text| format!("\u{feff}{text}").into());
}

#[test]
fn with_crlf() {
    gives_the_same("", |text| text.replace('\n', "\r\n").into());
}

#[test]
fn with_cr_or_mixed_line_ends() {
    gives_the_same("", |text| text.replace('\n', "\r").into());
    gives_the_same("", |text| text.replacen('\n', "\r\n", 1).into());
}

#[test]
fn as_utf16_as_powershell_saves_it() {
    gives_the_same("", |text| utf16(&text.replace('\n', "\r\n"), u16::to_le_bytes));
}

#[test]
fn as_big_endian_utf16() {
    gives_the_same("", |text| utf16(text, u16::to_be_bytes));
}

#[test]
fn with_bare_infinity_and_nan() {
    let extra = "{\"unused\": [NaN, Infinity, -Infinity],";
    for name in ["/config.json", "generation_config.json", "tokenizer_config.json", "index.json"] {
        gives_the_same(name, |text| text.replacen('{', extra, 1).into());
    }
}

#[test]
fn on_one_line_with_escapes() {
    gives_the_same(".json", |text| text.replace('\n', "").replace('é', "\\u00e9").into());
}

/// In a template these are part of the text.
#[test]
fn with_other_blanks_at_the_ends() {
    for ending in [".json", ".txt"] {
        gives_the_same(ending, |text| (text.replace('\n', " \t\n") + "\n  \n").into());
        gives_the_same(ending, |text| text.trim_end().into());
    }
}

#[test]
fn in_a_windows_code_page() {
    is_refused("", |text| [text.as_bytes(), b"\xe9 "].concat(), "not UTF-8 text");
}

#[test]
fn as_utf32_or_utf16_without_a_mark() {
    let utf32 = |text: &str| {
        format!("\u{feff}{text}").chars().flat_map(|c| u32::from(c).to_le_bytes()).collect()
    };
    is_refused("", utf32, "save");
    for order in [u16::to_le_bytes, u16::to_be_bytes] {
        is_refused("", |text| utf16(&text.replace('é', "e"), order)[2..].into(), "not UTF-8 text");
    }
}

#[test]
fn with_a_comment_or_a_trailing_comma() {
    is_refused(".json", |text| format!("// edited\n{text}").into(), "// edited");
    let unclosed = |text: &str| text.trim_end().strip_suffix('}').unwrap().to_owned();
    is_refused(".json", |text| (unclosed(text) + ",}").into(), "trailing comma");
}

#[test]
fn as_a_failed_download_leaves_it() {
    is_refused(".json", |_| "<!DOCTYPE html>".into(), "<!DOCTYPE html>");
    is_refused(".json", |text| text.as_bytes()[..5].into(), "cut short");
    for ending in [".json", "vocab.txt", "merges.txt"] {
        is_refused(ending, |_| Vec::new(), "the file is empty");
    }
    is_refused("chat_template.jinja", |_| "<!DOCTYPE html>".into(), "a web page");
    is_refused("chat_template.jinja", |_| vec![0; 100], "not UTF-8 text");
    let shell = files();
    shell.write("m/chat_template.jinja", "");
    assert!(shell.run(0, MAPPED).errors.contains("chat_template.jinja: the file is empty"));
}

#[test]
fn they_are_copied_as_they_were_saved() {
    let shell = files();
    let saved = utf16("{\"a\": NaN}\r\n", u16::to_le_bytes);
    shell.write("m/generation_config.json", &saved);
    for step in ["m m.zt", "m.zt back/", "m copy/"] {
        shell.run(0, &format!("convert {step} --no-sync"));
    }
    for folder in ["back", "copy"] {
        assert_eq!(shell.read(&format!("{folder}/generation_config.json")), saved);
    }
}
