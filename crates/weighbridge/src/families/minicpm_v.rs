//! MiniCPM-V 4.6 and 4.7, and MiniCPM-OCR: Qwen 3.5 with SigLIP, whose patches are merged after the
//! encoder and, for fewer tokens still, within it.

use super::qwen_retrieval::rows_of_tokens;
use super::qwen_vision::MERGED;
use super::qwen35::{QWEN35, QWEN35_MOE, SECTION_ORDER_KEY, write_layers};
use super::shared::*;
use super::towers::*;
use crate::error::Error;

pub(super) const MINICPM_V47: Family = Family {
    classes: &[],
    wrappers: &[("minicpmv4_7", "MiniCPMV4_7ForConditionalGeneration")],
    components: &[Component { write: write_section_order, ..QWEN35.components[0] }],
    ..QWEN35
};

pub(super) const MINICPM_V47_MOE: Family = Family {
    name: QWEN35_MOE.name,
    components: &[Component { write: write_section_order, ..QWEN35_MOE.components[0] }],
    ..MINICPM_V47
};

/// All slices of a picture share one time, which llama.cpp keeps on the fourth axis.
fn write_section_order(config: &Config, keys: &mut KeyWriter, losses: &mut Losses) -> Result<()> {
    keys.set(SECTION_ORDER_KEY, "zyxt");
    write_layers(config, keys, losses)
}

/// By how much each side of a picture shrinks: 4 with the merger within the encoder, else 2.
fn scale(config: &Config, _: u64) -> Result<u64> {
    let names = ["processor.downsample_mode", "outer.downsample_mode"];
    match names.into_iter().find_map(|name| config.settings.text(name)) {
        Some("16x") => Ok(4),
        Some("4x") => Ok(2),
        _ => Err(bad_setting("downsample_mode", "this must be 4x or 16x")),
    }
}

const MERGED_FEED_FORWARD: Dim = Product(&[Constant(4), FeedForward]);
const INNER_MERGER: [Rule; 8] = only(
    |config, layer| Ok((scale(config, layer)? == 4).into()),
    [
        rule("vit_merger.layer_norm1", "v.vit_merger.ln1", &[Hidden]).biased(),
        rule("vit_merger.self_attn.q_proj", "v.vit_merger.attn_q", SQUARE).biased(),
        rule("vit_merger.self_attn.k_proj", "v.vit_merger.attn_k", SQUARE).biased(),
        rule("vit_merger.self_attn.v_proj", "v.vit_merger.attn_v", SQUARE).biased(),
        rule("vit_merger.self_attn.out_proj", "v.vit_merger.attn_out", SQUARE).biased(),
        rule("vit_merger.pre_norm", "v.vit_merger.ds_ln", &[MERGED]).biased(),
        rule("vit_merger.linear_1", "v.vit_merger.ds_ffn_up", &[MERGED_FEED_FORWARD, MERGED])
            .biased(),
        rule("vit_merger.linear_2", "v.vit_merger.ds_ffn_down", &[Hidden, MERGED_FEED_FORWARD])
            .biased(),
    ],
);
/// A checkpoint has it even where it is skipped.
const SKIPPED_MERGER: [Rule; 8] = only(
    |config, layer| Ok(if scale(config, layer)? == 4 { Need::Never } else { Need::Optional }),
    without_targets(INNER_MERGER),
);

const fn without_targets<const N: usize>(mut rules: [Rule; N]) -> [Rule; N] {
    let mut index = 0;
    while index < N {
        rules[index] = rules[index].into_all(&[]);
        index += 1;
    }
    rules
}

const ENCODER: Component = Component {
    model_type: "minicpmv4_6_vision",
    rules: &[
        CLIP_LAYER,
        &[PATCH_EMBEDDING.biased(), POST_NORM.biased()],
        // llama.cpp knows only a grid of 70 by 70.
        &[POSITIONS.shaped(&[Constant(70 * 70), Hidden])],
        &INNER_MERGER,
        &SKIPPED_MERGER,
    ],
    fields: &[
        COMMON_FIELDS,
        &[RGB, TANH_GELU, Fixed("window_kernel_size", "[[2, 2]]")],
        // The wrapper's overrules it.
        &[Irrelevant(&["insert_layer_id"])],
    ],
    write: write_slicing,
    ..SIGLIP
};

fn write_slicing(config: &Config, keys: &mut KeyWriter, _: &mut Losses) -> Result<()> {
    let settings = &config.settings;
    // The config's is that of the grid of positions, and llama.cpp wants that of a slice.
    keys.set_size("vision.image_size", settings.size_or("processor.scale_resolution", 448)?)?;
    keys.set_size("vision.projector.scale_factor", scale(config, 0)?)?;
    if let Some(most) = settings.count("processor.max_slice_nums")? {
        keys.set("vision.max_slice_nums", most);
    }
    let merging_layer = settings.count_or_zero("outer.insert_layer_id")?;
    if merging_layer >= config.layers()? {
        return Err(bad_setting("insert_layer_id", "the encoder has no such layer"));
    }
    keys.set("vision.wa_layer_indexes", Array::from_iter([merging_layer as i32]));
    Ok(())
}

const FOUR_PATCHES: Dim = Product(&[Constant(4), VISION_HIDDEN]);
const MERGER: &[Rule] = &[
    rule("merger.mlp.0.pre_norm", "mm.input_norm", &[FOUR_PATCHES]).biased(),
    rule("merger.mlp.0.linear_1", "mm.up", &[FOUR_PATCHES, FOUR_PATCHES]).biased(),
    rule("merger.mlp.0.linear_2", "mm.down", &[TEXT_HIDDEN, FOUR_PATCHES]).biased(),
];

const TOP: Component = Component {
    model_type: "minicpmv4_6",
    rules: &[MERGER],
    keys: &[&[Text("projector_type", "minicpmv4_6")]],
    fields: &[
        COMMON_FIELDS,
        &[
            SUBCONFIGS,
            Fixed("merge_kernel_size", "[[2, 2]]"),
            Fixed("merger_times", "[1]"),
            Mapped(&["downsample_mode", "insert_layer_id"]),
            // The model does not read these.
            Irrelevant(&["drop_vision_last_layer", "image_size"]),
            // llama.cpp finds these tokens by their text.
            Irrelevant(&["image_end_id", "image_start_id", "newline_id"]),
            Irrelevant(&["slice_end_id", "slice_start_id"]),
        ],
    ],
    ..WRAPPER
};

pub(super) const MINICPM_V46_PROJECTOR: Projector = Projector {
    classes: &["MiniCPMV4_6ForConditionalGeneration"],
    components: &[TOP, ENCODER],
    ..PROJECTOR
};

pub(super) const MINICPM_V47_PROJECTOR: Projector = Projector {
    classes: &["MiniCPMV4_7ForConditionalGeneration"],
    components: &[
        Component {
            model_type: "minicpmv4_7",
            rules: &[
                MERGER,
                &[many(
                    &[],
                    &[code(&[&[Constant(4), TEXT_HIDDEN]], separators)],
                    &["v.tok_embd_sep"],
                )
                .whole()],
            ],
            keys: &[&[Text("projector_type", "minicpmv4_7")]],
            ..TOP
        },
        Component { model_type: "minicpmv4_7_vision", ..ENCODER },
    ],
    ..PROJECTOR
};

pub(super) const MINICPM_OCR_PROJECTOR: Projector = Projector {
    classes: &["MiniCPMOcrForConditionalGeneration"],
    components: &[
        Component {
            model_type: "minicpm_ocr",
            keys: &[&[Text("projector_type", "minicpm_ocr_1_0")]],
            ..TOP
        },
        Component { model_type: "minicpm_ocr_vision", ..ENCODER },
    ],
    ..PROJECTOR
};

/// The embeddings of the tokens between slices, so that llama.cpp can decode a picture at once.
fn separators(_: Vec<Tensor>, context: &mut Context) -> Result<Vec<Tensor>> {
    let mut tensors = context.model.tensors().iter();
    let embeddings = tensors.find(|tensor| tensor.name().ends_with("embed_tokens.weight"));
    let embeddings = embeddings
        .ok_or_else(|| Error::malformed("arch.missing", "the model has no embeddings"))?;
    // The last is a line break, as byte-level BPE spells it.
    Ok(vec![rows_of_tokens(context.model, embeddings, &["</image>", "<slice>", "</slice>", "Ċ"])?])
}
