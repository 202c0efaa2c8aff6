//! MiniCPM3: latent attention (MLA), which llama.cpp expands, and scales that it has no keys for.

use super::mla::*;
use super::shared::*;

const VALUE_SIZE_KEY: &str = "attention.value_length";
const USUAL_VALUE: Dim = Quotient(&[Hidden, Heads]);

pub(super) const MINICPM3: Family = Family {
    name: "minicpm3",
    classes: &["MiniCPM3ForCausalLM"],
    components: &[Component {
        model_type: "minicpm3",
        rules: &[
            FRAME,
            LATENT_QUERY,
            &[
                rule("#.self_attn.kv_a_proj_with_mqa", "#.attn_kv_a_mqa", &[CACHED, Hidden]),
                rule("#.self_attn.kv_a_layernorm", "#.attn_kv_a_norm", &[LATENT]),
                rule(
                    "#.self_attn.kv_b_proj",
                    "#.attn_kv_b",
                    &[Product(&[Heads, EXPANDED]), LATENT],
                ),
                O.shaped(&[Hidden, Product(&[Heads, LATENT_VALUE])]),
            ],
            &[GATE, UP, DOWN],
        ],
        keys: &[
            SIZE_KEYS,
            &[
                Derived("attention.head_count_kv", Heads),
                Derived("attention.key_length", KEY),
                Derived(QUERY_LATENT_KEY, QUERY_LATENT),
                Needed("attention.kv_lora_rank", "kv_lora_rank"),
                Needed("rope.dimension_count", "qk_rope_head_dim"),
                Real("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
                VOCABULARY_SIZE,
            ],
        ],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[
                SILU,
                LATENT_HEADS,
                SMALL_EPSILON,
                Fixed("scale_emb", "[12]"),
                Fixed("scale_depth", "[1.4]"),
                Fixed("dim_model_base", "[256]"),
                Mapped(&["q_lora_rank", "qk_nope_head_dim", "v_head_dim"]),
            ],
        ],
        rope: &[Rope::Linear, Rope::LongFactors],
        complete,
        write: |config, keys, _| match config.dim(LATENT_VALUE)? {
            size if size == config.dim(USUAL_VALUE)? => Ok(()),
            size => keys.set_size(VALUE_SIZE_KEY, size),
        },
        read,
        ..DECODER
    }],
    ..FAMILY
};

fn complete(config: &mut Config) -> Result<()> {
    config.settings.set("head_dim", config.dim(ROTATED)?);
    // Without these, nothing is scaled.
    let neutral = [
        ("scale_depth", (config.layers()? as f64).sqrt()),
        ("dim_model_base", config.dim(Hidden)? as f64),
    ];
    for (name, value) in neutral {
        if config.settings.get(name).is_none() {
            config.settings.set(name, value);
        }
    }
    let size = config.settings.size_or("v_head_dim", config.dim(USUAL_VALUE)?)?;
    config.settings.set("v_head_dim", size);
    Ok(())
}

fn read(_: &Model, keys: KeyReader, config: &mut Config) -> Result<()> {
    let (rotated, usual) = (config.dim(ROTATED)?, config.dim(USUAL_VALUE)?);
    let key_size = keys.count("attention.key_length")?.unwrap_or(usual);
    config.settings.set("qk_nope_head_dim", key_size.saturating_sub(rotated));
    config.settings.set("head_dim", rotated);
    config.settings.set("v_head_dim", keys.count(VALUE_SIZE_KEY)?.unwrap_or(usual));
    config.settings.set("q_lora_rank", keys.count(QUERY_LATENT_KEY)?);
    Ok(())
}
