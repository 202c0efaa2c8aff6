//! BLOOM, which has ALiBi in place of positions.

use super::decoder_parts::*;
use super::shared::*;

pub(super) const BLOOM: Family = Family {
    name: "bloom",
    classes: &["BloomForCausalLM", "BloomModel"],
    components: &[Component {
        model_type: "bloom",
        prefix: "transformer.",
        stack: ["h.", "blk."],
        rules: &[&[
            EMBEDDINGS.named("word_embeddings"),
            rule("word_embeddings_layernorm", "token_embd_norm", &[Hidden]).biased(),
            FINAL_NORM.named("ln_f").biased(),
            ATTENTION_NORM.biased(),
            FFN_NORM.biased(),
            rule("#.self_attention.query_key_value", "#.attn_qkv", &[QKV, Hidden])
                .with(UNGROUP_QKV)
                .biased(),
            O.named("#.self_attention.dense").biased(),
            UP.named("#.mlp.dense_h_to_4h").biased(),
            DOWN.named("#.mlp.dense_4h_to_h").biased(),
        ]],
        spellings: &[
            ("num_hidden_layers", "n_layer"),
            ("num_attention_heads", "n_head"),
            ("max_position_embeddings", "seq_length"),
        ],
        keys: &[
            SIZE_KEYS,
            &[Derived("attention.head_count_kv", Heads), Real(EPSILON_KEY, "layer_norm_epsilon")],
        ],
        fields: &[
            COMMON_FIELDS,
            &[
                Fixed("apply_residual_connection_post_layernorm", "[false]"),
                // With it, transformers may leave out two biases.
                Fixed("slow_but_exact", "[false]"),
                Mapped(&["is_causal", "n_embed"]),
            ],
        ],
        rope: &[],
        complete: |config| {
            adopt_setting(config, "hidden_size", "n_embed");
            let hidden = config.dim(Hidden)?;
            config.settings.set("intermediate_size", 4 * hidden);
            // ALiBi sets no limit. This stand-in is the reference converter's.
            let context = config.settings.size_or("max_position_embeddings", hidden)?;
            config.settings.set("max_position_embeddings", context);
            Ok(())
        },
        write: |config, _, losses| {
            if config.settings.flag("is_causal") == Some(false) {
                losses.lose("is_causal", "llama.cpp's ALiBi penalizes later tokens too");
            }
            Ok(())
        },
        ..DECODER
    }],
    ..FAMILY
};
