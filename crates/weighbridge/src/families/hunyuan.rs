//! Tencent's Hunyuan: the dense models, A13B, the text model of HunyuanOCR, and Hy3.

use serde_json::Value as Json;

use super::layer_lists::*;
use super::routing::*;
use super::shared::*;

/// Raises RoPE's base by the NTK-aware rule. It is taken out of the settings of RoPE.
const ALPHA: &str = "rope_alpha";
const SECTIONS: &str = "mrope_section";

const ATTENTION: &[Rule] = &[
    Q,
    K,
    V,
    O,
    Q_NORM.named("#.self_attn.query_layernorm"),
    K_NORM.named("#.self_attn.key_layernorm"),
];
const SHARED_MLP_OF_HUNYUAN: &[Rule] = &only(
    if_routed,
    [
        SHARED_EXPERTS[0].named("#.mlp.shared_mlp.gate_proj"),
        SHARED_EXPERTS[1].named("#.mlp.shared_mlp.up_proj"),
        SHARED_EXPERTS[2].named("#.mlp.shared_mlp.down_proj"),
    ],
);

pub(super) const HUNYUAN_DENSE: Family = Family {
    name: "hunyuan-dense",
    classes: &["HunYuanDenseV1ForCausalLM"],
    components: &[Component {
        model_type: "hunyuan_v1_dense",
        rules: &[FRAME, ATTENTION, &[GATE, UP, DOWN]],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[SILU, Fixed("use_qk_norm", "[true]"), Fixed("use_cla", "[false]")],
        ],
        complete: take_alpha,
        write: |config, keys, _| {
            let Some((base, alpha)) = write_unscaled(config, keys)? else { return Ok(()) };
            let size = config.dim(HeadSize)? as f64;
            let raised = (base * alpha.powf(size / (size - 2.0))) as f32;
            if !raised.is_normal() {
                return Err(bad_setting("alpha", "this gives RoPE no usable base"));
            }
            keys.set("rope.freq_base", raised);
            Ok(())
        },
        ..DECODER
    }],
    tokenizer: &[Capability::PreTokenizerName("hunyuan-dense")],
    ..FAMILY
};

pub(super) const HUNYUAN_MOE: Family = Family {
    name: "hunyuan-moe",
    classes: &["HunYuanMoEV1ForCausalLM"],
    components: &[Component {
        model_type: "hunyuan_v1_moe",
        rules: &[FRAME, ATTENTION, &routed_by("#.mlp.gate.wg"), SHARED_MLP_OF_HUNYUAN],
        spellings: &[("num_local_experts", "num_experts"), ("num_experts_per_tok", "moe_topk")],
        keys: &[
            SIZE_KEYS,
            DECODER_KEYS,
            EXPERT_KEYS,
            &[
                Derived("expert_feed_forward_length", FeedForward),
                Derived(SHARED_SIZE_KEY, FeedForward),
                Derived("expert_shared_count", ONE),
            ],
        ],
        assumed: r#"{"n_shared_experts": 1}"#,
        complete: |config| {
            config.settings.set("n_shared_experts", 1);
            unlist(config, "num_local_experts")?;
            unlist(config, "num_experts_per_tok")?;
            take_alpha(config)
        },
        ..HUNYUAN_DENSE.components[0]
    }],
    tokenizer: &[Capability::PreTokenizerName("hunyuan")],
    ..FAMILY
};

pub(super) const HUNYUAN_VL_TEXT: Family = Family {
    name: "hunyuan_vl",
    wrappers: &[("hunyuan_vl", "HunYuanVLForConditionalGeneration")],
    towers: &["vit.", "model.vit."],
    components: &[Component {
        model_type: "hunyuan_vl_text",
        write: |config, keys, _| {
            if let Some((_, alpha)) = write_unscaled(config, keys)? {
                keys.set("rope.scaling.alpha", alpha as f32);
            }
            write_sections(config, keys)
        },
        ..HUNYUAN_DENSE.components[0]
    }],
    tokenizer: HUNYUAN_DENSE.tokenizer,
    is_reversible: false,
    ..FAMILY
};

pub(super) const HY_V3: Family = Family {
    name: "hy_v3",
    classes: &["HYV3ForCausalLM"],
    components: &[Component {
        model_type: "hy_v3",
        rules: &[
            FRAME,
            &[Q, K, V, O, Q_NORM, K_NORM],
            DENSE,
            &routed_by("#.mlp.router.gate"),
            &[ROUTER_BIAS[0].named("#.mlp.expert_bias").into("#.exp_probs_b")],
            SHARED_MLP_OF_HUNYUAN,
            &[MTP[0], MTP[1], MTP[2], MTP[3].named("#.final_layernorm")],
            MTP_VOCABULARY,
        ],
        renames: &[
            (".mlp.gate.", ".mlp.router.gate."),
            (".mlp.e_score_correction_bias", ".mlp.expert_bias"),
            (".shared_experts.", ".shared_mlp."),
        ],
        spellings: &[
            ("num_local_experts", "num_experts"),
            ("n_shared_experts", "num_shared_experts"),
        ],
        keys: &[
            SIZE_KEYS,
            DECODER_KEYS,
            EXPERT_KEYS,
            &[
                Needed("expert_feed_forward_length", "moe_intermediate_size"),
                Derived(SHARED_SIZE_KEY, SHARED),
                Real("expert_weights_scale", "router_scaling_factor"),
                Flag(NORM_KEY, true),
                SIGMOID_GATING,
            ],
        ],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[
                SILU,
                MTP_COUNT,
                Fixed("route_norm", "[true]"),
                Fixed("moe_router_use_sigmoid", "[true]"),
                Mapped(&[MLP_TYPES, DENSE_COUNT, "n_shared_experts"]),
                // The precision of one sum.
                Irrelevant(&["enable_moe_fp32_combine"]),
            ],
        ],
        mtp: Mtp::Appended,
        assumed: r#"{"router_scaling_factor": 1.0}"#,
        complete: |config| count_dense_layers(config, 1),
        read: read_hy_v3,
        ..DECODER
    }],
    tokenizer: HUNYUAN_DENSE.tokenizer,
    ..FAMILY
};

/// Makes a RoPE with an alpha the plain one that it is, but for its base.
fn take_alpha(config: &mut Config) -> Result<()> {
    let mut rope = config.rope();
    if matches!(rope_kind(&rope), "dynamic" | "xdrope") && rope.is_on("alpha") {
        config.settings.set(ALPHA, rope.number("alpha")?);
        rope.set("rope_type", "default");
        config.settings.set("rope_parameters", rope.0);
        config.settings.0.shift_remove("rope_scaling");
    }
    Ok(())
}

/// Gives RoPE's base and alpha, if it has an alpha.
fn write_unscaled(config: &Config, keys: &mut KeyWriter) -> Result<Option<(f64, f64)>> {
    let Some(alpha) = config.settings.real(ALPHA)? else { return Ok(None) };
    keys.set("rope.scaling.type", "none");
    keys.set("rope.scaling.factor", 1_f32);
    keys.set_size("rope.scaling.original_context_length", config.dim(Positions)?)?;
    Ok(Some((config.rope().real("rope_theta")?.unwrap_or(1e4), alpha)))
}

/// XD-RoPE has a section for a token's place in the text, its column, its row and its picture.
fn write_sections(config: &Config, keys: &mut KeyWriter) -> Result<()> {
    let rope = config.rope();
    let stated = rope.list::<u16>(SECTIONS)?.or(rope.list("xdrope_section")?);
    let mut sections = stated.unwrap_or_default();
    let waves = config.dim(HeadSize)? / 2;
    if sections.len() > 4 || sections.iter().copied().map(u64::from).sum::<u64>() != waves {
        let problem = format!("this must list up to four counts whose sum is {waves}");
        return Err(bad_setting(SECTIONS, problem));
    }
    sections.resize(4, 0);
    keys.set("rope.dimension_sections", Array::from_iter(sections.into_iter().map(i32::from)));
    Ok(())
}

/// A setting may have an entry for each layer, and llama.cpp takes one for all.
fn unlist(config: &mut Config, name: &str) -> Result<()> {
    let Some(Json::Array(list)) = config.settings.get(name) else { return Ok(()) };
    let only = list.first().filter(|first| list.iter().all(|entry| entry == *first)).cloned();
    let problem = || bad_setting(name, "llama.cpp needs the same number in every layer");
    config.settings.set(name, only.ok_or_else(problem)?);
    Ok(())
}

fn read_hy_v3(model: &Model, keys: KeyReader, config: &mut Config) -> Result<()> {
    require_normalized(keys)?;
    let is_dense = |layer: &u64| model.get(&format!("blk.{layer}.ffn_gate_inp.weight")).is_none();
    config.settings.set(DENSE_COUNT, (0..config.layers()?).take_while(is_dense).count());
    let expert = config.dim(ExpertFeedForward)?;
    let shared = keys.count(SHARED_SIZE_KEY)?.unwrap_or(expert);
    config.settings.set("n_shared_experts", shared / expert);
    list_dense_layers(config)
}
