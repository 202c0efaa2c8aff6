//! Gemma 4. Its layers differ: those with full attention have larger heads and may take keys for
//! values, and the last ones may read an earlier layer's cache and be twice as wide.

use serde_json::Value as Json;

use super::shared::*;
use crate::model::Settings;

const GLOBAL_HEAD_SIZE: &str = "global_head_dim";
const GLOBAL_HEADS: &str = "num_global_key_value_heads";
const KEYS_ARE_VALUES: &str = "attention_k_eq_v";
const SHARING_LAYERS: &str = "num_kv_shared_layers";
const OVERRIDES: &str = "per_layer_config";
const SOFTCAP: &str = "final_logit_softcapping";

const HEADS_KEY: &str = "attention.head_count_kv";
const WIDTH_KEY: &str = "feed_forward_length";

fn is_global(config: &Config, layer: u64) -> Result<bool> {
    // transformers gives the last layer full attention, whatever the config says.
    Ok(config.attends_fully(layer, SLIDING, 6)? || layer + 1 == config.layers()?)
}

/// How many layers have a cache of their own.
pub(super) fn caching_layers(config: &Config) -> Result<u64> {
    Ok(config.layers()?.saturating_sub(config.settings.count(SHARING_LAYERS)?.map_or(0, u64::from)))
}

fn head_size(config: &Config, layer: u64) -> Result<u64> {
    config.dim(if is_global(config, layer)? { Setting(GLOBAL_HEAD_SIZE) } else { HeadSize })
}

fn key_heads(config: &Config, layer: u64) -> Result<u64> {
    let usual = config.key_value_heads()?;
    if is_global(config, layer)? { config.settings.size_or(GLOBAL_HEADS, usual) } else { Ok(usual) }
}

fn width(config: &Config, layer: u64) -> Result<u64> {
    let is_double =
        config.settings.is_on("use_double_wide_mlp") && layer >= caching_layers(config)?;
    Ok(config.dim(FeedForward)? << u8::from(is_double))
}

/// Published checkpoints have keys also in the layers that read another's cache.
fn needs_keys(config: &Config, layer: u64) -> Result<Need> {
    Ok(if layer < caching_layers(config)? { Need::Always } else { Need::Optional })
}

fn needs_values(config: &Config, layer: u64) -> Result<Need> {
    let takes_keys = config.settings.is_on(KEYS_ARE_VALUES) && is_global(config, layer)?;
    if takes_keys { Ok(Need::Never) } else { needs_keys(config, layer) }
}

fn has_layer_inputs(config: &Config, _: u64) -> Result<Need> {
    Ok(config.settings.is_on("hidden_size_per_layer_input").into())
}

const HEAD: Dim = Computed(head_size);
const QUERY: Dim = Product(&[Heads, HEAD]);
const KEY_VALUE: Dim = Product(&[Computed(key_heads), HEAD]);
const WIDTH: Dim = Computed(width);
const INPUT: Dim = Setting("hidden_size_per_layer_input");
pub(super) const ALL_INPUTS: Dim = Product(&[Setting("num_hidden_layers"), INPUT]);

const LAYERS: &[Rule] = &[
    EMBEDDINGS,
    FINAL_NORM,
    ATTENTION_NORM,
    POST_ATTENTION_NORM,
    rule("#.pre_feedforward_layernorm", "#.ffn_norm", &[Hidden]),
    rule("#.post_feedforward_layernorm", "#.post_ffw_norm", &[Hidden]),
    rule("#.layer_scalar", "#.layer_output_scale", &[ONE]).bare(),
    Q.shaped(&[QUERY, Hidden]),
    Q_NORM.shaped(&[HEAD]),
    K.shaped(&[KEY_VALUE, Hidden]).when(needs_keys),
    K_NORM.shaped(&[HEAD]).when(needs_keys),
    V.shaped(&[KEY_VALUE, Hidden]).when(needs_values),
    O.shaped(&[Hidden, QUERY]),
    GATE.shaped(&[WIDTH, Hidden]),
    UP.shaped(&[WIDTH, Hidden]),
    DOWN.shaped(&[Hidden, WIDTH]),
];
/// Each layer gets an embedding of its own for each token.
pub(super) const LAYER_EMBEDDINGS: Rule =
    rule("embed_tokens_per_layer", "per_layer_token_embd", &[Vocabulary, ALL_INPUTS])
        .when(has_layer_inputs);
pub(super) const LAYER_INPUTS: &[Rule] = &only(
    has_layer_inputs,
    [
        rule("per_layer_model_projection", "per_layer_model_proj", &[ALL_INPUTS, Hidden]),
        rule("per_layer_projection_norm", "per_layer_proj_norm", &[INPUT]),
        rule("#.per_layer_input_gate", "#.inp_gate", &[INPUT, Hidden]),
        rule("#.per_layer_projection", "#.proj", &[Hidden, INPUT]),
        rule("#.post_per_layer_input_norm", "#.post_norm", &[Hidden]),
    ],
);
/// These run beside the dense block, and stay fused.
const EXPERTS: &[Rule] = &only(
    |config, _| Ok(config.settings.is_on("enable_moe_block").into()),
    [
        ROUTER.named("#.router.proj"),
        rule("#.router.scale", "#.ffn_gate_inp.scale", &[Hidden]).whole(),
        rule("#.router.per_expert_scale", "#.ffn_down_exps.scale", &[Experts]).whole(),
        rule("#.experts.gate_up_proj", "#.ffn_gate_up_exps", &[Experts, GATE_AND_UP, Hidden])
            .bare(),
        FUSED_DOWN.named("#.experts.down_proj"),
        rule("#.pre_feedforward_layernorm_2", "#.pre_ffw_norm_2", &[Hidden]),
        rule("#.post_feedforward_layernorm_1", "#.post_ffw_norm_1", &[Hidden]),
        rule("#.post_feedforward_layernorm_2", "#.post_ffw_norm_2", &[Hidden]),
    ],
);

pub(super) const GEMMA4: Family = Family {
    name: "gemma4",
    classes: &["Gemma4ForCausalLM"],
    wrappers: &[("gemma4", "Gemma4ForConditionalGeneration")],
    components: &[Component {
        model_type: "gemma4_text",
        rules: &[LAYERS, &[LAYER_EMBEDDINGS], LAYER_INPUTS, EXPERTS],
        spellings: &[
            ("num_local_experts", "num_experts"),
            ("num_experts_per_tok", "top_k_experts"),
        ],
        keys: &[
            &[
                Needed("block_count", "num_hidden_layers"),
                Needed("context_length", "max_position_embeddings"),
                Needed("embedding_length", "hidden_size"),
                Count("embedding_length_per_layer_input", "hidden_size_per_layer_input"),
                Count("attention.head_count", "num_attention_heads"),
                Count("attention.key_length", GLOBAL_HEAD_SIZE),
                Count("attention.value_length", GLOBAL_HEAD_SIZE),
                Count("attention.key_length_swa", "head_dim"),
                Count("attention.value_length_swa", "head_dim"),
                Count("attention.shared_kv_layers", SHARING_LAYERS),
                Count(WINDOW_KEY, "sliding_window"),
                Real("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
                Derived("rope.dimension_count", Setting(GLOBAL_HEAD_SIZE)),
                Derived("rope.dimension_count_swa", HeadSize),
                Count("expert_feed_forward_length", "moe_intermediate_size"),
            ],
            EXPERT_KEYS,
        ],
        fields: &[
            COMMON_FIELDS,
            &[
                ATTENTION_FIELDS,
                GEMMA_GELU,
                Fixed("use_bidirectional_attention", r#"[null, false, "vision"]"#),
                Mapped(&[
                    "layer_types",
                    "intermediate_size",
                    "num_key_value_heads",
                    "use_double_wide_mlp",
                ]),
                Mapped(&[
                    "enable_moe_block",
                    "expert_intermediate_size",
                    "vocab_size_per_layer_input",
                ]),
                Mapped(&[GLOBAL_HEADS, KEYS_ARE_VALUES, OVERRIDES, SOFTCAP]),
            ],
        ],
        rope: &[Rope::SlidingBase, Rope::Proportional],
        assumed: r#"{"hidden_size_per_layer_input": 0}"#,
        complete,
        write,
        read,
        ..DECODER
    }],
    tokenizer: &[
        Capability::PiecesByMerges,
        Capability::SuppressedTokens,
        Capability::VisibleTokens(&[
            "<|channel>",
            "<channel|>",
            "<|tool_call>",
            "<tool_call|>",
            "<|tool_response>",
            "<tool_response|>",
            "<|\"|>",
        ]),
    ],
    ..FAMILY
};

/// The text model of the wrapper that has no vision or audio encoder.
pub(super) const GEMMA4_UNIFIED: Family = Family {
    classes: &["Gemma4UnifiedForCausalLM"],
    wrappers: &[("gemma4_unified", "Gemma4UnifiedForConditionalGeneration")],
    components: &[Component { model_type: "gemma4_unified_text", ..GEMMA4.components[0] }],
    ..GEMMA4
};

pub(super) const EMBEDDING_GEMMA2: Family = Family {
    name: "gemma-embedding2",
    classes: &["EmbeddingGemma2TextModel"],
    wrappers: &[("embedding_gemma2", "EmbeddingGemma2Model")],
    components: &[Component {
        model_type: "embedding_gemma2_text",
        rules: &[
            LAYERS,
            LAYER_INPUTS,
            &[rule("embedding_projection", "output", &[Setting("embedding_dim"), Hidden])],
        ],
        head: Head::None,
        renames: &[("ple_block.", ""), ("ple.", "")],
        keys: &[
            GEMMA4.components[0].keys[0],
            &[
                Count("embedding_length_out", "embedding_dim"),
                // The config counts the tokens on one side.
                Derived(WINDOW_KEY, Product(&[TWO, Setting("sliding_window")])),
                Derived("attention.shared_kv_layers", ZERO),
                Flag("attention.causal", false),
            ],
        ],
        fields: &[
            COMMON_FIELDS,
            &[
                ATTENTION_FIELDS,
                GEMMA_GELU,
                Mapped(&["intermediate_size", "num_key_value_heads", GLOBAL_HEADS, OVERRIDES]),
                Mapped(&["layer_types", "sliding_window_pattern"]),
            ],
        ],
        rope: &[Rope::SlidingBase],
        complete: |config| {
            config.settings.set(SHARING_LAYERS, Json::Null);
            config.default_list("layer_types", |config, layer| {
                let period = config.settings.size("sliding_window_pattern")?;
                Ok(if (layer + 1).is_multiple_of(period) { FULL } else { SLIDING })
            })?;
            read_overrides(config)
        },
        write: write_layers,
        ..DECODER
    }],
    is_reversible: false,
    ..GEMMA4
};

fn complete(config: &mut Config) -> Result<()> {
    let settings = &mut config.settings;
    if let Some(size) = settings.get("expert_intermediate_size").cloned() {
        settings.set("moe_intermediate_size", size);
    }
    settings.set(
        "hidden_size_per_layer_input",
        settings.count("hidden_size_per_layer_input")?.unwrap_or(0),
    );
    // llama.cpp aborts if a token is to use more experts than there are.
    if !settings.is_on("num_local_experts") {
        settings.set("num_experts_per_tok", Json::Null);
    }
    if !settings.is_on(KEYS_ARE_VALUES) {
        settings.set(GLOBAL_HEADS, Json::Null);
    }
    read_overrides(config)
}

/// Newer configs list the global layers' sizes layer by layer. The weights confirm that those of
/// the last layer, which is global, hold for all.
fn read_overrides(config: &mut Config) -> Result<()> {
    let Some(overrides) = config.settings.object(OVERRIDES) else { return Ok(()) };
    let last = config.layers()? - 1;
    let own = overrides.0.keys().find(|layer| layer.parse() == Ok(last));
    let own: Settings = own.and_then(|layer| overrides.object(layer)).unwrap_or_default();
    config.settings.set(GLOBAL_HEAD_SIZE, own.size_or("head_dim", config.dim(HeadSize)?)?);
    config.settings.set(GLOBAL_HEADS, own.count("num_key_value_heads")?);
    Ok(())
}

fn write(config: &Config, keys: &mut KeyWriter, losses: &mut Losses) -> Result<()> {
    // Without the key, llama.cpp would cap at 30.
    keys.set(SOFTCAP, config.settings.real(SOFTCAP)?.unwrap_or(0.0) as f32);
    write_layers(config, keys, losses)
}

fn write_layers(config: &Config, keys: &mut KeyWriter, losses: &mut Losses) -> Result<()> {
    let (settings, layers) = (&config.settings, config.layers()?);
    let sliding = (0..layers).map(|layer| Ok(!is_global(config, layer)?));
    let sliding = sliding.collect::<Result<Vec<_>>>()?;
    let caching = caching_layers(config)?;
    if caching < layers && !sliding[..caching as usize].ends_with(&[true, false]) {
        let effect = "llama.cpp reads the last two caches as a sliding one and a full one";
        losses.lose(SHARING_LAYERS, effect);
    }
    keys.set(PATTERN_KEY, Array::from_iter(sliding));
    write_by_layer(config, keys, HEADS_KEY, key_heads)?;
    write_by_layer(config, keys, WIDTH_KEY, width)?;

    let overrides = settings.object(OVERRIDES).unwrap_or_default();
    let mut names = overrides.0.values().filter_map(Json::as_object).flat_map(|own| own.keys());
    if let Some(name) =
        names.find(|name| !["head_dim", "num_key_value_heads"].contains(&name.as_str()))
    {
        losses.lose(OVERRIDES, format!("llama.cpp gives all layers one {name}"));
    }
    Ok(())
}

type OfLayer = fn(&Config, u64) -> Result<u64>;

/// One count if all layers have the same, else a list.
fn write_by_layer(
    config: &Config,
    keys: &mut KeyWriter,
    key: &str,
    of_layer: OfLayer,
) -> Result<()> {
    let counts = (0..config.layers()?).map(|layer| of_layer(config, layer));
    let counts = counts.collect::<Result<Vec<_>>>()?;
    keys.set_size(key, counts.iter().copied().max().unwrap_or(0))?;
    if counts.iter().any(|&count| count != counts[0]) {
        keys.set(key, Array::from_iter(counts.into_iter().map(|count| count as i32)));
    }
    Ok(())
}

fn read_by_layer(keys: KeyReader, key: &str, layers: u64) -> Result<Vec<u64>> {
    let counts = match keys.count(key) {
        Ok(count) => count.map(|count| vec![count; layers as usize]),
        Err(_) => keys.list(key, layers, Value::as_u64)?,
    };
    counts.ok_or_else(|| keys.missing(key))
}

fn read(model: &Model, keys: KeyReader, config: &mut Config) -> Result<()> {
    let layers = config.layers()?;
    // This list confirms the number of layers.
    let sliding = keys.list(PATTERN_KEY, layers, Value::as_bool)?;
    let sliding = sliding.ok_or_else(|| keys.missing(PATTERN_KEY))?;
    let last = sliding.len() - 1;
    if sliding[last] {
        return Err(keys.refusal(PATTERN_KEY, "transformers gives the last layer full attention"));
    }
    let heads = read_by_layer(keys, HEADS_KEY, layers)?;
    let widths = read_by_layer(keys, WIDTH_KEY, layers)?;
    let first_global = sliding.iter().position(|slides| !slides).unwrap_or(last);
    let takes_keys = model.get(&format!("blk.{first_global}.attn_v.weight")).is_none();
    let kinds = sliding.iter().map(|&slides| if slides { SLIDING } else { FULL });

    let settings = &mut config.settings;
    settings.set("layer_types", Vec::from_iter(kinds));
    settings.set("num_key_value_heads", heads[sliding.iter().position(|&s| s).unwrap_or(0)]);
    settings.set(KEYS_ARE_VALUES, takes_keys);
    settings.set(GLOBAL_HEADS, takes_keys.then_some(heads[last]));
    settings.set("intermediate_size", widths[0]);
    settings.set("use_double_wide_mlp", widths[last] != widths[0]);
    settings.set("enable_moe_block", settings.is_on("num_local_experts"));
    settings.set("vocab_size_per_layer_input", settings.size("vocab_size")?);
    settings.set(SOFTCAP, Some(keys.real(SOFTCAP)?.unwrap_or(30.0)).filter(|&cap| cap != 0.0));

    for (key, counts, of_layer) in
        [(HEADS_KEY, heads, key_heads as OfLayer), (WIDTH_KEY, widths, width)]
    {
        for (layer, count) in (0..).zip(counts) {
            if of_layer(config, layer)? != count {
                return Err(keys.refusal(key, format!("no config gives layer {layer} its {count}")));
            }
        }
    }
    Ok(())
}
