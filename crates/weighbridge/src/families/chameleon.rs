//! Chameleon: Llama with a norm for each head's query and key. llama.cpp runs only its text.

use std::ops::Range;

use super::shared::*;

const KEY_HEADS: Dim = Quotient(&[KeyValue, HeadSize]);
/// These norms come before RoPE, so their entries move with the rows of their head.
const PAIRED_ENTRIES: &[Operation] =
    &[Interleave { axis: 1, skip: ZERO, block: HeadSize, groups: TWO, unit: ONE }];
const QUERY_NORM: Rule = Q_NORM.shaped(&[Heads, HeadSize]).with(PAIRED_ENTRIES);
const KEY_NORM: Rule = K_NORM.shaped(&[KEY_HEADS, HeadSize]).with(PAIRED_ENTRIES);
/// The tokens that llama.cpp takes for parts of pictures, and never gives.
const IMAGE_TOKENS: Range<u64> = 4..8196;

pub(super) const CHAMELEON: Family = Family {
    name: "chameleon",
    classes: &["ChameleonForConditionalGeneration", "ChameleonForCausalLM"],
    components: &[Component {
        model_type: "chameleon",
        rules: &[
            FRAME,
            &[Q.with(PAIRED), K.with(PAIRED), V, O.shaped(&[Hidden, Hidden]), GATE, UP, DOWN],
            &[
                QUERY_NORM,
                KEY_NORM,
                QUERY_NORM.named("#.self_attn.q_norm.bias").into("#.attn_q_norm.bias").whole(),
                KEY_NORM.named("#.self_attn.k_norm.bias").into("#.attn_k_norm.bias").whole(),
            ],
        ],
        unused: &["vqmodel."],
        keys: &[SIZE_KEYS, DECODER_KEYS, &[Switch("swin_norm", "swin_norm")]],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[
                SILU,
                Mapped(&["vocabulary_map"]),
                Irrelevant(&["beta", "model_parallel_size", "vq_config"]),
            ],
        ],
        write: check_graph,
        ..DECODER
    }],
    is_reversible: false,
    ..FAMILY
};

fn check_graph(config: &Config, _: &mut KeyWriter, losses: &mut Losses) -> Result<()> {
    if config.dim(Vocabulary)? < IMAGE_TOKENS.end {
        let problem = format!("llama.cpp needs {} tokens or more", IMAGE_TOKENS.end);
        return Err(bad_setting("vocab_size", problem));
    }
    let tokens = config.settings.get("vocabulary_map").and_then(|map| map.as_object());
    let pictorial = tokens.into_iter().flatten().filter(|(token, _)| token.starts_with("IMGIMG"));
    let mut ids = Vec::from_iter(pictorial.filter_map(|(_, id)| id.as_u64()));
    ids.sort_unstable();
    if tokens.is_some() && !ids.into_iter().eq(IMAGE_TOKENS) {
        let effect = format!("llama.cpp takes the tokens {IMAGE_TOKENS:?} for parts of pictures");
        losses.lose("vocabulary_map", effect);
    }
    if config.settings.is_on("swin_norm") {
        losses.lose("swin_norm", "llama.cpp then leaves the residual out of each MLP's input");
    }
    Ok(())
}
