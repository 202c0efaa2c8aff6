//! The projector of DeepSeek V4, whose settings stand among the text model's.

use super::shared::*;
use super::towers::*;

const MERGE: Dim = Setting("vision_downsample_ratio");

/// llama.cpp puts these vectors around a picture and between its rows.
const fn marker(source: &'static str, target: &'static str) -> Rule {
    rule(source, target, &[TEXT_HIDDEN]).whole()
}

#[rustfmt::skip]
const TEXT_FIELDS: Field = Irrelevant(&[
    "compress_rate_csa", "compress_rate_hca", "compress_rates", "compress_ratios",
    "compress_rope_theta", "hc_eps", "hc_mult", "hc_sinkhorn_iters", "head_dim", "hidden_act",
    "index_head_dim", "index_n_heads", "index_topk", "layer_types", "max_position_embeddings",
    "mlp_layer_types", "moe_intermediate_size", "n_routed_experts", "n_shared_experts",
    "norm_topk_prob", "num_experts_per_tok", "num_hash_layers", "num_key_value_heads",
    "num_nextn_predict_layers", "o_groups", "o_lora_rank", "partial_rotary_factor", "q_lora_rank",
    "qk_rope_head_dim", "rms_norm_eps", "rope_parameters", "rope_theta", "routed_scaling_factor",
    "scoring_func", "sliding_window", "swiglu_limit",
]);

pub(super) const DEEPSEEK_V4_PROJECTOR: Projector = Projector {
    classes: &["DeepseekV4ForCausalLM"],
    components: &[Component {
        model_type: "deepseek_v4",
        config: &[],
        stack: ["vision.blocks.", "v.blk."],
        rules: &[&[
            rule(
                "vision.patch_embed.proj",
                "v.patch_embd",
                &[Hidden, Product(&[THREE, PATCH, PATCH])],
            )
            .with(&[Reshape(&[Hidden, THREE, PATCH, PATCH])])
            .maybe_biased()
            .stored_as(Precision::F16OrF32),
            rule("#.norm1", "#.ln1", &[Hidden]),
            rule("#.norm2", "#.ln2", &[Hidden]),
            rule("#.attn.wqkv", "#.attn_qkv", &[Product(&[THREE, Hidden]), Hidden]).maybe_biased(),
            rule("#.attn.wo", "#.attn_out", SQUARE).maybe_biased(),
            rule("#.mlp.w1", "", &[Product(&[TWO, FeedForward]), Hidden])
                .with(&[Split(0, &[FeedForward, FeedForward])])
                .into_all(&["#.ffn_gate", "#.ffn_up"])
                .maybe_biased(),
            DOWN.named("#.mlp.w2").maybe_biased(),
            POST_NORM.named("vision.norm"),
            rule("aligner.w1", "mm.1", &[Any, Product(&[Hidden, MERGE, MERGE])]).biased(),
            rule("aligner.w2", "mm.2", &[TEXT_HIDDEN, Any]).biased(),
            marker("image_start", "v.token_embd.img_start"),
            marker("image_end", "v.token_embd.img_end"),
            marker("image_pad", "v.token_embd.img_pad"),
            marker("image_newline", "v.image_newline"),
        ]],
        spellings: &[
            ("num_hidden_layers", "vision_n_layers"),
            ("hidden_size", "vision_dim"),
            ("num_attention_heads", "vision_n_heads"),
            ("intermediate_size", "vision_inter_dim"),
            ("patch_size", "vision_patch_size"),
        ],
        keys: &[
            VISION_KEYS,
            PIXEL_KEYS,
            &[
                Text("projector_type", "deepseek4v"),
                // Pictures keep their own sizes, and llama.cpp only warms up with this one.
                Derived("vision.image_size", Product(&[PATCH, MERGE, Constant(16)])),
                Flag("use_silu", true),
                Formula(VISION_EPSILON, |_| Ok(1e-6)),
                Count("vision.projector.scale_factor", "vision_downsample_ratio"),
                Derived("vision.image_min_pixels", Setting("vision_min_pixels")),
            ],
        ],
        fields: &[
            COMMON_FIELDS,
            &[
                TEXT_FIELDS,
                Mapped(&["vision_min_pixels"]),
                Fixed("vision_rope_theta", "[10000]"),
                Fixed("vision_max_n_token", "[384]"),
                Fixed("vision_max_wh_ratio", "[8]"),
            ],
        ],
        // The publisher ships no settings for pictures, and its code has these.
        complete: |config| {
            for name in ["processor.image_mean", "processor.image_std"] {
                config.settings.0.entry(name).or_insert([0.5; 3].into());
            }
            Ok(())
        },
        ..VISION
    }],
    ..PROJECTOR
};
