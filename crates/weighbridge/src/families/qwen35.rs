//! Qwen 3.5, whose layers mostly have linear attention, a gated delta rule.

use super::qwen::{EXPERT_SIZE_KEYS, SHARED_EXPERT};
use super::qwen_vision::QWEN35_VISION;
use super::qwen_vl::QWEN3_VL_WRAPPER;
use super::shared::*;
use super::towers::PROJECTOR;

const LINEAR: &str = "linear_attention";
const INTERVAL: &str = "full_attention_interval";
pub(super) const SECTION_ORDER_KEY: &str = "rope.section_order";
const LINEAR_LAYERS_KEY: &str = "attention.recurrent_layers";

pub(super) const LINEAR_KEY_HEADS: Dim = Setting("linear_num_key_heads");
pub(super) const LINEAR_VALUE_HEADS: Dim = Setting("linear_num_value_heads");
pub(super) const LINEAR_HEAD_SIZE: Dim = Setting("linear_value_head_dim");
pub(super) const QUERIES_AND_KEYS: Dim = Product(&[TWO, LINEAR_KEY_HEADS, LINEAR_HEAD_SIZE]);
pub(super) const VALUES: Dim = Product(&[LINEAR_VALUE_HEADS, LINEAR_HEAD_SIZE]);
pub(super) const CHANNELS: Dim = Sum(&[QUERIES_AND_KEYS, VALUES]);
pub(super) const KERNEL: Dim = Setting("linear_conv_kernel_dim");

pub(super) fn is_linear(config: &Config, layer: u64) -> Result<bool> {
    let is_mtp = layer >= config.layers()?;
    Ok(!is_mtp && !config.attends_fully(layer, LINEAR, config.settings.size(INTERVAL)?)?)
}

pub(super) const CENTRED_FRAME: &[Rule] = &[
    EMBEDDINGS,
    FINAL_NORM.with(PLUS_ONE),
    ATTENTION_NORM.with(PLUS_ONE),
    POST_ATTENTION_NORM.with(PLUS_ONE),
    MTP[0],
    MTP[1].with(PLUS_ONE),
    MTP[2].with(PLUS_ONE),
    MTP[3].with(PLUS_ONE),
];
pub(super) const FULL_ATTENTION: &[Rule] = &only(
    |config, layer| Ok((!is_linear(config, layer)?).into()),
    [
        // Each head's query is followed by a gate for its output.
        Q.shaped(&[Product(&[TWO, Query]), Hidden]),
        K,
        V,
        O,
        Q_NORM.with(PLUS_ONE),
        K_NORM.with(PLUS_ONE),
    ],
);

/// A checkpoint groups the value heads by key head. In GGUF they take the key heads in turn.
const fn tiled(axis: usize, skip: Dim, block: Dim, unit: Dim) -> Operation {
    Interleave { axis, skip, block, groups: LINEAR_KEY_HEADS, unit }
}
const TILED_CHANNELS: Operation = tiled(0, QUERIES_AND_KEYS, VALUES, LINEAR_HEAD_SIZE);
const TILED_ROWS: Operation = tiled(0, Constant(0), VALUES, LINEAR_HEAD_SIZE);
const TILED_COLUMNS: Operation = tiled(1, Constant(0), VALUES, LINEAR_HEAD_SIZE);
const TILED_HEADS: Operation = tiled(0, Constant(0), LINEAR_VALUE_HEADS, ONE);
const PER_HEAD: &[Dim] = &[LINEAR_VALUE_HEADS, Hidden];

pub(super) const LINEAR_ATTENTION: &[Rule] = &only(
    |config, layer| Ok(is_linear(config, layer)?.into()),
    [
        rule("#.linear_attn.in_proj_qkv", "#.attn_qkv", &[CHANNELS, Hidden])
            .with(&[TILED_CHANNELS]),
        rule("#.linear_attn.in_proj_z", "#.attn_gate", &[VALUES, Hidden]).with(&[TILED_ROWS]),
        rule("#.linear_attn.in_proj_b", "#.ssm_beta", PER_HEAD).with(&[TILED_HEADS]),
        rule("#.linear_attn.in_proj_a", "#.ssm_alpha", PER_HEAD).with(&[TILED_HEADS]),
        rule("#.linear_attn.dt_bias", "#.ssm_dt.bias", &[LINEAR_VALUE_HEADS])
            .with(&[TILED_HEADS])
            .whole(),
        rule("#.linear_attn.A_log", "#.ssm_a", &[LINEAR_VALUE_HEADS])
            .with(&[TILED_HEADS, Exp, Scale(-1.0)])
            .whole(),
        rule("#.linear_attn.conv1d", "#.ssm_conv1d", &[CHANNELS, ONE, KERNEL])
            .with(&[Reshape(&[CHANNELS, KERNEL]), TILED_CHANNELS]),
        rule("#.linear_attn.norm", "#.ssm_norm", &[LINEAR_HEAD_SIZE]),
        rule("#.linear_attn.out_proj", "#.ssm_out", &[Hidden, VALUES]).with(&[TILED_COLUMNS]),
    ],
);
/// The current reference converter joins these, and llama.cpp build 9222 cannot load the result.
const JOINED: &[Rule] = &[
    many(
        &[("#.attn_qkv", &[CHANNELS, Hidden]), ("#.attn_gate", &[VALUES, Hidden])],
        &[Concatenate(0)],
        &["#.attn_qkv_gate"],
    ),
    many(
        &[("#.ssm_beta", PER_HEAD), ("#.ssm_alpha", PER_HEAD)],
        &[Concatenate(0)],
        &["#.ssm_beta_alpha"],
    ),
];
pub(super) const LINEAR_KEYS: &[Key] = &[
    Count("ssm.conv_kernel", "linear_conv_kernel_dim"),
    Count("ssm.state_size", "linear_key_head_dim"),
    Count("ssm.group_count", "linear_num_key_heads"),
    Count("ssm.time_step_rank", "linear_num_value_heads"),
    Derived("ssm.inner_size", VALUES),
    Count(INTERVAL, INTERVAL),
    Derived("rope.dimension_count", Rotary),
];
const MTP_SPELLING: (&str, &str) = ("num_nextn_predict_layers", "mtp_num_hidden_layers");

pub(super) const QWEN35: Family = Family {
    name: "qwen35",
    classes: &["Qwen3_5ForCausalLM", "Qwen3_5TextModel"],
    wrappers: &[
        ("qwen3_5", "Qwen3_5ForConditionalGeneration"),
        ("minicpmv4_6", "MiniCPMV4_6ForConditionalGeneration"),
        ("minicpm_ocr", "MiniCPMOcrForConditionalGeneration"),
    ],
    components: &[Component {
        model_type: "qwen3_5_text",
        rules: &[CENTRED_FRAME, FULL_ATTENTION, LINEAR_ATTENTION, &[GATE, UP, DOWN]],
        joined: JOINED,
        spellings: &[MTP_SPELLING],
        keys: &[SIZE_KEYS, DECODER_KEYS, LINEAR_KEYS],
        fields: &[
            COMMON_FIELDS,
            &[SMALL_EPSILON],
            DECODER_FIELDS,
            &[
                SILU,
                Fixed("attn_output_gate", "[true]"),
                Fixed("output_gate_type", r#"["swish", "silu"]"#),
                Mapped(&["layer_types", "linear_value_head_dim"]),
            ],
        ],
        rope: &[Rope::Linear, Rope::Yarn, Rope::Partial, Rope::Sections],
        mtp: Mtp::Separate(QWEN_MTP_NAMES),
        assumed: r#"{"full_attention_interval": 4}"#,
        complete: |config| check_heads(config),
        write: write_layers,
        read,
        ..DECODER
    }],
    ..FAMILY
};

pub(super) const QWEN35_MOE: Family = Family {
    name: "qwen35moe",
    classes: &["Qwen3_5MoeForCausalLM"],
    wrappers: &[("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration")],
    components: &[Component {
        model_type: "qwen3_5_moe_text",
        rules: &[CENTRED_FRAME, FULL_ATTENTION, LINEAR_ATTENTION, &ROUTED_EXPERTS, SHARED_EXPERT],
        spellings: &[MTP_SPELLING, ("num_local_experts", "num_experts")],
        keys: &[SIZE_KEYS, DECODER_KEYS, LINEAR_KEYS, EXPERT_KEYS, EXPERT_SIZE_KEYS],
        ..QWEN35.components[0]
    }],
    ..QWEN35
};

pub(super) const QWEN35_PROJECTOR: Projector = Projector {
    classes: &["Qwen3_5ForConditionalGeneration"],
    components: &[Component { model_type: "qwen3_5", ..QWEN3_VL_WRAPPER }, QWEN35_VISION],
    ..PROJECTOR
};

pub(super) const QWEN35_MOE_PROJECTOR: Projector = Projector {
    classes: &["Qwen3_5MoeForConditionalGeneration"],
    components: &[
        Component { model_type: "qwen3_5_moe", ..QWEN3_VL_WRAPPER },
        Component { model_type: "qwen3_5_moe_vision", ..QWEN35_VISION },
    ],
    ..PROJECTOR
};

pub(super) fn check_heads(config: &Config) -> Result<()> {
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
pub(super) fn write_layers(
    config: &Config,
    keys: &mut KeyWriter,
    losses: &mut Losses,
) -> Result<()> {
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
    // Text has one position on all axes, so their order does not matter to it.
    keys.get(SECTION_ORDER_KEY, Value::as_str)?;
    check_heads(config)
}
