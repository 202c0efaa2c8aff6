//! The settings of `adapter_config.json`, as of peft 0.22. Each is implemented, known not to matter
//! to a merge, or refused.

use std::collections::HashSet;

use serde_json::{Map, Value as Json};

use super::CONFIG;
use super::patterns::Patterns;
use crate::error::{Error, Result};
use crate::lora::adapter::not_implemented;
use crate::model::{Model, Notes};

#[rustfmt::skip]
const IMPLEMENTED: [&str; 13] = [
    "peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora",
    "fan_in_fan_out", "modules_to_save", "ensure_weight_tying", "init_lora_weights",
    "target_parameters", "trainable_token_indices",
];

/// These chose which tensors there are, or matter only in training.
#[rustfmt::skip]
const WITHOUT_EFFECT: [&str; 26] = [
    "auto_mapping", "base_model_name_or_path", "revision", "task_type", "inference_mode",
    "peft_version", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern",
    "bias", "lora_dropout", "megatron_core", "megatron_config", "qalora_group_size",
    "runtime_config", "eva_config", "velora_config", "loftq_config", "corda_config", "astra_config",
    "lora_ga_config", "merge_weights", "lora_dtype", "lorap_lr_ratio", "lorap_emb_lr",
];

const REFUSED: [(&str, &str); 4] = [
    ("lora_bias", "B has a bias"),
    ("layer_replication", "the adapter repeats layers of the base"),
    ("alora_invocation_tokens", "the adapter acts only after certain tokens"),
    ("enable_lora", "the adapter covers slices of a fused weight"),
];

/// The others, such as PiSSA, change the base before training, so the adapter fits only that.
const HARMLESS_STARTS: [&str; 5] = ["gaussian", "eva", "mica", "nora", "orthogonal"];

/// The parameters of a layer's experts, in the order in which transformers declares them.
const EXPERT_PARAMETERS: [&str; 5] =
    ["gate_up_proj", "gate_up_proj_bias", "up_proj", "down_proj", "down_proj_bias"];

/// A number, and the first of some patterns that overrides it for a module.
struct ByModule {
    usual: f64,
    patterns: Patterns,
    numbers: Vec<f64>,
}

pub(super) struct Config {
    rank: ByModule,
    alpha: ByModule,
    use_rslora: bool,
    modules_to_save: Vec<String>,
    target_parameters: HashSet<String>,
    /// A list for the embeddings, or one for each of some modules.
    token_indices: Json,
    pub use_dora: bool,
    pub fan_in_fan_out: bool,
    pub ensure_weight_tying: bool,
}

impl Config {
    pub(super) fn read(model: &Model, allow_loss: &[String], notes: &mut Notes) -> Result<Self> {
        let settings = model.side_file(CONFIG).map(|file| file.json()).transpose()?;
        Self::new(&settings.unwrap_or_default(), allow_loss, notes)
            .map_err(|error| error.in_file(CONFIG))
    }

    fn new(settings: &Map<String, Json>, allow_loss: &[String], notes: &mut Notes) -> Result<Self> {
        match settings.get("peft_type").and_then(Json::as_str) {
            Some("LORA") => {}
            kind => {
                let effect = format!("the adapter's kind is {}", kind.unwrap_or("not given"));
                return Err(not_implemented("peft_type", &effect));
            }
        }
        let in_effect = settings.iter().filter(|(_, value)| is_on(value));
        let refusals =
            in_effect.filter_map(|(name, value)| check(name, value, allow_loss, notes).err());
        Error::all(refusals.collect(), "settings are not supported")?;
        let flag = |name| settings.get(name).is_some_and(is_on);
        let names = |setting| {
            let list = settings.get(setting).and_then(Json::as_array).into_iter().flatten();
            list.filter_map(Json::as_str).map(str::to_owned)
        };
        Ok(Self {
            rank: ByModule::new(settings, "r", "rank_pattern")?,
            alpha: ByModule::new(settings, "lora_alpha", "alpha_pattern")?,
            use_rslora: flag("use_rslora"),
            modules_to_save: names("modules_to_save").collect(),
            target_parameters: names("target_parameters").collect(),
            token_indices: settings.get("trainable_token_indices").cloned().unwrap_or_default(),
            use_dora: flag("use_dora"),
            fan_in_fan_out: flag("fan_in_fan_out"),
            ensure_weight_tying: flag("ensure_weight_tying"),
        })
    }

    /// The scale of `module`, whose tensors have `rank`.
    pub(super) fn scale(&self, module: &str, rank: u64) -> Result<f64> {
        let stated = self.rank.of(module)?;
        if stated != rank as f64 {
            let message = format!("it has rank {rank}, but {CONFIG} gives it {stated}");
            return Err(Error::malformed("lora.config", message));
        }
        Ok(self.alpha.of(module)? / if self.use_rslora { stated.sqrt() } else { stated })
    }

    pub(super) fn rank(&self, module: &str) -> Result<u64> {
        self.rank.of(module).map(|rank| rank as u64)
    }

    /// The path of the parameter that the pair of `module` changes, if it is no plain pair for a
    /// module's weight. peft wraps a module once for each of its targeted parameters, the first
    /// innermost, and each wrapper calls what it wraps `base_layer`.
    pub(super) fn parameter(&self, module: &str) -> Option<String> {
        let owner = module.trim_end_matches(".base_layer");
        let depth = (module.len() - owner.len()) / ".base_layer".len();
        let paths = EXPERT_PARAMETERS.iter().chain(&["weight"]).map(|it| format!("{owner}.{it}"));
        let is_targeted = |path: &String| {
            let mut starts = path.match_indices('.').map(|(at, _)| at + 1).chain([0]);
            starts.any(|start| self.target_parameters.contains(&path[start..]))
        };
        // `down_proj` as a target also matches the paths of dense modules, which have no such parameter.
        let has_it = |path: &String| owner.ends_with("experts") != path.ends_with(".weight");
        paths.rev().filter(has_it).filter(is_targeted).nth(depth)
    }

    /// The rows of `module` that were trained.
    pub(super) fn token_indices(&self, module: &str) -> Option<Vec<u64>> {
        let list = match &self.token_indices {
            Json::Object(lists) => lists.iter().find(|(end, _)| module.ends_with(*end))?.1,
            list => list,
        };
        list.as_array()?.iter().map(Json::as_u64).collect()
    }

    /// Whether the tensor `name` lies in one of `modules_to_save`.
    pub(super) fn saves_a_copy_of(&self, name: &str) -> bool {
        self.modules_to_save.iter().any(|module| name.contains(&format!("{module}.")))
    }
}

/// Python's truth.
fn is_on(value: &Json) -> bool {
    match value {
        Json::Null => false,
        Json::Bool(flag) => *flag,
        Json::Number(number) => number.as_f64() != Some(0.0),
        Json::String(text) => !text.is_empty(),
        Json::Array(items) => !items.is_empty(),
        Json::Object(entries) => !entries.is_empty(),
    }
}

fn check(name: &str, value: &Json, allow_loss: &[String], notes: &mut Notes) -> Result<()> {
    if let ("init_lora_weights", Json::String(start)) = (name, value)
        && !HARMLESS_STARTS.iter().any(|harmless| start.eq_ignore_ascii_case(harmless))
    {
        let effect = format!("training began from a base that {start} may have changed");
        let hint = "have peft save it as plain LoRA (path_initial_model_for_weight_conversion); \
                    if this base is the changed one, set init_lora_weights to true";
        return Err(not_implemented(name, &effect).with_hint(hint));
    }
    if let Some((_, effect)) = REFUSED.iter().find(|row| row.0 == name) {
        return Err(not_implemented(name, effect));
    }
    if IMPLEMENTED.contains(&name) || WITHOUT_EFFECT.contains(&name) {
        return Ok(());
    }
    // This is how peft names the switch of every variant.
    if name.starts_with("use_") || name.ends_with("_config") {
        return Err(not_implemented(name, "this turns on a variant of LoRA"));
    }
    if !allow_loss.iter().any(|allowed| allowed == name) {
        return Err(Error::refused(
            "lora.option",
            "this setting is unknown, and may change the weights",
        )
        .with_option("to ignore it", "allow_loss", name)
        .at_key(name));
    }
    notes.push(format!("ignored the unknown setting '{name}' of {CONFIG}"));
    Ok(())
}

impl ByModule {
    fn new(settings: &Map<String, Json>, usual: &str, patterns: &str) -> Result<Self> {
        let fault = |name, message: String| Error::malformed("lora.config", message).at_key(name);
        let number = |name, value: &Json| {
            value.as_f64().ok_or_else(|| fault(name, format!("{value} is no number")))
        };
        let entries = match settings.get(patterns).unwrap_or(&Json::Null) {
            Json::Object(entries) => Some(entries),
            Json::Null => None,
            other => return Err(fault(patterns, format!("{other} is no table of patterns"))),
        };
        let entries = entries.into_iter().flatten();
        Ok(Self {
            // Both default to 8 in peft.
            usual: settings.get(usual).map_or(Ok(8.0), |value| number(usual, value))?,
            patterns: Patterns::new(entries.clone().map(|entry| entry.0.as_str()))
                .map_err(|error| error.at_key(patterns))?,
            numbers: entries.map(|entry| number(patterns, entry.1)).collect::<Result<_>>()?,
        })
    }

    fn of(&self, module: &str) -> Result<f64> {
        Ok(self.patterns.find(module)?.map_or(self.usual, |first| self.numbers[first]))
    }
}
