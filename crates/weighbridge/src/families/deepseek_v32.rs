//! DeepSeek V3.2, which is V3 with sparse attention, and GLM-5, whose layers may share indexers.

use super::deepseek::*;
use super::dsa::*;
use super::glm4_moe::GLM4_MOE;
use super::mla::*;
use super::routing::*;
use super::shared::*;

/// Every layer's attention is indexed, whatever `layer_types` calls that.
pub(super) const INDEXED_FIELDS: &[Field] = &[Mapped(&[MLP_TYPES]), Irrelevant(&["layer_types"])];

pub(super) const DEEPSEEK_V32: Family = Family {
    name: "deepseek32",
    classes: &["DeepseekV32ForCausalLM"],
    components: &[Component {
        model_type: "deepseek_v32",
        rules: &[
            FRAME,
            LATENT_QUERY,
            LATENT_ATTENTION,
            &INDEXER,
            DENSE,
            ROUTED,
            SHARED_EXPERTS,
            ROUTER_BIAS,
            &MTP,
            MTP_VOCABULARY,
        ],
        keys: &[SIZE_KEYS, LATENT_KEYS, EXPERT_KEYS, ROUTING_KEYS, INDEXER_KEYS],
        fields: &[COMMON_FIELDS, DECODER_FIELDS, V3_ROUTING, V3_ATTENTION, INDEXED_FIELDS],
        mtp: Mtp::Appended,
        complete: complete_v32,
        write: |config, keys, _| write_routing(config, keys, SIGMOID, true),
        ..DEEPSEEK_V3.components[0]
    }],
    ..FAMILY
};

pub(super) const GLM_DSA: Family = Family {
    name: "glm-dsa",
    classes: &["GlmMoeDsaForCausalLM"],
    components: &[Component {
        model_type: "glm_moe_dsa",
        rules: &[
            FRAME,
            LATENT_QUERY,
            LATENT_ATTENTION,
            &only(need_of_indexer, INDEXER),
            DENSE,
            ROUTED,
            SHARED_EXPERTS,
            ROUTER_BIAS,
            &MTP,
            MTP_VOCABULARY,
        ],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            V3_ROUTING,
            V3_ATTENTION,
            INDEXED_FIELDS,
            &[INDEXER_SHARING, Fixed("indexer_rope_interleave", "[true]")],
        ],
        // llama.cpp does not read `mscale_all_dim` here, without which it scales MLA's attention
        // under any RoPE scaling.
        rope: &[Rope::Plain],
        complete: |config| complete_v32(config).and_then(|()| complete_indexer_types(config)),
        write: |config, keys, _| {
            write_indexer_types(config, keys)?;
            write_routing(config, keys, SIGMOID, true)
        },
        read: |model, keys, config| {
            (DEEPSEEK_V3.components[0].read)(model, keys, config)?;
            // llama.cpp takes a model with GLM-5.2's context to share indexers as that does.
            let shares = config.dim(Positions)? >= 1 << 20;
            read_indexer_types(keys, config, |layer| !shares || layer < 2 || layer % 4 == 2)
        },
        ..DEEPSEEK_V32.components[0]
    }],
    tokenizer: GLM4_MOE.tokenizer,
    ..FAMILY
};

fn complete_v32(config: &mut Config) -> Result<()> {
    complete_indexed_latent(config)?;
    count_dense_layers(config, 0)
}

/// llama.cpp drafts without an indexer.
fn need_of_indexer(config: &Config, layer: u64) -> Result<Need> {
    let is_used = layer < config.layers()? && has_indexer(config, layer)?;
    Ok(if is_used { Need::Always } else { Need::Optional })
}
