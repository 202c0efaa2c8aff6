//! Granite 4 Vision. Several Q-Formers each turn a layer of SigLIP into a stream of features, which
//! is added to the input of one layer of the text model.

use super::granite::{GRANITE, STREAMS_KEY};
use super::granite_hybrid::{DENSE, WITHOUT_MIXERS};
use super::shared::*;
use super::towers::*;
use crate::model::{Settings, SideFile};

const LAYER_MAP: &str = "deepstack_layer_map";
const SPATIAL_TARGETS: &str = "spatial_target_layers";

struct Stream {
    text_layer: u32,
    /// Of SigLIP's hidden states, which start with its input. A negative one counts from the end.
    vision_state: i32,
    /// Its place in its list of modules.
    index: usize,
    /// Whether it takes the patch `index` of each square of four, and not their mean.
    is_spatial: bool,
}

/// In the order of the text model's layers, as llama.cpp has them.
fn streams(outer: &Settings) -> Result<Vec<Stream>> {
    let pairs = outer.list::<(i32, u32)>(LAYER_MAP)?.unwrap_or_default();
    let mut targets = outer.list::<u32>(SPATIAL_TARGETS)?.unwrap_or(vec![12, 15, 18, 21]);
    if outer.flag("use_spatial_sampling") == Some(false) {
        targets.clear();
    }
    if targets.len() > 4 {
        return Err(bad_setting(SPATIAL_TARGETS, "a square has only four patches"));
    }
    let state = outer.real("spatial_vision_layer")?.unwrap_or(-1.0) as i32;
    let averaged = pairs.into_iter().enumerate().map(|(index, pair)| (index, pair, false));
    let spatial = targets.into_iter().enumerate().map(|(index, to)| (index, (state, to), true));
    let mut all = Vec::from_iter(averaged.chain(spatial).map(
        |(index, (vision_state, text_layer), is_spatial)| Stream {
            text_layer,
            vision_state,
            index,
            is_spatial,
        },
    ));
    all.sort_by_key(|stream| stream.text_layer);
    // llama.cpp would scale a lone stream as it does the tokens' embeddings.
    let starts_well = all.len() > 1 && all[0].text_layer == 0;
    if !starts_well || all.windows(2).any(|pair| pair[0].text_layer == pair[1].text_layer) {
        let problem = "llama.cpp needs streams for layer 0 and for others, one for each";
        return Err(bad_setting(LAYER_MAP, problem));
    }
    Ok(all)
}

/// Tells the text model which stream each layer takes. The first stands for the embeddings.
const STREAMS: &[Rule] = &[many(
    &[],
    &[code(&[], |_, context| {
        let mut taken = context.config.each_layer(|_| Ok(-1))?;
        let streams = streams(&Settings::read(context.model, SideFile::CONFIG)?)?;
        for (number, stream) in (0_i32..).zip(streams).skip(1) {
            let fault = || bad_setting(LAYER_MAP, "a stream is for a layer that the model lacks");
            *taken.get_mut(stream.text_layer as usize).ok_or_else(fault)? = number;
        }
        context.keys.set(STREAMS_KEY, Array::from_iter(taken));
        Ok(Vec::new())
    })],
    &[],
)];

const LLAMA_RULES: &[&[Rule]] = GRANITE.components[0].rules;

pub(super) const GRANITE_VISION: Family = Family {
    classes: &[],
    wrappers: &[("granite4_vision", "Granite4VisionForConditionalGeneration")],
    components: &[Component {
        model_type: "granite4_vision_text",
        rules: &[LLAMA_RULES[0], LLAMA_RULES[1], LLAMA_RULES[2], STREAMS],
        ..GRANITE.components[0]
    }],
    ..GRANITE
};

/// The published models name the class of the text model that they started from.
pub(super) const ON_GRANITE: Family = Family {
    components: &[Component { model_type: "granite", ..GRANITE_VISION.components[0] }],
    ..GRANITE_VISION
};

pub(super) const ON_GRANITE_HYBRID: Family = Family {
    components: &[Component {
        rules: &[FRAME, LLAMA_RULES[1], DENSE, STREAMS],
        ..WITHOUT_MIXERS.components[0]
    }],
    ..GRANITE_VISION
};

/// The sides of a square of queries, and of the window of patches that it sees.
fn sides(config: &Config) -> Result<[u64; 2]> {
    let side = |text: &str| text.trim().parse::<u32>().ok().filter(|&side| side > 0).map(u64::from);
    let rate = config.settings.text("downsample_rate").and_then(|rate| rate.split_once('/'));
    let sides = rate.and_then(|(queries, window)| Some([side(queries)?, side(window)?]));
    sides.ok_or_else(|| bad_setting("downsample_rate", "this must be a fraction such as 4/8"))
}

const QUERY_SIDE: Dim = Computed(|config, _| Ok(sides(config)?[0]));
const WINDOW_SIDE: Dim = Computed(|config, _| Ok(sides(config)?[1]));
const WIDE: &[Dim] = &[VISION_HIDDEN];
const FULL_MATRIX: &[Dim] = &[VISION_HIDDEN, VISION_HIDDEN];
const Q_FORMER_HIDDEN: Dim = Computed(|config, _| {
    let own = config.settings.object("qformer_config").unwrap_or_default();
    own.size_or("intermediate_size", 3072)
});

const Q_FORMERS: &Series = &Series {
    count: Computed(|config, _| Ok(streams(&config.settings)?.len() as u64)),
    names: |config, number| {
        let Stream { index, is_spatial, .. } = streams(&config.settings)?[number as usize];
        let kind = if is_spatial { "spatial" } else { "layerwise" };
        Ok([format!("{kind}_projectors.{index}"), format!("v.proj_blk.{number}")])
    },
};

const fn biased(source: &'static str, target: &'static str, shape: &'static [Dim]) -> Rule {
    rule(source, target, shape).biased()
}

const Q_FORMER: &[Rule] = &over(
    Q_FORMERS,
    [
        rule("#.query", "#.query", &[ONE, Product(&[QUERY_SIDE, QUERY_SIDE]), VISION_HIDDEN])
            .whole(),
        rule(
            "#.image_positions",
            "#.img_pos",
            &[ONE, Product(&[WINDOW_SIDE, WINDOW_SIDE]), VISION_HIDDEN],
        )
        .whole(),
        biased("#.norm", "#.norm", WIDE),
        biased("#.qformer.layernorm", "#.post_norm", WIDE),
        biased("#.attention.attention.query", "#.self_attn_q", FULL_MATRIX),
        biased("#.attention.attention.key", "#.self_attn_k", FULL_MATRIX),
        biased("#.attention.attention.value", "#.self_attn_v", FULL_MATRIX),
        biased("#.attention.output.dense", "#.self_attn_out", FULL_MATRIX),
        biased("#.attention.output.LayerNorm", "#.self_attn_norm", WIDE),
        biased("#.crossattention.attention.query", "#.cross_attn_q", FULL_MATRIX),
        biased("#.crossattention.attention.key", "#.cross_attn_k", FULL_MATRIX),
        biased("#.crossattention.attention.value", "#.cross_attn_v", FULL_MATRIX),
        biased("#.crossattention.output.dense", "#.cross_attn_out", FULL_MATRIX),
        biased("#.crossattention.output.LayerNorm", "#.cross_attn_norm", WIDE),
        biased("#.intermediate_query.dense", "#.ffn_up", &[Q_FORMER_HIDDEN, VISION_HIDDEN]),
        biased("#.output_query.dense", "#.ffn_down", &[VISION_HIDDEN, Q_FORMER_HIDDEN]),
        biased("#.output_query.LayerNorm", "#.ffn_norm", WIDE),
        biased("#.out_linear", "#.linear", &[TEXT_HIDDEN, VISION_HIDDEN]),
    ],
);

#[rustfmt::skip]
const FIELDS: &[Field] = &[
    SUBCONFIGS,
    Mapped(&[
        LAYER_MAP, SPATIAL_TARGETS, "downsample_rate", "image_grid_pinpoints", "qformer_config",
        "spatial_vision_layer", "use_spatial_sampling",
    ]),
    Fixed("vision_feature_select_strategy", r#"["full"]"#),
    Irrelevant(&[
        "head_dim", "image_seq_length", "image_token_index", "projector_dropout",
        "vision_feature_layer",
    ]),
];

pub(super) const GRANITE_VISION_PROJECTOR: Projector = Projector {
    classes: &["Granite4VisionForConditionalGeneration"],
    components: &[
        Component {
            model_type: "granite4_vision",
            rules: &[Q_FORMER, &[rule("image_newline", "v.image_newline", &[TEXT_HIDDEN]).whole()]],
            // llama.cpp runs only one layer of each.
            renames: &[(".qformer.encoder.layer.0.", ".")],
            keys: &[&[
                Text("projector_type", "granite4_vision"),
                Derived("vision.preproc_image_size", Setting("vision_config.image_size")),
                Derived("vision.projector.query_side", QUERY_SIDE),
                Derived("vision.projector.window_side", WINDOW_SIDE),
            ]],
            fields: &[COMMON_FIELDS, FIELDS],
            write: |config, keys, losses| {
                check_q_formers(config, losses)?;
                write_streams(config, keys)
            },
            ..WRAPPER
        },
        Component {
            rules: &[CLIP_LAYER, &[PATCH_EMBEDDING.biased(), POSITIONS, POST_NORM.biased()]],
            // llama.cpp gives this to the norms before the Q-Formers too, which have no other.
            fields: &[COMMON_FIELDS, SIGLIP.fields[1], &[Fixed("layer_norm_eps", "[1e-6]")]],
            ..SIGLIP
        },
    ],
    ..PROJECTOR
};

fn check_q_formers(config: &Config, losses: &mut Losses) -> Result<()> {
    let own = config.settings.object("qformer_config").unwrap_or_default();
    if own.text("hidden_act").is_some_and(|name| name != "gelu")
        || own.real("layer_norm_eps")?.is_some_and(|epsilon| epsilon != 1e-12)
    {
        losses.lose("qformer_config", "llama.cpp runs it with GELU and an epsilon of 1e-12");
    }
    if !config.dim(VISION_HIDDEN)?.is_multiple_of(64) {
        return Err(bad_setting("hidden_size", "llama.cpp's Q-Former has heads of 64"));
    }
    let [queries, window] = sides(config)?;
    let side = config.settings.size("vision_config.image_size")?
        / config.settings.size("vision_config.patch_size")?;
    let is_spatial = streams(&config.settings)?.iter().any(|stream| stream.is_spatial);
    let fits = if is_spatial { window == 2 * queries } else { window.is_multiple_of(queries) };
    if !fits || !side.is_multiple_of(window) {
        return Err(bad_setting("downsample_rate", "this does not divide the patches evenly"));
    }
    Ok(())
}

fn write_streams(config: &Config, keys: &mut KeyWriter) -> Result<()> {
    let streams = streams(&config.settings)?;
    let layers = config.settings.size("vision_config.num_hidden_layers")? as i32;
    let layer = |stream: &Stream| {
        let state = stream.vision_state;
        let layer = Some(if state < 0 { layers + state } else { state - 1 });
        let fault = || bad_setting(LAYER_MAP, "llama.cpp takes only a layer's output");
        layer.filter(|layer| (0..layers).contains(layer)).ok_or_else(fault)
    };
    let features = streams.iter().map(layer).collect::<Result<Vec<_>>>()?;
    keys.set("vision.feature_layer", Array::from_iter(features));
    let offsets = streams.iter().map(|it| if it.is_spatial { it.index as i32 } else { -1 });
    keys.set("vision.projector.spatial_offsets", Array::from_iter(offsets));

    let usual = vec![[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]];
    let grids = config.settings.list::<[i32; 2]>("image_grid_pinpoints")?.unwrap_or(usual);
    let sides = grids.into_iter().flat_map(|[height, width]| [width, height]);
    keys.set("vision.image_grid_pinpoints", Array::from_iter(sides));
    Ok(())
}
