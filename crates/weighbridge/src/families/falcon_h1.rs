//! Falcon-H1, with attention and a Mamba-2 mixer side by side in each layer. llama.cpp has none of
//! its multipliers, so the weights take them.

use super::hybrid::JAMBA_FRAME;
use super::mamba::*;
use super::shared::*;

fn factor(config: &Config, name: &str) -> Result<f64> {
    Ok(config.settings.real(name)?.unwrap_or(1.0))
}

fn listed_factor(config: &Config, name: &str, index: usize) -> Result<f64> {
    let Some(list) = config.settings.list::<f64>(name)? else { return Ok(1.0) };
    list.get(index).copied().ok_or_else(|| bad_setting(name, "this list is too short"))
}

fn is_tied(config: &Config) -> bool {
    config.settings.is_on("tie_word_embeddings")
}

/// The factor in the output matrix, which may be the embeddings.
fn head_factor(config: &Config, _: u64) -> Result<f64> {
    factor(config, if is_tied(config) { "embedding_multiplier" } else { "lm_head_multiplier" })
}

/// The last norm makes up for embeddings that serve as the output matrix.
fn final_factor(config: &Config, _: u64) -> Result<f64> {
    let ratio = factor(config, "lm_head_multiplier")? / head_factor(config, 0)?;
    let fault = || bad_setting("embedding_multiplier", "neither this nor the head's can be zero");
    ratio.is_normal().then_some(ratio).ok_or_else(fault)
}

const ENDS: &[Rule] = &[
    EMBEDDINGS.with(&[ScaleBy(|config, _| factor(config, "embedding_multiplier"))]),
    JAMBA_FRAME[1].with(&[ScaleBy(final_factor)]),
    rule("lm_head", "output", &[Vocabulary, Hidden])
        .with(&[ScaleBy(head_factor)])
        .when(|config, _| Ok(if is_tied(config) { Need::Optional } else { Need::Always })),
];

const ATTENTION_IN: Operation = ScaleBy(|config, _| factor(config, "attention_in_multiplier"));
const LAYER: &[Rule] = &[
    ATTENTION_NORM,
    Q.with(&[ATTENTION_IN]),
    K.with(&[ScaleBy(|config, _| factor(config, "key_multiplier")), ATTENTION_IN]),
    V.with(&[ATTENTION_IN]),
    O.with(&[ScaleBy(|config, _| factor(config, "attention_out_multiplier"))]),
    rule("#.pre_ff_layernorm.weight", "#.ffn_norm", &[Hidden]).whole(),
    GATE.named("#.feed_forward.gate_proj")
        .with(&[ScaleBy(|config, _| listed_factor(config, "mlp_multipliers", 0))])
        .bias_if("mlp_bias"),
    UP.named("#.feed_forward.up_proj").bias_if("mlp_bias"),
    DOWN.named("#.feed_forward.down_proj")
        .with(&[ScaleBy(|config, _| listed_factor(config, "mlp_multipliers", 1))])
        .bias_if("mlp_bias"),
];

/// Scales one of the five parts of the mixer's input: the gate, the values, B, C and the step.
const fn part<const INDEX: usize>() -> Operation {
    On(INDEX, &ScaleBy(|config, _| listed_factor(config, "ssm_multipliers", INDEX)))
}

const MIXER: [Rule; 3] = [
    MIXER_IN.with(&[
        ScaleBy(|config, _| factor(config, "ssm_in_multiplier")),
        Split(0, &[INNER, INNER, STATES, STATES, MIXER_HEADS]),
        part::<0>(),
        part::<1>(),
        part::<2>(),
        part::<3>(),
        part::<4>(),
        Concatenate(0),
    ]),
    MIXER_NORM.when(|config, _| Ok(config.settings.is_on("mamba_rms_norm").into())),
    MIXER_OUT.with(&[ScaleBy(|config, _| factor(config, "ssm_out_multiplier"))]),
];

#[rustfmt::skip]
const FIELDS: &[Field] = &[
    SILU,
    Mapped(&["mamba_d_ssm", "mamba_norm_before_gate", "mamba_rms_norm", "projectors_bias"]),
    Mapped(&[
        "attention_in_multiplier", "attention_out_multiplier", "embedding_multiplier",
        "key_multiplier", "lm_head_multiplier", "mlp_multipliers", "ssm_in_multiplier",
        "ssm_multipliers", "ssm_out_multiplier",
    ]),
];

pub(super) const FALCON_H1: Family = Family {
    name: "falcon-h1",
    classes: &["FalconH1ForCausalLM"],
    components: &[Component {
        model_type: "falcon_h1",
        rules: &[ENDS, LAYER, &over(AS_MAMBA, MIXER), &over(AS_MAMBA, SCAN)],
        // It has a rule of its own, which scales it.
        head: Head::None,
        keys: &[SIZE_KEYS, DECODER_KEYS, MAMBA2_KEYS, &[VOCABULARY_SIZE]],
        fields: &[COMMON_FIELDS, DECODER_FIELDS, MIXER_FIELDS, FIELDS],
        assumed: r#"{"mamba_norm_before_gate": false}"#,
        complete: |config| {
            let expanded = config.dim(Product(&[Setting("mamba_expand"), Hidden]));
            let stated = config.settings.count("mamba_d_ssm")?;
            complete_head_size(config, stated.map_or(expanded, |inner| Ok(inner.into()))?)
        },
        write: |config, _, losses| {
            if ["mamba_rms_norm", "mamba_norm_before_gate"].map(|it| config.settings.is_on(it))
                == [true; 2]
            {
                losses.lose("mamba_norm_before_gate", "llama.cpp applies the gate first");
            }
            check_scan(config, losses)
        },
        read: |model, keys, config| {
            read_head_size(keys, config)?;
            config.settings.set("mamba_d_ssm", config.dim(INNER)?);
            config.settings.set("mamba_rms_norm", model.get("blk.0.ssm_norm.weight").is_some());
            config.settings.set("tie_word_embeddings", model.get("output.weight").is_none());
            Ok(())
        },
        ..DECODER
    }],
    tokenizer: &[Capability::PreTokenizerName("falcon-h1")],
    ..FAMILY
};
