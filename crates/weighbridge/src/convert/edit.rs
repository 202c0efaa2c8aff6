//! The changes to a model that come before its types are chosen. All are lazy.

use std::path::PathBuf;

use super::amendments::Amendments;
use super::projector::Projector;
use super::recipe::conflict;
use super::sources::Sources;
use super::{ConvertOptions, release};
use crate::error::{Error, Result};
use crate::format::Writable;
use crate::lora::{self, Afterwards, Lora};
use crate::model::{Model, Notes, SideFile};
use crate::store::Destination;
use crate::{arch, families, normalize, schemes, tokenizer};

/// The loss to allow for a model without the adapter that lies in its folder.
pub(super) const OWN_ADAPTER: &str = "adapter";

pub(super) struct Edits {
    /// What stands in for the source once tensors are selected or models merged.
    stand_in: Option<Model>,
    /// Whether the side files that lie beside a named weights file are to count as its own.
    takes_neighbours: bool,
    pub(super) adapters: Vec<Lora>,
    afterwards: Afterwards,
    /// Gives the decoded view, if values are needed.
    decode: Option<fn(Model) -> Result<Model>>,
    /// Whether a plain copy gives tensors the shapes that a GGUF keeps in keys.
    restores_shapes: bool,
    pub(super) tokenizer: Option<PathBuf>,
    pub(super) mapping: Mapping,
    pub(super) mapping_options: arch::Options,
    pub(super) projector: Projector,
    /// The model that an adapter adapts, or that an overlay builds on.
    base: Option<Model>,
    /// Whether the config is to stay the source's own, as `.trit` promises, whatever decoding does.
    keeps_config: bool,
    pub(super) amendments: Amendments,
    notes: Notes,
}

/// The change of names and keys that the output's loader needs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Mapping {
    None,
    ToGguf,
    FromGguf,
    AdapterToGguf,
    AdapterFromGguf,
}

impl Mapping {
    pub(super) fn is_of_adapter(self) -> bool {
        matches!(self, Self::AdapterToGguf | Self::AdapterFromGguf)
    }
}

impl Edits {
    pub(super) fn resolve(
        sources: &Sources,
        container: &dyn Writable,
        output: &Destination,
        options: &ConvertOptions,
        is_set: bool,
    ) -> Result<Self> {
        let (model, is_folder) = (&sources.model, output.is_folder());
        let is_for_llama_cpp = container.is_for_llama_cpp();
        let is_same_format = model.format() == Some(container.format());
        let has = |name| model.side_file_or_neighbour(name).is_some();
        let (is_mapped, adapters) = (arch::is_mapped(model), adapters(model, options)?);
        let has_envelope =
            !options.no_envelope && container.stored_value(&"key".into(), &"text".into()).is_some();
        // Wrapped tensors need the envelope, which a mapped GGUF lacks.
        let keeps_names = options.raw || options.wrap;
        let mapping = match () {
            _ if options.raw => Mapping::None,
            _ if is_for_llama_cpp
                && adapters.is_empty()
                && has("adapter_config.json")
                && lora::is_peft(&model.clone().with_neighbours()) =>
            {
                Mapping::AdapterToGguf
            }
            _ if is_for_llama_cpp
                && !keeps_names
                && !is_mapped
                && normalize::has_settings(model) =>
            {
                Mapping::ToGguf
            }
            _ if is_folder && lora::is_gguf_adapter(model) => Mapping::AdapterFromGguf,
            _ if is_folder && is_mapped => Mapping::FromGguf,
            _ => Mapping::None,
        };
        let note = match mapping {
            Mapping::None if !is_for_llama_cpp || is_mapped => None,
            Mapping::None if has(SideFile::CONFIG) => Some(
                "the tensors keep their own names, as asked, so llama.cpp will not load this file",
            ),
            Mapping::None if model.format().is_some() && !is_same_format => Some(
                "the tensors keep their own names; for llama.cpp, convert the folder with its config.json",
            ),
            _ => None,
        };
        let afterwards = match (is_set || options.quant.is_some(), options.dtype) {
            (true, _) => Afterwards::Quantized,
            (false, Some(_)) => Afterwards::Cast,
            (false, None) => Afterwards::Stored,
        };
        let needs_values = afterwards != Afterwards::Stored
            || !adapters.is_empty()
            || matches!(mapping, Mapping::ToGguf | Mapping::FromGguf)
            || (container.is_ternary() && !is_same_format)
            // The keys that say how to undo it would be left behind.
            || (schemes::is_rotated(model) && !(is_for_llama_cpp || has_envelope || keeps_names));
        let keeps_settings =
            is_folder || has_envelope || container.holds_side_file(SideFile::CONFIG);
        if !(keeps_settings || needs_values || keeps_names || options.no_envelope)
            && (states_quantization(&model.side_files)
                || states_quantization(&model.provenance.neighbours))
        {
            let message = "this output cannot store the quantization settings needed to decode \
                these weights";
            return Err(Error::refused("output.settings", message)
                .with_option("to decode them first", "dtype", "f32")
                .with_switch("for the bare tensors", "raw"));
        }
        let decode = match mapping {
            Mapping::ToGguf => schemes::decoded_for_ggml,
            // Scale tensors and rotations go on acting in a GGUF.
            _ if is_for_llama_cpp => schemes::joined,
            _ => schemes::decoded,
        };
        let projector = Projector::resolve(output, mapping == Mapping::ToGguf, options)?;
        let keeps_side_files = is_folder || has_envelope;
        let is_quantized = afterwards == Afterwards::Quantized;
        let amendments =
            Amendments::resolve(model, mapping, (is_quantized, keeps_side_files), options)?;
        let mut notes = sources.notes.clone();
        note.into_iter().for_each(|note| notes.push(note));
        let is_as_opened =
            options.merge.is_none() && options.excluded.is_empty() && options.renames.is_empty();
        let edits = Self {
            stand_in: (!is_as_opened).then(|| model.clone()),
            takes_neighbours: matches!(mapping, Mapping::ToGguf | Mapping::AdapterToGguf)
                || is_folder
                || (has_envelope
                    && !needs_values
                    && !options.in_place
                    && states_quantization(&model.provenance.neighbours)),
            adapters,
            afterwards,
            decode: needs_values.then_some(decode),
            restores_shapes: !is_for_llama_cpp && !keeps_names,
            tokenizer: options.tokenizer.clone(),
            mapping,
            mapping_options: arch::Options {
                with_projector: matches!(projector, Projector::Written { .. }),
                ..options.for_mapping()
            },
            projector,
            base: options.base.clone(),
            keeps_config: container.holds_side_file(SideFile::CONFIG),
            amendments,
            notes,
        };
        edits.check_options(model, keeps_side_files)?;
        for model in [model].into_iter().chain(&sources.opened[1..]) {
            edits.check_left_behind(model, keeps_side_files)?;
        }
        Ok(edits)
    }

    /// Refuses options that would do nothing.
    fn check_options(&self, model: &Model, keeps_side_files: bool) -> Result<()> {
        let maps_tokenizer = matches!(self.mapping, Mapping::ToGguf | Mapping::FromGguf);
        let (is_mapped, is_adapter) = (arch::is_mapped(model), self.mapping.is_of_adapter());
        if self.tokenizer.is_some()
            && !maps_tokenizer
            && (is_mapped || is_adapter || !keeps_side_files)
        {
            return Err(conflict("tokenizer", "this output has no place for a tokenizer's files")
                .with_hint("a GGUF takes a tokenizer when it is made from a folder"));
        }
        let has_tokenizer = |adapter: &Lora| {
            adapter.model.side_files.iter().any(|file| tokenizer::is_file(&file.name))
        };
        let merges_tokenizer = is_mapped && self.adapters.iter().any(has_tokenizer);
        if self.mapping_options.pre_tokenizer.is_some() && !maps_tokenizer && !merges_tokenizer {
            return Err(conflict("pre_tokenizer", "no tokenizer is converted here")
                .with_hint("in an existing GGUF, set the key tokenizer.ggml.pre"));
        }
        Ok(())
    }

    /// Refuses weights that would be left behind.
    fn check_left_behind(&self, model: &Model, keeps_side_files: bool) -> Result<()> {
        let is_adapter = self.mapping.is_of_adapter();
        let modules = model.side_files.iter().map(SideFile::name);
        let mut modules =
            modules.filter(|name| SideFile::is_module_weights(name) && !keeps_side_files);
        let mut extras = model.provenance.extra_weights.iter().map(String::as_str);
        // llama.cpp has no use for an extra head, and the mapping answers for modules.
        let (file, loss, rule) = match (modules.next(), extras.next()) {
            _ if self.mapping == Mapping::ToGguf => {
                (model.provenance.adapter_beside.as_deref(), OWN_ADAPTER, "lora.beside")
            }
            (Some(file), _) if !self.allows("modules") => (Some(file), "modules", "output.modules"),
            (_, extra) => (extra.filter(|_| !is_adapter), "extra_weights", "output.extra_weights"),
        };
        let Some(file) = file.filter(|_| !self.allows(loss)) else { return Ok(()) };
        let error = Error::refused(rule, format!("the output would lack the weights in {file}"));
        let error = match loss {
            OWN_ADAPTER => error.with_hint("to merge them, name the folder"),
            "extra_weights" if keeps_side_files => {
                error.with_option("to keep them", "side_file", file)
            }
            _ => error,
        };
        Err(error.with_option("to leave them out", "allow_loss", loss))
    }

    /// The model, and its projector if one is to be written.
    pub(super) fn apply(&self, source: &Model) -> Result<(Model, Option<Model>)> {
        let source = self.stand_in.as_ref().unwrap_or(source);
        let (mut model, mut projector) = (self.short_of_gguf(source)?, None);
        if self.mapping == Mapping::ToGguf {
            self.amendments.set_template_file(&mut model)?;
            let mapped = families::to_gguf(model, &self.mapping_options)?;
            model = mapped.model;
            projector = self.projector.settle(mapped.projector, mapped.towers, &mut model.notes)?;
        }
        self.amendments.apply(&mut model, self.mapping)?;
        if self.stand_in.is_some() || self.decode.is_some() || self.amendments.prunes() {
            release::clear_table(&mut model);
        }
        Ok((model, projector))
    }

    fn short_of_gguf(&self, source: &Model) -> Result<Model> {
        let mut model = source.clone();
        // The caller has had the notes from opening.
        model.notes = self.notes.clone();
        self.leave_out_unreadable(&mut model)?;
        if model.provenance.adapter.is_some() {
            let fate = if self.allows(OWN_ADAPTER) { "left out" } else { "merged, as on loading" };
            model.notes.push(format!("the adapter in the model's folder is {fate}"));
            model.provenance.adapter.take_if(|_| self.allows(OWN_ADAPTER));
        }
        if self.takes_neighbours {
            model = model.with_neighbours();
        }
        let (options, base) = (&self.mapping_options, self.base.as_ref());
        match self.mapping {
            Mapping::AdapterToGguf => return lora::to_gguf(model, base, &options.allow_loss),
            Mapping::AdapterFromGguf => return lora::to_peft(model, base),
            _ => {}
        }
        let mut adapters = self.adapters.clone();
        let decodes_mlx = self.decode.is_some() && normalize::is_quantized_mlx(&model);
        if self.mapping == Mapping::ToGguf || !adapters.is_empty() || decodes_mlx {
            adapters.splice(..0, lora::take_inner(&mut model)?);
            // Undoing MLX's layout decodes, so the merge would take these for stored floats.
            if self.afterwards == Afterwards::Stored
                && !adapters.is_empty()
                && let Some(codes) =
                    model.tensors().iter().find(|it| schemes::is_mlx_weight(&model, it))
            {
                return Err(lora::cannot_stay(codes));
            }
            model = normalize::checkpoint(model)?;
        }
        model = match self.decode {
            Some(decode) if adapters.is_empty() => decode(model)?,
            Some(decode) => lora::merge(model, decode, &adapters, self.afterwards, options)?,
            None if self.restores_shapes => schemes::with_original_shapes(model)?,
            None => model,
        };
        if self.keeps_config && self.adapters.is_empty() {
            model.side_files.retain(|file| file.name != SideFile::CONFIG);
            model.side_files.extend(source.side_file(SideFile::CONFIG).cloned());
        }
        if self.mapping == Mapping::FromGguf {
            self.amendments.set_keys(&mut model);
            model = families::from_gguf(model, options)?;
        }
        if let Some(folder) = &self.tokenizer {
            arch::replace_tokenizer(&mut model, folder)?;
        }
        Ok(model)
    }

    /// A pickle may hold weights that only running its code would give.
    fn leave_out_unreadable(&self, model: &mut Model) -> Result<()> {
        const LOSS: &str = "unreadable_tensors";
        model.check_describes_tensors()?;
        let faults =
            Vec::from_iter(model.tensors().iter().filter_map(|it| it.check_readable().err()));
        if faults.is_empty() || !self.allows(LOSS) {
            let refusal = Error::all(faults, "tensors cannot be read");
            return refusal
                .map_err(|error| error.with_option("to leave them out", "allow_loss", LOSS));
        }
        let names = Vec::from_iter(faults.iter().filter_map(|it| it.tensor().map(str::to_owned)));
        model.notes.push(format!("left out, as unreadable: {}", crate::format::abridged(&names)));
        let readable = model.take_tensors().into_iter().filter(|it| it.why_unreadable().is_none());
        model.extend(readable.map(Ok))
    }

    fn allows(&self, loss: &str) -> bool {
        self.mapping_options.allow_loss.iter().any(|allowed| allowed == loss)
    }
}

/// Those that the caller names, after the one in the model's own folder, which transformers would
/// apply. That one counts once even if it is named too.
fn adapters(model: &Model, options: &ConvertOptions) -> Result<Vec<Lora>> {
    let file = |model: &Model| {
        let first = model.provenance.sources.first();
        first.map(|file| file.file_id().ok_or_else(|| file.to_string()))
    };
    let is_named = |own: &Model| options.loras.iter().any(|lora| file(&lora.model) == file(own));
    let own = model.provenance.adapter.as_deref().filter(|own| !is_named(own));
    let own = own.filter(|_| !options.allows(OWN_ADAPTER));
    if own.is_some() && options.raw {
        let message = "the model's folder has an adapter, which cannot be merged if the tensors \
            are to stay unchanged";
        return Err(Error::refused("lora.beside", message).with_option(
            "to leave the adapter out",
            "allow_loss",
            OWN_ADAPTER,
        ));
    }
    Ok(own.map(Lora::new).into_iter().chain(options.loras.iter().cloned()).collect())
}

/// Whether one of `files` says how to decode the weights, so that a copy needs it.
fn states_quantization(files: &[SideFile]) -> bool {
    files.iter().any(|file| match file.name() {
        SideFile::CONFIG => file.text().is_ok_and(|text| {
            ["\"quantization", "\"compression_config\""].iter().any(|key| text.contains(key))
        }),
        name => name.contains("quant") && name.ends_with("config.json"),
    })
}
