//! BERT.

use super::shared::*;

const TOKEN_TYPES: Dim = Setting("type_vocab_size");
const TOKEN_TYPES_KEY: &str = "tokenizer.ggml.token_type_count";

pub(super) const BERT: Family = Family {
    name: "bert",
    classes: &["BertModel", "BertForMaskedLM", "BertForPreTraining"],
    components: &[Component {
        model_type: "bert",
        prefix: "bert.",
        stack: ["encoder.layer.", "blk."],
        rules: &[&[
            rule("embeddings.word_embeddings", "token_embd", &[Vocabulary, Hidden]),
            rule("embeddings.position_embeddings", "position_embd", &[Positions, Hidden]),
            rule("embeddings.token_type_embeddings", "token_types", &[TOKEN_TYPES, Hidden]),
            rule("embeddings.LayerNorm", "token_embd_norm", &[Hidden]).biased(),
            Q.named("#.attention.self.query").biased(),
            K.named("#.attention.self.key").biased(),
            V.named("#.attention.self.value").biased(),
            O.named("#.attention.output.dense").biased(),
            UP.named("#.intermediate.dense").biased(),
            DOWN.named("#.output.dense").biased(),
            rule("#.attention.output.LayerNorm", "#.attn_output_norm", &[Hidden]).biased(),
            rule("#.output.LayerNorm", "#.layer_output_norm", &[Hidden]).biased(),
        ]],
        head: Head::None,
        renames: &[(".gamma", ".weight"), (".beta", ".bias")],
        unused: &["pooler.", ".position_ids", "cls.predictions.", "cls.seq_relationship."],
        keys: &[SIZE_KEYS, &[Real("attention.layer_norm_epsilon", "layer_norm_eps")]],
        fields: &[
            COMMON_FIELDS,
            &[
                Fixed("hidden_act", r#"["gelu", "gelu_new", "gelu_pytorch_tanh", "gelu_fast"]"#),
                Fixed("position_embedding_type", r#"["absolute"]"#),
                Fixed("is_decoder", "[false]"),
                Mapped(&["type_vocab_size"]),
                // It only turns a check of the sizes off.
                Irrelevant(&["embedding_size"]),
            ],
        ],
        rope: &[],
        write: write_encoder,
        read: |_, keys, config| {
            config.settings.set("type_vocab_size", keys.metadata.unsigned(TOKEN_TYPES_KEY));
            Ok(())
        },
        ..DECODER
    }],
    ..FAMILY
};

fn write_encoder(config: &Config, keys: &mut KeyWriter, _: &mut Losses) -> Result<()> {
    keys.set("attention.causal", false);
    keys.metadata.set(TOKEN_TYPES_KEY, config.dim(TOKEN_TYPES)? as u32);
    Ok(())
}
