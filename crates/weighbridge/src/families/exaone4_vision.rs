//! The projector of EXAONE 4.5: Qwen2.5-VL's encoder, with fewer heads for keys than for queries.

use super::native_resolution::PIXEL_BOUNDS;
use super::qwen_vision::*;
use super::shared::*;
use super::towers::*;

pub(super) const EXAONE4_5: Projector = Projector {
    classes: &["Exaone4_5_ForConditionalGeneration"],
    components: &[
        Component {
            model_type: "exaone4_5",
            keys: &[&[Text("projector_type", "exaone4_5")]],
            fields: &[COMMON_FIELDS, &[SUBCONFIGS, IDLE_LAYER_TYPES, Irrelevant(&["head_dim"])]],
            ..WRAPPER
        },
        Component {
            model_type: "exaone4_5_vision",
            rules: &[
                &[FRAME_KERNELS, NORM_1, NORM_2, MERGER_NORM],
                &[JOINED_QKV.shaped(&[QKV, Hidden]).biased(), ATTENTION_OUT.biased()],
                &[GATE.biased(), UP.biased(), DOWN.biased()],
                &MERGER,
            ],
            keys: &[
                VISION_KEYS,
                PIXEL_KEYS,
                PIXEL_BOUNDS,
                &[
                    Count("vision.attention.head_count_kv", "num_key_value_heads"),
                    Count("vision.window_size", "window_size"),
                    FIXED_EPSILON,
                    Flag("use_silu", true),
                ],
            ],
            ..QWEN25_VISION
        },
    ],
    ..PROJECTOR
};
