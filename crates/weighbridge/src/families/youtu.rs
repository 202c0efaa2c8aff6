//! Youtu-LLM: DeepSeek V3's attention, without experts.

use super::deepseek::*;
use super::mla::*;
use super::shared::*;

pub(super) const YOUTU: Family = Family {
    classes: &["YoutuForCausalLM"],
    components: &[Component {
        model_type: "youtu",
        rules: &[FRAME, PLAIN_QUERY, LATENT_QUERY, LATENT_ATTENTION, &[GATE, UP, DOWN]],
        spellings: &[],
        keys: &[
            SIZE_KEYS,
            LATENT_KEYS,
            &[
                Derived("leading_dense_block_count", Setting("num_hidden_layers")),
                // llama.cpp requires these two even so.
                Derived("expert_feed_forward_length", FeedForward),
                Derived("expert_shared_count", ZERO),
            ],
        ],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            V3_ATTENTION,
            &[SILU, Irrelevant(&["embedding_initializer_range"])],
        ],
        assumed: "{}",
        write: write_query_latent,
        read: |_, keys, config| read_latent(keys, config),
        ..DEEPSEEK_V2.components[0]
    }],
    matches_keys: |keys| Ok(keys.count("expert_count")?.unwrap_or(0) == 0),
    ..DEEPSEEK_V2
};
