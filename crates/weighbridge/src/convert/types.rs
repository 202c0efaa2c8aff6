//! From the caller's options to the policy that chooses types.

use super::ConvertOptions;
use super::edit::{Edits, Mapping};
use super::recipe::{conflict, not_for};
use crate::arch;
use crate::error::{Error, Result};
use crate::format::{self, Writable};
use crate::model::{Model, SideFile, Type};
use crate::quant::mix::{self, Mix};
use crate::quant::runtime::Runtimes;
use crate::quant::{self, Floats, Loader, Policy, Ternary, Transcode, Types};

pub(super) fn resolve(
    model: &Model,
    edits: &Edits,
    (container, is_folder): (&dyn Writable, bool),
    mixes: Option<&[Mix]>,
    options: &ConvertOptions,
) -> Result<Types> {
    let is_for_llama_cpp = container.is_for_llama_cpp();
    let is_same_format = model.format() == Some(container.format());
    // Other runtimes load GGUF too, and share llama.cpp's need for some tensors as f32.
    let has_ggml_names = match options.dtype {
        Some(_) => model.metadata.get("general.architecture").is_some(),
        None => {
            arch::is_mapped(model) && !is_same_format && !options.raw && model.format().is_some()
        }
    };
    let loader = match edits.mapping {
        Mapping::ToGguf => Loader::LlamaCpp,
        Mapping::FromGguf => Loader::Transformers,
        Mapping::None if is_for_llama_cpp && has_ggml_names => Loader::LlamaCpp,
        Mapping::None if is_folder && model.side_file_or_neighbour(SideFile::CONFIG).is_some() => {
            Loader::Transformers
        }
        _ => Loader::Unknown,
    };
    let is_mapped_here = matches!(edits.mapping, Mapping::ToGguf | Mapping::FromGguf);
    let floats = Floats { dtype: options.dtype, loader, is_mapped_here };
    floats.check(options.raw)?;
    // A checkpoint as its maker saved it is copied. An archive may hold a cast without scales.
    if !(is_same_format || options.raw || options.wrap) {
        floats.check_scales(model)?;
    }

    let allows_non_finite = options.allows(quant::NON_FINITE);
    let quant = options.quant.clone().or_else(|| Some(mixes?[0].into()));
    let transcode = Some(options.transcode).filter(|&it| it != Transcode::default());
    let policy = match (quant, transcode, options.ptqtp.clone()) {
        (None, None, None) if container.is_ternary() && options.dtype.is_none() => {
            Policy::Ternary(Ternary {
                embed: options.embed_dtype,
                is_copy: is_same_format,
                config: model
                    .side_file_or_neighbour(SideFile::CONFIG)
                    .filter(|_| !is_same_format)
                    .map(SideFile::json)
                    .transpose()?,
                allows_loss: options.allows(quant::TERNARY),
            })
        }
        _ if container.is_ternary() => {
            let option = if options.dtype.is_some() { "dtype" } else { "quant" };
            return Err(conflict(option, format!("{} chooses its own types", container.format()))
                .with_option("to set the type of its dense matrices", "embed_dtype", "TYPE"));
        }
        _ if options.embed_dtype.is_some() => return Err(not_for(container, "embed_dtype")),
        (None, None, None) => Policy::Keep,
        (None, Some(transcode), None) => Policy::Transcode(transcode),
        (None, None, Some(ptqtp)) => Policy::Planes(ptqtp),
        (Some(mut settings), None, None) => {
            if !settings.prune_layers.is_empty() && crate::schemes::is_rotated(model) {
                return Err(conflict(
                    "prune_layers",
                    "the keys of a rotated model name its layers",
                ));
            }
            settings.allows_idle_patterns = options.allows(mix::IDLE_PATTERNS);
            settings.alignment = options.align.unwrap_or(0);
            let mixes = mixes.map_or(vec![settings.mix], <[Mix]>::to_vec);
            let schemes = settings.schemes(&mixes)?;
            if !schemes.is_empty() {
                check_runtime_output(mixes[0], (container, is_folder), options)?;
                let allow_loss = options.allow_loss.clone();
                let settings = settings.into();
                let policy = Policy::Runtimes(Runtimes { schemes, settings, allow_loss });
                return Ok(Types { floats, policy, allows_non_finite });
            }
            settings.check(&mixes)?;
            if let Some(budget) =
                mixes.iter().find_map(|mix| mix.budget()).filter(|_| !is_for_llama_cpp)
            {
                return Err(conflict(budget.option(), "types are fitted to a size only in GGUF"));
            }
            let threads = options.workers.thread_count();
            Policy::Mixes { mixes, settings: settings.into(), is_for_llama_cpp, threads }
        }
        _ => {
            return Err(conflict(
                "quant",
                "choose only one of a quant type, a transcode (one type for all matrices) and \
                 PTQTP",
            ));
        }
    };
    Ok(Types { floats, policy, allows_non_finite })
}

fn check_runtime_output(
    mix: Mix,
    (container, is_folder): (&dyn Writable, bool),
    options: &ConvertOptions,
) -> Result<()> {
    if !is_folder || container.format() != format::OF_FOLDERS {
        let message = format!("{mix} is a folder of safetensors with its config.json");
        let error = Error::invalid(message).with_rule("runtime.folder").about_option("quant");
        return Err(error.with_hint("end the output's name with /"));
    }
    if options.raw {
        return Err(conflict(
            "raw",
            format!("{mix} must rename the tensors to the names that its runtime expects"),
        ));
    }
    if let Some(dtype) = options.dtype.filter(|&dtype| dtype == Type::F64) {
        return Err(conflict("dtype", format!("{mix} is not made from {dtype}")));
    }
    Ok(())
}
