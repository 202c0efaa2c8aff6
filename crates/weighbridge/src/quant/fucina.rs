//! The policy of Fucina's exporter: which tensors of a GGUF change type, and which become PTQTP
//! planes. It goes by llama.cpp's names.

use super::{Assignment, Form};
use crate::codec::ptqtp::{GROUP, MOST_PLANES, Method};
use crate::error::{Error, Result};
use crate::model::{Model, Tensor, Type};
use crate::ops;

/// The types that a transcode can give, with their `general.file_type`.
const TARGETS: [(Type, u32); 8] = [
    (Type::F32, 0),
    (Type::F16, 1),
    (Type::BF16, 32),
    (Type::Q8_0, 7),
    (Type::Q4_K, 14),
    (Type::Q5_K, 16),
    (Type::Q6_K, 18),
    (Type::TQ2_0, 37),
];
const FLOATS: [Type; 3] = [Type::F32, Type::F16, Type::BF16];
/// The block types that Fucina decodes, but for the ternary ones.
#[rustfmt::skip]
const BLOCKS: [Type; 8] = [
    Type::Q4_0, Type::Q4_1, Type::Q5_0, Type::Q5_1, Type::Q8_0, Type::Q4_K, Type::Q5_K, Type::Q6_K,
];

/// PTQTP quantization, for [`ConvertOptions::ptqtp`](crate::ConvertOptions::ptqtp): each weight
/// matrix `NAME` becomes ternary planes `NAME.ptqtp0`, `NAME.ptqtp1`, … that Fucina runs.
#[derive(Clone, Debug)]
#[must_use]
pub struct Ptqtp {
    method: Method,
    include: Vec<String>,
    exclude: Vec<String>,
}

impl Ptqtp {
    /// `planes` is 1, 2 or 3. Each takes 2.06 bits per weight.
    pub fn new(planes: usize) -> Self {
        Self { method: Method { planes, is_tied: false }, include: Vec::new(), exclude: Vec::new() }
    }

    /// Makes each plane's scale three times the next one's. It needs at least two planes.
    pub fn tied(mut self, tied: bool) -> Self {
        self.method.is_tied = tied;
        self
    }

    /// Quantizes only names that contain one of the included texts. Otherwise all are quantized but
    /// the embeddings and the output head.
    pub fn include(mut self, text: &str) -> Self {
        self.include.push(text.to_owned());
        self
    }

    /// Never quantizes a name that contains `text`.
    pub fn exclude(mut self, text: &str) -> Self {
        self.exclude.push(text.to_owned());
        self
    }

    fn covers(&self, tensor: &Tensor) -> bool {
        let (name, rank) = (tensor.name(), tensor.shape.len());
        let matches = |texts: &[String]| texts.iter().any(|text| name.contains(text));
        let is_chosen = match self.include.is_empty() {
            true => !name.contains("token_embd") && name != "output.weight",
            false => matches(&self.include),
        };
        is_matrix_weight(tensor)
            && (rank == 2 || (rank == 3 && name.contains("_exps")))
            && tensor.row_len().is_multiple_of(GROUP as u64)
            && (FLOATS.contains(&tensor.dtype) || BLOCKS.contains(&tensor.dtype))
            && is_chosen
            && !matches(&self.exclude)
    }

    pub(super) fn assign(&self, model: &Model) -> Result<Assignment> {
        let Method { planes, is_tied } = self.method;
        if !(1..=MOST_PLANES).contains(&planes) {
            return Err(Error::invalid(format!("PTQTP has 1, 2 or 3 planes, not {planes}")));
        }
        if is_tied && planes == 1 {
            return Err(Error::invalid("tied scales need at least 2 planes"));
        }
        if !model.tensors().iter().any(|tensor| self.covers(tensor)) {
            return Err(Error::refused("ptqtp.idle", "PTQTP covers no tensor of this model")
                .with_hint("it takes matrices whose rows are a multiple of 256"));
        }
        // The key speaks for every weight of the file, those of an earlier run too.
        let (version, tied) = (ops::PTQTP_VERSION, ops::PTQTP_TIED);
        if model.metadata.get(version.0).is_some() && model.metadata.get(tied).is_some() != is_tied
        {
            let message = "one file cannot have planes with tied scales and planes with free ones";
            return Err(Error::refused("ptqtp.mixed", message).at_key(tied));
        }
        let form = |covers| if covers { Form::Planes { planes, is_tied } } else { Form::Stored };
        let mut assignment = Assignment::of(model, |tensor| Ok(form(self.covers(tensor))))?;
        assignment.keys.set(version.0, version.1);
        if is_tied {
            assignment.keys.set(tied, 1_u32);
        }
        Ok(assignment)
    }
}

fn is_matrix_weight(tensor: &Tensor) -> bool {
    tensor.shape.len() >= 2 && tensor.name.ends_with(".weight") && !tensor.name.contains("norm")
}

/// One type for the matrices of a GGUF.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Transcode {
    pub(crate) all: Option<Type>,
    /// Overrides that for stacks of experts. `Some(None)` leaves them as they are.
    pub(crate) experts: Option<Option<Type>>,
}

impl Transcode {
    pub(super) fn assign(self, model: &Model) -> Result<Assignment> {
        self.experts.flatten().map(file_type).transpose()?;
        let file_type = self.all.map(file_type).transpose()?;
        let is_stack = |tensor: &Tensor| tensor.name.contains("_exps.weight");
        if self.experts.flatten().is_some() && !model.tensors().iter().any(is_stack) {
            return Err(Error::invalid("the model has no experts").about_option("experts_dtype"));
        }
        let mut assignment = Assignment::of(model, |tensor| {
            let own = self.experts.filter(|_| is_stack(tensor));
            let target = own.unwrap_or(self.all).filter(|&dtype| dtype != tensor.dtype);
            let Some(dtype) = target.filter(|_| is_matrix_weight(tensor)) else {
                return Ok(Form::Stored);
            };
            let is_decoded = BLOCKS.contains(&tensor.dtype) || tensor.dtype == Type::TQ2_0;
            if !(FLOATS.contains(&tensor.dtype) || (is_decoded && own.is_some())) {
                let message = format!("it is {}, and only floats are transcoded", tensor.dtype);
                return Err(Error::refused("export.quantized_source", message).with_hint(
                    "start from an f32, f16 or bf16 file, or leave the types as they are",
                ));
            }
            Ok(dtype.byte_len(tensor.row_len()).map_or(Form::Stored, |_| Form::Encoded(dtype)))
        })?;
        file_type.into_iter().for_each(|number| assignment.keys.set("general.file_type", number));
        Ok(assignment)
    }
}

fn file_type(dtype: Type) -> Result<u32> {
    TARGETS.iter().find(|row| row.0 == dtype).map(|row| row.1).ok_or_else(|| {
        let types = TARGETS.map(|row| row.0.to_string()).join(", ");
        Error::invalid(format!("a transcode cannot give {dtype}"))
            .with_hint(format!("it gives {types}"))
    })
}
