//! The projector of MiniMax M3: CLIP with RoPE, an MLP on each patch, and one on squares of them.

use super::native_resolution::*;
use super::qwen_vision::FRAME_KERNELS;
use super::shared::*;
use super::towers::*;

const INNER: Dim = Setting("projector_hidden_size");
const MERGED_TEXT: Dim = Product(&[FOUR, TEXT_HIDDEN]);
const BY_AXIS: &[Operation] = &[Reorder(0, rows_by_axis)];

pub(super) const MINIMAX_M3_VL: Projector = Projector {
    classes: &["MiniMaxM3SparseForConditionalGeneration"],
    components: &[
        Component {
            model_type: "minimax_m3_vl",
            rules: &[&[
                rule("multi_modal_projector.linear_1", "mm.1", &[INNER, VISION_HIDDEN]).biased(),
                rule("multi_modal_projector.linear_2", "mm.2", &[TEXT_HIDDEN, INNER]).biased(),
                rule("patch_merge_mlp.linear_1", "mm.merger.fc1", &[INNER, MERGED_TEXT]).biased(),
                rule("patch_merge_mlp.linear_2", "mm.merger.fc2", &[TEXT_HIDDEN, INNER]).biased(),
            ]],
            keys: &[&[Text("projector_type", "minimax_m3")]],
            fields: &[
                COMMON_FIELDS,
                &[
                    SUBCONFIGS,
                    Mapped(&["projector_hidden_size"]),
                    Fixed("projector_hidden_act", r#"["gelu"]"#),
                    Fixed("vision_feature_layer", "[-1]"),
                    Irrelevant(&["head_dim", "image_token_index", "video_token_index"]),
                ],
            ],
            ..WRAPPER
        },
        Component {
            model_type: "minimax_m3_vl_vision",
            rules: &[&[
                FRAME_KERNELS.named("embeddings.patch_embedding.weight"),
                rule("pre_layrnorm", "v.pre_ln", &[Hidden]).biased(),
                rule("#.layer_norm1", "#.ln1", &[Hidden]).biased(),
                rule("#.layer_norm2", "#.ln2", &[Hidden]).biased(),
                Q.shaped(SQUARE).with(BY_AXIS).biased(),
                K.shaped(SQUARE).with(BY_AXIS).biased(),
                V.shaped(SQUARE).biased(),
                rule("#.self_attn.out_proj", "#.attn_out", SQUARE).biased(),
                UP.named("#.mlp.fc1").biased(),
                DOWN.named("#.mlp.fc2").biased(),
            ]],
            unused: &[],
            keys: &[
                VISION_KEYS,
                PIXEL_KEYS,
                &[MERGE_KEY, Real(VISION_EPSILON, "layer_norm_eps"), Flag("use_gelu", true)],
            ],
            fields: &[
                COMMON_FIELDS,
                AXIAL_ROPE,
                &[RGB, TANH_GELU, MERGES_FOUR, Mapped(&["temporal_patch_size"])],
            ],
            ..SIGLIP
        },
    ],
    ..PROJECTOR
};

/// RoPE pairs the two halves of a head, each with a part for time, rows and columns. llama.cpp
/// rotates each axis by itself, so it needs the two parts of one side by side.
fn rows_by_axis(config: &Config, _: u64) -> Result<Vec<u64>> {
    let head = config.dim(HeadSize)?;
    let part = head / 6;
    let parts = [0, 3, 1, 4, 2, 5].into_iter().flat_map(|index| index * part..(index + 1) * part);
    Ok(parts.chain(6 * part..head).collect())
}
