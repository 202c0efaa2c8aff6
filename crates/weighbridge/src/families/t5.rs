//! T5, mT5 and UMT5, whole or as the encoder alone.

use super::shared::*;

const GATED: &str = "is_gated_act";
const ACTIVATION: &str = "dense_act_fn";
const SCALES: &str = "scale_decoder_outputs";
const BUCKETS: Dim = Setting("relative_attention_num_buckets");

const DECODER_LAYERS: Series = Series {
    count: Setting("num_decoder_layers"),
    names: |_, layer| Ok([format!("decoder.block.{layer}"), format!("dec.blk.{layer}")]),
};

const ATTENTION: [Rule; 6] = [
    ATTENTION_NORM.named("#.layer.0.layer_norm"),
    Q.named("#.layer.0.SelfAttention.q"),
    K.named("#.layer.0.SelfAttention.k"),
    V.named("#.layer.0.SelfAttention.v"),
    O.named("#.layer.0.SelfAttention.o").into("#.attn_o"),
    // Only UMT5 has a table for each layer.
    rule("#.layer.0.SelfAttention.relative_attention_bias", "#.attn_rel_b", &[BUCKETS, Heads])
        .when(|config, layer| Ok((layer == 0 || is_umt5(config)).into())),
];

/// The feed-forward network, which is the part `$part` of a layer.
macro_rules! feed_forward {
    ($part:literal) => {
        [
            FFN_NORM.named(concat!("#.layer.", $part, ".layer_norm")),
            UP.named(concat!("#.layer.", $part, ".DenseReluDense.wi")).when(ungated),
            GATE.named(concat!("#.layer.", $part, ".DenseReluDense.wi_0")).when(gated),
            UP.named(concat!("#.layer.", $part, ".DenseReluDense.wi_1")).when(gated),
            DOWN.named(concat!("#.layer.", $part, ".DenseReluDense.wo")),
        ]
    };
}

const ENCODER_FRAME: &[Rule] =
    &[EMBEDDINGS.named("shared"), rule("encoder.final_layer_norm", "enc.output_norm", &[Hidden])];

const CROSS_ATTENTION: [Rule; 6] = [
    rule("#.layer.1.layer_norm", "#.cross_attn_norm", &[Hidden]),
    Q.named("#.layer.1.EncDecAttention.q").into("#.cross_attn_q"),
    K.named("#.layer.1.EncDecAttention.k").into("#.cross_attn_k"),
    V.named("#.layer.1.EncDecAttention.v").into("#.cross_attn_v"),
    O.named("#.layer.1.EncDecAttention.o").into("#.cross_attn_o"),
    // The first checkpoints have it. Neither side applies it.
    rule(
        "#.layer.1.EncDecAttention.relative_attention_bias",
        "#.cross_attn_rel_b",
        &[BUCKETS, Heads],
    )
    .optional(),
];

/// The first T5 scales its decoder's output. llama.cpp does not, so the norm takes the factor.
const DECODER_NORM: Rule =
    rule("decoder.final_layer_norm", "dec.output_norm", &[Hidden]).with(&[ScaleBy(|config, _| {
        match config.settings.is_on(SCALES) {
            true => Ok(1.0 / (config.dim(Hidden)? as f64).sqrt()),
            false => Ok(1.0),
        }
    })]);

const KEYS: &[Key] = &[
    Count("attention.key_length", "head_dim"),
    Count("attention.value_length", "head_dim"),
    Real(EPSILON_KEY, "layer_norm_epsilon"),
    Real("attention.layer_norm_rms_epsilon", "layer_norm_epsilon"),
    Needed("attention.relative_buckets_count", "relative_attention_num_buckets"),
];

const ENCODER: Component = Component {
    model_type: "t5",
    prefix: "",
    stack: ["encoder.block.", "enc.blk."],
    rules: &[ENCODER_FRAME, &ATTENTION, &feed_forward!(1)],
    head: Head::None,
    renames: &[("encoder.embed_tokens", "shared"), ("decoder.embed_tokens", "shared")],
    unused: &["decoder.", "lm_head."],
    spellings: &[
        ("hidden_size", "d_model"),
        ("intermediate_size", "d_ff"),
        ("head_dim", "d_kv"),
        ("num_attention_heads", "num_heads"),
        ("num_hidden_layers", "num_layers"),
        ("max_position_embeddings", "n_positions"),
    ],
    keys: &[SIZE_KEYS, KEYS],
    fields: &[
        COMMON_FIELDS,
        &[
            Mapped(&["feed_forward_proj", GATED, ACTIVATION, SCALES, "num_decoder_layers"]),
            Fixed("relative_attention_max_distance", "[128]"),
            Mapped(&["is_decoder"]),
            Irrelevant(&["dropout_rate", "initializer_factor"]),
        ],
    ],
    rope: &[],
    complete,
    write: |config, keys, losses| {
        if config.settings.is_on("is_decoder") {
            losses.lose("is_decoder", "llama.cpp lets this encoder attend to later tokens too");
        }
        check_activation(config, keys, losses)
    },
    read,
    ..DECODER
};

const WHOLE: Component = Component {
    rules: &[
        ENCODER_FRAME,
        &ATTENTION,
        &feed_forward!(1),
        &over(&DECODER_LAYERS, ATTENTION),
        &over(&DECODER_LAYERS, CROSS_ATTENTION),
        &over(&DECODER_LAYERS, feed_forward!(2)),
        &[DECODER_NORM],
    ],
    head: Head::UnlessTied,
    unused: &[],
    keys: &[
        SIZE_KEYS,
        KEYS,
        &[
            Count("decoder_block_count", "num_decoder_layers"),
            Count("decoder_start_token_id", "decoder_start_token_id"),
        ],
    ],
    // The whole model sets `is_decoder` for each of its two stacks.
    write: check_activation,
    ..ENCODER
};

pub(super) const T5: Family = Family {
    name: "t5",
    classes: &["T5ForConditionalGeneration", "T5WithLMHeadModel", "T5Model"],
    components: &[WHOLE],
    ..FAMILY
};

pub(super) const MT5: Family = Family {
    classes: &["MT5ForConditionalGeneration", "MT5Model"],
    components: &[Component {
        model_type: "mt5",
        complete: |config| {
            config.settings.set(SCALES, false);
            complete(config)
        },
        ..WHOLE
    }],
    ..T5
};

pub(super) const UMT5: Family = Family {
    classes: &["UMT5ForConditionalGeneration", "UMT5Model"],
    components: &[Component { model_type: "umt5", ..WHOLE }],
    ..T5
};

pub(super) const T5_ENCODER: Family =
    Family { name: "t5encoder", classes: &["T5EncoderModel"], components: &[ENCODER], ..FAMILY };

pub(super) const MT5_ENCODER: Family = Family {
    classes: &["MT5EncoderModel"],
    components: &[Component { model_type: "mt5", ..ENCODER }],
    ..T5_ENCODER
};

pub(super) const UMT5_ENCODER: Family = Family {
    classes: &["UMT5EncoderModel"],
    components: &[Component { model_type: "umt5", ..ENCODER }],
    ..T5_ENCODER
};

fn class(config: &Config) -> &str {
    let first = config.settings.get("architectures").and_then(|list| list.get(0)?.as_str());
    first.unwrap_or_default()
}

fn is_umt5(config: &Config) -> bool {
    class(config).starts_with("UMT5")
}

fn gated(config: &Config, _: u64) -> Result<Need> {
    Ok(config.settings.is_on(GATED).into())
}

fn ungated(config: &Config, _: u64) -> Result<Need> {
    Ok((!config.settings.is_on(GATED)).into())
}

fn complete(config: &mut Config) -> Result<()> {
    let (layers, settings) = (config.layers()?, &mut config.settings);
    let network = settings.text("feed_forward_proj").unwrap_or("relu").to_owned();
    let derived = [
        (GATED, network.starts_with("gated-").into()),
        (ACTIVATION, network.trim_start_matches("gated-").into()),
        (SCALES, (settings.flag("tie_word_embeddings") != Some(false)).into()),
        ("tie_word_embeddings", true.into()),
        ("num_decoder_layers", layers.into()),
        ("decoder_start_token_id", settings.count_or_zero("pad_token_id")?.into()),
        // Positions are relative, so this is only the length that it was trained on.
        ("max_position_embeddings", serde_json::Value::from(512)),
    ];
    for (name, value) in derived {
        if settings.get(name).is_none() {
            settings.set(name, value);
        }
    }
    Ok(())
}

fn check_activation(config: &Config, _: &mut KeyWriter, losses: &mut Losses) -> Result<()> {
    match (config.settings.is_on(GATED), config.settings.text(ACTIVATION)) {
        (true, Some("gelu" | "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh"))
        | (false, Some("relu")) => {}
        _ => losses.lose("feed_forward_proj", "llama.cpp runs only relu and gated-gelu"),
    }
    Ok(())
}

/// Only the tensors tell the variants apart.
fn read(model: &Model, _: KeyReader, config: &mut Config) -> Result<()> {
    if model.get("enc.blk.1.attn_rel_b.weight").is_some() {
        let class = format!("UM{}", class(config));
        config.settings.set("architectures", vec![class]);
        config.settings.set("model_type", "umt5");
    }
    let is_gated = model.get("enc.blk.0.ffn_gate.weight").is_some();
    config.settings.set("feed_forward_proj", if is_gated { "gated-gelu" } else { "relu" });
    config.settings.set(ACTIVATION, if is_gated { "gelu_new" } else { "relu" });
    config.settings.set("tie_word_embeddings", model.get("output.weight").is_none());
    complete(config)
}
