//! Sound inputs for the targets that take a checkpoint which is quantized, in pieces or edited, or
//! has a publisher's own vocabulary.

use serde_json::json;

use super::folder_seeds::{checkpoints, config, file, json_file, tensors_for, tokenizers};
use super::targets::input::{self, NEXT_FOLDER};
use crate::pytorch_numpy::{dict, text, tuple, view};

pub fn quantized() -> Vec<Vec<u8>> {
    let four_bits = |kind: &str, maxima: &str, nested: &str| {
        format!(
            "l.weight U8 16 1\nl.weight.absmax {maxima} 4\nl.weight.quant_map F32 16\n\
             l.weight.quant_state.bitsandbytes__{kind} TEXT {{\"quant_type\": \"{kind}\", \
             \"blocksize\": 8, \"dtype\": \"bfloat16\", \"shape\": [4, 8]{nested}}}"
        )
    };
    let nested = r#", "nested_blocksize": 2, "nested_dtype": "float32", "nested_offset": 0.5"#;
    let twice = four_bits("nf4", "U8", nested)
        + "\nl.weight.nested_absmax F32 2\nl.weight.nested_quant_map F32 256";
    let section = |settings| json!({"quantization_config": settings});
    let method = |name| section(json!({"quant_method": name}));
    let compressed = |format, weights| {
        let groups = json!({"group_0": {"targets": ["Linear"], "weights": weights}});
        section(
            json!({"quant_method": "compressed-tensors", "format": format, "config_groups": groups}),
        )
    };
    let cases = [
        (
            section(json!({"quant_method": "fp8", "weight_block_size": [2, 4]})),
            "l.weight F8_E4M3 5 7\nl.weight_scale_inv F32 3 2",
        ),
        (
            section(json!({"quant_method": "awq", "bits": 4, "group_size": 4})),
            "l.qweight I32 12 2\nl.qzeros I32 3 2\nl.scales F16 3 16",
        ),
        (
            section(json!({"quant_method": "gptq", "bits": 3, "group_size": 16})),
            "l.qweight I32 3 32\nl.qzeros I32 2 3\nl.scales F16 2 32\nl.g_idx I32 32",
        ),
        (method("mxfp4"), "l_blocks U8 2 3 2 16\nl_scales U8 2 3 2"),
        (method("bitsandbytes"), &four_bits("fp4", "F32", "")),
        (method("bitsandbytes"), &twice),
        (method("bitsandbytes"), "l.weight I8 3 5\nl.SCB F32 3\nl.weight_format U8"),
        (
            json!({"model_type": "llama", "quantization": {"bits": 3, "group_size": 32, "mode": "affine"}}),
            "l.weight U32 2 6\nl.scales F16 2 2\nl.biases F16 2 2",
        ),
        (
            json!({"model_type": "llama", "quantization": {"bits": 4, "group_size": 32, "mode": "mxfp4"}}),
            "l.weight U32 2 8\nl.scales U8 2 2",
        ),
        (
            compressed("int-quantized", json!({"block_structure": [2, 4]})),
            "l.weight I8 5 7\nl.weight_scale F16 3 2\nl.weight_zero_point I8 3 2",
        ),
        (
            compressed("nvfp4-pack-quantized", json!({"group_size": 16, "num_bits": 4})),
            "l.weight_packed U8 3 16\nl.weight_scale F8_E4M3 3 2\nl.weight_global_scale F32 1",
        ),
        (
            section(json!({"quant_method": "modelopt", "quant_algo": "NVFP4"})),
            "l.weight U8 3 16\nl.weight_scale F8_E4M3 3 2\nl.weight_scale_2 F32",
        ),
        (
            json!({}),
            "l.weight F8_E4M3 2 2\nl.weight_scale F32\n\
             l.comfy_quant TEXT {\"format\": \"float8_e4m3fn\"}",
        ),
    ];
    let seed = |(config, tensors)| [json_file("config.json", config), file("tensors", tensors)];
    cases.map(|case| seed(case).concat()).into()
}

pub fn vocabulary() -> Vec<Vec<u8>> {
    let list = "IQ== 0\nYQ== 1\nIWE= 2\n";
    let settings = json!({"eos_token": "<e>", "added_tokens_decoder": {"3": {"content": "<e>"}}});
    let tekken = json!({
        "config": {"pattern": "\\p{L}+|\\s+", "default_vocab_size": 4, "default_num_special_tokens": 1},
        "vocab": [{"token_bytes": "IQ=="}, {"token_bytes": "YQ=="}, {"token_bytes": "IWE="}],
        "special_tokens": [{"rank": 0, "token_str": "</s>"}],
    });
    let vocabularies = [
        vec![file("qwen.tiktoken", list)],
        vec![file("hy.tiktoken", list)],
        vec![file("tokenizer.model", list), json_file("tokenizer_config.json", settings)],
        vec![json_file("tekken.json", tekken)],
        vec![file("rwkv_vocab_v20230424.txt", "1 '\\n\\n' 2\n2 b'\\xff' 1\n3 \"\\u00e9'\" 3\n")],
    ];
    let rest = json_file("config.json", config("llama"));
    let tensors = tensors_for(&[&rest[..], &tokenizers()[0]].concat());
    vocabularies.map(|files| [&tensors[..], &rest, &files.concat()].concat()).into()
}

/// A pickled instance of a class in `torch.distributed`.
fn instance(class: &str, fields: &[(&str, Vec<u8>)]) -> Vec<u8> {
    let class = format!("ctorch.distributed.x\n{class}\n");
    [class.as_bytes(), b")\x81", &dict(fields), b"b"].concat()
}

fn sequence(items: &[Vec<u8>]) -> Vec<u8> {
    [b"(", &items.concat()[..], b"t"].concat()
}

fn number(value: usize) -> Vec<u8> {
    [&b"J"[..], &(value as u32).to_le_bytes()].concat()
}

fn pickled(name: &str, object: &[u8]) -> Vec<u8> {
    file(name, [b"\x80\x02", object, b"."].concat())
}

const FLOAT: &[u8] = b"ctorch\nfloat32\n";

/// Each rank's half of a matrix of 6 by 4.
fn half() -> Vec<u8> {
    view(0, &[3, 4], &[4, 1])
}

fn distributed() -> Vec<u8> {
    let length = input::torch_archive(&[b"\x80\x02", &half()[..], b"."].concat()).len();
    let (mut files, mut chunks, mut places) = (Vec::new(), Vec::new(), b"}(".to_vec());
    for rank in 0..2 {
        let (name, origin) = (format!("__{rank}_0.distcp"), tuple(&[3 * rank, 0]));
        chunks.push(instance("Chunk", &[("offsets", origin.clone()), ("sizes", tuple(&[3, 4]))]));
        places.extend(instance("Index", &[("fqn", text("model.w")), ("offset", origin)]));
        let place =
            [("relative_path", text(&name)), ("offset", number(0)), ("length", number(length))];
        places.extend(instance("Info", &place));
        files.extend(pickled(&name, &half()));
    }
    let tensor = [
        ("properties", instance("Properties", &[("dtype", FLOAT.into())])),
        ("size", tuple(&[6, 4])),
        ("chunks", sequence(&chunks)),
    ];
    let metadata = [
        ("state_dict_metadata", dict(&[("model.w", instance("Tensor", &tensor))])),
        ("planner_data", dict(&[("model.w", sequence(&[text("model"), text("w")]))])),
        ("storage_data", [&places[..], b"u"].concat()),
    ];
    [files, pickled(".metadata", &instance("Metadata", &metadata))].concat()
}

/// FSDP's files, in which a tensor of this class has the state that `state` gives for its rank.
fn sharded(class: &str, state: impl Fn(i64) -> Vec<u8>) -> Vec<u8> {
    let of_rank = |rank| {
        let arguments = [
            b"ctorch._utils\n_rebuild_wrapper_subclass\n".into(),
            format!("ctorch.distributed.x\n{class}\n").into(),
            sequence(&[b"N".into(), FLOAT.into(), tuple(&[6, 4])]),
            state(rank),
        ];
        let call = [b"ctorch._tensor\n_rebuild_from_type_v2\n", &sequence(&arguments)[..], b"R"];
        pickled(&format!("model_world_size_2_rank_{rank}.pt"), &dict(&[("w", call.concat())]))
    };
    [of_rank(0), of_rank(1)].concat()
}

/// Meta's and Mistral's layout.
fn native(params: serde_json::Value) -> Vec<u8> {
    let layer = ["wq", "wk", "wv", "wo"].map(|name| format!("attention.{name}.weight F32 4 4"));
    let rest = ["w1", "w2", "w3"].map(|name| format!("feed_forward.{name}.weight F32 4 4"));
    let norms = ["attention", "ffn"].map(|name| format!("{name}_norm.weight F32 4"));
    let lines =
        [&layer[..], &rest, &norms].concat().into_iter().map(|it| format!("layers.0.{it}\n"));
    let outer = "tok_embeddings.weight F32 4 4\nnorm.weight F32 4\noutput.weight F32 4 4";
    [json_file("params.json", params), file("tensors", String::from_iter(lines) + outer)].concat()
}

pub fn pieces() -> Vec<Vec<u8>> {
    let in_mesh = |rank| {
        let spec = [
            ("mesh", instance("DeviceMesh", &[("_coordinate_on_dim", tuple(&[0, rank]))])),
            (
                "placements",
                sequence(&[instance("Replicate", &[]), instance("Shard", &[("dim", number(0))])]),
            ),
        ];
        dict(&[("_spec", instance("DTensorSpec", &spec)), ("_local_tensor", half())])
    };
    let at_origin = |rank| {
        let metadata = instance("ShardMetadata", &[("shard_offsets", tuple(&[3 * rank, 0]))]);
        sequence(&[sequence(&[instance("Shard", &[("metadata", metadata), ("tensor", half())])])])
    };
    let meta =
        json!({"dim": 4, "n_layers": 1, "n_heads": 2, "norm_eps": 1e-5, "use_scaled_rope": true});
    let mistral = json!({
        "dim": 4, "n_layers": 1, "n_heads": 2, "norm_eps": 1e-5, "hidden_dim": 4,
        "sliding_window": [8, null],
        "yarn": {"factor": 2, "beta": 32, "alpha": 1, "original_max_position_embeddings": 8},
    });
    vec![
        distributed(),
        sharded("DTensor", in_mesh),
        sharded("ShardedTensor", at_origin),
        native(meta),
        native(mistral),
    ]
}

pub fn edits() -> Vec<Vec<u8>> {
    let llama = String::from_utf8(checkpoints().swap_remove(0)).unwrap();
    let second = llama.lines().filter(|line| line.starts_with("model.layers.0."));
    let second = String::from_iter(second.map(|line| line.replace(".0.", ".1.") + "\n"));
    let layers = r#""num_hidden_layers":2,"layer_types":["full_attention","full_attention"]"#;
    let model = llama.replace(r#""num_hidden_layers":1"#, layers);
    let model = model.replace("tensors\n", &format!("tensors\n{second}"));
    let edits = [
        "prune 0",
        "exclude model.layers.1.*\nrename ^(?<all>lm_head)\\.(\\w+)$=${all}.\\2",
        "template {% for m in messages if m.role != 'x' %}{% generation %}{{- m['content'] | trim \
         ~ 2 ** 3 }}{% endgeneration %}{% else %}{% set a = {'b': [1, 2][::-1]} %}{% endfor %}",
        r#"template {"chat_template": "{% macro f(a=1) %}{{ a }}{% endmacro %}"}"#,
        "type ffn_(up|down)\\.weight$",
    ];
    let merged = [b"merge slerp", NEXT_FOLDER, model.as_bytes(), NEXT_FOLDER, model.as_bytes()];
    let seeds = edits.map(|edit| [edit.as_bytes(), NEXT_FOLDER, model.as_bytes()].concat());
    seeds.into_iter().chain([merged.concat()]).collect()
}
