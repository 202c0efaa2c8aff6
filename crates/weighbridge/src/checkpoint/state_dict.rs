//! State dicts: named tensors as exactly one safetensors frame, so that several can share a stream.

use std::collections::HashMap;
use std::io::{Read, Write};

use super::{mismatch, to_memory};
use crate::error::{Error, Result};
use crate::exec::{self, Workers};
use crate::format::{self, Script, WriteOptions, safetensors};
use crate::io::Source;
use crate::model::{Format, Model, Tensor, Type};

/// The types that Fucina loads.
const TYPES: [Type; 4] = [Type::F32, Type::F16, Type::BF16, Type::I64];

/// Writes `tensors` as one frame. They are `f32`, `f16`, `bf16` or `i64`, and their names are
/// unique, not empty, and without NUL. Nothing is written unless all of them pass.
pub fn save_state_dict(mut out: impl Write + Send, tensors: &[Tensor]) -> Result<()> {
    exec::stream(&script(tensors)?, &mut out, &Workers::new()).map(drop)
}

pub(super) fn script(tensors: &[Tensor]) -> Result<Script> {
    let mut model = Model::new();
    for tensor in tensors {
        let name = tensor.name();
        let invalid = |rule, text: &str| Error::invalid(text).with_rule(rule).in_tensor(name);
        if matches!(name, "" | "__metadata__") || name.contains('\0') || !tensor.name.is_utf8() {
            return Err(invalid("checkpoint.invalid_name", "a state dict cannot have this name"));
        }
        if model.get(name).is_some() {
            return Err(invalid("checkpoint.duplicate_name", "two tensors have this name"));
        }
        if !TYPES.contains(&tensor.dtype) {
            let text = format!("a state dict holds f32, f16, bf16 and i64, not {}", tensor.dtype);
            return Err(invalid("checkpoint.unsupported_dtype", &text));
        }
        tensor.data()?;
        model.push(tensor.clone())?;
    }
    format::writable(Format::SAFETENSORS)?.script(&model, &WriteOptions::default())
}

/// Reads one frame into `targets`, and leaves `stream` just after it.
///
/// Types and shapes must be equal: nothing is converted. On any error, no target has changed.
pub fn load_state_dict(
    mut stream: impl Read,
    targets: &mut [Target],
    options: &LoadOptions,
) -> Result<Unmatched> {
    let positions = positions(targets)?;
    let frame = safetensors::read_frame(&mut stream)?.unwrap_or_default();
    let stored = format::container(Format::SAFETENSORS).read(&Source::memory("stream", frame))?;
    load_at(stored.tensors(), targets, &positions, options)
}

pub(super) fn load(
    stored: &[Tensor],
    targets: &mut [Target],
    options: &LoadOptions,
) -> Result<Unmatched> {
    let positions = positions(targets)?;
    load_at(stored, targets, &positions, options)
}

/// A buffer of the caller's, for the tensor of one name.
#[derive(Debug)]
pub struct Target<'a> {
    name: &'a str,
    dtype: Type,
    shape: &'a [u64],
    bytes: &'a mut [u8],
}

impl<'a> Target<'a> {
    /// `bytes` must be exactly as long as the type and the shape need.
    pub fn new(name: &'a str, dtype: Type, shape: &'a [u64], bytes: &'a mut [u8]) -> Self {
        Self { name, dtype, shape, bytes }
    }
}

/// How stored tensors find their targets. By default each needs one of its own name, and every
/// target needs a tensor.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct LoadOptions {
    is_lenient: bool,
    aliases: Vec<(String, String)>,
}

impl LoadOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Without this, a tensor with no target is skipped, and a target with no tensor is left alone.
    pub fn strict(mut self, strict: bool) -> Self {
        self.is_lenient = !strict;
        self
    }

    /// Loads the tensor stored as `stored` into `target`. The first alias for a name applies, once.
    pub fn alias(mut self, stored: &str, target: &str) -> Self {
        self.aliases.push((stored.to_owned(), target.to_owned()));
        self
    }
}

/// What a load that is not strict passed over.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unmatched {
    /// The stored tensors that had no target.
    pub stored: Vec<String>,
    /// The targets that were left as they were.
    pub targets: Vec<String>,
}

/// Checks the targets, and says where each name is among them.
fn positions<'a>(targets: &[Target<'a>]) -> Result<HashMap<&'a str, usize>> {
    let mut positions = HashMap::new();
    for (position, &Target { name, dtype, shape, ref bytes }) in targets.iter().enumerate() {
        let invalid = |rule, text: String| Error::invalid(text).with_rule(rule).in_tensor(name);
        if positions.insert(name, position).is_some() {
            return Err(invalid("checkpoint.duplicate_name", "two targets have this name".into()));
        }
        if Tensor::dense_byte_len(dtype, shape).ok() != Some(bytes.len() as u64) {
            let text = format!("a buffer of {} bytes is not {dtype} {shape:?}", bytes.len());
            return Err(invalid("checkpoint.shape_mismatch", text));
        }
    }
    Ok(positions)
}

fn load_at(
    stored: &[Tensor],
    targets: &mut [Target],
    positions: &HashMap<&str, usize>,
    options: &LoadOptions,
) -> Result<Unmatched> {
    let aliases: HashMap<_, _> = options.aliases.iter().rev().map(|(a, b)| (&**a, &**b)).collect();
    let (mut claims, mut unmatched) = (vec![None; targets.len()], Unmatched::default());
    for tensor in stored {
        let name = tensor.name();
        let Some(&position) = positions.get(aliases.get(name).unwrap_or(&name)) else {
            if !options.is_lenient {
                return Err(mismatch("checkpoint.unknown_name", "it has no target").in_tensor(name));
            }
            unmatched.stored.push(name.to_owned());
            continue;
        };
        let Target { name: target, dtype, shape, .. } = targets[position];
        let (rule, text) = if let Some(first) = claims[position].replace(tensor) {
            ("checkpoint.duplicate_name", format!("'{}' goes to '{target}' too", first.name()))
        } else if tensor.dtype != dtype {
            ("checkpoint.dtype_mismatch", format!("it is {}, and its target {dtype}", tensor.dtype))
        } else if tensor.shape != shape {
            let text = format!("it is {:?}, and its target {shape:?}", tensor.shape);
            ("checkpoint.shape_mismatch", text)
        } else {
            continue;
        };
        return Err(mismatch(rule, text).in_tensor(name));
    }
    for (target, _) in targets.iter().zip(&claims).filter(|(_, claim)| claim.is_none()) {
        if !options.is_lenient {
            let error = mismatch("checkpoint.missing_entry", "no tensor is stored for this target");
            return Err(error.in_tensor(target.name));
        }
        unmatched.targets.push(target.name.to_owned());
    }
    // A read can fail, so all of them come before the first copy.
    let views =
        claims.iter().map(|claim| claim.map(|tensor| to_memory(tensor)?.view()).transpose());
    let views = views.collect::<Result<Vec<_>>>()?;
    for (target, view) in targets.iter_mut().zip(views) {
        view.inspect(|view| target.bytes.copy_from_slice(view));
    }
    Ok(unmatched)
}
