//! The projector of dots3.note: a vision encoder with ever more experts, and one for audio.

use super::dots3_note::settings_of_layer;
use super::glm4v::{FUSED_ATTENTION, HEAD_NORMS};
use super::shared::*;
use super::towers::*;

/// For each layer, the number of its experts. A dense layer has none, or -1.
const PYRAMID: &str = "pyramid_num_routed";
const OWN_EXPERTS: Dim = Computed(experts_in);
const STACK: &[Operation] = &[Stack(OWN_EXPERTS)];
const MERGE: Dim = Setting("spatial_merge_size");
const MERGED: Dim = Product(&[Hidden, MERGE, MERGE]);

const VISION_RULES: &[&[Rule]] = &[
    FUSED_ATTENTION,
    HEAD_NORMS,
    &[
        PATCH_EMBEDDING.named("patch_embed.proj").biased(),
        rule("patch_embed.norm", "v.pre_ln", &[Hidden]),
        rule("#.norm_1", "#.ln1", &[Hidden]),
        rule("#.norm_2", "#.ln2", &[Hidden]),
        rule("post_trunk_norm", "mm.post_norm", &[Hidden]),
        rule("adapter.ln_q", "mm.input_norm", &[Hidden]).biased(),
        rule("adapter.mlp.0", "mm.0", &[MERGED, MERGED]).biased(),
        rule("adapter.mlp.2", "mm.2", &[TEXT_HIDDEN, MERGED]).biased(),
    ],
    &only(
        |config, layer| Ok((experts_in(config, layer)? == 0).into()),
        [GATE.named("#.mlp.fc1"), DOWN.named("#.mlp.fc2"), UP.named("#.mlp.fc3")],
    ),
    &only(
        |config, layer| Ok((experts_in(config, layer)? > 0).into()),
        [
            rule("#.mlp.gate_weight", "#.ffn_gate_inp", &[OWN_EXPERTS, Hidden])
                .bare()
                .stored_as(Precision::F32),
            rule("#.mlp.router_bias", "#.exp_probs_b", &[OWN_EXPERTS]).bare(),
            GATE_EXPERTS.named("#.mlp.experts.@.fc1").with(STACK),
            DOWN_EXPERTS.named("#.mlp.experts.@.fc2").with(STACK),
            UP_EXPERTS.named("#.mlp.experts.@.fc3").with(STACK),
        ],
    ),
];

const DOTS_VISION: Component = Component {
    model_type: "dots3_note_vision_encoder",
    prefix: "vision_encoder.",
    stack: ["blocks.", "v.blk."],
    rules: VISION_RULES,
    spellings: &[
        ("hidden_size", "embed_dim"),
        ("num_attention_heads", "num_heads"),
        ("attention_bias", "use_bias"),
    ],
    keys: &[
        VISION_KEYS,
        PIXEL_KEYS,
        &[
            Text("vision.projector_type", "dots3note_v"),
            // Pictures keep their own sizes.
            Derived("vision.image_size", ZERO),
            Flag("use_silu", true),
            Real(VISION_EPSILON, "rms_norm_eps"),
            Derived("vision.spatial_merge_size", MERGE),
            Derived("vision.image_min_pixels", Setting("processor.min_pixels")),
            Derived("vision.image_max_pixels", Setting("processor.max_pixels")),
            PerLayer("vision.expert_count_per_layer", OWN_EXPERTS),
            Count("vision.expert_used_count", "num_experts_per_tok"),
        ],
    ],
    fields: &[
        COMMON_FIELDS,
        AXIAL_ROPE,
        &[
            RGB,
            SILU,
            Mapped(&["adapter_in_dim", "adapter_merge_size", "adapter_out_dim", "capacity_factor"]),
            Mapped(&["mlp_layer_types", "moe_intermediate_size", "num_local_experts", PYRAMID]),
            Mapped(&["per_layer_config"]),
            Fixed("spatial_merge_size", "[2]"),
            Fixed("router_scale", "[1]"),
            Fixed("router_scaling_factor", "[1]"),
            Fixed("router_scoring_func", r#"["sigmoid"]"#),
            Fixed("pre_pixel_shuffle", "[true]"),
            Irrelevant(&["is_causal"]),
        ],
    ],
    complete: complete_vision,
    ..VISION
};

const CHANNELS: Dim = Setting("downsample_hidden_size");
/// Each of the three convolutions halves the bins.
const BINS: Dim = Computed(|config, _| Ok(config.settings.size("feature_size")?.div_ceil(8)));

const fn convolution(source: &'static str, target: &'static str) -> Rule {
    rule(source, target, &[CHANNELS, CHANNELS, THREE, THREE]).biased().stored_as(Precision::F32)
}

const DOTS_AUDIO: Component = Component {
    model_type: "dots3_note_audio_encoder",
    prefix: "audio_encoder.",
    rules: &[&[
        convolution("conv2d1", "a.conv2d.1").shaped(&[CHANNELS, ONE, THREE, THREE]),
        convolution("conv2d2", "a.conv2d.2"),
        convolution("conv2d3", "a.conv2d.3"),
        rule("conv_out", "a.conv_out", &[Hidden, Product(&[CHANNELS, BINS])])
            .stored_as(Precision::F32),
        rule("#.self_attn_layer_norm", "#.ln1", &[Hidden]),
        rule("#.final_layer_norm", "#.ln2", &[Hidden]),
        Q.shaped(SQUARE).bias_if("attention_bias"),
        K.shaped(SQUARE),
        V.shaped(SQUARE).bias_if("attention_bias"),
        rule("#.self_attn.out_proj", "#.attn_out", SQUARE).bias_if("attention_bias"),
        rule("#.fc1", "", &[Product(&[TWO, FeedForward]), Hidden])
            .with(&[Split(0, &[FeedForward, FeedForward])])
            .into_all(&["#.ffn_gate", "#.ffn_up"])
            .biased(),
        DOWN.named("#.fc2").biased(),
        rule("layer_norm", "a.post_ln", &[Hidden]),
        rule("audio_adapter.proj.0", "mm.a.norm_pre", &[Hidden]).biased(),
        rule("audio_adapter.proj.1", "mm.a.mlp.1", &[TEXT_HIDDEN, Hidden]).biased(),
        rule("audio_adapter.proj.3", "mm.a.mlp.3", &[TEXT_HIDDEN, TEXT_HIDDEN]).biased(),
    ]],
    renames: &[("dots_encoder.", ""), ("speech_encoder.", "")],
    keys: &[
        AUDIO_KEYS,
        &[
            Text("audio.projector_type", "dots3note_a"),
            Count("audio.num_mel_bins", "feature_size"),
            Formula(AUDIO_EPSILON, |_| Ok(1e-6)),
        ],
    ],
    fields: &[
        COMMON_FIELDS,
        &[
            SILU,
            Mapped(&["downsample_hidden_size", "whisper_config"]),
            Mapped(&["adapter_input_size", "adapter_out_dim", "adapter_output_size"]),
            Mapped(&["whisper_adapter_in_dim", "whisper_adapter_out_dim"]),
            Mapped(&["partial_rotary_factor", "rope_parameters", "rope_scaling", "rope_theta"]),
            Fixed("hop_length", "[160]"),
            Fixed("sampling_rate", "[16000]"),
            Fixed("chunk_seconds", "[60]"),
            Fixed("merge_factor", "[1]"),
            Fixed("use_causal", "[false]"),
            Fixed("use_rope", "[true]"),
            Irrelevant(&["dropout", "head_dim", "max_position_embeddings", "num_key_value_heads"]),
        ],
    ],
    complete: complete_audio,
    write: |config, _, losses| {
        let rope = config.rope();
        let is_plain = rope.text("rope_type").is_none_or(|kind| kind == "default");
        if !is_plain || rope.real("rope_theta")? != Some(1e4) || config.rotary_share()? != 0.5 {
            losses.lose("rope_parameters", "llama.cpp rotates half of each head, with base 10000");
        }
        Ok(())
    },
    ..AUDIO
};

pub(super) const DOTS3_NOTE_PROJECTOR: Projector = Projector {
    classes: &["Dots3NoteForConditionalGeneration", "Dots3NoteForCausalLM"],
    components: &[
        Component {
            model_type: "dots3_note",
            fields: &[COMMON_FIELDS, &[SUBCONFIGS, Irrelevant(&["head_dim", "model_type"])]],
            ..WRAPPER
        },
        DOTS_VISION,
        DOTS_AUDIO,
    ],
    ..PROJECTOR
};

fn experts_in(config: &Config, layer: u64) -> Result<u64> {
    match config.of_layer(PYRAMID, layer)?.as_i64() {
        Some(count @ ..=4096) => Ok(count.max(0) as u64),
        _ => Err(bad_setting(PYRAMID, "each entry must be a number of experts")),
    }
}

fn complete_vision(config: &mut Config) -> Result<()> {
    let used = config.settings.size("capacity_factor")?;
    let used = config.settings.size_or("num_experts_per_tok", used)?;
    config.settings.set("num_experts_per_tok", used);
    config.default_list(PYRAMID, |config, layer| {
        if config.settings.get("mlp_layer_types").is_none() {
            return Ok((4 * layer.saturating_sub(24)).min(64));
        } else if config.of_layer("mlp_layer_types", layer)? != "sparse" {
            return Ok(0);
        }
        let own = settings_of_layer(config, layer);
        let experts = own.size_or("num_local_experts", config.dim(Experts)?)?;
        match own.size_or("num_experts_per_tok", used)? == used.min(experts) {
            true => Ok(experts),
            false => Err(bad_setting("per_layer_config", "all layers must use as many experts")),
        }
    })?;
    // The publisher nests the processor's settings, and transformers has the limits as a size.
    let settings = &mut config.settings;
    for (name, value) in settings.object("processor.vision_config").unwrap_or_default().0 {
        settings.set(&format!("processor.{name}"), value);
    }
    let size = settings.object("processor.size").unwrap_or_default();
    for (name, edge) in
        [("processor.min_pixels", "shortest_edge"), ("processor.max_pixels", "longest_edge")]
    {
        settings.set(name, settings.get(name).or(size.get(edge)).cloned());
    }
    Ok(())
}

/// The publisher has the sizes under Whisper's names.
fn complete_audio(config: &mut Config) -> Result<()> {
    let whisper = config.settings.object("whisper_config").unwrap_or_default();
    for (name, whispers) in [
        ("hidden_size", "d_model"),
        ("intermediate_size", "encoder_ffn_dim"),
        ("num_hidden_layers", "encoder_layers"),
        ("num_attention_heads", "encoder_attention_heads"),
        ("feature_size", "num_mel_bins"),
    ] {
        if let Some(value) = whisper.get(whispers) {
            config.settings.set(name, value.clone());
        }
    }
    Ok(())
}
