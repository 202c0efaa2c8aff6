//! The dense GLM-4, in its first form and in the later one, which has a norm after each block.

use super::shared::*;

pub(super) const GLM_BIASED_QKV: [Rule; 3] =
    [Q.bias_if("attention_bias"), K.bias_if("attention_bias"), V.bias_if("attention_bias")];
/// llama.cpp keeps the gate and the up projection in one matrix too.
pub(super) const GLM_OUTPUT_AND_MLP: &[Rule] =
    &[O, rule("#.mlp.gate_up_proj", "#.ffn_up", &[Product(&[TWO, FeedForward]), Hidden]), DOWN];
pub(super) const GLM_POST_NORMS: &[Rule] = &[
    POST_ATTENTION_NORM.named("#.post_self_attn_layernorm"),
    rule("#.post_mlp_layernorm", "#.post_ffw_norm", &[Hidden]),
];

pub(super) const GLM4: Family = Family {
    name: "glm4",
    classes: &["Glm4ForCausalLM"],
    components: &[Component {
        model_type: "glm4",
        rules: &[FRAME, &GLM_BIASED_QKV, GLM_OUTPUT_AND_MLP, GLM_POST_NORMS],
        keys: &[SIZE_KEYS, DECODER_KEYS, &[Derived("rope.dimension_count", Rotary)]],
        rope: &[Rope::Linear, Rope::Yarn, Rope::Partial],
        ..DECODER
    }],
    tokenizer: &[
        Capability::PreTokenizerName("glm4"),
        Capability::Role("bos", "<|endoftext|>"),
        Capability::Role("eos", "<|endoftext|>"),
        Capability::Role("eot", "<|user|>"),
        Capability::Role("unknown", "<|endoftext|>"),
    ],
    ..FAMILY
};

pub(super) const CHATGLM: Family = Family {
    name: "chatglm",
    classes: &["GlmForCausalLM"],
    components: &[Component {
        model_type: "glm",
        rules: &[FRAME, &GLM_BIASED_QKV, GLM_OUTPUT_AND_MLP],
        write: |config, _, _| match config.dim(Query)? == config.dim(Hidden)? {
            true => Ok(()),
            false => {
                Err(bad_setting("head_dim", "llama.cpp needs heads that add up to hidden_size"))
            }
        },
        ..GLM4.components[0]
    }],
    tokenizer: &[
        Capability::PreTokenizerName("glm4"),
        Capability::Role("eos", "<|endoftext|>"),
        Capability::Role("eot", "<|user|>"),
        Capability::Role("unknown", "<|endoftext|>"),
    ],
    ..FAMILY
};
