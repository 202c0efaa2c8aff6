//! GLM-5.3-Flash: KDA, sparse MLA whose indexer pools its keys, and hyper-connections.

use super::deepseek::*;
use super::dsa::*;
use super::glm4_moe::GLM4_MOE;
use super::glm4v::VISUAL;
use super::hyper_connections::*;
use super::kda::*;
use super::mla::*;
use super::routing::*;
use super::shared::*;

/// How many tokens' keys the indexer makes one of.
const POOL: Dim = Setting("index_kpool");
const POOLING: [Rule; 2] = [
    rule("#.self_attn.indexer.index_kpool_compress_ape", "", &[POOL, INDEX_HEAD])
        .into("#.indexer_compressor_ape")
        .bare()
        .stored_as(Precision::F32),
    rule("#.self_attn.indexer.index_kpool_compress_gate", "", &[INDEX_HEAD, Hidden])
        .into("#.indexer_compressor_gate")
        .bare()
        .stored_as(Precision::F32),
];
/// The log of the strongest decay in one step. Without it, the decay has no bound.
const LOWER_BOUND: &str = "linear_lower_bound";

pub(super) const GLM5_NEXT: Family = Family {
    name: "glm5-next",
    classes: &["Glm5NextForConditionalGeneration"],
    wrappers: &[("glm5_next", "Glm5NextForConditionalGeneration")],
    towers: VISUAL,
    components: &[Component {
        model_type: "glm5_next_text",
        rules: &[
            FRAME,
            &only(|config, layer| Ok((layer < config.layers()?).into()), MHC),
            KDA,
            &[rule("#.self_attn.A_log", "#.ssm_a", &[Heads])
                .with(AS_DECAY)
                .whole()
                .when(where_linear)],
            &only(where_latent, [LATENT_QUERY[0], LATENT_QUERY[1], LATENT_QUERY[2]]),
            LATENT_BETWEEN,
            &only(need_of_indexer, INDEXER),
            &only(need_of_indexer, POOLING),
            DENSE,
            ROUTED,
            SHARED_EXPERTS,
            ROUTER_BIAS,
            &MTP,
            MTP_VOCABULARY,
        ],
        head: Head::Always,
        renames: &[(".forget_gate.", "."), (".attn_hc.", ".hc_attn_"), (".ffn_hc.", ".hc_ffn_")],
        spellings: DEEPSEEK_V2.components[0].spellings,
        keys: &[
            SIZE_KEYS,
            LATENT_KEYS,
            KDA_KEYS,
            EXPERT_KEYS,
            ROUTING_KEYS,
            INDEXER_KEYS,
            STREAM_KEYS,
            &[
                SINKHORN_KEY,
                Switch(NORM_KEY, "norm_topk_prob"),
                Real("kda.gate_lower_bound", LOWER_BOUND),
                Count("attention.indexer.kpool", "index_kpool"),
                Switch("attention.indexer.kpool_select_tail", "index_kpool_always_select_tail"),
                // That of the indexer's norm.
                Formula(EPSILON_KEY, |_| Ok(1e-6)),
            ],
        ],
        fields: &[
            COMMON_FIELDS,
            V3_ROUTING,
            KDA_FIELDS,
            &[
                INDEXER_SHARING,
                Mapped(&[MLP_TYPES, "swiglu_limit"]),
                Fixed("mhc", "[true]"),
                Fixed("index_kpool_compress", "[true]"),
                // Without it, the first tokens attend to nothing, and llama.cpp gives NaN.
                Fixed("index_kpool_always_select_tail", "[true]"),
            ],
        ],
        rope: &[],
        mtp: Mtp::Appended,
        complete,
        write: |config, keys, _| {
            write_indexer_types(config, keys)?;
            write_clamps(config, keys, &CLAMP_KEYS)?;
            write_routing(config, keys, SIGMOID, true)
        },
        ..DECODER
    }],
    tokenizer: GLM4_MOE.tokenizer,
    is_reversible: false,
    ..FAMILY
};

fn need_of_indexer(config: &Config, layer: u64) -> Result<Need> {
    Ok(match (is_linear(config, layer)?, has_indexer(config, layer)?) {
        (true, _) => Need::Never,
        (false, true) => Need::Always,
        (false, false) => Need::Optional,
    })
}

fn complete(config: &mut Config) -> Result<()> {
    require_four_streams(config)?;
    if config.dim(ROTATED)? > 0 {
        return Err(bad_setting("qk_rope_head_dim", "this model has no RoPE"));
    }
    let pool = config.dim(POOL)?;
    if pool < 2 || !config.settings.size("index_topk")?.is_multiple_of(pool) {
        return Err(bad_setting("index_kpool", "this must be above one, and divide index_topk"));
    }
    complete_kda(config)?;
    if let Some(own) = config.settings.object(LINEAR_CONFIG) {
        // An explicit null counts.
        let stated = own.0.get("gate_lower_bound").or(config.settings.get(LOWER_BOUND));
        let safe = (own.flag("safe_gate") != Some(false)).then(|| (-5.0).into());
        let bound = stated.filter(|bound| !bound.is_null()).cloned().or(safe);
        config.settings.set(LOWER_BOUND, bound);
    }
    config
        .default_list("layer_types", |_, layer| Ok(if layer % 4 == 3 { FULL } else { LINEAR }))?;
    complete_indexer_types(config)?;
    count_dense_layers(config, 3)
}
