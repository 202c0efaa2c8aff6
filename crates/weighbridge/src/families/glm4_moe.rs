//! GLM-4.5 to GLM-4.7, which route as DeepSeek V3 does, and Solar Open, which has their form.

use super::deepseek::*;
use super::glm4::GLM_BIASED_QKV;
use super::mla::*;
use super::routing::*;
use super::shared::*;

pub(super) const GLM4_MOE: Family = Family {
    name: "glm4moe",
    classes: &["Glm4MoeForCausalLM"],
    components: &[Component {
        model_type: "glm4_moe",
        rules: &[
            &[EMBEDDINGS, FINAL_NORM, ATTENTION_NORM, POST_ATTENTION_NORM, O],
            &GLM_BIASED_QKV,
            &only(|_, _| Ok(Need::If("use_qk_norm")), [Q_NORM, K_NORM]),
            DENSE,
            ROUTED,
            SHARED_EXPERTS,
            ROUTER_BIAS,
            &MTP,
            MTP_VOCABULARY,
        ],
        spellings: DEEPSEEK_V2.components[0].spellings,
        keys: &[
            SIZE_KEYS,
            DECODER_KEYS,
            EXPERT_KEYS,
            ROUTING_KEYS,
            &[Derived("rope.dimension_count", Rotary)],
        ],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[SILU, Mapped(&["norm_topk_prob", "n_group", "topk_group", "use_qk_norm"]), MTP_COUNT],
        ],
        rope: &[Rope::Linear, Rope::Yarn, Rope::Partial],
        mtp: Mtp::Appended,
        assumed: DEEPSEEK_V2.components[0].assumed,
        write: |config, keys, _| {
            keys.set(NORM_KEY, false);
            write_routing(config, keys, SIGMOID, true)
        },
        read: |_, keys, config| read_routing(keys, config, SIGMOID),
        ..DECODER
    }],
    tokenizer: &[
        Capability::PreTokenizerName("glm4"),
        Capability::Role("bos", "[gMASK]"),
        Capability::Role("eot", "<|user|>"),
        Capability::Role("unknown", "<|endoftext|>"),
        Capability::Role("eom", "<|observation|>"),
    ],
    ..FAMILY
};

/// GLM-4.7-Flash, which has V3's attention too.
pub(super) const GLM4_MOE_LITE: Family = Family {
    classes: &["Glm4MoeLiteForCausalLM"],
    components: &[Component {
        model_type: "glm4_moe_lite",
        rules: &[
            FRAME,
            PLAIN_QUERY,
            LATENT_QUERY,
            LATENT_ATTENTION,
            DENSE,
            ROUTED,
            SHARED_EXPERTS,
            ROUTER_BIAS,
            &MTP,
            MTP_VOCABULARY,
        ],
        fields: &[COMMON_FIELDS, DECODER_FIELDS, V3_ROUTING, V3_ATTENTION, &[Mapped(&[MLP_TYPES])]],
        mtp: Mtp::Appended,
        complete: |config| complete_latent(config).and_then(|()| count_dense_layers(config, 1)),
        read: |model, keys, config| {
            (DEEPSEEK_V3.components[0].read)(model, keys, config)?;
            list_dense_layers(config)
        },
        ..DEEPSEEK_V3.components[0]
    }],
    tokenizer: GLM4_MOE.tokenizer,
    // Without a gating key, llama.cpp knows the published model by its sizes.
    matches_keys: |keys| match keys.count(GATING_KEY)? {
        Some(gating) => Ok(gating == u64::from(SIGMOID)
            && keys.metadata.string("tokenizer.ggml.pre") == Some("glm4")),
        None => Ok(keys.count("vocab_size")? == Some(154_880)
            && matches!(keys.count("block_count")?, Some(47 | 48))),
    },
    ..DEEPSEEK_V3
};

/// The way back gives a GLM-4.5 that computes the same.
pub(super) const SOLAR_OPEN: Family = Family {
    classes: &["SolarOpenForCausalLM"],
    components: &[Component {
        model_type: "solar_open",
        rope: &[Rope::Linear, Rope::Yarn],
        mtp: Mtp::None,
        ..GLM4_MOE.components[0]
    }],
    tokenizer: &[
        Capability::PreTokenizerName("solar-open"),
        Capability::Role("bos", "<|startoftext|>"),
        Capability::Role("eos", "<|endoftext|>"),
        Capability::Role("eot", "<|endoftext|>"),
        Capability::Role("unknown", "<unk>"),
    ],
    ..GLM4_MOE
};
