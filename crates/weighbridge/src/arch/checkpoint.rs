//! A checkpoint's tensors, handed out to one component's slots.
//!
//! Nothing leaves here unless it holds values of the expected shape, and whatever no slot asked for
//! is an error, unless it is a module of its own beside the model.

use std::collections::HashSet;

use indexmap::IndexMap;

use super::config::check_shape;
use super::configured::Configured;
use super::operation::Operation;
use super::slots::{Slot, missing, unmapped};
use crate::error::{Error, Result};
use crate::model::{Model, Notes, Tensor, Type, abridged};
use crate::ops;

struct Stored<'a> {
    tensor: &'a Tensor,
    /// In the reference converter's order: file by file, and by name within each.
    position: usize,
    is_used: bool,
}

pub(super) struct Checkpoint<'a> {
    pub part: &'a Configured,
    /// By the names that the rules use.
    tensors: IndexMap<String, Stored<'a>>,
}

impl<'a> Checkpoint<'a> {
    /// One for each of `parts`. `locate` says which has a tensor, and what its rules call that.
    /// Also gives the MTP layers that are left out.
    pub(super) fn divide(
        tensors: Vec<&'a Tensor>,
        parts: &'a [Configured],
        locate: impl Fn(&str) -> (usize, String),
        notes: &mut Notes,
    ) -> Result<(Vec<Self>, Vec<&'a Tensor>)> {
        let mut all =
            Vec::from_iter(parts.iter().map(|part| Self { part, tensors: IndexMap::new() }));
        let (mut left_out, mut unused) = (Vec::new(), Vec::new());
        for (position, tensor) in tensors.into_iter().enumerate() {
            let (index, name) = locate(&tensor.name);
            let Self { part, tensors } = &mut all[index];
            let mut buffers = part.component.unused.iter().chain(&["rotary_emb.inv_freq"]);
            if part.layer_of(&name).is_some_and(|layer| part.dropped_layers.contains(&layer)) {
                unused.push(tensor.name());
                left_out.push(tensor);
            } else if buffers.any(|piece| name.contains(piece)) {
                unused.push(tensor.name());
            } else if let Some(twin) = tensors.get(&name) {
                // A module that several stacks share is saved under each of their names.
                if ops::are_equal(twin.tensor, tensor)? {
                    continue;
                }
                let message = format!("it is the same weight as '{}'", twin.tensor.name);
                return Err(Error::malformed("tensor.duplicate", message).in_tensor(&tensor.name));
            } else {
                tensors.insert(name, Stored { tensor, position, is_used: false });
            }
        }
        if !unused.is_empty() {
            let unused = abridged(&unused, "tensors");
            notes.push(format!("left out what llama.cpp has no use for: {unused}"));
        }
        Ok((all, left_out))
    }

    /// Some savers put `.weight` after a bare parameter.
    fn index_of(&self, name: &str) -> Option<usize> {
        let index = self.tensors.get_index_of(name);
        index.or_else(|| self.tensors.get_index_of(&format!("{name}.weight")))
    }

    pub(super) fn get(&self, name: &str) -> Option<&'a Tensor> {
        Some(self.tensors[self.index_of(name)?].tensor)
    }

    /// The sources of `slot`, and the last of their positions.
    pub(super) fn take(&mut self, slot: &Slot) -> Result<(Vec<Tensor>, usize)> {
        let (mut taken, mut last, mut fault) = (Vec::new(), 0, None);
        let first_step = slot.steps.first().map(|step| step.operation);
        let mut sources = slot.each_source().peekable();
        while let Some((name, shape)) = sources.next() {
            match self.take_one(&name, shape, first_step) {
                Ok((tensor, position)) => {
                    taken.push(tensor);
                    last = last.max(position);
                }
                Err(error) => {
                    fault.get_or_insert(error);
                    // Going on past a missing expert keeps the others from being called unknown.
                    if sources.peek().is_some_and(|(next, _)| self.get(next).is_none()) {
                        break;
                    }
                }
            }
        }
        fault.map_or(Ok((taken, last)), Err)
    }

    fn take_one(
        &mut self,
        name: &str,
        shape: &[u64],
        first_step: Option<Operation>,
    ) -> Result<(Tensor, usize)> {
        let index = self.index_of(name).ok_or_else(|| missing(&self.part.saved_name(name)))?;
        self.tensors[index].is_used = true;
        let Stored { tensor, position, .. } = self.tensors[index];
        // Code may want a table of indices.
        let is_table = matches!(first_step, Some(Operation::Custom { shapes: Some(_), .. }))
            && matches!(tensor.dtype, Type::I32 | Type::I64);
        if tensor.is_plain()
            && !(tensor.dtype.is_float() || tensor.dtype.is_quantized() || is_table)
        {
            let message = format!("it holds {} codes{}, not weights", tensor.dtype, self.scheme());
            return Err(Error::unsupported("arch.packed", message).in_tensor(&tensor.name));
        }
        let mut shape = shape.to_vec();
        if let (Some(Operation::Trim), Some(&rows)) = (first_step, tensor.shape.first()) {
            shape[0] = shape[0].max(rows);
        }
        check_shape(tensor, &shape)?;
        let is_usable =
            tensor.is_plain() || matches!(first_step, Some(Operation::Custom { shapes: None, .. }));
        Ok((if is_usable { tensor.clone() } else { ops::cast(tensor, Type::F32)? }, position))
    }

    /// Takes the modules that training added beside the model, such as a value head. transformers
    /// does not load them either. What is in a layer or in one of the model's modules is left.
    pub(super) fn take_extras(&mut self, can_spare: fn(&str) -> bool) -> Vec<&'a Tensor> {
        fn root(name: &str) -> &str {
            name.split('.').next().unwrap_or(name)
        }
        let used = self.tensors.iter().filter(|(_, stored)| stored.is_used);
        let roots = HashSet::<_>::from_iter(
            used.map(|(name, _)| root(name))
                .chain(self.part.component.outside.iter().map(|name| root(name))),
        );
        let is_extra = |(name, stored): &(&String, &Stored)| {
            !stored.is_used && !roots.contains(root(name)) && can_spare(root(name))
        };
        let extras = self.tensors.iter().enumerate().filter(|(_, entry)| is_extra(entry));
        let extras = Vec::from_iter(extras.map(|(index, _)| index));
        extras.iter().for_each(|&index| self.tensors[index].is_used = true);
        extras.into_iter().map(|index| self.tensors[index].tensor).collect()
    }

    /// An error for each tensor that nothing took.
    pub(super) fn leftovers(&self) -> impl Iterator<Item = Error> {
        let scheme = self.scheme();
        let left = self.tensors.values().filter(|stored| !stored.is_used);
        left.map(move |Stored { tensor, .. }| {
            let is_weight = matches!(tensor.dtype, Type::F32 | Type::F16 | Type::BF16);
            if scheme.is_empty() || (is_weight && !tensor.name.contains("scale")) {
                return unmapped(self.part, &tensor.name);
            }
            let message = format!("it is part of a weight{scheme} that is not decoded");
            Error::unsupported("arch.packed", message).in_tensor(&tensor.name)
        })
    }

    /// Words that name the config's quantization scheme, or none.
    fn scheme(&self) -> String {
        let settings = self.part.config.settings.get("quantization_config");
        let method = settings.and_then(|settings| settings["quant_method"].as_str());
        method.map_or(String::new(), |name| format!(" in the {name} scheme"))
    }
}

pub(super) fn in_reference_order(model: &Model) -> impl Iterator<Item = &Tensor> {
    // A computed tensor counts as being in the file of the one before it.
    let mut file = 0;
    let mut tensors = Vec::from_iter(model.tensors().iter().map(|tensor| {
        file = model.file_of(tensor).unwrap_or(file);
        (file, tensor)
    }));
    tensors.sort_by_key(|&(file, tensor)| (file, tensor.name()));
    tensors.into_iter().map(|(_, tensor)| tensor)
}
