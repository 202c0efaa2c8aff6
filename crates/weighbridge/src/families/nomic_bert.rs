//! Nomic's BERT, which has RoPE and a gated feed-forward network.

use serde_json::json;

use super::bert::*;
use super::shared::*;

/// What the publisher's own code calls these settings.
const ORIGINAL_NAMES: [(&str, &str); 6] = [
    ("hidden_size", "n_embd"),
    ("intermediate_size", "n_inner"),
    ("num_attention_heads", "n_head"),
    ("num_hidden_layers", "n_layer"),
    ("layer_norm_eps", "layer_norm_epsilon"),
    ("rope_theta", "rotary_emb_base"),
];

pub(super) const NOMIC_BERT: Family = Family {
    name: "nomic-bert",
    classes: &["NomicBertModel"],
    components: &[Component {
        model_type: "nomic_bert",
        prefix: "nomic_bert.",
        stack: ["encoder.layers.", "blk."],
        rules: &[&[
            WORDS,
            TYPES,
            INPUT_NORM.named("emb_ln"),
            rule("#.attn.Wqkv", "#.attn_qkv", &[QKV, Hidden]),
            O.named("#.attn.out_proj"),
            UP.named("#.mlp.fc11"),
            GATE.named("#.mlp.fc12"),
            DOWN.named("#.mlp.fc2"),
            NORM_AFTER_ATTENTION.named("#.norm1"),
            NORM_AFTER_FFN.named("#.norm2"),
        ]],
        head: Head::None,
        unused: &["pooler.", ".position_ids"],
        keys: &[
            SIZE_KEYS,
            ENCODER_KEYS,
            &[
                Derived("attention.key_length", HeadSize),
                Derived("attention.value_length", HeadSize),
            ],
        ],
        fields: &[
            COMMON_FIELDS,
            &[
                ATTENTION_FIELDS,
                SILU,
                Mapped(&["type_vocab_size", "n_embd", "n_inner", "n_head", "n_layer"]),
                Mapped(&["layer_norm_epsilon", "rotary_emb_base"]),
                FixedAt("head_dim", Quotient(&[Hidden, Heads])),
                Fixed("activation_function", r#"["swiglu"]"#),
                Fixed("causal", "[false]"),
                Fixed("prenorm", "[false]"),
                Fixed("use_rms_norm", "[false]"),
                Fixed("rotary_emb_fraction", "[1.0]"),
                Fixed("rotary_emb_interleaved", "[false]"),
                Fixed("rotary_emb_scale_base", "[]"),
                Irrelevant(&["embedding_size"]),
            ],
        ],
        complete,
        write: write_token_types,
        read: read_token_types,
        ..DECODER
    }],
    ..FAMILY
};

fn complete(config: &mut Config) -> Result<()> {
    for (usual, original) in ORIGINAL_NAMES {
        if let Some(value) = config.settings.get(original).cloned() {
            config.settings.set(usual, value);
        }
    }
    let mut rope = config.rope();
    rope.0.entry("rope_theta").or_insert(json!(1000.0));
    // It acts only past the context that the file states.
    if rope.text("rope_type") == Some("dynamic") {
        rope.set("rope_type", "default");
    }
    config.settings.0.shift_remove("rope_scaling");
    config.settings.set("rope_parameters", rope.0);
    Ok(())
}
