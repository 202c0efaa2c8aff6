//! Llama 4 and its projector.

use super::llama::LLAMA_KEYS;
use super::shared::*;
use super::towers::*;

const DENSE: Dim = Setting("intermediate_size_mlp");
const STEP: &str = "interleave_moe_layer_step";
/// llama.cpp gives one layer in this many full attention and no RoPE, whatever the keys say.
const PERIOD: u64 = 4;
const CHUNK: u32 = 8192;
/// llama.cpp normalizes queries and keys unless there are this many experts, as in Maverick.
const EXPERTS_WITHOUT_NORM: u64 = 128;

const DENSE_LAYER: [Rule; 3] = only(
    |config, layer| Ok((!is_routed(config, layer)?).into()),
    [
        rule("#.feed_forward.gate_proj", "#.ffn_gate", &[DENSE, Hidden]),
        rule("#.feed_forward.up_proj", "#.ffn_up", &[DENSE, Hidden]),
        rule("#.feed_forward.down_proj", "#.ffn_down", &[Hidden, DENSE]),
    ],
);
const ROUTED_LAYER: [Rule; 9] = only(
    |config, layer| Ok(is_routed(config, layer)?.into()),
    [
        ROUTER.named("#.feed_forward.router"),
        FUSED_GATE_AND_UP
            .named("#.feed_forward.experts.gate_up_proj")
            .shaped(&[Experts, Hidden, GATE_AND_UP])
            .with(&[Transpose, HALVES]),
        FUSED_DOWN
            .named("#.feed_forward.experts.down_proj")
            .shaped(&[Experts, ExpertFeedForward, Hidden])
            .with(&[Transpose]),
        // Quantized releases have a module for each expert.
        GATE_EXPERTS.named("#.feed_forward.experts.@.gate_proj").alternative(|_| true),
        UP_EXPERTS.named("#.feed_forward.experts.@.up_proj").alternative(|_| true),
        DOWN_EXPERTS.named("#.feed_forward.experts.@.down_proj").alternative(|_| true),
        GATE.named("#.feed_forward.shared_expert.gate_proj").into("#.ffn_gate_shexp"),
        UP.named("#.feed_forward.shared_expert.up_proj").into("#.ffn_up_shexp"),
        DOWN.named("#.feed_forward.shared_expert.down_proj").into("#.ffn_down_shexp"),
    ],
);

pub(super) const LLAMA4: Family = Family {
    name: "llama4",
    classes: &["Llama4ForCausalLM"],
    wrappers: &[("llama4", "Llama4ForConditionalGeneration")],
    components: &[Component {
        model_type: "llama4_text",
        // Its RoPE already pairs neighbouring rows.
        rules: &[FRAME, &[Q, K, V, O], &DENSE_LAYER, &ROUTED_LAYER],
        keys: &[
            DECODER_KEYS,
            EXPERT_KEYS,
            LLAMA_KEYS,
            &[
                Needed("block_count", "num_hidden_layers"),
                Needed("context_length", "max_position_embeddings"),
                Needed("embedding_length", "hidden_size"),
                Needed("attention.head_count", "num_attention_heads"),
                Needed("feed_forward_length", "intermediate_size_mlp"),
                Needed("expert_feed_forward_length", "intermediate_size"),
                Needed(STEP, STEP),
            ],
        ],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[
                SILU,
                // The first published configs have a 4, which only counts as true.
                Fixed("attn_temperature_tuning", "[true, 4, 1]"),
                Fixed("attn_scale", "[0.1]"),
                Fixed("floor_scale", "[8192]"),
                Mapped(&["attention_chunk_size", "layer_types", "use_qk_norm"]),
                Mapped(&["no_rope_layer_interval", "no_rope_layers"]),
                // The tensors show whether this list agrees with the step.
                Mapped(&["moe_layers"]),
            ],
        ],
        rope: &[Rope::Linear, Rope::Divisors],
        assumed: r#"{"attention_chunk_size": 8192, "no_rope_layer_interval": 4}"#,
        complete: require_experts,
        write: write_attention,
        read: read_attention,
        ..DECODER
    }],
    tokenizer: &[Capability::PreTokenizerName("llama4")],
    ..FAMILY
};

fn is_routed(config: &Config, layer: u64) -> Result<bool> {
    Ok((layer + 1).is_multiple_of(config.settings.count_or_zero(STEP)?))
}

fn require_experts(config: &mut Config) -> Result<()> {
    if config.settings.is_on("num_local_experts") {
        return Ok(());
    }
    Err(bad_setting("num_local_experts", "llama.cpp does not load a Llama 4 without experts"))
}

fn write_attention(config: &Config, keys: &mut KeyWriter, losses: &mut Losses) -> Result<()> {
    let settings = &config.settings;
    let has_list = settings.list::<u8>("no_rope_layers")?.is_some_and(|list| !list.is_empty());
    let rotating = config.each_layer(|layer| match has_list {
        true => Ok(config.of_layer("no_rope_layers", layer)? != 0),
        false => Ok(!(layer + 1).is_multiple_of(settings.size("no_rope_layer_interval")?)),
    })?;
    let chunk = settings.count("attention_chunk_size")?;
    let chunked = match settings.get("layer_types") {
        None => Vec::from_iter(rotating.iter().map(|&rotates| rotates && chunk.is_some())),
        Some(_) => {
            config.each_layer(|it| Ok(!config.attends_fully(it, "chunked_attention", 1)?))?
        }
    };
    let usual = config.each_layer(|layer| Ok(!(layer + 1).is_multiple_of(PERIOD)))?;
    if rotating != usual {
        losses.lose("no_rope_layers", "llama.cpp runs every fourth layer without RoPE");
    }
    // A chunk that covers the whole context hides nothing.
    let hides = config.dim(Positions)? > chunk.unwrap_or(CHUNK).min(CHUNK).into();
    if hides && (chunked != usual || chunk != Some(CHUNK)) {
        let effect = format!("llama.cpp attends within chunks of {CHUNK} in three layers of four");
        losses.lose("attention_chunk_size", effect);
    }
    if settings.is_on("use_qk_norm") == (config.dim(Experts)? == EXPERTS_WITHOUT_NORM) {
        let effect = format!("llama.cpp has it on unless there are {EXPERTS_WITHOUT_NORM} experts");
        losses.lose("use_qk_norm", effect);
    }
    keys.set("attention.rope_pattern", Array::from_iter(rotating));
    Ok(())
}

fn read_attention(_: &Model, keys: KeyReader, config: &mut Config) -> Result<()> {
    // Zero switches the chunks off, and RoPE on in all layers but the last.
    keys.get(WINDOW_KEY, |size| size.as_u64().filter(|&size| size > 0))?;
    config.settings.set("use_qk_norm", config.dim(Experts)? != EXPERTS_WITHOUT_NORM);
    Ok(())
}

const SCALE: Dim = Computed(shuffle_scale);
const ADAPTED: Dim = Setting("projector_output_dim");

pub(super) const LLAMA4_PROJECTOR: Projector = Projector {
    classes: &["Llama4ForConditionalGeneration"],
    components: &[
        Component {
            model_type: "llama4",
            rules: &[&[rule(
                "multi_modal_projector.linear_1",
                "mm.model.fc",
                &[TEXT_HIDDEN, Setting("vision_config.projector_output_dim")],
            )]],
            keys: &[&[Text("projector_type", "llama4")]],
            fields: &[
                COMMON_FIELDS,
                &[
                    SUBCONFIGS,
                    Irrelevant(&["boi_token_index", "eoi_token_index", "image_token_index"]),
                    Irrelevant(&["head_dim"]),
                ],
            ],
            ..WRAPPER
        },
        Component {
            model_type: "llama4_vision_model",
            prefix: "vision_model.",
            stack: ["model.layers.", "v.blk."],
            rules: &[VISION_RULES],
            keys: &[
                VISION_KEYS,
                PIXEL_KEYS,
                &[
                    Real(VISION_EPSILON, "norm_eps"),
                    Derived("vision.projector.scale_factor", SCALE),
                    Flag("use_gelu", true),
                ],
            ],
            fields: &[
                COMMON_FIELDS,
                &[
                    RGB,
                    TANH_GELU,
                    FIXED_ROPE,
                    Mapped(&["pixel_shuffle_ratio", "projector_output_dim"]),
                    // The weights confirm these sizes, and transformers does not read the rest.
                    Irrelevant(&["projector_input_dim", "vision_output_dim"]),
                    Irrelevant(&["head_dim", "multi_modal_projector_bias", "projector_dropout"]),
                    Irrelevant(&["vision_feature_select_strategy"]),
                ],
            ],
            write: |config, _, losses| {
                losses
                    .lose("tile_order", "llama.cpp gives a tile's tokens by columns, not by rows");
                check_rope(config, 1e4, losses)
            },
            ..VISION
        },
    ],
    ..PROJECTOR
};

const VISION_RULES: &[Rule] = &[
    PATCH_EMBEDDING
        .named("patch_embedding.linear")
        .shaped(&[Hidden, Product(&[THREE, PATCH, PATCH])]),
    rule("class_embedding", "v.class_embd", &[Hidden]).whole(),
    POSITIONS
        .named("positional_embedding_vlm")
        .shaped(&[Sum(&[Product(&[PATCHES, PATCHES]), ONE]), Hidden])
        .bare(),
    rule("layernorm_pre", "v.pre_ln", &[Hidden]).biased(),
    POST_NORM.named("layernorm_post").biased(),
    ATTENTION_NORM.into("#.ln1").biased(),
    FFN_NORM.into("#.ln2").biased(),
    Q.shaped(SQUARE).biased(),
    K.shaped(SQUARE).biased(),
    V.shaped(SQUARE).biased(),
    O.shaped(SQUARE).into("#.attn_out").biased(),
    UP.named("#.mlp.fc1").biased(),
    DOWN.named("#.mlp.fc2").biased(),
    rule("vision_adapter.mlp.fc1", "mm.model.mlp.1", &[ADAPTED, Product(&[Hidden, SCALE, SCALE])]),
    rule("vision_adapter.mlp.fc2", "mm.model.mlp.2", &[ADAPTED, ADAPTED]),
];

/// How many patches along a side become one token.
fn shuffle_scale(config: &Config, _: u64) -> Result<u64> {
    Ok(config.settings.number("pixel_shuffle_ratio")?.recip().round().clamp(1.0, 1e3) as u64)
}
