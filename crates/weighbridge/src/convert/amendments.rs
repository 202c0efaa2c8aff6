//! The edits that act on the output's own form, be it a GGUF's keys or a checkpoint's files:
//! pruning, the chat template and single keys.

use super::edit::Mapping;
use super::recipe::conflict;
use super::{ConvertOptions, chat_template, merge, prune};
use crate::error::Result;
use crate::model::{Model, Value};
use crate::ops::Pruned;
use crate::quant::mix::{Mix, Quantization};

pub(super) struct Amendments {
    layers: Vec<u64>,
    allows_new_numbers: bool,
    template: Option<String>,
    overrides: Vec<(String, Value)>,
    /// Whether the output has a GGUF's keys, in whatever container.
    has_keys: bool,
    /// Whether a mix prunes and sets the keys, as `llama-quantize` does. Its statistics go by the
    /// old numbers, and its rules see the new keys.
    is_left_to_mix: bool,
}

impl Amendments {
    pub(super) fn resolve(
        model: &Model,
        mapping: Mapping,
        (is_quantized, keeps_side_files): (bool, bool),
        options: &ConvertOptions,
    ) -> Result<Self> {
        let of_mix = options.quant.iter().flat_map(|quant| &quant.prune_layers);
        let mut layers = Vec::from_iter(options.pruned.iter().chain(of_mix).copied());
        layers.sort_unstable();
        layers.dedup();
        let has_keys = match mapping {
            Mapping::None => model.metadata.get("general.architecture").is_some(),
            _ => matches!(mapping, Mapping::ToGguf | Mapping::AdapterToGguf),
        };
        let template = options.chat_template.as_deref().map(chat_template::parse).transpose()?;
        if !options.allows("loadable") {
            chat_template::check_syntax(template.as_deref(), &options.overrides)?;
        }
        let amendments = Self {
            layers,
            allows_new_numbers: options.allows(prune::LAYER_NUMBERS),
            template,
            overrides: options.overrides.clone(),
            has_keys,
            is_left_to_mix: is_quantized && has_keys,
        };
        let is_adapter = || options.loras.is_empty() && merge::is_adapter(model);
        let sets = |name: &str| options.overrides.iter().any(|(key, _)| key == name);
        let is_cast = mapping == Mapping::ToGguf || options.dtype.is_some();
        let (option, reason) = match (&amendments.layers[..], &amendments.template) {
            ([_, ..], _) if is_adapter() => (
                "prune_layers",
                "an adapter cannot be pruned, because its layers must match its base model's",
            ),
            ([_, ..], _) if options.append => {
                ("prune_layers", "the file that is added to would keep its last layers")
            }
            (_, Some(_)) if mapping.is_of_adapter() || !(has_keys || keeps_side_files) => {
                ("chat_template", "this output cannot store a chat template")
            }
            _ if sets("") => ("override_kv", "a key needs a name"),
            _ if options.overrides.iter().any(|(key, _)| key.starts_with("split.")) => {
                ("override_kv", "the split.* keys follow from the files that are written")
            }
            _ if sets("general.file_type") && is_cast && !is_quantized => {
                ("override_kv", "this conversion sets general.file_type itself")
            }
            _ => return Ok(amendments),
        };
        Err(conflict(option, reason))
    }

    pub(super) fn prunes(&self) -> bool {
        !self.layers.is_empty()
    }

    /// `options` with what is left to the mix, and without what is not. A set's `first` mix stands
    /// in if they have none.
    pub(super) fn for_types(&self, options: &ConvertOptions, first: Option<Mix>) -> ConvertOptions {
        let mut options = options.clone();
        if self.is_left_to_mix {
            let quant = options.quant.take().or(first.map(Quantization::new));
            options.quant = quant.map(|quant| {
                let quant = quant.prune_layers(self.layers.iter().copied());
                let set = |quant: Quantization, (key, value): &(String, Value)| {
                    quant.override_kv(key, value.clone())
                };
                self.overrides.iter().fold(quant, set)
            });
        } else if let Some(quant) = &mut options.quant {
            quant.prune_layers.clear();
        }
        options
    }

    /// For a GGUF on its way to a checkpoint, whose config is made from these keys.
    pub(super) fn set_keys(&self, model: &mut Model) {
        self.overrides.iter().for_each(|(key, value)| model.metadata.set_last(key, value.clone()));
    }

    /// For a checkpoint on its way to GGUF, whose old template is then never read.
    pub(super) fn set_template_file(&self, model: &mut Model) -> Result<()> {
        self.template.iter().try_for_each(|text| chat_template::set_in_files(model, text))
    }

    pub(super) fn apply(&self, model: &mut Model, mapping: Mapping) -> Result<()> {
        if !self.is_left_to_mix && mapping != Mapping::FromGguf {
            self.set_keys(model);
        }
        match &self.template {
            Some(template) if self.has_keys => chat_template::set_in_keys(model, template),
            _ => self.set_template_file(model)?,
        }
        let pruned = Pruned(&self.layers);
        if self.layers.is_empty() {
            return Ok(());
        }
        if !self.has_keys {
            return prune::checkpoint(model, pruned, self.allows_new_numbers);
        }
        prune::check_gguf(model, pruned, self.allows_new_numbers)?;
        if self.is_left_to_mix { Ok(()) } else { prune::gguf(model, pruned, &self.overrides) }
    }
}
