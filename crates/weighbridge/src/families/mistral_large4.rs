//! Mistral Large 4: sparse MLA with learned RoPE frequencies, in which some layers have no RoPE
//! and some use the cache or the chosen tokens of an earlier layer.

use super::mla::{KEY, LATENT, LATENT_KEY, LATENT_KEYS, LATENT_VALUE, QUERY, ROTATED};
use super::pixtral::{MISTRAL3, PIXTRAL_RULES, PIXTRAL_VISION};
use super::routing::{
    DENSE, NORM_KEY, ROUTED, ROUTING_KEYS, SHARED_EXPERTS, SOFTMAX, write_routing,
};
use super::shared::*;
use super::towers::{PROJECTOR, SQUARE};

const CLASS: &str = "MistralLarge4ForConditionalGeneration";
const SOURCES: &str = "kv_source_layers";

/// A layer without RoPE takes all of each key from the latent.
const UNROTATED: Dim =
    Computed(|config, layer| config.dim(if rotates(config, layer)? { LATENT_KEY } else { KEY }));
const CACHED: Dim = Computed(|config, layer| {
    config.dim(if rotates(config, layer)? { Sum(&[LATENT, ROTATED]) } else { LATENT })
});
const EXPANDED: Dim = Sum(&[UNROTATED, LATENT_VALUE]);
const INDEX_HEADS: Dim = Setting("index_n_heads");
const INDEX_KEY: Dim = Setting("index_head_dim");

const ATTENTION: &[Rule] = &[
    // The model learns the logarithm of a factor for each frequency, and llama.cpp divides.
    rule("rotary_emb.alpha", "rope_freqs", &[Quotient(&[ROTATED, TWO])])
        .with(&[Scale(-1.0), Exp])
        .bare(),
    Q.shaped(&[QUERY, Hidden]),
    rule("#.self_attn.kv_b_proj", "", &[Product(&[Heads, EXPANDED]), LATENT])
        .with(&[
            Reshape(&[Heads, EXPANDED, LATENT]),
            Split(1, &[UNROTATED, LATENT_VALUE]),
            On(0, &Transpose),
        ])
        .into_all(&["#.attn_k_b", "#.attn_v_b"]),
    O.shaped(&[Hidden, Product(&[Heads, LATENT_VALUE])]),
    rule("#.self_attn.softmax_scaling.scale", "#.attn_ssmax", &[Heads]).bare(),
    rule("#.self_attn.softmax_scaling.bias", "#.attn_ssmax.bias", &[Heads]).whole(),
];
const CACHE: [Rule; 2] = only(
    |config, layer| Ok((source(config, layer)? == layer).into()),
    [
        rule("#.self_attn.kv_a_proj_with_mqa", "#.attn_kv_a_mqa", &[CACHED, Hidden]),
        rule("#.self_attn.kv_a_layernorm", "#.attn_kv_a_norm", &[LATENT]),
    ],
);
const INDEXER: [Rule; 7] = only(
    |config, layer| Ok(has_indexer(config, layer)?.into()),
    [
        rule("#.self_attn.indexer.q_input_norm", "#.indexer.q_norm", &[Hidden]).biased(),
        rule(
            "#.self_attn.indexer.wq_b",
            "#.indexer.attn_q_b",
            &[Product(&[INDEX_HEADS, INDEX_KEY]), Hidden],
        ),
        rule("#.self_attn.indexer.wk", "#.indexer.attn_k", &[INDEX_KEY, Hidden]),
        rule("#.self_attn.indexer.k_norm", "#.indexer.k_norm", &[INDEX_KEY]).biased(),
        rule("#.self_attn.indexer.weights_proj", "#.indexer.proj", &[INDEX_HEADS, Hidden]),
        rule("#.self_attn.indexer.softmax_scaling.scale", "#.indexer.ssmax", &[INDEX_HEADS]).bare(),
        rule("#.self_attn.indexer.softmax_scaling.bias", "#.indexer.ssmax.bias", &[INDEX_HEADS])
            .whole(),
    ],
);

/// The published checkpoint keeps Mistral's own names.
const MISTRAL_NAMES: &[(&str, &str)] = &[
    ("tok_embeddings.", "embed_tokens."),
    ("lerope.", "rotary_emb."),
    ("output.", "lm_head."),
    (".attention.", ".self_attn."),
    (".wq.", ".q_proj."),
    (".wkv_a_with_mqa.", ".kv_a_proj_with_mqa."),
    (".kv_a_norm.", ".kv_a_layernorm."),
    (".wkv_b.", ".kv_b_proj."),
    (".wo.", ".o_proj."),
    (".ssmax_scaling.s", ".softmax_scaling.scale"),
    (".ssmax_scaling.b", ".softmax_scaling.bias"),
    (".attention_norm.", ".input_layernorm."),
    (".ffn_norm.", ".post_attention_layernorm."),
    (".feed_forward.", ".mlp."),
    (".gate.", ".mlp.gate."),
    (".experts.", ".mlp.experts."),
    (".shared_experts.", ".mlp.shared_experts."),
    // For names that were transformers' to begin with.
    (".mlp.mlp.", ".mlp."),
    (".w1.", ".gate_proj."),
    (".w2.", ".down_proj."),
    (".w3.", ".up_proj."),
];

pub(super) const MISTRAL_LARGE4: Family = Family {
    name: "mistral-large4",
    wrappers: &[("mistral_large4", CLASS)],
    towers: &["patch_merger.", "pre_mm_projector_norm.", "vision_"],
    components: &[Component {
        model_type: "mistral_large4_text",
        rules: &[FRAME, ATTENTION, &CACHE, &INDEXER, DENSE, ROUTED, SHARED_EXPERTS],
        head: Head::Always,
        renames: MISTRAL_NAMES,
        // A draft model.
        unused: &["mtp_"],
        spellings: &[
            ("num_local_experts", "n_routed_experts"),
            ("num_local_experts", "num_experts"),
        ],
        keys: &[
            SIZE_KEYS,
            LATENT_KEYS,
            EXPERT_KEYS,
            ROUTING_KEYS,
            &[
                // llama.cpp needs a shared expert.
                Derived("expert_shared_count", Setting("n_shared_experts")),
                Flag(NORM_KEY, true),
                Count("attention.indexer.head_count", "index_n_heads"),
                Count("attention.indexer.key_length", "index_head_dim"),
                Count("attention.indexer.top_k", "index_topk"),
                Formula(EPSILON_KEY, |_| Ok(1e-6)),
                Real("final_logit_softcapping", "final_logit_softcapping"),
                PerLayer("attention.kv_source_map", Computed(source)),
            ],
        ],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[
                SILU,
                Mapped(&["mlp_layer_types", "n_group", "qk_nope_head_dim", "topk_group"]),
                Mapped(&[SOURCES, "no_rope_layer_interval", "no_rope_layers", "indexer_types"]),
                Mapped(&["index_skip_topk_offset", "index_topk_freq", "index_topk_pattern"]),
                // MLA has its own sizes, and the class has one kind of layer.
                Irrelevant(&["head_dim", "layer_types", "num_key_value_heads"]),
            ],
        ],
        complete: complete_layers,
        write: write_layers,
        ..DECODER
    }],
    is_reversible: false,
    ..FAMILY
};

pub(super) const MISTRAL_LARGE4_PROJECTOR: Projector = Projector {
    classes: &[CLASS],
    components: &[
        Component {
            model_type: "mistral_large4",
            renames: &[
                ("patch_merger.", "multi_modal_projector.patch_merger."),
                ("pre_mm_projector_norm.", "multi_modal_projector.norm."),
                ("vision_language_adapter.w_in.", "multi_modal_projector.linear_1."),
                ("vision_language_adapter.w_out.", "multi_modal_projector.linear_2."),
            ],
            ..MISTRAL3.components[0]
        },
        Component {
            prefix: "vision_encoder.",
            rules: &[
                PIXTRAL_RULES,
                // Under these names, the rows are already in llama.cpp's order.
                &[
                    rule("#.attention.wq", "#.attn_q", SQUARE),
                    rule("#.attention.wk", "#.attn_k", SQUARE),
                ],
            ],
            renames: &[
                (".wv.", ".v_proj."),
                (".wo.", ".o_proj."),
                (".w1.", ".gate_proj."),
                (".w2.", ".down_proj."),
                (".w3.", ".up_proj."),
            ],
            ..PIXTRAL_VISION
        },
    ],
    ..PROJECTOR
};

fn rotates(config: &Config, layer: u64) -> Result<bool> {
    let entry = config.of_layer("no_rope_layers", layer)?;
    Ok(entry != 0 && entry != false)
}

fn has_indexer(config: &Config, layer: u64) -> Result<bool> {
    Ok(config.of_layer("indexer_types", layer)? != "shared")
}

/// The layer whose cache this one uses.
fn source(config: &Config, layer: u64) -> Result<u64> {
    let source = config.of_layer(SOURCES, layer)?.as_u64().filter(|&source| source <= layer);
    source.ok_or_else(|| bad_setting(SOURCES, "a layer must name itself or an earlier one"))
}

fn complete_layers(config: &mut Config) -> Result<()> {
    config.settings.set("head_dim", config.dim(ROTATED)?);
    if let Some(kinds) = config.settings.list::<String>("mlp_layer_types")? {
        let dense = kinds.iter().take_while(|&kind| kind != "sparse").count();
        config.settings.set("first_k_dense_replace", dense);
    }
    config.default_list(SOURCES, |_, layer| Ok(layer))?;
    config.default_list("no_rope_layers", |config, layer| {
        Ok(!(layer + 1).is_multiple_of(config.settings.size("no_rope_layer_interval")?))
    })?;
    config.default_list("indexer_types", |config, layer| {
        let settings = &config.settings;
        let is_shared = if let Some(letters) = settings.text("index_topk_pattern") {
            letters.as_bytes().get(layer as usize) == Some(&b'S')
        } else if settings.get("index_topk_pattern").is_some() {
            config.of_layer("index_topk_pattern", layer)? == "shared"
        } else {
            let past =
                (layer + 1).saturating_sub(settings.count_or_zero("index_skip_topk_offset")?);
            !past.is_multiple_of(settings.count_or_zero("index_topk_freq")?.max(1))
        };
        Ok(if is_shared { "shared" } else { "full" })
    })
}

fn write_layers(config: &Config, keys: &mut KeyWriter, losses: &mut Losses) -> Result<()> {
    check_sources(config)?;
    if !has_indexer(config, 0)? {
        return Err(bad_setting("indexer_types", "the first layer must have an indexer"));
    }
    if config.rope().is_on("mscale_all_dim") {
        losses.lose("rope_scaling", "llama.cpp does not scale attention by mscale_all_dim");
    }
    let rotating = config.each_layer(|layer| rotates(config, layer))?;
    keys.set("attention.rope_pattern", Array::from_iter(rotating));
    let indexing = config.each_layer(|layer| has_indexer(config, layer))?;
    keys.set("attention.indexer.types", Array::from_iter(indexing));
    write_routing(config, keys, SOFTMAX, true)
}

/// transformers keeps only the latest shared cache with RoPE and the latest without, and llama.cpp
/// takes the one that is named. They agree if no layer reaches past another's source.
fn check_sources(config: &Config) -> Result<()> {
    let sources = config.each_layer(|layer| source(config, layer))?;
    let mut latest = [None; 2];
    for (layer, &source) in (0..).zip(&sources) {
        let latest = &mut latest[usize::from(rotates(config, layer)?)];
        if source != layer && *latest != Some(source) {
            let problem = format!("layer {layer} must use the latest shared cache of its kind");
            return Err(bad_setting(SOURCES, problem));
        }
        if source == layer && sources[layer as usize + 1..].contains(&layer) {
            *latest = Some(layer);
        }
    }
    Ok(())
}
