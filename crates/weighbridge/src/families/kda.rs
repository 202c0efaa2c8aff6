//! Kimi's delta attention (KDA), a linear attention whose layers stand between some with MLA.

use super::mla::*;
use super::shared::*;

pub(super) const LINEAR: &str = "linear_attention";
pub(super) const LINEAR_CONFIG: &str = "linear_attn_config";

const HEAD: Dim = Setting("linear_head_dim");
const INNER: Dim = Product(&[Heads, HEAD]);
const KERNEL: Dim = Setting("linear_conv_kernel_dim");
const AS_CONVOLUTION: Operation = Reshape(&[ONE, INNER, ONE, KERNEL]);
pub(super) const AS_DECAY: &[Operation] = &[Exp, Scale(-1.0)];

/// MTP layers have MLA.
pub(super) fn is_linear(config: &Config, layer: u64) -> Result<bool> {
    Ok(layer < config.layers()? && config.of_layer("layer_types", layer)? == LINEAR)
}

pub(super) fn where_linear(config: &Config, layer: u64) -> Result<Need> {
    Ok(is_linear(config, layer)?.into())
}

pub(super) fn where_latent(config: &Config, layer: u64) -> Result<Need> {
    Ok((!is_linear(config, layer)?).into())
}

const fn convolution(source: &'static str, target: &'static str) -> Rule {
    rule(source, target, &[INNER, ONE, KERNEL]).with(&[AS_CONVOLUTION]).stored_as(Precision::F32)
}

/// All but `A_log`, whose shape differs between models.
pub(super) const KDA: &[Rule] = &only(
    where_linear,
    [
        Q.shaped(&[INNER, Hidden]),
        K.shaped(&[INNER, Hidden]),
        V.shaped(&[INNER, Hidden]),
        O.shaped(&[Hidden, INNER]),
        convolution("#.self_attn.q_conv1d", "#.ssm_conv1d_q"),
        convolution("#.self_attn.k_conv1d", "#.ssm_conv1d_k"),
        convolution("#.self_attn.v_conv1d", "#.ssm_conv1d_v"),
        convolution("#.self_attn.conv1d", "")
            .shaped(&[Product(&[THREE, INNER]), ONE, KERNEL])
            .with(&[Split(0, &[INNER, INNER, INNER]), AS_CONVOLUTION])
            .into_all(&["#.ssm_conv1d_q", "#.ssm_conv1d_k", "#.ssm_conv1d_v"])
            .alternative(|_| true),
        rule("#.self_attn.f_a_proj", "#.ssm_f_a", &[HEAD, Hidden]),
        rule("#.self_attn.f_b_proj", "#.ssm_f_b", &[INNER, HEAD]),
        rule("#.self_attn.dt_bias", "#.ssm_dt.bias", &[INNER]).whole(),
        rule("#.self_attn.b_proj", "#.ssm_beta", &[Heads, Hidden]),
        rule("#.self_attn.g_a_proj", "#.ssm_g_a", &[HEAD, Hidden]),
        rule("#.self_attn.g_b_proj", "#.ssm_g_b", &[INNER, HEAD]),
        rule("#.self_attn.o_norm", "#.ssm_norm", &[HEAD]),
    ],
);
pub(super) const LATENT_BETWEEN: &[Rule] = &only(
    where_latent,
    [LATENT_ATTENTION[0], LATENT_ATTENTION[1], LATENT_ATTENTION[2], LATENT_ATTENTION[3]],
);

/// They follow [`LATENT_KEYS`], and replace its one count of key heads.
pub(super) const KDA_KEYS: &[Key] = &[
    PerLayer(
        "attention.head_count_kv",
        Computed(|config, layer| Ok((!is_linear(config, layer)?).into())),
    ),
    Count("ssm.conv_kernel", "linear_conv_kernel_dim"),
    Count("kda.head_dim", "linear_head_dim"),
];
pub(super) const KDA_FIELDS: &[Field] = &[
    Mapped(&["layer_types", LINEAR_CONFIG, "linear_num_heads", "qk_nope_head_dim"]),
    Fixed("is_causal", "[true]"),
    Fixed("mla_use_nope", "[true]"),
    Fixed("per_layer_config", "[]"),
    LATENT_HEADS,
];

/// Publishers keep KDA's sizes in an object of their own.
pub(super) fn complete_kda(config: &mut Config) -> Result<()> {
    let own = config.settings.object(LINEAR_CONFIG).unwrap_or_default();
    for (name, inner) in [
        ("linear_head_dim", "head_dim"),
        ("linear_num_heads", "num_heads"),
        ("linear_conv_kernel_dim", "short_conv_kernel_size"),
    ] {
        if let Some(value) = own.get(inner) {
            config.settings.set(name, value.clone());
        }
    }
    if config.settings.size("linear_num_heads")? != config.dim(Heads)? {
        return Err(bad_setting("linear_num_heads", "llama.cpp needs as many as MLA has"));
    }
    Ok(())
}
