//! A pruned checkpoint's `config.json`. A setting that may concern layers and is not understood
//! here is an obstacle.

use std::sync::LazyLock;

use regex_lite::Regex;
use serde_json::{Map, Value as Json};

use super::Obstacles;
use crate::arch::{FULL, SLIDING};
use crate::error::{Error, Result};
use crate::families::REGISTRY;
use crate::model::{Model, Settings, SideFile, limits};
use crate::ops::Pruned;

/// Where a config may have its text model's settings. Some have them at the top as well.
const TEXT_SETTINGS: [&str; 5] =
    ["/thinker_config/text_config", "/text_config", "/language_config", "/llm_config", ""];
const DEPTHS: [&str; 4] = ["num_hidden_layers", "n_layer", "n_layers", "num_layers"];
/// These count the first layers, which are of another kind.
const LEADING_COUNTS: [&str; 5] = [
    "first_k_dense_replace",
    "max_window_layers",
    "moe_layer_start_index",
    "num_dense_layers",
    "num_hash_layers",
];
/// These list layers by their numbers.
const INDEX_LISTS: [&str; 5] = [
    "attn_layer_indices",
    "full_attn_idxs",
    "mlp_only_layers",
    "moe_layers",
    "no_rope_layer_indices",
];
/// A list by layer may go on for these.
const MOST_MTP_LAYERS: u64 = 4;
const KINDS: &str = "layer_types";
/// The period of a pattern, and the list that counts instead if the config has it.
const PERIODS: [(&str, &str); 13] = [
    ("sliding_window_pattern", KINDS),
    ("_sliding_window_pattern", KINDS),
    ("full_attention_interval", KINDS),
    ("global_attn_every_n_layers", KINDS),
    ("no_rope_layer_interval", "no_rope_layers"),
    ("interleave_moe_layer_step", "moe_layers"),
    ("moe_layer_freq", "mlp_layer_types"),
    ("index_topk_freq", "indexer_types"),
    ("prefix_dense_sliding_window_pattern", ""),
    ("decoder_sparse_step", ""),
    ("moe_layer_interval", ""),
    ("attn_layer_period", ""),
    ("expert_layer_period", ""),
];
/// How transformers fills in `layer_types`: the model types, how often a layer has full attention
/// unless a setting says so, and what the others have.
const USUAL_KINDS: [(&str, u64, &str); 4] = [
    ("gemma2 gpt_oss", 2, SLIDING),
    ("cohere2 olmo3", 4, SLIDING),
    ("gemma3_text", 6, SLIDING),
    ("qwen3_next qwen3_5_text qwen3_5_moe_text", 4, "linear_attention"),
];
/// The first layer of these is like no other.
const WITH_SPECIAL_FIRST: [&str; 4] = ["modernbert", "mt5", "t5", "zaya"];

static OF_LAYERS: LazyLock<Regex> =
    LazyLock::new(|| pattern("layer|pattern|interval|period|depth|_freq$|_idxs?$|_types$"));
/// Among those, the settings that are alike for all layers or follow from the ones above.
static HARMLESS: LazyLock<Regex> = LazyLock::new(|| {
    pattern("norm|eps|drop|layer_scale|mtp|nextn|base_freq|^vision_|_layer_offset$|_token_id")
});
/// The settings of other parts than the text model, and lists that are not by layer.
static ELSEWHERE: LazyLock<Regex> = LazyLock::new(|| {
    let parts = "(text|language|llm|thinker|talker|vision|audio|quantization|compression)_config$";
    let lists = "^(architectures|quantization|time_step_limit|(id2|auto_).*|.*_(factor|multipliers)|mrope_.*)$";
    pattern(&format!("{parts}|{lists}|token|mtp"))
});

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is valid")
}

/// Rewrites the settings of a model whose tensors have `depth` layers, MTP layers included.
pub(super) fn update(model: &mut Model, pruned: Pruned, depth: u64) -> Result<Obstacles> {
    let mut obstacles = Obstacles::default();
    limits::LAYERS.check(depth)?;
    check_quantization(model)?;
    for name in [SideFile::CONFIG, "params.json"] {
        let Some(file) = model.side_files.iter_mut().find(|file| file.name == name) else {
            continue;
        };
        let mut config: Json = file.json()?;
        let outer_type = model_type(&config).unwrap_or("this model").to_owned();
        check_images(&config, pruned, &mut obstacles);
        let mut is_innermost = true;
        for place in TEXT_SETTINGS {
            let Some(own) = config.pointer_mut(place).and_then(Json::as_object_mut) else {
                continue;
            };
            if is_innermost || DEPTHS.iter().any(|name| own.contains_key(*name)) {
                let kind = own.get("model_type").and_then(Json::as_str).unwrap_or(&outer_type);
                let kind = kind.to_owned();
                let defaults = REGISTRY.defaults(&kind).filter(|_| is_innermost);
                if defaults.is_none() && is_innermost && name == SideFile::CONFIG {
                    obstacles
                        .0
                        .push(format!("it is unknown what {kind} derives from a layer's number"));
                }
                let defaults = defaults.unwrap_or_default();
                Rewrite { own, defaults, pruned, obstacles: &mut obstacles }.run(&kind, depth)?;
            }
            is_innermost = false;
        }
        *file = SideFile::of_json(name, &config);
    }
    Ok(obstacles)
}

fn model_type(config: &Json) -> Option<&str> {
    let class = config["architectures"][0].as_str().unwrap_or_default();
    let family = REGISTRY.families.iter().find(|family| family.classes.contains(&class));
    config["model_type"].as_str().or(family.map(|family| family.components[0].model_type))
}

/// A quantized checkpoint may list the modules that are stored in another way.
fn check_quantization(model: &Model) -> Result<()> {
    let names_layer = pattern(r"\b(layers?|h|blocks?)\\*\.[(\[]*\d");
    for file in model.side_files.iter().filter(|file| file.name.ends_with("config.json")) {
        let may_list = file.name == SideFile::CONFIG || file.name.contains("quant");
        let names_text_layer = |line: &str| {
            names_layer.is_match(line)
                && !super::OTHER_STACKS.split(' ').any(|it| line.contains(it))
        };
        if may_list && file.text()?.split('"').any(names_text_layer) {
            let error = Error::refused("prune.layer_numbers", "its settings name single layers");
            return Err(error.in_file(&file.name).with_option(
                "to decode it first",
                "dtype",
                "bf16",
            ));
        }
    }
    Ok(())
}

/// Some multimodal models add their images' features to certain layers.
fn check_images(config: &Json, pruned: Pruned, obstacles: &mut Obstacles) {
    let outer = config.get("thinker_config").unwrap_or(config);
    let features = outer["vision_config"]["deepstack_visual_indexes"].as_array();
    obstacles.check_leading(features.map_or(0, Vec::len) as u64, pruned);
    let links = ["deepstack_layer_map", "spatial_target_layers"];
    links.iter().filter(|name| is_on(&outer[name])).for_each(|name| obstacles.depends_on(name));
}

fn is_on(value: &Json) -> bool {
    match value {
        Json::Null | Json::Bool(false) => false,
        Json::Array(items) => !items.is_empty(),
        Json::Object(fields) => !fields.is_empty(),
        _ => value.as_f64() != Some(0.0),
    }
}

/// The text model's settings, while they are rewritten.
struct Rewrite<'a> {
    own: &'a mut Map<String, Json>,
    defaults: Settings,
    pruned: Pruned<'a>,
    obstacles: &'a mut Obstacles,
}

impl Rewrite<'_> {
    fn run(mut self, kind: &str, depth: u64) -> Result<()> {
        let mut all = self.defaults.clone();
        all.0.extend(self.own.clone());
        let stated = self.own.iter().chain(&self.defaults.0);
        let mut stated = stated.filter(|(name, _)| DEPTHS.contains(&name.as_str()));
        let layers = stated.find_map(|(_, value)| value.as_u64()).unwrap_or(depth);
        if layers > depth {
            let fault = format!("the config has {layers} layers, and the tensors {depth}");
            return Err(Error::invalid(fault).with_rule("mix.prune"));
        }
        self.pruned.check_within(layers)?;
        self.spell_out_kinds(kind, &mut all, layers);
        let is_special = WITH_SPECIAL_FIRST.contains(&kind);
        self.obstacles.check_leading(is_special.into(), self.pruned);
        let indexers = all.get("indexer_types").and_then(Json::as_array);
        self.obstacles.check_indexers(indexers.map_or(&[][..], Vec::as_slice), self.pruned);
        if kind == "beam" {
            self.obstacles.check_unmoved(kind, (self.pruned, layers));
        }
        for (name, value) in &all.0 {
            let rewritten = self.rewritten(name, value, &all, layers);
            self.own.extend(rewritten.filter(|it| it != value).map(|it| (name.clone(), it)));
        }
        Ok(())
    }

    /// Writes down the `layer_types` that transformers would derive.
    fn spell_out_kinds(&mut self, kind: &str, all: &mut Settings, layers: u64) {
        let is_it = |name: &str| name == kind || name.strip_suffix("_text") == Some(kind);
        let row = USUAL_KINDS.iter().find(|row| row.0.split(' ').any(is_it));
        let Some(&(_, usual, other)) = row.filter(|_| all.get(KINDS).is_none()) else { return };
        let stated =
            PERIODS[..3].iter().filter(|_| usual != 2).find_map(|row| all.get(row.0)?.as_u64());
        let period = stated.unwrap_or(usual);
        let of_layer = |layer: u64| if layer.is_multiple_of(period) { FULL } else { other };
        all.set(KINDS, Vec::from_iter((1..=layers).map(of_layer)));
    }

    /// The setting's value for the pruned model, if it is one that changes.
    fn rewritten(&mut self, name: &str, value: &Json, all: &Settings, layers: u64) -> Option<Json> {
        let pruned = self.pruned;
        let period = PERIODS.iter().find(|row| row.0 == name);
        let is_replaced = period.is_some_and(|row| all.get(row.1).is_some_and(is_on));
        match (value, value.as_u64()) {
            _ if ELSEWHERE.is_match(name) => {}
            (_, Some(count)) if DEPTHS.contains(&name) || LEADING_COUNTS.contains(&name) => {
                return Some(pruned.left_of(count).into());
            }
            (Json::Number(_), last) if name == "moe_layer_end_index" => {
                return Some((pruned.left_of(last?.min(layers) + 1) as i64 - 1).into());
            }
            (Json::Array(numbers), _) if INDEX_LISTS.contains(&name) => {
                let left = numbers.iter().filter_map(|it| pruned.new_number(it.as_u64()?));
                return Some(left.collect());
            }
            (Json::Array(entries), _)
                if (layers..=layers + MOST_MTP_LAYERS).contains(&(entries.len() as u64)) =>
            {
                return Some(pruned.kept(entries.clone()).collect());
            }
            (Json::String(letters), _) if name == "hybrid_override_pattern" => {
                return Some(String::from_iter(pruned.kept(letters.chars())).into());
            }
            _ if is_replaced => {}
            (_, Some(count)) if period.is_some() => {
                self.obstacles.check_period(name, count, (pruned, layers));
            }
            (Json::Null, _) if is_derived(name, all) => self.obstacles.0.push(format!(
                "the config lacks {name}, which transformers derives from the layers' numbers"
            )),
            _ => self.check_unknown(name, value, layers),
        }
        None
    }

    fn check_unknown(&mut self, name: &str, value: &Json, layers: u64) {
        let is_by_layer = value.as_array().is_some_and(|list| list.len() as u64 == layers);
        let is_of_layers = OF_LAYERS.is_match(name) && !HARMLESS.is_match(name);
        if is_by_layer || (is_of_layers && is_on(value)) {
            return self.obstacles.depends_on(name);
        }
        let inner = value.as_object().into_iter().flatten().filter(|it| !ELSEWHERE.is_match(it.0));
        inner.for_each(|(name, value)| self.check_unknown(name, value, layers));
    }
}

/// Whether the list `name`, which a config lacks, follows from more than the settings known here.
fn is_derived(name: &str, all: &Settings) -> bool {
    let has = |name| all.0.contains_key(name);
    match name {
        KINDS if has("use_sliding_window") => all.is_on("use_sliding_window"),
        KINDS => !["full_attn_idxs", "no_rope_layers"].into_iter().any(has),
        "mlp_layer_types" => all.get("first_k_dense_replace").is_none(),
        "layers_block_type" => !has("hybrid_override_pattern"),
        _ => ["indexer_types", "layer_rope_theta", "compress_ratios"].contains(&name),
    }
}
