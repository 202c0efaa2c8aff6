//! DBRX.

use serde_json::Value as Json;

use super::decoder_parts::*;
use super::shared::*;

/// A checkpoint has all of a layer's experts in one matrix, each below the last.
const ALL_EXPERTS: &[Dim] = &[Product(&[Experts, FeedForward]), Hidden];
const STACKED: Operation = Reshape(&[Experts, FeedForward, Hidden]);

pub(super) const DBRX: Family = Family {
    name: "dbrx",
    classes: &["DbrxForCausalLM"],
    components: &[Component {
        model_type: "dbrx",
        prefix: "transformer.",
        stack: ["blocks.", "blk."],
        rules: &[&[
            EMBEDDINGS.named("wte"),
            FINAL_NORM.named("norm_f"),
            ATTENTION_NORM.named("#.norm_attn_norm.norm_1"),
            rule("#.norm_attn_norm.norm_2", "#.attn_output_norm", &[Hidden]),
            rule("#.norm_attn_norm.attn.Wqkv", "#.attn_qkv", &[QKV, Hidden]),
            O.named("#.norm_attn_norm.attn.out_proj"),
            ROUTER.named("#.ffn.router.layer"),
            rule("#.ffn.experts.mlp.w1", "#.ffn_gate_exps", ALL_EXPERTS).with(&[STACKED]).bare(),
            rule("#.ffn.experts.mlp.v1", "#.ffn_up_exps", ALL_EXPERTS).with(&[STACKED]).bare(),
            rule("#.ffn.experts.mlp.w2", "#.ffn_down_exps", ALL_EXPERTS)
                .with(&[STACKED, Transpose])
                .bare(),
        ]],
        head: Head::Always,
        spellings: &[
            ("hidden_size", "d_model"),
            ("num_hidden_layers", "n_layers"),
            ("num_attention_heads", "n_heads"),
            ("max_position_embeddings", "max_seq_len"),
        ],
        keys: &[
            SIZE_KEYS,
            EXPERT_KEYS,
            &[
                KV_HEADS,
                Formula(EPSILON_KEY, |_| Ok(1e-5)),
                Real("attention.clamp_kqv", "clip_qkv"),
            ],
        ],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[EVEN_HEADS, Mapped(&["attn_config", "ffn_config"]), Irrelevant(&["emb_pdrop"])],
        ],
        complete: lift_settings,
        write: report_losses,
        ..DECODER
    }],
    is_reversible: false,
    ..FAMILY
};

/// Gives the settings of the two inner objects their usual names, with those classes' defaults.
fn lift_settings(config: &mut Config) -> Result<()> {
    let settings = &mut config.settings;
    let attention = settings.object("attn_config").unwrap_or_default();
    let experts = settings.object("ffn_config").unwrap_or_default();
    settings.set("num_key_value_heads", attention.size_or("kv_n_heads", 1)?);
    // llama.cpp needs the key, and takes zero for no limit.
    settings.set("clip_qkv", attention.real("clip_qkv")?.unwrap_or(0.0));
    settings.set("intermediate_size", experts.size_or("ffn_hidden_size", 3584)?);
    settings.set("num_local_experts", experts.size_or("moe_num_experts", 4)?);
    settings.set("num_experts_per_tok", experts.size_or("moe_top_k", 1)?);
    if let Some(base) = attention.real("rope_theta")? {
        settings.set("rope_theta", base);
    }
    Ok(())
}

fn report_losses(config: &Config, _: &mut KeyWriter, losses: &mut Losses) -> Result<()> {
    let attention = config.settings.object("attn_config").unwrap_or_default();
    let experts = config.settings.object("ffn_config").unwrap_or_default();
    // transformers 5 overlooks the published base, and saves its own default beside it.
    if let (Some(inner), Some(outer)) =
        (attention.real("rope_theta")?, config.rope().real("rope_theta")?)
        && inner != outer
    {
        let effect =
            format!("attn_config has {inner}, and llama.cpp gets the {outer} of rope_parameters");
        losses.lose("rope_theta", effect);
    }
    // A null switches the normalization off.
    let power = experts.0.get("moe_normalize_expert_weights");
    if power.map(Json::as_f64).is_some_and(|power| power != Some(1.0)) {
        let effect = "llama.cpp makes the chosen experts' weights add up to one";
        losses.lose("moe_normalize_expert_weights", effect);
    }
    let activation = experts.object("ffn_act_fn").unwrap_or_default();
    if !matches!(activation.text("name"), None | Some("silu" | "swish")) {
        losses.lose("ffn_act_fn", "llama.cpp runs the experts with SiLU");
    }
    Ok(())
}
