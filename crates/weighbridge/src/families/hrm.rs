//! HRM-Text: a low and a high stack of layers, which take turns over several cycles.

use super::shared::*;

const DEPTH: &str = "num_layers_per_stack";

/// GGUF has the low stack, then the high one.
const STACKS: Series = Series {
    count: Product(&[TWO, Setting(DEPTH)]),
    names: |config, index| {
        let depth = config.settings.size(DEPTH)?;
        let stack = if index < depth { 'L' } else { 'H' };
        Ok([format!("{stack}_module.layers.{}", index % depth), format!("blk.{index}")])
    },
};

const LAYERS: &[Rule] = &over(
    &STACKS,
    [
        rule("#.attn.gqkv_proj", "", &[Product(&[Constant(4), Query]), Hidden])
            .with(&[Split(0, &[Query; 4])])
            .into_all(&["#.attn_gate", "#.attn_q", "#.attn_k", "#.attn_v"]),
        O.named("#.attn.o_proj"),
        rule("#.mlp.gate_up_proj", "", &[Product(&[TWO, FeedForward]), Hidden])
            .with(&[Split(0, &[FeedForward; 2])])
            .into_all(&["#.ffn_gate", "#.ffn_up"]),
        DOWN,
    ],
);

pub(super) const HRM_TEXT: Family = Family {
    name: "hrm_text",
    classes: &["HrmTextForCausalLM"],
    components: &[Component {
        model_type: "hrm_text",
        rules: &[&[EMBEDDINGS, rule("z_L_init", "hrm.z_l_init", &[Hidden]).whole()], LAYERS],
        renames: &[(".self_attn.", ".attn.")],
        keys: &[
            SIZE_KEYS,
            &[
                Real("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
                Count("attention.key_length", "head_dim"),
                Count("attention.value_length", "head_dim"),
                Derived("rope.dimension_count", HeadSize),
                Real("embedding_scale", "embedding_scale"),
                Needed("hrm.layers_per_stack", DEPTH),
                Needed("hrm.h_cycles", "H_cycles"),
                Needed("hrm.l_cycles", "L_cycles"),
                Switch("hrm.prefix_lm", "prefix_lm"),
            ],
        ],
        fields: &[
            &[Mapped(&["initializer_range"]), Irrelevant(&["L_bp_cycles"]), SILU],
            COMMON_FIELDS,
            DECODER_FIELDS,
        ],
        assumed: r#"{"embedding_scale": 1.0, "prefix_lm": false}"#,
        complete,
        write: |config, _, losses| {
            if config.settings.is_on("prefix_lm") {
                losses.lose("prefix_lm", "llama.cpp reads the prompt causally, not both ways");
            }
            Ok(())
        },
        ..DECODER
    }],
    ..FAMILY
};

/// Each pass through a layer has a cache of its own, and so counts as a layer.
fn complete(config: &mut Config) -> Result<()> {
    let depth = config.settings.size_or(DEPTH, config.layers()?)?;
    config.settings.set(DEPTH, depth);
    const PASSES: Dim = Product(&[Setting("H_cycles"), Sum(&[Setting("L_cycles"), ONE])]);
    config.settings.set("num_hidden_layers", config.dim(Product(&[Setting(DEPTH), PASSES]))?);
    config.layers()?;
    if config.settings.get("embedding_scale").is_none() {
        config.settings.set("embedding_scale", 1.0 / config.settings.number("initializer_range")?);
    }
    config.settings.number("embedding_scale").map(drop)
}
