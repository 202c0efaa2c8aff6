//! Gemma 3n's projector: MobileNetV5, whose blocks no config describes. llama.cpp does not run the
//! audio encoder, so that is left out.

use super::shared::*;
use super::towers::*;

/// The blocks of each stage of `mobilenetv5_300m_enc`.
const STAGES: [u64; 4] = [3, 5, 37, 39];
/// llama.cpp always pools a picture to 16 by 16 tokens.
const TOKENS: u64 = 256;

/// A block's stage, and its place in that.
fn place(mut block: u64) -> (usize, u64) {
    let mut stage = 0;
    while stage < 3 && block >= STAGES[stage] {
        block -= STAGES[stage];
        stage += 1;
    }
    (stage, block)
}

fn attends(block: u64) -> bool {
    matches!(place(block), (2, at @ 9..) | (3, at) if at % 2 == 1)
}

const BLOCKS: Series = Series {
    count: Constant(STAGES[0] + STAGES[1] + STAGES[2] + STAGES[3]),
    names: |_, block| {
        let (stage, at) = place(block);
        Ok([format!("blocks.{stage}.{at}"), format!("v.blk.{stage}.{at}")])
    },
};

/// GGUF keeps timm's names.
const fn norm(name: &'static str) -> Rule {
    rule(name, name, &[Any])
}

const fn convolution(name: &'static str) -> Rule {
    rule(name, name, &[Any; 4]).stored_as(Precision::F16OrF32)
}

const fn depthwise(name: &'static str) -> Rule {
    rule(name, name, &[Any, ONE, Any, Any]).stored_as(Precision::F16)
}

const fn blocks<const N: usize>(
    need: fn(&Config, u64) -> Result<Need>,
    rules: [Rule; N],
) -> [Rule; N] {
    over(&BLOCKS, only(need, rules))
}

/// llama.cpp applies these vectors to a picture whose innermost axes are its rows and columns.
const ALONG_CHANNELS: &[Operation] = &[code(&[&[ONE, Any, ONE, ONE]], |all, _| {
    Ok(vec![all[0].reshaped(&[1, all[0].shape[0], 1, 1])?])
})];

const MOBILENET: &[&[Rule]] = &[
    &[
        rule("conv_stem.conv", "v.conv_stem.conv", &[Any, THREE, THREE, THREE])
            .stored_as(Precision::F32),
        rule("conv_stem.conv.bias", "v.conv_stem.conv.bias", &[Any])
            .with(ALONG_CHANNELS)
            .whole()
            .optional(),
        norm("conv_stem.bn").into("v.conv_stem.bn"),
        convolution("msfa.ffn.pw_exp.conv").into("v.msfa.ffn.pw_exp.conv"),
        norm("msfa.ffn.pw_exp.bn").into("v.msfa.ffn.pw_exp.bn"),
        convolution("msfa.ffn.pw_proj.conv").into("v.msfa.ffn.pw_proj.conv"),
        norm("msfa.ffn.pw_proj.bn").into("v.msfa.ffn.pw_proj.bn"),
        rule("msfa.norm", "v.msfa.norm", &[Hidden]),
    ],
    &blocks(
        |_, block| Ok((block < STAGES[0]).into()),
        [convolution("#.conv_exp"), norm("#.bn1"), convolution("#.conv_pwl"), norm("#.bn2")],
    ),
    &blocks(
        |_, block| Ok((block >= STAGES[0]).into()),
        [norm("#.layer_scale.gamma").with(ALONG_CHANNELS).whole()],
    ),
    &blocks(
        |_, block| Ok((block >= STAGES[0] && !attends(block)).into()),
        [
            convolution("#.pw_exp.conv"),
            norm("#.pw_exp.bn"),
            convolution("#.pw_proj.conv"),
            norm("#.pw_proj.bn"),
        ],
    ),
    &blocks(
        |_, block| Ok(matches!(place(block), (1, _) | (2, ..8) | (3, 0)).into()),
        [depthwise("#.dw_start.conv"), norm("#.dw_start.bn")],
    ),
    &blocks(
        |_, block| Ok(matches!(place(block), (1.., 0)).into()),
        [depthwise("#.dw_mid.conv"), norm("#.dw_mid.bn")],
    ),
    &blocks(
        |_, block| Ok(attends(block).into()),
        [
            norm("#.norm"),
            convolution("#.attn.query.proj"),
            convolution("#.attn.key.proj"),
            convolution("#.attn.value.proj"),
            convolution("#.attn.output.proj"),
        ],
    ),
    &blocks(
        |_, block| Ok((attends(block) && place(block).0 == 2).into()),
        [
            depthwise("#.attn.key.down_conv"),
            norm("#.attn.key.norm"),
            depthwise("#.attn.value.down_conv"),
            norm("#.attn.value.norm"),
        ],
    ),
];

fn image_size(config: &Config, _: u64) -> Result<u64> {
    let size = config.settings.object("processor.size").unwrap_or_default();
    let height = size.size_or("height", 768)?;
    if size.size_or("width", height)? != height || !height.is_multiple_of(TOKENS) {
        let problem = "llama.cpp needs a square whose side is a multiple of 256";
        return Err(bad_setting("processor.size", problem));
    }
    Ok(height)
}

const TOWER: Component = Component {
    model_type: "gemma3n_vision",
    prefix: "vision_tower.timm_model.",
    rules: MOBILENET,
    keys: &[
        VISION_KEYS,
        &[
            Text("vision.projector_type", "gemma3nv"),
            Derived("vision.image_size", Computed(image_size)),
            // llama.cpp takes the quotient of these two for the number of tokens.
            Derived("vision.patch_size", Quotient(&[Computed(image_size), Constant(TOKENS)])),
            Real(VISION_EPSILON, "rms_norm_eps"),
            // It needs these keys, and has no use for their values.
            Derived("vision.block_count", Constant(128)),
            Derived("vision.feed_forward_length", Constant(8192)),
            Derived("vision.attention.head_count", Constant(8)),
        ],
    ],
    fields: &[
        COMMON_FIELDS,
        &[
            Fixed("architecture", r#"["mobilenetv5_300m_enc"]"#),
            Fixed("model_args", "[]"),
            Fixed("rms_norm_eps", "[1e-6]"),
            Fixed("processor.do_normalize", "[false]"),
            // llama.cpp takes the width of the projection's input for that of its output.
            FixedAt("hidden_size", TEXT_HIDDEN),
            Irrelevant(&["do_pooling", "head_dim", "layer_types", "num_labels", "vocab_offset"]),
        ],
    ],
    write: |_, keys, _| {
        keys.set("vision.image_mean", Array::from_iter([0.0_f32; 3]));
        keys.set("vision.image_std", Array::from_iter([1.0_f32; 3]));
        Ok(())
    },
    ..VISION
};

pub(super) const GEMMA3N: Projector = Projector {
    classes: &["Gemma3nForConditionalGeneration"],
    components: &[
        Component {
            model_type: "gemma3n",
            prefix: "embed_vision.",
            rules: &[&[
                rule("soft_embedding_norm", "mm.soft_emb_norm", &[VISION_HIDDEN]),
                rule("embedding_projection", "mm.input_projection", &[TEXT_HIDDEN, VISION_HIDDEN]),
            ]],
            // llama.cpp takes the tokens around a picture from the text model's embeddings.
            unused: &["audio_tower.", "embed_audio.", "embedding.weight", "hard_embedding_norm"],
            fields: &[
                COMMON_FIELDS,
                &[
                    SUBCONFIGS,
                    Fixed("vision_soft_tokens_per_image", "[256]"),
                    Irrelevant(&["audio_soft_tokens_per_image", "head_dim", "layer_types"]),
                ],
            ],
            ..WRAPPER
        },
        TOWER,
    ],
    ..PROJECTOR
};
