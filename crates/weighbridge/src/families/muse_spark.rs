//! Muse Spark: Muse Glimmer with gated residuals, experts in a latent space, and an audio encoder.

use super::muse_glimmer::{
    LOGIT_KEYS, MUSE_FIELDS, MUSE_GLIMMER, MUSE_GLIMMER_PROJECTOR, MUSE_LAYER, check_layers,
    complete_layers,
};
use super::routing::{GATING_KEY, NORM_KEY, SIGMOID};
use super::shared::*;
use super::stages::*;
use super::towers::*;
use crate::arch::map;

const CLASS: &str = "MuseSparkForConditionalGeneration";
const LATENT: Dim = Setting("moe_hidden_size");
const RESIDUAL_GATE: &[Operation] = &[code(&[&[Hidden], &[Hidden]], residual_factors)];

const RULES: &[Rule] = &[
    rule("#.post_attention_residual_gate.gate", "", &[Hidden])
        .with(RESIDUAL_GATE)
        .into_all(&["#.attn_resid_alpha", "#.attn_resid_beta"])
        .bare(),
    rule("#.post_feedforward_residual_gate.gate", "", &[Hidden])
        .with(RESIDUAL_GATE)
        .into_all(&["#.ffn_resid_alpha", "#.ffn_resid_beta"])
        .bare(),
    // The router's logits take the same multiplier as the model's.
    ROUTER.with(&[ScaleBy(|config, _| config.settings.number("output_multiplier"))]),
    rule("#.mlp.gate.e_score_correction_bias", "#.exp_probs_b.bias", &[Experts]).whole(),
    rule("#.mlp.pre_expert_proj", "#.ffn_latent_down", &[LATENT, Hidden]),
    rule("#.mlp.pre_expert_norm", "#.ffn_pre_exp_norm", &[LATENT]).with(PLUS_ONE),
    rule("#.mlp.experts.post_expert_norm", "#.ffn_post_exp_norm", &[LATENT]).with(PLUS_ONE),
    rule("#.mlp.post_expert_proj", "#.ffn_latent_up", &[Hidden, LATENT]),
    GATE_EXPERTS.shaped(&[ExpertFeedForward, LATENT]),
    UP_EXPERTS.shaped(&[ExpertFeedForward, LATENT]),
    DOWN_EXPERTS.shaped(&[LATENT, ExpertFeedForward]),
    FUSED_GATE_AND_UP.shaped(&[Experts, GATE_AND_UP, LATENT]).alternative(|_| true),
    FUSED_DOWN.shaped(&[Experts, LATENT, ExpertFeedForward]).alternative(|_| true),
];

pub(super) const MUSE_SPARK: Family = Family {
    name: "muse-spark",
    wrappers: &[("muse_spark", CLASS)],
    components: &[Component {
        model_type: "muse_spark_text",
        rules: &[MUSE_LAYER, RULES],
        keys: &[
            SIZE_KEYS,
            DECODER_KEYS,
            EXPERT_KEYS,
            LOGIT_KEYS,
            &[
                Real("post_norm_epsilon", "post_norm_eps"),
                Count("moe_latent_size", "moe_hidden_size"),
                Count("expert_feed_forward_length", "moe_intermediate_size"),
                Real("expert_weights_scale", "routed_scaling_factor"),
                Flag(NORM_KEY, true),
                Derived(GATING_KEY, Constant(SIGMOID as u64)),
                Formula("rope.freq_base_swa", |config| config.rope().number("rope_theta")),
            ],
        ],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            MUSE_FIELDS,
            // llama.cpp has no dense layers here, so their tensors are refused.
            &[SILU, Mapped(&["mlp_layer_types", "residual_gate_temperature"])],
        ],
        complete: |config| {
            if config.settings.get("rope_parameters").is_none() {
                config.settings.set("rope_theta", 5e5);
            }
            complete_layers(config)
        },
        write: |config, _, losses| check_layers(config, losses),
        ..MUSE_GLIMMER.components[0]
    }],
    ..MUSE_GLIMMER
};

/// The factors of the stream and of the branch, whose squares add up to one.
fn residual_factors(gates: Vec<Tensor>, context: &mut Context) -> Result<Vec<Tensor>> {
    const LEAST_SQUARE: f64 = 1e-3;
    let temperature = context.config.settings.number("residual_gate_temperature")?;
    if temperature <= 0.0 {
        return Err(bad_setting("residual_gate_temperature", "this must be above zero"));
    }
    let branch = move |gate: f32| (1.0 + (-f64::from(gate) / temperature).exp()).recip();
    let stream = move |gate| (1.0 - branch(gate).powi(2)).max(LEAST_SQUARE).sqrt();
    Ok(vec![
        map(&gates[0], move |gate| Some(stream(gate) as f32))?,
        map(&gates[0], move |gate| Some(branch(gate) as f32))?,
    ])
}

const STAGE_WIDTH: Dim = Computed(width);
const LAST_WIDTH: Dim = Computed(|config, _| width(config, config.dim(STAGES)? - 1));
const BLOCK_WIDTH: Dim = Computed(|config, block| width(config, locate_block(config, block)?.0));
const EXPANDED: Dim = Computed(|config, block| expanded(config, locate_block(config, block)?.0));
/// A stage starts by folding several of its input's positions into one.
const FOLDED: Dim = Computed(|config, stage| {
    let before = stage.checked_sub(1).map_or(Ok(1), |before| width(config, before))?;
    Ok(before * of_stage(config, "patch_sizes", stage)?)
});

const EMBEDDERS: Series = Series {
    count: STAGES,
    names: |_, stage| Ok([format!("layers.{stage}.patch_embedder"), format!("a.patch.{stage}")]),
};
const CONVOLUTIONS: Series =
    Series { count: BLOCKS, names: |config, block| block_names(config, block, "a.conv1d") };
const MLPS: Series =
    Series { count: BLOCKS, names: |config, block| block_names(config, block, "a.blk") };

const AUDIO_ENCODER: Component = Component {
    model_type: "muse_spark_audio",
    prefix: "audio_tower.",
    rules: &[
        &over(
            &EMBEDDERS,
            [
                rule("#.proj", "#", &[STAGE_WIDTH, FOLDED]).biased(),
                rule("#.norm", "#.norm", &[STAGE_WIDTH]),
            ],
        ),
        &over(
            &CONVOLUTIONS,
            [
                rule("#.conv", "#", &[BLOCK_WIDTH, ONE, Setting("conv_kernel_size")])
                    .biased()
                    .stored_as(Precision::F16),
                rule("#.norm", "#.norm", &[BLOCK_WIDTH]),
            ],
        ),
        &over(
            &MLPS,
            [
                rule("#.mlp.fc1", "#.ffn_up", &[EXPANDED, BLOCK_WIDTH]).biased(),
                rule("#.mlp.fc2", "#.ffn_down", &[BLOCK_WIDTH, EXPANDED]).biased(),
            ],
        ),
        &[
            rule("norm", "a.pre_ln", &[LAST_WIDTH]),
            rule("proj", "mm.a.fc", &[TEXT_HIDDEN, LAST_WIDTH]).biased(),
            rule("post_proj_norm", "a.post_ln", &[TEXT_HIDDEN]),
        ],
    ],
    keys: &[
        STAGE_KEYS,
        &[
            Text("audio.projector_type", "muse-spark-audio"),
            Derived("audio.embedding_length", LAST_WIDTH),
            Derived(
                "audio.feed_forward_length",
                Computed(|config, _| expanded(config, config.dim(STAGES)? - 1)),
            ),
            Count("audio.conv_kernel_size", "conv_kernel_size"),
            Counts("audio.hidden_sizes", "hidden_sizes"),
            Counts("audio.patch_sizes", "patch_sizes"),
        ],
    ],
    fields: &[
        COMMON_FIELDS,
        &[
            Fixed("hidden_act", r#"["gelu"]"#),
            Mapped(&["mlp_ratio"]),
            // The weights confirm the last two.
            Irrelevant(&["head_dim", "num_hidden_layers", "out_hidden_size"]),
        ],
    ],
    write: |config, _, losses| check_sampling_rate(config, losses),
    ..AUDIO
};

pub(super) const MUSE_SPARK_PROJECTOR: Projector = Projector {
    classes: &[CLASS],
    components: &[
        Component { model_type: "muse_spark", ..MUSE_GLIMMER_PROJECTOR.components[0] },
        Component { model_type: "muse_spark_vision", ..MUSE_GLIMMER_PROJECTOR.components[1] },
        AUDIO_ENCODER,
    ],
    ..PROJECTOR
};

fn width(config: &Config, stage: u64) -> Result<u64> {
    of_stage(config, "hidden_sizes", stage)
}

fn expanded(config: &Config, stage: u64) -> Result<u64> {
    Ok(((width(config, stage)? as f64 * config.settings.number("mlp_ratio")?) as u64).max(1))
}

fn block_names(config: &Config, block: u64, target: &str) -> Result<[String; 2]> {
    let (stage, within) = locate_block(config, block)?;
    Ok([format!("layers.{stage}.conv_blocks.{within}"), format!("{target}.{block}")])
}
