//! Pixtral's vision encoder, which all of Mistral's models that see have, and LLaVA's wrapper, in
//! which the first of them was published.

use std::collections::HashMap;

use serde_json::Value as Json;
use serde_json::value::RawValue;

use super::llama::LLAMA;
use super::shared::*;
use super::towers::*;
use crate::arch::slice;
use crate::error::Error;
use crate::model::Settings;

const MERGE: Dim = Setting("spatial_merge_size");
const BIAS: &str = "multimodal_projector_bias";
const ROW_END: &str = "[IMG_BREAK]";
const EPSILON: f64 = 1e-5;

const ADAPTER: &[Rule] = &[
    rule("multi_modal_projector.linear_1", "mm.1", &[TEXT_HIDDEN, VISION_HIDDEN]).bias_if(BIAS),
    rule("multi_modal_projector.linear_2", "mm.2", &[TEXT_HIDDEN, TEXT_HIDDEN]).bias_if(BIAS),
    many(&[], &[code(&[&[TEXT_HIDDEN]], embed_row_end)], &["v.token_embd.img_break"]).whole(),
];
const ADAPTER_FIELDS: &[Field] = &[
    SUBCONFIGS,
    PROJECTOR_GELU,
    Fixed("vision_feature_layer", "[-1, [-1]]"),
    Mapped(&[BIAS]),
    Irrelevant(&["head_dim", "image_seq_length", "image_token_index"]),
];
const MERGER_KEYS: &[Key] =
    &[Text("projector_type", "pixtral"), Count("vision.spatial_merge_size", "spatial_merge_size")];

/// All but the queries and keys, whose rows each layout orders in its own way.
pub(super) const PIXTRAL_RULES: &[Rule] = &[
    PATCH_EMBEDDING.named("patch_conv"),
    rule("ln_pre", "v.pre_ln", &[Hidden]),
    rule("#.attention_norm", "#.ln1", &[Hidden]),
    rule("#.ffn_norm", "#.ln2", &[Hidden]),
    rule("#.attention.v_proj", "#.attn_v", SQUARE),
    rule("#.attention.o_proj", "#.attn_out", SQUARE),
    GATE.named("#.feed_forward.gate_proj"),
    UP.named("#.feed_forward.up_proj"),
    DOWN.named("#.feed_forward.down_proj"),
];

pub(super) const PIXTRAL_VISION: Component = Component {
    model_type: "pixtral",
    prefix: "vision_tower.",
    stack: ["transformer.layers.", "v.blk."],
    rules: &[
        PIXTRAL_RULES,
        &[
            rule("#.attention.q_proj", "#.attn_q", SQUARE).with(PAIRED),
            rule("#.attention.k_proj", "#.attn_k", SQUARE).with(PAIRED),
        ],
    ],
    keys: &[VISION_KEYS, PIXEL_KEYS, &[Formula(VISION_EPSILON, |_| Ok(EPSILON))]],
    fields: &[
        COMMON_FIELDS,
        // The class derives the size of a head, whatever the config says.
        &[RGB, FIXED_ROPE, Mapped(&["hidden_act"]), Irrelevant(&["head_dim"])],
    ],
    write: write_vision,
    ..VISION
};

pub(super) const LLAVA: Family =
    Family { classes: &[], wrappers: &[("llava", "LlavaForConditionalGeneration")], ..LLAMA };

pub(super) const PIXTRAL: Projector = Projector {
    classes: &["LlavaForConditionalGeneration"],
    components: &[
        Component {
            model_type: "llava",
            rules: &[ADAPTER],
            keys: &[&[Text("projector_type", "pixtral")]],
            fields: &[
                COMMON_FIELDS,
                ADAPTER_FIELDS,
                &[Fixed("vision_feature_select_strategy", r#"["full"]"#)],
            ],
            ..WRAPPER
        },
        PIXTRAL_VISION,
    ],
    applies: |config| {
        config.object("vision_config").is_some_and(|it| it.text("model_type") == Some("pixtral"))
    },
};

/// It merges squares of patches before the adapter.
pub(super) const MISTRAL3: Projector = Projector {
    classes: &["Mistral3ForConditionalGeneration", "Mistral3Model"],
    components: &[
        Component {
            model_type: "mistral3",
            rules: &[
                ADAPTER,
                &[
                    rule("multi_modal_projector.norm", "mm.input_norm", &[VISION_HIDDEN]),
                    rule(
                        "multi_modal_projector.patch_merger.merging_layer",
                        "mm.patch_merger",
                        &[VISION_HIDDEN, Product(&[VISION_HIDDEN, MERGE, MERGE])],
                    )
                    .stored_as(Precision::F16OrF32),
                ],
            ],
            keys: &[MERGER_KEYS],
            fields: &[COMMON_FIELDS, ADAPTER_FIELDS],
            write: write_merger,
            ..WRAPPER
        },
        PIXTRAL_VISION,
    ],
    ..PROJECTOR
};

fn write_vision(config: &Config, keys: &mut KeyWriter, losses: &mut Losses) -> Result<()> {
    match config.settings.text("hidden_act") {
        Some("silu" | "swish") => keys.set("use_silu", true),
        Some("gelu" | "gelu_pytorch_tanh" | "gelu_new" | "gelu_fast") => keys.set("use_gelu", true),
        _ => return Err(bad_setting("hidden_act", "llama.cpp runs Pixtral with SiLU or GELU")),
    }
    check_rope(config, 1e4, losses)
}

fn write_merger(config: &Config, keys: &mut KeyWriter, losses: &mut Losses) -> Result<()> {
    // This makes llama.cpp scale pictures as the processor does, which embeddings depend on.
    if config.is_headless() {
        let size = config.settings.object("processor.size").unwrap_or_default();
        let usual = config.settings.size("vision_config.image_size")?;
        keys.set_size("vision.preproc_image_size", size.size_or("longest_edge", usual)?)?;
    }
    let stated = config.settings.real("text_config.rms_norm_eps")?;
    // Next to the mean square of an encoder's output, a smaller epsilon is lost in rounding.
    if stated.is_some_and(|stated| stated > EPSILON) {
        losses.lose("rms_norm_eps", "llama.cpp normalizes patches with an epsilon of 1e-5");
    }
    Ok(())
}

/// The text model's embedding of the token that ends each row of patches.
fn embed_row_end(_: Vec<Tensor>, context: &mut Context) -> Result<Vec<Tensor>> {
    let embeddings = context.model.tensors().iter().find(|tensor| {
        tensor.name().ends_with("embed_tokens.weight") || tensor.name() == "tok_embeddings.weight"
    });
    let token = context.config.settings.text("processor.image_break_token").unwrap_or(ROW_END);
    let Some((embeddings, id)) = embeddings.zip(special_token(context.model, token)?) else {
        return Err(missing_token(token));
    };
    match *embeddings.shape() {
        [rows, width] if id < rows => {
            Ok(vec![slice(embeddings, 0, id..id + 1)?.reshaped(&[width])?])
        }
        _ => Err(missing_token(token)),
    }
}

fn missing_token(token: &str) -> Error {
    Error::malformed("arch.missing", format!("the projector needs the embedding of {token}"))
}

/// Its id, from whichever tokenizer file has it.
fn special_token(model: &Model, token: &str) -> Result<Option<u64>> {
    let layouts = [
        ("tokenizer.json", "added_tokens", "content", "id"),
        ("tekken.json", "special_tokens", "token_str", "rank"),
    ];
    for (name, list, text, id) in layouts {
        let Some(file) = model.side_file(name) else { continue };
        // This leaves the vocabulary unparsed.
        let parts: HashMap<String, Box<RawValue>> = file.json()?;
        let tokens =
            parts.get(list).and_then(|it| serde_json::from_str::<Vec<Json>>(it.get()).ok());
        if let Some(found) = tokens.into_iter().flatten().find(|it| it[text] == token) {
            return Ok(found[id].as_u64());
        }
    }
    let listed = Settings::read(model, "tokenizer_config.json")?.object("added_tokens_decoder");
    let mut listed = listed.into_iter().flat_map(|tokens| tokens.0);
    Ok(listed.find(|(_, it)| it["content"] == token).and_then(|(id, _)| id.parse().ok()))
}
