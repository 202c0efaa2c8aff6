//! BERT, and the encoders that llama.cpp runs as BERT: RoBERTa, XLM-R, CamemBERT and DistilBERT.
//!
//! A RoBERTa in GGUF is a BERT with fewer positions, and comes back as one.

use super::classifier::*;
use super::shared::*;

pub(super) const TOKEN_TYPES: Dim = Setting("type_vocab_size");
const TOKEN_TYPES_KEY: &str = "tokenizer.ggml.token_type_count";
pub(super) const ENCODER_KEYS: &[Key] =
    &[Real(EPSILON_KEY, "layer_norm_eps"), Flag("attention.causal", false)];

pub(super) const WORDS: Rule =
    rule("embeddings.word_embeddings", "token_embd", &[Vocabulary, Hidden]);
pub(super) const TYPES: Rule =
    rule("embeddings.token_type_embeddings", "token_types", &[TOKEN_TYPES, Hidden]);
pub(super) const INPUT_NORM: Rule =
    rule("embeddings.LayerNorm", "token_embd_norm", &[Hidden]).biased();
pub(super) const NORM_AFTER_ATTENTION: Rule =
    rule("#.attention.output.LayerNorm", "#.attn_output_norm", &[Hidden]).biased();
pub(super) const NORM_AFTER_FFN: Rule =
    rule("#.output.LayerNorm", "#.layer_output_norm", &[Hidden]).biased();
const POSITIONS: Rule =
    rule("embeddings.position_embeddings", "position_embd", &[Positions, Hidden]);
const BODY: &[Rule] = &[
    WORDS,
    TYPES,
    INPUT_NORM,
    Q.named("#.attention.self.query").biased(),
    K.named("#.attention.self.key").biased(),
    V.named("#.attention.self.value").biased(),
    O.named("#.attention.output.dense").biased(),
    UP.named("#.intermediate.dense").biased(),
    DOWN.named("#.output.dense").biased(),
    NORM_AFTER_ATTENTION,
    NORM_AFTER_FFN,
];
/// llama.cpp applies it to the first token, and then a tanh.
const POOLER: Rule = rule("pooler.dense", "cls", &[Hidden, Hidden]).biased();

const FIELDS: &[Field] = &[
    Fixed("hidden_act", EXACT_GELU_FIRST),
    Fixed("position_embedding_type", r#"["absolute"]"#),
    Fixed("is_decoder", "[false]"),
    Mapped(&["type_vocab_size"]),
    // It only turns a check of the sizes off.
    Irrelevant(&["embedding_size"]),
];

const ENCODER: Component = Component {
    model_type: "bert",
    prefix: "bert.",
    stack: ["encoder.layer.", "blk."],
    rules: &[BODY, &[POSITIONS]],
    head: Head::None,
    renames: &[(".gamma", ".weight"), (".beta", ".bias")],
    unused: &["pooler.", ".position_ids", "cls.predictions.", "cls.seq_relationship."],
    keys: &[SIZE_KEYS, ENCODER_KEYS],
    fields: &[COMMON_FIELDS, FIELDS],
    rope: &[],
    write: write_token_types,
    read: read_token_types,
    ..DECODER
};

const CLASSIFIER: Component = Component {
    outside: &["classifier"],
    rules: &[BODY, &[POSITIONS, POOLER, SCORES]],
    unused: &[".position_ids"],
    fields: &[LABEL_FIELDS, COMMON_FIELDS, FIELDS],
    write: |config, keys, losses| {
        // A model with one label scores pairs. Others also take single texts, and are right then.
        let effect = "llama.cpp gives both texts of a pair the first token type, so it scores \
                      pairs otherwise than transformers";
        match (config.dim(TOKEN_TYPES)?, config.dim(LABELS)?) {
            (..=1, _) => {}
            (_, 1) => losses.lose("token_type_ids", effect),
            _ => losses.notes.push(effect),
        }
        write_token_types(config, keys, losses)?;
        write_labels(config, keys)
    },
    read: |model, keys, config| {
        read_token_types(model, keys, config)?;
        read_labels(keys, config)
    },
    ..ENCODER
};

pub(super) const BERT: Family = Family {
    name: "bert",
    classes: &["BertModel", "BertForMaskedLM", "BertForPreTraining"],
    components: &[ENCODER],
    ..FAMILY
};

pub(super) const BERT_CLASSIFIER: Family = Family {
    classes: &["BertForSequenceClassification"],
    components: &[CLASSIFIER],
    matches_keys: ranks,
    ..BERT
};

pub(super) fn write_token_types(
    config: &Config,
    keys: &mut KeyWriter,
    _: &mut Losses,
) -> Result<()> {
    keys.metadata.set(TOKEN_TYPES_KEY, config.settings.size_or("type_vocab_size", 1)? as u32);
    Ok(())
}

pub(super) fn read_token_types(_: &Model, keys: KeyReader, config: &mut Config) -> Result<()> {
    config.settings.set("type_vocab_size", keys.metadata.unsigned(TOKEN_TYPES_KEY));
    Ok(())
}

/// RoBERTa counts positions from the id after its padding token's.
const FIRST_POSITION: Dim = Computed(|config, _| {
    Ok(config.settings.count("pad_token_id")?.map_or(2, |id| u64::from(id) + 1))
});
const LATER_POSITIONS: Rule = POSITIONS
    .shaped(&[Sum(&[FIRST_POSITION, Positions]), Hidden])
    .with(&[Slice { axis: 0, start: FIRST_POSITION, len: Positions }]);

fn count_usable_positions(config: &mut Config) -> Result<()> {
    let usable = config.dim(Positions)?.saturating_sub(config.dim(FIRST_POSITION)?);
    config.settings.set("max_position_embeddings", usable);
    Ok(())
}

const ROBERTA_ENCODER: Component = Component {
    model_type: "roberta",
    prefix: "roberta.",
    rules: &[BODY, &[LATER_POSITIONS]],
    unused: &["pooler.", ".position_ids", "lm_head."],
    complete: count_usable_positions,
    ..ENCODER
};

const ROBERTA_SCORER: Component = Component {
    rules: &[
        BODY,
        &[LATER_POSITIONS, POOLER.named("classifier.dense"), SCORES.named("classifier.out_proj")],
    ],
    unused: &["pooler.", ".position_ids"],
    fields: CLASSIFIER.fields,
    write: |config, keys, losses| {
        write_token_types(config, keys, losses)?;
        write_labels(config, keys)
    },
    outside: CLASSIFIER.outside,
    ..ROBERTA_ENCODER
};

pub(super) const ROBERTA: Family = Family {
    classes: &["RobertaModel", "RobertaForMaskedLM"],
    components: &[ROBERTA_ENCODER],
    tokenizer: &[Capability::PreTokenizerName("roberta-bpe")],
    ..BERT
};

pub(super) const ROBERTA_CLASSIFIER: Family = Family {
    classes: &["RobertaForSequenceClassification"],
    components: &[ROBERTA_SCORER],
    ..ROBERTA
};

pub(super) const XLM_ROBERTA: Family = Family {
    classes: &["XLMRobertaModel", "XLMRobertaForMaskedLM"],
    components: &[Component { model_type: "xlm-roberta", ..ROBERTA_ENCODER }],
    ..ROBERTA
};

pub(super) const XLM_ROBERTA_CLASSIFIER: Family = Family {
    classes: &["XLMRobertaForSequenceClassification"],
    components: &[Component { model_type: "xlm-roberta", ..ROBERTA_SCORER }],
    ..ROBERTA
};

pub(super) const CAMEMBERT: Family = Family {
    classes: &["CamembertModel", "CamembertForMaskedLM"],
    components: &[Component { model_type: "camembert", ..ROBERTA_ENCODER }],
    ..ROBERTA
};

pub(super) const CAMEMBERT_CLASSIFIER: Family = Family {
    classes: &["CamembertForSequenceClassification"],
    components: &[Component { model_type: "camembert", ..ROBERTA_SCORER }],
    ..ROBERTA
};

const DISTILLED_BODY: &[Rule] = &[
    WORDS,
    POSITIONS,
    INPUT_NORM,
    Q.named("#.attention.q_lin").biased(),
    K.named("#.attention.k_lin").biased(),
    V.named("#.attention.v_lin").biased(),
    O.named("#.attention.out_lin").biased(),
    UP.named("#.ffn.lin1").biased(),
    DOWN.named("#.ffn.lin2").biased(),
    NORM_AFTER_ATTENTION.named("#.sa_layer_norm"),
    NORM_AFTER_FFN.named("#.output_layer_norm"),
];
const DISTILLED_EPSILON: f64 = 1e-12;
const DISTILLED_FIELDS: &[Field] = &[
    Fixed("activation", EXACT_GELU_FIRST),
    // The last only says how the table of positions started out.
    Irrelevant(&["dropout", "qa_dropout", "seq_classif_dropout", "sinusoidal_pos_embds"]),
];

const DISTILLED: Component = Component {
    model_type: "distilbert",
    prefix: "distilbert.",
    stack: ["transformer.layer.", "blk."],
    rules: &[DISTILLED_BODY],
    unused: &[".position_ids", "vocab_"],
    spellings: &[
        ("hidden_size", "dim"),
        ("intermediate_size", "hidden_dim"),
        ("num_attention_heads", "n_heads"),
        ("num_hidden_layers", "n_layers"),
    ],
    keys: &[
        SIZE_KEYS,
        &[Formula(EPSILON_KEY, |_| Ok(DISTILLED_EPSILON)), Flag("attention.causal", false)],
    ],
    fields: &[COMMON_FIELDS, DISTILLED_FIELDS],
    read: |_, _, _| Ok(()),
    ..ENCODER
};

pub(super) const DISTILBERT: Family = Family {
    classes: &["DistilBertModel", "DistilBertForMaskedLM"],
    components: &[DISTILLED],
    matches_keys: |keys| {
        Ok(keys.metadata.unsigned(TOKEN_TYPES_KEY) == Some(1)
            && keys.metadata.string("tokenizer.ggml.model") == Some("bert")
            && keys.real(EPSILON_KEY)? == Some(DISTILLED_EPSILON)
            && !ranks(keys)?)
    },
    ..BERT
};

/// llama.cpp has no ReLU for a classifier, but `gelu(k * x) / k` is within `0.17 / k` of it.
/// With a larger `k`, the scales of a quantized `cls.output` would be too small for `f16`.
const SHARPNESS: f32 = 32.0;

pub(super) const DISTILBERT_CLASSIFIER: Family = Family {
    classes: &["DistilBertForSequenceClassification"],
    components: &[Component {
        outside: &["classifier", "pre_classifier"],
        rules: &[
            DISTILLED_BODY,
            &[
                POOLER.named("pre_classifier").with(&[Scale(SHARPNESS)]),
                rule("classifier", "cls.output", &[LABELS, Hidden])
                    .with(&[Scale(1.0 / SHARPNESS)])
                    .stored_as(Precision::F32),
                rule("classifier.bias", "cls.output.bias", &[LABELS]).whole(),
            ],
        ],
        fields: &[LABEL_FIELDS, COMMON_FIELDS, DISTILLED_FIELDS],
        write: |config, keys, losses| {
            keys.set(ACTIVATION_KEY, "gelu");
            losses
                .notes
                .push("its scores are right only in a llama.cpp that reads classifier.activation");
            write_token_types(config, keys, losses)?;
            write_labels(config, keys)
        },
        read: |_, keys, config| read_labels(keys, config),
        ..DISTILLED
    }],
    matches_keys: |keys| {
        Ok(ranks(keys)? && keys.get(ACTIVATION_KEY, Value::as_str)? == Some("gelu"))
    },
    ..BERT
};
