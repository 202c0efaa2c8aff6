//! VibeVoice-ASR: Qwen 2 behind two ConvNeXt encoders of one layout, whose outputs are added.

use super::qwen::QWEN2;
use super::shared::*;
use super::stages::*;
use super::towers::*;

const CLASS: &str = "VibeVoiceAsrForConditionalGeneration";
const ACOUSTIC: &str = "acoustic_tokenizer_encoder_config";
const SEMANTIC: &str = "semantic_tokenizer_encoder_config";
/// Our own setting: the encoder's number in GGUF.
const ENCODER: &str = "encoder_number";
const RATIOS: &str = "downsampling_ratios";

const KERNEL: Dim = Setting("kernel_size");
const WIDTH: Dim = Computed(|config, block| channels(config, locate_block(config, block)?.0));
const EXPANDED: Dim = Product(&[WIDTH, Setting("ffn_expansion")]);

/// One before each stage, and one after the last.
const CONVOLUTIONS: Series = Series {
    count: Sum(&[STAGES, ONE]),
    names: |config, index| {
        let module = match index < config.dim(STAGES)? {
            true => format!("{}.conv.conv", stage_name(index)),
            false => "head.conv".into(),
        };
        Ok([module, format!("a.cnx.{}.conv.{index}", config.settings.count_or_zero(ENCODER)?)])
    },
};
const CONVNEXT: Series = Series {
    count: BLOCKS,
    names: |config, block| {
        let (stage, within) = locate_block(config, block)?;
        let target = format!("a.cnx.{}.blk.{block}", config.settings.count_or_zero(ENCODER)?);
        Ok([format!("{}.stage.{within}", stage_name(stage)), target])
    },
};
const CONVOLUTION_SHAPE: &[Dim] = &[
    Computed(|config, index| Ok(convolution_shape(config, index)?[0])),
    Computed(|config, index| Ok(convolution_shape(config, index)?[1])),
    Computed(|config, index| Ok(convolution_shape(config, index)?[2])),
];

const ACOUSTIC_ENCODER: Component = Component {
    model_type: "vibevoice_acoustic_tokenizer_encoder",
    config: &[ACOUSTIC],
    prefix: "acoustic_tokenizer_encoder.",
    rules: &[
        &over(
            &CONVOLUTIONS,
            [rule("#", "#", CONVOLUTION_SHAPE).biased().stored_as(Precision::F16)],
        ),
        &over(
            &CONVNEXT,
            [
                rule("#.norm", "#.norm", &[WIDTH]),
                rule("#.mixer.conv", "#.dw", &[WIDTH, ONE, KERNEL])
                    .with(&[Reshape(&[WIDTH, KERNEL])])
                    .biased()
                    .stored_as(Precision::F32),
                rule("#.gamma", "#.ls1", &[WIDTH]).bare(),
                rule("#.ffn_norm", "#.ffn_norm", &[WIDTH]),
                rule("#.ffn.linear1", "#.ffn_up", &[EXPANDED, WIDTH]).biased(),
                rule("#.ffn.linear2", "#.ffn_down", &[WIDTH, EXPANDED]).biased(),
                rule("#.ffn_gamma", "#.ls2", &[WIDTH]).bare(),
            ],
        ),
    ],
    keys: &[
        STAGE_KEYS,
        &[
            Count("audio.embedding_length", "hidden_size"),
            Derived("audio.feed_forward_length", Product(&[Hidden, Setting("ffn_expansion")])),
            Count("audio.conv_kernel_size", "kernel_size"),
        ],
    ],
    fields: &[
        COMMON_FIELDS,
        &[
            Fixed("channels", "[1]"),
            Fixed("hidden_act", r#"["gelu"]"#),
            Mapped(&["depths", RATIOS, "ffn_expansion", "num_filters"]),
            Mapped(&["hidden_size", "kernel_size", "rms_norm_eps"]),
            // transformers adds random noise of this size to the latents. llama.cpp takes the mean.
            Irrelevant(&["vae_std"]),
            Irrelevant(&["layer_scale_init_value"]),
        ],
    ],
    write: write_strides,
    ..AUDIO
};

/// ChatML with the system prompt of the model's training. The published template is the
/// processor's, which takes lists of sounds in place of text.
const CHAT_TEMPLATE: &str = "\
    {% if messages[0].role != 'system' %}<|im_start|>system\n\
    You are a helpful assistant that transcribes audio input into text output in JSON format.\
    <|im_end|>\n{% endif %}\
    {% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n\
    {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

pub(super) const VIBEVOICE_ASR: Family = Family {
    classes: &[],
    wrappers: &[("vibevoice_asr", CLASS)],
    tokenizer: &[Capability::ChatTemplate(CHAT_TEMPLATE)],
    ..QWEN2
};

const ACOUSTIC_LATENT: Dim = Setting("acoustic_tokenizer_encoder_config.hidden_size");
const SEMANTIC_LATENT: Dim = Setting("semantic_tokenizer_encoder_config.hidden_size");

pub(super) const VIBEVOICE_ASR_PROJECTOR: Projector = Projector {
    classes: &[CLASS],
    components: &[
        Component {
            model_type: "vibevoice_asr",
            rules: &[&[
                rule("acoustic_linear_1", "mm.a.mlp.0", &[TEXT_HIDDEN, ACOUSTIC_LATENT]).biased(),
                rule("acoustic_norm", "mm.a.mlp_norm.0", &[TEXT_HIDDEN]),
                rule("acoustic_linear_2", "mm.a.mlp.1", &[TEXT_HIDDEN, TEXT_HIDDEN]).biased(),
                rule("semantic_linear_1", "mm.a.mlp.2", &[TEXT_HIDDEN, SEMANTIC_LATENT]).biased(),
                rule("semantic_norm", "mm.a.mlp_norm.2", &[TEXT_HIDDEN]),
                rule("semantic_linear_2", "mm.a.mlp.3", &[TEXT_HIDDEN, TEXT_HIDDEN]).biased(),
            ]],
            renames: &[("multi_modal_projector.", "")],
            keys: &[&[Text("projector_type", "vibevoice_asr")]],
            fields: &[
                COMMON_FIELDS,
                // The convolutions are causal, so the size of a chunk changes nothing.
                &[SUBCONFIGS, Irrelevant(&[ACOUSTIC, SEMANTIC, "acoustic_tokenizer_chunk_size"])],
            ],
            ..WRAPPER
        },
        ACOUSTIC_ENCODER,
        Component {
            config: &[SEMANTIC],
            prefix: "semantic_tokenizer_encoder.",
            keys: &[],
            complete: complete_semantic,
            write: |_, _, _| Ok(()),
            ..ACOUSTIC_ENCODER
        },
    ],
    ..PROJECTOR
};

fn stage_name(stage: u64) -> String {
    stage.checked_sub(1).map_or("stem".into(), |index| format!("conv_layers.{index}"))
}

fn channels(config: &Config, stage: u64) -> Result<u64> {
    Ok(config.settings.size("num_filters")? << stage)
}

fn convolution_shape(config: &Config, index: u64) -> Result<[u64; 3]> {
    let Some(before) = index.checked_sub(1) else {
        return Ok([channels(config, 0)?, 1, config.dim(KERNEL)?]);
    };
    let (outputs, kernel) = match index < config.dim(STAGES)? {
        true => (channels(config, index)?, 2 * of_stage(config, RATIOS, before)?),
        false => (config.dim(Hidden)?, config.dim(KERNEL)?),
    };
    Ok([outputs, channels(config, before)?, kernel])
}

fn write_strides(config: &Config, keys: &mut KeyWriter, losses: &mut Losses) -> Result<()> {
    let ratios = config.settings.list::<i32>(RATIOS)?.unwrap_or_default();
    keys.set("audio.patch_sizes", Array::from_iter([1].into_iter().chain(ratios)));
    check_sampling_rate(config, losses)
}

fn complete_semantic(config: &mut Config) -> Result<()> {
    for name in ["depths", RATIOS, "kernel_size", "rms_norm_eps"] {
        if config.settings.get(name) != config.settings.get(&format!("{ACOUSTIC}.{name}")) {
            return Err(bad_setting(name, "llama.cpp needs this to be alike in both encoders"));
        }
    }
    config.settings.set(ENCODER, 1);
    Ok(())
}
