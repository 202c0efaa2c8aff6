//! GPT-NeoX and Pythia.

use super::decoder_parts::*;
use super::shared::*;

pub(super) const GPT_NEOX: Family = Family {
    name: "gptneox",
    classes: &["GPTNeoXForCausalLM"],
    components: &[Component {
        model_type: "gpt_neox",
        prefix: "gpt_neox.",
        outside: &["embed_out"],
        rules: &[&[
            EMBEDDINGS.named("embed_in"),
            FINAL_NORM.named("final_layer_norm").biased(),
            ATTENTION_NORM.biased(),
            FFN_NORM.biased(),
            rule("#.attention.query_key_value", "#.attn_qkv", &[QKV, Hidden])
                .with(UNGROUP_QKV)
                .biased(),
            O.named("#.attention.dense").biased(),
            UP.named("#.mlp.dense_h_to_4h").biased(),
            DOWN.named("#.mlp.dense_4h_to_h").biased(),
        ]],
        head: Head::Always,
        renames: &[("lm_head.", "embed_out.")],
        unused: &[".attention.bias", ".attention.masked_bias"],
        spellings: &[("rope_theta", "rotary_emb_base"), ("partial_rotary_factor", "rotary_pct")],
        keys: &[
            SIZE_KEYS,
            &[
                ROTARY_SIZE,
                Real(EPSILON_KEY, "layer_norm_eps"),
                Switch("use_parallel_residual", "use_parallel_residual"),
            ],
        ],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[NeededOn(&["attention_bias"])],
            // The model is causal whatever `is_decoder` says.
            &[Fixed("hidden_act", EXACT_GELU_FIRST), EVEN_HEADS, Irrelevant(&["is_decoder"])],
        ],
        rope: PARTIAL_ROPE,
        assumed: r#"{"partial_rotary_factor": 1.0}"#,
        ..DECODER
    }],
    ..FAMILY
};
