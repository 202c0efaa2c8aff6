//! Qwen 3.5, whose layers mostly have linear attention, a gated delta rule.

use super::shared::*;
use crate::arch::config::{Config, FULL, bad_setting};
use crate::arch::dim::Dim::{self, Constant, Hidden, Product, Query, Rotary, Setting, Sum};
use crate::arch::drafts;
use crate::arch::family::Key::{Count, Derived};
use crate::arch::family::{Drafts, Family, Key, Rope};
use crate::arch::heads::{LINEAR_HEAD_SIZE, LINEAR_KEY_HEADS, LINEAR_VALUE_HEADS};
use crate::arch::keys::{KeyReader, KeyWriter};
use crate::arch::row::Change::{PlusOne, Tiled};
use crate::arch::row::{Row, Tiling, only, row};
use crate::error::Result;
use crate::model::{Array, Losses, Model, Value};

const LINEAR: &str = "linear_attention";
const INTERVAL: &str = "full_attention_interval";
const LINEAR_LAYERS_KEY: &str = "attention.recurrent_layers";

const VALUES: Dim = Product(&[LINEAR_VALUE_HEADS, LINEAR_HEAD_SIZE]);
/// Queries, keys and values together.
const CHANNELS: Dim = Sum(&[Product(&[Constant(2), LINEAR_KEY_HEADS, LINEAR_HEAD_SIZE]), VALUES]);
const KERNEL: Dim = Setting("linear_conv_kernel_dim");
const SHARED: Dim = Setting("shared_expert_intermediate_size");
const ONE: Dim = Constant(1);

fn is_linear(config: &Config, layer: u64) -> Result<bool> {
    let is_drafting = layer >= config.layers()?;
    Ok(!is_drafting && !config.attends_fully(layer, LINEAR, config.settings.size(INTERVAL)?)?)
}

const FRAME: &[Row] = &[
    EMBEDDINGS,
    FINAL_NORM.change(PlusOne),
    ATTENTION_NORM.change(PlusOne),
    POST_ATTENTION_NORM.change(PlusOne),
    drafts::ROWS[0],
    drafts::ROWS[1].change(PlusOne),
    drafts::ROWS[2].change(PlusOne),
    drafts::ROWS[3].change(PlusOne),
];
const FULL_ATTENTION: &[Row] = &only(
    |config, layer| Ok((!is_linear(config, layer)?).into()),
    [
        // Each head's query is followed by a gate for its output.
        Row { shape: &[Product(&[Constant(2), Query]), Hidden], ..Q },
        K,
        V,
        O,
        Q_NORM.change(PlusOne),
        K_NORM.change(PlusOne),
    ],
);
const LINEAR_ATTENTION: &[Row] = &only(
    |config, layer| Ok(is_linear(config, layer)?.into()),
    [
        row("layers.#.linear_attn.in_proj_qkv", "blk.#.attn_qkv", &[CHANNELS, Hidden])
            .change(Tiled(Tiling::Rows))
            .joined_in("blk.#.attn_qkv_gate"),
        row("layers.#.linear_attn.in_proj_z", "blk.#.attn_gate", &[VALUES, Hidden])
            .change(Tiled(Tiling::Rows))
            .joined_in("blk.#.attn_qkv_gate"),
        row("layers.#.linear_attn.in_proj_b", "blk.#.ssm_beta", &[LINEAR_VALUE_HEADS, Hidden])
            .change(Tiled(Tiling::Heads))
            .joined_in("blk.#.ssm_beta_alpha"),
        row("layers.#.linear_attn.in_proj_a", "blk.#.ssm_alpha", &[LINEAR_VALUE_HEADS, Hidden])
            .change(Tiled(Tiling::Heads))
            .joined_in("blk.#.ssm_beta_alpha"),
        row("layers.#.linear_attn.dt_bias", "blk.#.ssm_dt.bias", &[LINEAR_VALUE_HEADS])
            .change(Tiled(Tiling::Heads))
            .whole(),
        row("layers.#.linear_attn.A_log", "blk.#.ssm_a", &[LINEAR_VALUE_HEADS])
            .change(Tiled(Tiling::Decay))
            .whole(),
        row("layers.#.linear_attn.conv1d", "blk.#.ssm_conv1d", &[CHANNELS, KERNEL])
            .change(Tiled(Tiling::Filters)),
        row("layers.#.linear_attn.norm", "blk.#.ssm_norm", &[LINEAR_HEAD_SIZE]),
        row("layers.#.linear_attn.out_proj", "blk.#.ssm_out", &[Hidden, VALUES])
            .change(Tiled(Tiling::Columns)),
    ],
);

const LINEAR_KEYS: &[Key] = &[
    Count("ssm.conv_kernel", "linear_conv_kernel_dim"),
    Count("ssm.state_size", "linear_key_head_dim"),
    Count("ssm.group_count", "linear_num_key_heads"),
    Count("ssm.time_step_rank", "linear_num_value_heads"),
    Derived("ssm.inner_size", VALUES),
    Count(INTERVAL, INTERVAL),
    Derived("rope.dimension_count", Rotary),
];
const DRAFT_SPELLING: (&str, &str) = (drafts::SETTING, "mtp_num_hidden_layers");

pub(super) const QWEN35: Family = Family {
    name: "qwen35",
    model_type: "qwen3_5_text",
    classes: &["Qwen3_5ForCausalLM", "Qwen3_5TextModel"],
    defaults: r#"{"vocab_size": 248320, "hidden_size": 4096, "intermediate_size": 12288,
        "num_hidden_layers": 32, "num_attention_heads": 16, "num_key_value_heads": 4,
        "head_dim": 256, "max_position_embeddings": 32768, "rms_norm_eps": 1e-6,
        "partial_rotary_factor": 0.25, "full_attention_interval": 4, "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16,
        "linear_num_value_heads": 32}"#,
    spellings: &[DRAFT_SPELLING],
    tensors: &[FRAME, FULL_ATTENTION, LINEAR_ATTENTION, &[GATE, UP, DOWN]],
    keys: &[SIZE_KEYS, DECODER_KEYS, LINEAR_KEYS],
    fixed: &[SILU, ("attn_output_gate", "[true]"), ("output_gate_type", r#"["swish", "silu"]"#)],
    rope: Rope::Sections,
    drafts: Drafts::Apart,
    assumed: r#"{"full_attention_interval": 4}"#,
    complete: |config| check_heads(config),
    write,
    read,
    ..DECODER
};

pub(super) const QWEN35_MOE: Family = Family {
    name: "qwen35moe",
    model_type: "qwen3_5_moe_text",
    classes: &["Qwen3_5MoeForCausalLM"],
    defaults: r#"{"vocab_size": 248320, "hidden_size": 2048, "num_hidden_layers": 40,
        "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256,
        "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "partial_rotary_factor": 0.25,
        "full_attention_interval": 4, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
        "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
        "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
        "num_local_experts": 256, "num_experts_per_tok": 8}"#,
    spellings: &[DRAFT_SPELLING, ("num_local_experts", "num_experts")],
    tensors: &[
        FRAME,
        FULL_ATTENTION,
        LINEAR_ATTENTION,
        &ROUTED_EXPERTS,
        &[
            row("layers.#.mlp.shared_expert.gate_proj", "blk.#.ffn_gate_shexp", &[SHARED, Hidden]),
            row("layers.#.mlp.shared_expert.up_proj", "blk.#.ffn_up_shexp", &[SHARED, Hidden]),
            row("layers.#.mlp.shared_expert.down_proj", "blk.#.ffn_down_shexp", &[Hidden, SHARED]),
            row("layers.#.mlp.shared_expert_gate", "blk.#.ffn_gate_inp_shexp", &[ONE, Hidden]),
        ],
    ],
    keys: &[
        SIZE_KEYS,
        DECODER_KEYS,
        LINEAR_KEYS,
        EXPERT_KEYS,
        &[
            Count("expert_feed_forward_length", "moe_intermediate_size"),
            Count("expert_shared_feed_forward_length", "shared_expert_intermediate_size"),
        ],
    ],
    ..QWEN35
};

fn check_heads(config: &Config) -> Result<()> {
    if config.settings.size("linear_key_head_dim")? != config.dim(LINEAR_HEAD_SIZE)? {
        let problem = "llama.cpp needs this to equal linear_key_head_dim";
        return Err(bad_setting("linear_value_head_dim", problem));
    }
    if !config.dim(LINEAR_VALUE_HEADS)?.is_multiple_of(config.dim(LINEAR_KEY_HEADS)?) {
        let problem = "this must be a multiple of linear_num_key_heads";
        return Err(bad_setting("linear_num_value_heads", problem));
    }
    Ok(())
}

/// Newer builds of llama.cpp read the list of linear layers, older ones the interval.
fn write(config: &Config, keys: &mut KeyWriter, losses: &mut Losses) -> Result<()> {
    let linear = (0..config.blocks()?).map(|layer| is_linear(config, layer));
    let linear = linear.collect::<Result<Vec<_>>>()?;
    let own = &linear[..config.layers()? as usize];
    let repeats = |period: &u64| {
        own.iter().zip(1_u64..).all(|(&is_linear, n)| is_linear != n.is_multiple_of(*period))
    };
    let leading = own.iter().take_while(|&&is_linear| is_linear).count() as u64;
    match [config.settings.size(INTERVAL)?, leading + 1].into_iter().find(repeats) {
        Some(period) => keys.set_size(INTERVAL, period)?,
        None => losses
            .notes
            .push("layer_types has no period, so llama.cpp build 9222 is too old for it"),
    }
    keys.set(LINEAR_LAYERS_KEY, Array::from_iter(linear));
    Ok(())
}

fn read(_: &Model, keys: KeyReader, config: &mut Config) -> Result<()> {
    config.settings.set("linear_value_head_dim", config.settings.size("linear_key_head_dim")?);
    if let Some(linear) = keys.list(LINEAR_LAYERS_KEY, config.blocks()?, Value::as_bool)? {
        let own = linear.into_iter().take(config.layers()? as usize);
        let kinds = own.map(|is_linear| if is_linear { LINEAR } else { FULL });
        config.settings.set("layer_types", Vec::from_iter(kinds));
    }
    check_heads(config)
}
