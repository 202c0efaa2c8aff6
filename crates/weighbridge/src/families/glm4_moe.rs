//! GLM-4.5, which routes as DeepSeek V3 does.

use super::deepseek::*;
use super::routing::*;
use super::shared::*;

pub(super) const GLM4_MOE: Family = Family {
    name: "glm4moe",
    classes: &["Glm4MoeForCausalLM"],
    components: &[Component {
        model_type: "glm4_moe",
        rules: &[
            &[EMBEDDINGS, FINAL_NORM, ATTENTION_NORM, POST_ATTENTION_NORM, O],
            &[
                Q.bias_if("attention_bias"),
                K.bias_if("attention_bias"),
                V.bias_if("attention_bias"),
            ],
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
