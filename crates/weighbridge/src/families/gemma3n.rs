//! Gemma 3n. llama.cpp has most of its sizes built in, and reads few of the keys that state them.

use super::gemma4::{ALL_INPUTS, LAYER_EMBEDDINGS, LAYER_INPUTS, caching_layers};
use super::shared::*;
use crate::arch::{from_values, join, slice};
use crate::decode::Values;
use crate::model::Type;

const SPARSITY: &str = "activation_sparsity_pattern";
const SHARING_LAYERS: &str = "num_kv_shared_layers";
const TABLE_ROWS: &str = "vocab_size_per_layer_input";
/// In llama.cpp, only this many layers have a cache of their own.
const CACHING_LAYERS: u64 = 20;
/// Likewise for those that keep only their highest activations.
const SPARSE_LAYERS: u64 = 10;

const STREAMS: Dim = Constant(4);
const LAUREL_RANK: Dim = Constant(64);
const STACKED: &[Operation] = &[Stack(THREE)];

const LAYERS: &[Rule] = &[
    EMBEDDINGS,
    LAYER_EMBEDDINGS
        .shaped(&[Setting(TABLE_ROWS), ALL_INPUTS])
        .with(&[code(&[&[Vocabulary, ALL_INPUTS]], row_for_each_token)]),
    rule("altup_projections.@", "altup_proj", &[Hidden, Hidden]).with(STACKED),
    rule("altup_unembed_projections.@", "altup_unembd_proj", &[Hidden, Hidden]).with(STACKED),
    FINAL_NORM,
    ATTENTION_NORM,
    POST_ATTENTION_NORM,
    rule("#.pre_feedforward_layernorm", "#.ffn_norm", &[Hidden]),
    rule("#.post_feedforward_layernorm", "#.post_ffw_norm", &[Hidden]),
    Q,
    Q_NORM,
    O,
    GATE,
    UP,
    DOWN,
    rule("#.altup.correction_coefs", "#.altup_correct_coef", &[STREAMS, STREAMS]),
    rule("#.altup.prediction_coefs", "#.altup_predict_coef", &[Constant(16), STREAMS]),
    rule("#.altup.correct_output_scale", "#.altup_correct_scale", &[Hidden]).bare(),
    rule("#.altup.modality_router", "#.altup_router", &[STREAMS, Hidden]),
    rule("#.altup.router_norm", "#.altup_router_norm", &[Hidden]),
    rule("#.laurel.linear_left", "#.laurel_l", &[LAUREL_RANK, Hidden]),
    rule("#.laurel.linear_right", "#.laurel_r", &[Hidden, LAUREL_RANK]),
    rule("#.laurel.post_laurel_norm", "#.laurel_post_norm", &[Hidden]),
];

const CACHED: &[Rule] =
    &only(|config, layer| Ok((layer < caching_layers(config)?).into()), [K, V, K_NORM]);
/// llama.cpp loads keys and values also for the layers that read another's cache. Published
/// checkpoints have them, and transformers saves none.
const UNREAD: &[Rule] = &only(
    |config, layer| Ok((layer >= caching_layers(config)?).into()),
    [
        many(&[], &[code(&[&[KeyValue, Hidden]], zero_matrix)], &["#.attn_k"]),
        many(&[], &[code(&[&[KeyValue, Hidden]], zero_matrix)], &["#.attn_v"]),
        many(
            &[],
            &[code(&[&[HeadSize]], |_, it| zeros(it.config, &[HeadSize]))],
            &["#.attn_k_norm"],
        ),
        K.alternative(|_| true),
        V.alternative(|_| true),
        K_NORM.alternative(|_| true),
    ],
);

fn zero_matrix(_: Vec<Tensor>, context: &mut Context) -> Result<Vec<Tensor>> {
    zeros(context.config, &[KeyValue, Hidden])
}

fn zeros(config: &Config, dims: &[Dim]) -> Result<Vec<Tensor>> {
    let shape = dims.iter().map(|&dim| config.dim(dim)).collect::<Result<Vec<_>>>()?;
    let values = Values::from_fn(shape.iter().product(), |_, out| {
        out.fill(0.0);
        Ok(())
    });
    let zeros = Tensor { shape, widened_from: Some(Type::BF16), ..from_values(&[0], [])? };
    Ok(vec![zeros.with_data(values.into_part()?)])
}

/// The tokens that mark pictures and sounds lie past the table, and take its first row.
fn row_for_each_token(all: Vec<Tensor>, context: &mut Context) -> Result<Vec<Tensor>> {
    const MOST_WITHOUT_A_ROW: u64 = 4096;
    let (table, tokens) = (&all[0], context.config.dim(Vocabulary)?);
    let lacking = tokens.saturating_sub(table.shape[0]);
    if lacking > MOST_WITHOUT_A_ROW {
        return Err(bad_setting(TABLE_ROWS, format!("this leaves {lacking} tokens without a row")));
    }
    let mut rows = vec![slice(table, 0, 0..tokens - lacking)?];
    rows.resize(1 + lacking as usize, slice(table, 0, 0..1)?);
    Ok(vec![join(rows, 0, &[tokens, table.shape[1]])?])
}

pub(super) const GEMMA3N: Family = Family {
    name: "gemma3n",
    classes: &["Gemma3nForCausalLM"],
    wrappers: &[("gemma3n", "Gemma3nForConditionalGeneration")],
    components: &[Component {
        model_type: "gemma3n_text",
        rules: &[LAYERS, LAYER_INPUTS, CACHED, UNREAD],
        keys: &[
            SIZE_KEYS,
            DECODER_KEYS,
            &[
                PerLayer("feed_forward_length", FeedForward),
                AlwaysOn("final_logit_softcapping", "final_logit_softcapping"),
                Count("altup.active_idx", "altup_active_idx"),
                Count("altup.num_inputs", "altup_num_inputs"),
                Count("embedding_length_per_layer_input", "hidden_size_per_layer_input"),
                Count("attention.shared_kv_layers", SHARING_LAYERS),
                Needed(WINDOW_KEY, "sliding_window"),
            ],
        ],
        fields: &[
            COMMON_FIELDS,
            DECODER_FIELDS,
            &[
                GEMMA_GELU,
                Fixed("altup_active_idx", "[0]"),
                Fixed("altup_correct_scale", "[true]"),
                Fixed("final_logit_softcapping", "[30]"),
                Fixed("hidden_size_per_layer_input", "[256]"),
                Fixed("laurel_rank", "[64]"),
                Mapped(&[SPARSITY, TABLE_ROWS, "layer_types", "rope_local_base_freq"]),
                // Training.
                Irrelevant(&["altup_coef_clip"]),
            ],
        ],
        rope: &[Rope::Linear, Rope::Yarn, Rope::SlidingBase],
        complete,
        write,
        ..DECODER
    }],
    tokenizer: &[Capability::NoSpacePrefix],
    is_reversible: false,
    ..FAMILY
};

fn complete(config: &mut Config) -> Result<()> {
    let is_deep = config.layers()? > SPARSE_LAYERS;
    config.default_list(SPARSITY, |_, layer| {
        Ok(if is_deep && layer < SPARSE_LAYERS { 0.95 } else { 0.0 })
    })?;
    if let Some(widths) = config.settings.get("intermediate_size").and_then(|it| it.as_array()) {
        if widths.iter().any(|width| Some(width) != widths.first()) {
            return Err(bad_setting("intermediate_size", "llama.cpp needs one for all layers"));
        }
        config.settings.set("intermediate_size", widths.first().cloned());
    }
    Ok(())
}

fn write(config: &Config, keys: &mut KeyWriter, losses: &mut Losses) -> Result<()> {
    let sliding = config.each_layer(|layer| Ok(!config.attends_fully(layer, SLIDING, 5)?))?;
    let (layers, caching) = (config.layers()?, caching_layers(config)?);
    if caching != layers.min(CACHING_LAYERS)
        || (caching < layers && !sliding[..caching as usize].ends_with(&[true, false]))
    {
        let effect = "llama.cpp has all layers after the 20th read the caches of the 19th, as a \
                      sliding one, and of the 20th";
        losses.lose(SHARING_LAYERS, effect);
    }
    require_sliding(&sliding)?;
    keys.set(PATTERN_KEY, Array::from_iter(sliding));

    let shares = config.each_layer(|layer| Ok(if layer < SPARSE_LAYERS { 0.95 } else { 0.0 }))?;
    if config.settings.list::<f64>(SPARSITY)?.as_ref() != Some(&shares) {
        losses.lose(SPARSITY, "llama.cpp runs with 0.95 in the first ten layers, and then with 0");
    }
    // The normal distribution's quantiles at those shares.
    let quantile = |share| if share > 0.0 { 1.644_853_6 } else { f32::NEG_INFINITY };
    keys.set("activation_sparsity_scale", Array::from_iter(shares.into_iter().map(quantile)));
    Ok(())
}
