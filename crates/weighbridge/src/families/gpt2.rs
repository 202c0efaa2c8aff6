//! GPT-2.

use super::shared::*;

/// GPT-2 stores a projection as `[in, out]`.
const fn convolution(rule: Rule) -> Rule {
    rule.with(&[Transpose]).biased()
}

pub(super) const GPT2: Family = Family {
    name: "gpt2",
    classes: &["GPT2LMHeadModel", "GPT2Model"],
    components: &[Component {
        model_type: "gpt2",
        prefix: "transformer.",
        stack: ["h.", "blk."],
        rules: &[&[
            rule("wte", "token_embd", &[Vocabulary, Hidden]),
            rule("wpe", "position_embd", &[Positions, Hidden]),
            rule("ln_f", "output_norm", &[Hidden]).biased(),
            rule("#.ln_1", "#.attn_norm", &[Hidden]).biased(),
            rule("#.ln_2", "#.ffn_norm", &[Hidden]).biased(),
            convolution(rule("#.attn.c_attn", "#.attn_qkv", &[Hidden, QKV])),
            convolution(rule("#.attn.c_proj", "#.attn_output", &[Query, Hidden])),
            convolution(rule("#.mlp.c_fc", "#.ffn_up", &[Hidden, FeedForward])),
            convolution(rule("#.mlp.c_proj", "#.ffn_down", &[FeedForward, Hidden])),
        ]],
        unused: &[".attn.bias", ".attn.masked_bias"],
        spellings: &[
            ("hidden_size", "n_embd"),
            ("intermediate_size", "n_inner"),
            ("num_hidden_layers", "n_layer"),
            ("num_attention_heads", "n_head"),
            ("max_position_embeddings", "n_positions"),
        ],
        keys: &[SIZE_KEYS, &[Real(EPSILON_KEY, "layer_norm_epsilon")]],
        fields: &[
            COMMON_FIELDS,
            &[
                Fixed(
                    "activation_function",
                    r#"["gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu"]"#,
                ),
                Fixed("scale_attn_weights", "[true]"),
                Fixed("scale_attn_by_inverse_layer_idx", "[false]"),
                Mapped(&["is_causal"]),
                // Precision, and the head for multiple choice.
                Irrelevant(&["reorder_and_upcast_attn", "summary_type", "summary_use_proj"]),
                Irrelevant(&["summary_activation", "summary_proj_to_labels"]),
                Irrelevant(&["summary_first_dropout", "summary_last_dropout"]),
            ],
        ],
        rope: &[],
        complete: |config| {
            config.settings.set("intermediate_size", config.dim(FeedForward)?);
            Ok(())
        },
        ..DECODER
    }],
    ..FAMILY
};
