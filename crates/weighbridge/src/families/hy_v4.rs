//! Hy4: sparse MLA with a gate and sinks, and hyper-connections whose streams do not mix.

use super::deepseek::*;
use super::deepseek_v32::*;
use super::dsa::*;
use super::hyper_connections::*;
use super::mla::*;
use super::routing::*;
use super::shared::*;

/// For each stream: a share to read, and a share to write.
const SHARES: Dim = Product(&[TWO, STREAMS]);
const STREAM_SHARES: &[Rule] = &[
    mixer("#.hc_attn_layer.hc_pre.hc_fn", "#.hc_attn_fn", &[SHARES, ALL_STREAMS]),
    mixer("#.hc_attn_layer.hc_pre.hc_base", "#.hc_attn_base", &[SHARES]),
    mixer("#.hc_attn_layer.hc_pre.hc_scale", "#.hc_attn_scale", &[TWO]),
    mixer("#.hc_mlp_layer.hc_pre.hc_fn", "#.hc_ffn_fn", &[SHARES, ALL_STREAMS]),
    mixer("#.hc_mlp_layer.hc_pre.hc_base", "#.hc_ffn_base", &[SHARES]),
    mixer("#.hc_mlp_layer.hc_pre.hc_scale", "#.hc_ffn_scale", &[TWO]),
    STREAM_HEAD[0].named("hc_head.hc_head_fn"),
    STREAM_HEAD[1].named("hc_head.hc_head_base"),
    STREAM_HEAD[2].named("hc_head.hc_head_scale"),
];
const VALUES: Dim = Product(&[Heads, LATENT_VALUE]);

pub(super) const HY_V4: Family = Family {
    name: "hy_v4",
    classes: &["HYV4ForCausalLM"],
    components: &[Component {
        model_type: "hy_v4",
        rules: &[
            FRAME,
            STREAM_SHARES,
            LATENT_QUERY,
            LATENT_ATTENTION,
            &[
                rule("#.self_attn.gate_proj", "#.attn_gate", &[VALUES, Hidden]),
                rule("#.self_attn.learnable_sink_param", "#.attn_sinks", &[Heads]).bare(),
            ],
            &only(|config, layer| Ok(has_indexer(config, layer)?.into()), INDEXER),
            DENSE,
            // transformers loads this model's experts only in their fused form.
            &only(
                |config, layer| Ok(is_routed(config, layer)?.into()),
                [
                    ROUTER,
                    FUSED_GATE_AND_UP,
                    FUSED_DOWN,
                    GATE_EXPERTS.alternative(|_| true),
                    UP_EXPERTS.alternative(|_| true),
                    DOWN_EXPERTS.alternative(|_| true),
                ],
            ),
            SHARED_EXPERTS,
            ROUTER_BIAS,
        ],
        head: Head::Always,
        // `save_pretrained` misplaces `hc_pre`, and calls every gate as the publisher does only
        // attention's. The others are from transformers' own names.
        renames: &[
            ("hc_pre.hc_attn_layer.", "hc_attn_layer."),
            ("hc_pre.hc_mlp_layer.", "hc_mlp_layer."),
            ("hc_pre.hc_head.", "hc_head."),
            (".attn_hc.", ".hc_attn_layer.hc_pre.hc_"),
            (".ffn_hc.", ".hc_mlp_layer.hc_pre.hc_"),
            ("_layer.hc_fn", "_layer.hc_pre.hc_fn"),
            ("_layer.hc_base", "_layer.hc_pre.hc_base"),
            ("_layer.hc_scale", "_layer.hc_pre.hc_scale"),
            ("hc_head.hc_fn", "hc_head.hc_head_fn"),
            ("hc_head.hc_base", "hc_head.hc_head_base"),
            ("hc_head.hc_scale", "hc_head.hc_head_scale"),
            ("self_attn.sinks", "self_attn.learnable_sink_param"),
            (".linear_gate.", ".gate_proj."),
        ],
        unused: &["mtp_layers."],
        keys: &[
            SIZE_KEYS,
            LATENT_KEYS,
            EXPERT_KEYS,
            ROUTING_KEYS,
            INDEXER_KEYS,
            STREAM_KEYS,
            &[Real("hyper_connection.magnitude", "hc_magnitude")],
        ],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            V3_ROUTING,
            V3_ATTENTION,
            INDEXED_FIELDS,
            &[Mapped(&[INDEXER_TYPES, "swiglu_limit"]), Irrelevant(&["learnable_sink_init"])],
        ],
        rope: &[Rope::Linear],
        mtp: Mtp::None,
        complete,
        write: |config, keys, _| {
            write_indexer_types(config, keys)?;
            write_clamps(config, keys, &CLAMP_KEYS[..1])?;
            write_routing(config, keys, SIGMOID, true)
        },
        read,
        ..DEEPSEEK_V32.components[0]
    }],
    ..FAMILY
};

fn complete(config: &mut Config) -> Result<()> {
    complete_indexed_latent(config)?;
    config.default_list(INDEXER_TYPES, |_, layer| {
        Ok(if layer == 0 || layer % 4 == 1 { "full" } else { "shared" })
    })?;
    // This architecture's files state no groups where there is only one.
    if config.settings.count("n_group")? == Some(1) {
        config.settings.0.shift_remove("n_group");
    }
    count_dense_layers(config, 1)
}

fn read(model: &Model, keys: KeyReader, config: &mut Config) -> Result<()> {
    (DEEPSEEK_V3.components[0].read)(model, keys, config)?;
    let limits = keys.list(CLAMP_KEYS[0], config.layers()?, Value::as_f64)?.unwrap_or_default();
    let limit =
        limits.first().filter(|&&first| first > 0.0 && limits.iter().all(|&it| it == first));
    let refusal = || keys.refusal(CLAMP_KEYS[0], "this model's config has one limit, above zero");
    config.settings.set("swiglu_limit", *limit.ok_or_else(refusal)?);
    read_indexer_types(keys, config, |layer| layer == 0)?;
    list_dense_layers(config)
}
