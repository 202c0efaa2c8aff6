//! Whether a multimodal model's projector is written, and where.

use std::path::PathBuf;

use regex_lite::Regex;

use super::ConvertOptions;
use super::recipe::conflict;
use crate::error::Result;
use crate::model::{Model, Notes, Type};
use crate::quant::projector::TYPES;
use crate::store::{Destination, Medium};

pub(super) enum Projector {
    Written {
        destination: Destination,
        dtype: Option<Type>,
        /// The option that asks for it. Without one, a model may turn out to have none.
        option: Option<&'static str>,
    },
    /// With the reason, unless the caller has asked for that.
    LeftOut(Option<&'static str>),
}

impl Projector {
    /// `output` is the text model's, with the placeholders of a set.
    pub(super) fn resolve(
        output: &Destination,
        is_mapped_here: bool,
        options: &ConvertOptions,
    ) -> Result<Self> {
        let dtype = options.mmproj_type;
        let option = options.mmproj.as_ref().map(|_| "mmproj").or(dtype.map(|_| "mmproj_type"));
        let problem = match option {
            Some(_) if options.no_mmproj => "a projector cannot be both written and left out",
            _ if !is_mapped_here && (option.is_some() || options.no_mmproj) => {
                "a projector (mmproj) is written only when a Hugging Face checkpoint is \
                 converted to GGUF"
            }
            _ if !is_mapped_here || options.no_mmproj => return Ok(Self::LeftOut(None)),
            _ if dtype.is_some_and(|dtype| !TYPES.contains(&dtype)) => {
                return Err(conflict("mmproj_type", "a projector is f32, f16, bf16 or q8_0"));
            }
            None if output.medium == Medium::Stream => {
                return Ok(Self::LeftOut(Some("a stream is one file")));
            }
            _ => {
                let path = options.mmproj.clone().unwrap_or_else(|| beside(output));
                match Destination::new(&without_placeholders(path))? {
                    own if own.medium != output.medium || own.medium == Medium::Stream => {
                        "the model and its projector must both go to a disk, or both to a bucket"
                    }
                    own if own.is_folder() => "this needs a file, not a folder",
                    destination => return Ok(Self::Written { destination, dtype, option }),
                }
            }
        };
        Err(conflict(option.unwrap_or("no_mmproj"), problem))
    }

    /// The projector to write, given what the mapping made of the model's `towers`.
    pub(super) fn settle(
        &self,
        mapped: Option<Result<Model>>,
        towers: Option<String>,
        notes: &mut Notes,
    ) -> Result<Option<Model>> {
        let reason = match (self, mapped) {
            (_, Some(Ok(projector))) => return Ok(Some(projector)),
            (Self::Written { option: Some(option), .. }, mapped) => {
                let lacks = || conflict(option, "this model has no vision or audio tower");
                return Err(mapped.and_then(Result::err).unwrap_or_else(lacks));
            }
            (_, Some(Err(error))) if error.rule() == Some("arch.loss") => {
                format!("{}. Allow that loss to have them", error.without_hints())
            }
            (_, Some(Err(error))) => error.without_hints().to_string(),
            (Self::LeftOut(Some(reason)), None) => (*reason).to_owned(),
            _ => return Ok(None),
        };
        if let Some(towers) = towers {
            let left_out = format!("the vision tower and other parts were left out ({towers})");
            notes.push(format!("only the text model is written, and {left_out}: {reason}"));
        }
        Ok(None)
    }
}

fn beside(output: &Destination) -> PathBuf {
    let name = output.weights_name();
    output.path_of(&format!("mmproj-{}.gguf", name.strip_suffix(".gguf").unwrap_or(name)))
}

/// A set has one projector for all of its mixes.
fn without_placeholders(path: PathBuf) -> PathBuf {
    let placeholder = Regex::new(r"[-_.]\{(quant|QUANT)\}|\{(quant|QUANT)\}[-_./]?");
    let placeholder = placeholder.expect("the pattern is valid");
    path.to_str()
        .map(|text| placeholder.replace_all(text, "").into_owned())
        .map_or(path, PathBuf::from)
}
