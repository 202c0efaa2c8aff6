//! The layouts, as mlx-lm 0.32 has them. `tests/reference/test_mlx_layouts.py` checks each row
//! against it.

use super::experts::{Experts, GATED, Saved};
use super::{Head, MlxLayout, Root};

const DENSE: MlxLayout = MlxLayout {
    model_types: "llama mistral qwen2 qwen3 smollm3 phi3 ministral3 olmo2 olmo3 glm exaone4 \
                  starcoder2 seed_oss hunyuan_v1_dense ernie4_5 mamba falcon_mamba mamba2",
    root: Root::Same,
    head: Head::Stated,
    experts: None,
    renames: &[],
    shifted_norms: &[],
    transposed: &[],
    splits_latent: false,
    bare: &[],
    eight_bits: &[],
    uncast: &[],
};
const MULTIMODAL: MlxLayout = MlxLayout { root: Root::LanguageModel, ..DENSE };

const SWITCH: Experts = Experts { stack: ".switch_mlp.", saved: Saved::Apart(GATED) };
const NUMBERED: Experts = Experts {
    saved: Saved::Apart(&[("w1", "gate_proj"), ("w3", "up_proj"), ("w2", "down_proj")]),
    ..SWITCH
};
const MOE: MlxLayout = MlxLayout { experts: Some(SWITCH), ..DENSE };

const ROUTER_BIAS: &str = "e_score_correction_bias";
const DEEPSEEK: MlxLayout =
    MlxLayout { head: Head::Always, bare: &[".mlp.gate"], uncast: &[ROUTER_BIAS], ..MOE };

const QWEN3_NEXT: MlxLayout = MlxLayout {
    model_types: "qwen3_next",
    shifted_norms: &[
        ".input_layernorm.weight",
        ".post_attention_layernorm.weight",
        "model.norm.weight",
        ".q_norm.weight",
        ".k_norm.weight",
    ],
    eight_bits: &[".mlp.gate", ".shared_expert_gate"],
    ..MOE
};

const GEMMA4: MlxLayout = MlxLayout {
    model_types: "gemma4_text",
    experts: Some(Experts { stack: ".experts.switch_glu.", saved: Saved::Fused }),
    eight_bits: &[".router.proj"],
    ..DENSE
};

const GRANITE_EXPERTS: Option<Experts> = Some(Experts { saved: Saved::Granite, ..SWITCH });

pub(super) const LAYOUTS: &[MlxLayout] = &[
    DENSE,
    MlxLayout { model_types: "phi glm4 stablelm", head: Head::Always, ..DENSE },
    MlxLayout { model_types: "gemma gemma2 cohere cohere2 lfm2", head: Head::Never, ..DENSE },
    MlxLayout { model_types: "gemma3_text", head: Head::Stored, ..DENSE },
    MlxLayout { model_types: "gemma3", head: Head::Stored, ..MULTIMODAL },
    GEMMA4,
    MlxLayout { model_types: "gemma4 gemma4_unified", root: Root::LanguageModel, ..GEMMA4 },
    MlxLayout { model_types: "mistral3 llava qwen2_vl qwen2_5_vl qwen3_vl", ..MULTIMODAL },
    MlxLayout {
        model_types: "gpt2",
        root: Root::Model("transformer."),
        head: Head::Never,
        transposed: &[".c_attn.weight", ".c_proj.weight", ".c_fc.weight"],
        ..DENSE
    },
    MlxLayout {
        model_types: "gpt_neox",
        root: Root::Model("gpt_neox."),
        head: Head::Stored,
        renames: &[("model.layers.", "model.h.")],
        ..DENSE
    },
    MlxLayout { model_types: "olmoe", ..MOE },
    MlxLayout { model_types: "qwen2_moe", head: Head::Always, ..MOE },
    MlxLayout { model_types: "qwen3_moe mellum", eight_bits: &[".mlp.gate"], ..MOE },
    QWEN3_NEXT,
    MlxLayout {
        model_types: "qwen3_5 qwen3_5_moe",
        root: Root::LanguageModel,
        experts: Some(Experts { saved: Saved::Fused, ..SWITCH }),
        uncast: &["A_log"],
        ..QWEN3_NEXT
    },
    MlxLayout { model_types: "mixtral", experts: Some(NUMBERED), ..DENSE },
    MlxLayout {
        model_types: "minimax_m2",
        experts: Some(NUMBERED),
        eight_bits: &[".block_sparse_moe.gate"],
        uncast: &[ROUTER_BIAS],
        ..DENSE
    },
    MlxLayout { model_types: "deepseek_v2", uncast: &[], ..DEEPSEEK },
    MlxLayout { model_types: "glm4_moe", ..DEEPSEEK },
    MlxLayout {
        model_types: "deepseek_v3 deepseek_v32 kimi_k2 glm4_moe_lite glm_moe_dsa",
        splits_latent: true,
        ..DEEPSEEK
    },
    MlxLayout {
        model_types: "gpt_oss",
        head: Head::Always,
        experts: Some(Experts { stack: ".experts.", saved: Saved::Interleaved }),
        eight_bits: &[".router"],
        ..DENSE
    },
    MlxLayout {
        model_types: "granite",
        eight_bits: &[".self_attn.o_proj", ".mlp.down_proj", "lm_head"],
        ..DENSE
    },
    MlxLayout {
        model_types: "granitemoe",
        experts: GRANITE_EXPERTS,
        eight_bits: &[".router.layer", ".self_attn.o_proj", "lm_head"],
        ..DENSE
    },
    MlxLayout {
        model_types: "lfm2_moe",
        head: Head::Never,
        experts: Some(NUMBERED),
        renames: &[
            (".feed_forward.w1.", ".feed_forward.gate_proj."),
            (".feed_forward.w2.", ".feed_forward.down_proj."),
            (".feed_forward.w3.", ".feed_forward.up_proj."),
        ],
        eight_bits: &[".feed_forward.gate"],
        uncast: &["expert_bias"],
        ..DENSE
    },
    MlxLayout {
        model_types: "nemotron_h",
        head: Head::Always,
        experts: Some(Experts {
            saved: Saved::Apart(&[("up_proj", "fc1"), ("down_proj", "fc2")]),
            ..SWITCH
        }),
        bare: &[".mixer.gate"],
        uncast: &[ROUTER_BIAS, "A_log"],
        ..DENSE
    },
];
