//! StarCoder and SantaCoder, and StarCoder2.

use super::decoder_parts::*;
use super::shared::*;

const MLP: &[Rule] = &[UP.named("#.mlp.c_fc").biased(), DOWN.named("#.mlp.c_proj").biased()];

pub(super) const STARCODER: Family = Family {
    name: "starcoder",
    classes: &["GPTBigCodeForCausalLM"],
    components: &[Component {
        model_type: "gpt_bigcode",
        prefix: "transformer.",
        stack: ["h.", "blk."],
        rules: &[
            &[
                EMBEDDINGS.named("wte"),
                rule("wpe", "position_embd", &[Positions, Hidden]),
                FINAL_NORM.named("ln_f").biased(),
                ATTENTION_NORM.named("#.ln_1").biased(),
                FFN_NORM.named("#.ln_2").biased(),
                rule("#.attn.c_attn", "#.attn_qkv", &[QKV, Hidden]).with(UNGROUP_QKV).biased(),
                O.named("#.attn.c_proj").biased(),
            ],
            MLP,
        ],
        unused: &[".attn.bias", ".attn.masked_bias"],
        spellings: &[
            ("hidden_size", "n_embd"),
            ("intermediate_size", "n_inner"),
            ("num_hidden_layers", "n_layer"),
            ("num_attention_heads", "n_head"),
            ("max_position_embeddings", "n_positions"),
        ],
        keys: &[SIZE_KEYS, &[KV_HEADS, Real(EPSILON_KEY, "layer_norm_epsilon")]],
        fields: &[
            COMMON_FIELDS,
            &[
                Fixed("activation_function", GELUS),
                Fixed("scale_attn_weights", "[true]"),
                Mapped(&["is_causal", "multi_query"]),
                Irrelevant(&["attention_softmax_in_fp32", "scale_attention_softmax_in_fp32"]),
            ],
        ],
        rope: &[],
        complete: |config| {
            let groups =
                if config.settings.is_on("multi_query") { 1 } else { config.dim(Heads)? };
            config.settings.set("num_key_value_heads", groups);
            config.settings.set("intermediate_size", config.dim(FeedForward)?);
            Ok(())
        },
        read: |_, keys, config| {
            let groups = config.key_value_heads()?;
            if groups != 1 && groups != config.dim(Heads)? {
                let problem = "this model's config has one KV head, or one for each query head";
                return Err(keys.refusal("attention.head_count_kv", problem));
            }
            config.settings.set("multi_query", groups == 1);
            Ok(())
        },
        ..DECODER
    }],
    tokenizer: &[Capability::PreTokenizerName("refact")],
    ..FAMILY
};

pub(super) const STARCODER2: Family = Family {
    name: "starcoder2",
    classes: &["Starcoder2ForCausalLM"],
    components: &[Component {
        model_type: "starcoder2",
        rules: &[LAYER_NORM_FRAME, &[Q.biased(), K.biased(), V.biased(), O.biased()], MLP],
        keys: &[SIZE_KEYS, STATED_HEAD_KEYS, &[Real(EPSILON_KEY, "norm_epsilon")]],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[
                EVEN_HEADS,
                Fixed("hidden_act", GELUS),
                Fixed("use_bias", "[true]"),
                Mapped(&["sliding_window"]),
                Irrelevant(&["embedding_dropout", "residual_dropout"]),
            ],
        ],
        window: Window::CapsContext,
        ..DECODER
    }],
    tokenizer: &[Capability::PreTokenizerName("starcoder")],
    ..FAMILY
};
