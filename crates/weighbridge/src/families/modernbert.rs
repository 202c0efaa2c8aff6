//! ModernBERT.

use serde_json::Value as Json;

use super::classifier::*;
use super::shared::*;

const PERIOD: &str = "global_attn_every_n_layers";
const HIDDEN_ACTIVATION: &str = "hidden_activation";
const POOLING_KEY: &str = "classifier.pooling_type";
/// Each kind of layer, with the older setting for its RoPE base and that one's default.
const BASES: [(&str, &str, f64); 2] =
    [(FULL, "global_rope_theta", 160_000.0), (SLIDING, "local_rope_theta", 10_000.0)];

const BODY: &[Rule] = &[
    EMBEDDINGS.named("embeddings.tok_embeddings"),
    rule("embeddings.norm", "token_embd_norm", &[Hidden]),
    FINAL_NORM.named("final_norm"),
    ATTENTION_NORM.named("#.attn_norm").when(|_, layer| Ok((layer > 0).into())),
    FFN_NORM.named("#.mlp_norm"),
    rule("#.attn.Wqkv", "#.attn_qkv", &[QKV, Hidden]),
    O.named("#.attn.Wo"),
    rule("#.mlp.Wi", "#.ffn_up", &[Product(&[TWO, FeedForward]), Hidden]),
    DOWN.named("#.mlp.Wo"),
];

#[rustfmt::skip]
const FIELDS: &[Field] = &[
    Mapped(&[
        PERIOD, HIDDEN_ACTIVATION, "layer_types", "rope_parameters", "rope_scaling",
        "classifier_activation", "classifier_pooling",
    ]),
    // These only add tensors.
    Mapped(&["classifier_bias", "norm_bias"]),
    FixedAt("head_dim", Quotient(&[Hidden, Heads])),
    Fixed("per_layer_config", "[]"),
    Irrelevant(&[
        "decoder_bias", "deterministic_flash_attn", "embedding_dropout", "mlp_dropout",
        "initializer_cutoff_factor", "sparse_pred_ignore_index", "sparse_prediction",
        // Its class reads the bases under other names.
        "rope_local_base_freq", "rope_theta",
    ]),
];

const ENCODER: Component = Component {
    model_type: "modernbert",
    outside: &["classifier", "head."],
    rules: &[BODY],
    head: Head::None,
    unused: &["decoder.", "head."],
    keys: &[
        SIZE_KEYS,
        &[
            Real("attention.layer_norm_rms_epsilon", "norm_eps"),
            Real(EPSILON_KEY, "norm_eps"),
            Needed(WINDOW_KEY, "local_attention"),
            Real("rope.freq_base", "global_rope_theta"),
            Real("rope.freq_base_swa", "local_rope_theta"),
            VOCABULARY_SIZE,
            Flag("attention.causal", false),
            Text("rope.scaling.type", "none"),
        ],
    ],
    fields: &[COMMON_FIELDS, FIELDS],
    rope: &[],
    // The class's own default is a null, which means the global base only where a config states it.
    defaults: r#"{"local_rope_theta": 10000.0}"#,
    assumed: r#"{"global_rope_theta": 10000.0, "local_rope_theta": 10000.0}"#,
    complete,
    write,
    read,
    ..DECODER
};

pub(super) const MODERNBERT: Family = Family {
    name: "modern-bert",
    classes: &["ModernBertModel", "ModernBertForMaskedLM"],
    components: &[ENCODER],
    tokenizer: &[Capability::PreTokenizerName("modern-bert"), Capability::PiecesByWords],
    ..FAMILY
};

pub(super) const MODERNBERT_CLASSIFIER: Family = Family {
    classes: &["ModernBertForSequenceClassification"],
    components: &[Component {
        rules: &[
            BODY,
            &[
                rule("head.dense", "cls", &[Hidden, Hidden]),
                rule("head.norm", "cls.norm", &[Hidden]),
                SCORES,
            ],
        ],
        unused: &[],
        fields: &[LABEL_FIELDS, COMMON_FIELDS, FIELDS],
        write: |config, keys, losses| {
            write(config, keys, losses)?;
            if keys.get(ACTIVATION_KEY).is_none() {
                losses.lose("classifier_activation", "llama.cpp has only gelu, silu and tanh here");
            }
            write_labels(config, keys)
        },
        read: |model, keys, config| {
            read(model, keys, config)?;
            read_labels(keys, config)
        },
        ..ENCODER
    }],
    matches_keys: ranks,
    ..MODERNBERT
};

fn complete(config: &mut Config) -> Result<()> {
    let ropes = config.settings.object("rope_parameters").unwrap_or_default();
    for (kind, name, usual) in BASES {
        let newer = ropes.object(kind).unwrap_or_default().real("rope_theta")?;
        // A null stood for the global base when the configs that have one were written.
        let is_null = config.settings.0.get(name).is_some_and(Json::is_null);
        let older = config.settings.real(if is_null { BASES[0].1 } else { name })?;
        config.settings.set(name, newer.or(older).unwrap_or(usual));
    }
    Ok(())
}

fn write(config: &Config, keys: &mut KeyWriter, losses: &mut Losses) -> Result<()> {
    let settings = &config.settings;
    let period = settings.size_or(PERIOD, 3)?;
    let sliding = config.each_layer(|layer| match settings.get("layer_types") {
        Some(_) => Ok(!config.attends_fully(layer, SLIDING, 1)?),
        None => Ok(!layer.is_multiple_of(period)),
    })?;
    // llama.cpp aborts on a window that no layer has.
    if !sliding.contains(&true) {
        keys.set(WINDOW_KEY, 0_u32);
    }
    if (0_u64..).zip(&sliding).all(|(layer, &slides)| slides != layer.is_multiple_of(period)) {
        keys.set_size(PATTERN_KEY, period)?;
    } else {
        keys.set(PATTERN_KEY, Array::from_iter(sliding));
    }
    let paths =
        ["rope_scaling", "rope_parameters.full_attention", "rope_parameters.sliding_attention"];
    let mut ropes = paths.iter().filter_map(|path| settings.object_at(path));
    if ropes
        .any(|it| it.text("rope_type").or(it.text("type")).is_some_and(|kind| kind != "default"))
    {
        losses.lose("rope_scaling", "llama.cpp runs this model's rope unscaled");
    }

    match settings.text(HIDDEN_ACTIVATION).unwrap_or("gelu") {
        name @ ("gelu" | "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" | "silu" | "swish") => {
            keys.set(HIDDEN_ACTIVATION, name);
        }
        name => losses.lose(HIDDEN_ACTIVATION, format!("llama.cpp runs with gelu, not {name}")),
    }
    keys.set(
        POOLING_KEY,
        if settings.text("classifier_pooling") == Some("mean") { 1_u32 } else { 2 },
    );
    if let name @ ("gelu" | "silu" | "tanh") =
        settings.text("classifier_activation").unwrap_or("gelu")
    {
        keys.set(ACTIVATION_KEY, name);
    }
    Ok(())
}

fn read(_: &Model, keys: KeyReader, config: &mut Config) -> Result<()> {
    match keys.get(PATTERN_KEY, |period| period.as_u64().filter(|&period| period > 0)) {
        Ok(period) => config.settings.set(PERIOD, period.unwrap_or(3)),
        Err(_) => {
            let sliding = keys.list(PATTERN_KEY, config.layers()?, Value::as_bool)?;
            let kinds = sliding.into_iter().flatten().map(|it| if it { SLIDING } else { FULL });
            config.settings.set("layer_types", Vec::from_iter(kinds));
        }
    }
    let pooling = if keys.count(POOLING_KEY)? == Some(2) { "cls" } else { "mean" };
    config.settings.set("classifier_pooling", pooling);
    for (key, name) in
        [(HIDDEN_ACTIVATION, HIDDEN_ACTIVATION), (ACTIVATION_KEY, "classifier_activation")]
    {
        config.settings.set(name, keys.get(key, Value::as_str)?.unwrap_or("gelu"));
    }
    Ok(())
}
