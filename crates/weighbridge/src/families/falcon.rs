//! Falcon 7B, 40B, 180B and 11B. Falcon 3 is a Llama.

use super::decoder_parts::*;
use super::shared::*;

/// Whether attention and the MLP each have a norm.
fn has_two_norms(config: &Config) -> Result<bool> {
    let norms = config.settings.size_or("num_ln_in_parallel_attn", 2)?;
    Ok(config.settings.is_on("new_decoder_architecture") && norms == 2)
}

pub(super) const FALCON: Family = Family {
    name: "falcon",
    classes: &["FalconForCausalLM", "RWForCausalLM"],
    components: &[Component {
        model_type: "falcon",
        prefix: "transformer.",
        stack: ["h.", "blk."],
        rules: &[
            &[
                EMBEDDINGS.named("word_embeddings"),
                FINAL_NORM.named("ln_f").biased(),
                ATTENTION_NORM.biased().when(|config, _| Ok((!has_two_norms(config)?).into())),
                rule("#.self_attention.query_key_value", "#.attn_qkv", &[QKV, Hidden])
                    .with(UNGROUP_QKV),
                O.named("#.self_attention.dense"),
                UP.named("#.mlp.dense_h_to_4h"),
                DOWN.named("#.mlp.dense_4h_to_h"),
            ],
            &only(
                |config, _| Ok(has_two_norms(config)?.into()),
                [
                    rule("#.ln_mlp", "#.attn_norm", &[Hidden]).biased(),
                    rule("#.ln_attn", "#.attn_norm_2", &[Hidden]).biased(),
                ],
            ),
        ],
        spellings: &[("intermediate_size", "ffn_hidden_size")],
        keys: &[
            SIZE_KEYS,
            &[
                KV_HEADS,
                Real(EPSILON_KEY, "layer_norm_epsilon"),
                Text("tensor_data_layout", "jploski"),
            ],
        ],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[
                Fixed("activation", EXACT_GELU_FIRST),
                Fixed("alibi", "[false]"),
                Fixed("bias", "[false]"),
                Fixed("parallel_attn", "[true]"),
                Mapped(&["multi_query", "new_decoder_architecture", "num_kv_heads"]),
                Mapped(&["n_embed", "n_head", "n_head_kv", "n_layer", "num_ln_in_parallel_attn"]),
                // The class always derives it.
                Irrelevant(&["head_dim"]),
            ],
        ],
        complete,
        read: |model, _, config| {
            let (groups, has_two) =
                (config.key_value_heads()?, model.get("blk.0.attn_norm_2.weight").is_some());
            config.settings.set("num_kv_heads", groups);
            config.settings.set("new_decoder_architecture", has_two || groups > 1);
            config.settings.set("num_ln_in_parallel_attn", if has_two { 2 } else { 1 });
            Ok(())
        },
        ..DECODER
    }],
    ..FAMILY
};

fn complete(config: &mut Config) -> Result<()> {
    // The first releases, as `RWForCausalLM`, have these names.
    adopt_setting(config, "hidden_size", "n_embed");
    adopt_setting(config, "num_attention_heads", "n_head");
    adopt_setting(config, "num_hidden_layers", "n_layer");
    adopt_setting(config, "num_kv_heads", "n_head_kv");
    if config.settings.get("n_head_kv").is_some() {
        config.settings.set("new_decoder_architecture", true);
    }
    let (settings, heads) = (&config.settings, config.dim(Heads)?);
    let groups = match (settings.is_on("new_decoder_architecture"), settings.is_on("multi_query")) {
        (true, _) => settings.size_or("num_kv_heads", heads)?,
        (false, true) => 1,
        (false, false) => heads,
    };
    config.settings.set("num_key_value_heads", groups);
    config.settings.set("intermediate_size", config.dim(FeedForward)?);
    Ok(())
}
