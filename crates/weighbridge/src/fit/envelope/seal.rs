//! Gathering what a target cannot hold, and either enclosing it or saying that it is left out.

use super::tensor::{Annotated, Wrapped};
use super::value::{self, Blob, Entry};
use super::{EnclosedFile, Envelope, KEY, VERSION, check_size, fingerprint};
use crate::error::{Error, Result};
use crate::format::{Writable, abridged};
use crate::model::{Metadata, Model, SideFile, Tensor, Type, Value, limits};

/// Builds the envelope for one output. Tensors go through it first, then the model.
pub(crate) struct Sealer<'a> {
    container: &'a dyn Writable,
    /// Otherwise what it would hold is listed in the notes.
    is_enabled: bool,
    envelope: Envelope,
}

impl<'a> Sealer<'a> {
    pub(crate) fn new(container: &'a dyn Writable, is_wanted: bool) -> Self {
        let has_place = container.stored_value(&KEY.into(), &"{}".into()).is_some();
        Self { container, is_enabled: is_wanted && has_place, envelope: Envelope::default() }
    }

    pub(crate) fn is_enabled(&self) -> bool {
        self.is_enabled
    }

    /// `tensor` as the container holds it, with its own values, type and name. Attributes, a rank
    /// of 0 and other formats' leftovers are set aside if need be. The error is the container's.
    pub(crate) fn admit(&mut self, tensor: &Tensor) -> Result<Tensor> {
        let mut admitted = tensor.clone();
        let mut aside = Annotated { name: tensor.name().to_owned(), ..Annotated::default() };
        let own_prefix = format!("{}.", self.container.format()).replace("-stream", "");
        let mut foreign = tensor.leftovers.clone();
        foreign.retain(|key, _| !key.starts_with(&own_prefix));
        aside.leftovers = value::entries(&foreign);

        let mut verdict = self.container.check_tensor(&admitted);
        if verdict.is_err() && !admitted.attributes.is_empty() {
            aside.attributes = value::entries(&std::mem::take(&mut admitted.attributes));
            verdict = self.container.check_tensor(&admitted);
        }
        if verdict.is_err() && admitted.shape.is_empty() && admitted.is_plain() {
            (admitted.shape, aside.scalar) = (vec![1], true);
            verdict = self.container.check_tensor(&admitted);
        }
        verdict?;
        if aside.scalar || !aside.attributes.is_empty() || !aside.leftovers.is_empty() {
            self.envelope.annotated.push(aside);
        }
        Ok(admitted)
    }

    /// The bytes of `tensor` as a vector of `u8`, under its own name if the container takes that.
    pub(crate) fn wrap(&mut self, tensor: &Tensor) -> Result<Tensor> {
        // GGUF's only bytes are signed.
        let unsigned = self.container.check_tensor(&Tensor::new("bytes", Type::U8, &[1], [0])?);
        let byte = unsigned.map_or(Type::I8, |()| Type::U8);
        let wrap_as = |name: &str| -> Result<_> {
            let (wrapped, vector) = Wrapped::new(tensor, name)?;
            Ok((wrapped, vector.with_data(vector.data()?.clone().with_dtype(byte))))
        };
        let (mut wrapped, mut vector) = wrap_as(tensor.name())?;
        if self.container.check_tensor(&vector).is_err() {
            let name = format!("weighbridge.wrapped.{}", self.envelope.wrapped.len());
            (wrapped, vector) = wrap_as(&name)?;
        }
        self.container.check_tensor(&vector)?;
        self.envelope.wrapped.push(wrapped);
        Ok(vector)
    }

    /// Leaves `model` with only keys that the container holds, and with side files only if they
    /// are written `beside` it. A model that may be sharded cannot count on the stored order.
    pub(crate) fn seal(mut self, model: &mut Model, beside: bool, may_shard: bool) -> Result<()> {
        if model.metadata.get(KEY).is_some() {
            return Err(Error::invalid("this key is reserved").at_key(KEY));
        }
        let key_order = Vec::from_iter(model.metadata.iter().map(|(key, _)| key.to_owned()));
        let left_out = self.divide_keys(&mut model.metadata);
        let is_homeless =
            |file: &mut SideFile| !beside && !self.container.holds_side_file(&file.name);
        let side_files = Vec::from_iter(model.side_files.extract_if(.., is_homeless));
        if !self.is_enabled {
            let annotated = self.envelope.annotated.iter();
            note(model, "keys left out", left_out.iter().map(String::as_str));
            note(model, "side files left out", side_files.iter().map(|file| file.name()));
            let scalars = annotated.clone().filter(|aside| aside.scalar);
            note(model, "scalars stored with shape [1]", scalars.map(|aside| aside.name.as_str()));
            let described = annotated
                .filter(|aside| !aside.attributes.is_empty() || !aside.leftovers.is_empty());
            note(model, "attributes left out of", described.map(|aside| aside.name.as_str()));
            return Ok(());
        }

        if let Some(fault) = &model.provenance.envelope_fault {
            let message = format!(
                "the keys and files in the source's envelope (Weighbridge's extra \
                 metadata) would be lost: {fault}"
            );
            return Err(Error::refused("envelope.ignored", message)
                .with_switch("to do without them", "no_envelope"));
        }
        let mut envelope = self.envelope;
        // In base64 they would pass every format's limit, so they are not even read.
        let enclosed = side_files.iter().map(|file| file.data.len).fold(0, u64::saturating_add);
        limits::HEADER.check(enclosed.saturating_mul(4) / 3).map_err(|_| {
            Error::over_limit(
                "envelope.size",
                "the side files (config, tokenizer and so on) are too large for one file's \
                 header",
            )
            .with_hint("write a folder, which keeps them beside the weights")
            .with_switch("to leave them out", "no_envelope")
        })?;
        for file in side_files {
            if !SideFile::is_side_file(&file.name) {
                let message = "a file of this name cannot be embedded in the output's metadata";
                return Err(Error::refused("envelope.side_file", message).in_file(&file.name));
            }
            envelope.side_files.push(EnclosedFile { base64: Blob(file.read()?), name: file.name });
        }
        if model.provenance.is_ordered {
            let is_reordered = self.container.tensor_order().is_some_and(|order| {
                may_shard || !model.tensors().is_sorted_by(|a, b| order(a, b).is_le())
            });
            if is_reordered {
                envelope.tensor_order =
                    model.tensors().iter().map(|tensor| tensor.name().to_owned()).collect();
            }
            if key_order.len() > 1 && !(self.container.keeps_key_order() && left_out.is_empty()) {
                envelope.key_order = key_order;
            }
        }
        if to_text(&envelope) != to_text(&Envelope::default()) {
            if !model.provenance.is_ordered && self.container.tensor_order().is_none() {
                sort_by_name(model)?;
                envelope.keys.sort_by_cached_key(|key| key.name.to_string());
            }
            (envelope.version, envelope.ordered) = (VERSION, model.provenance.is_ordered);
            envelope.tensors = fingerprint(model);
            let text = to_text(&envelope);
            check_size(&text)?;
            model.metadata.set(KEY, text);
        }
        Ok(())
    }

    /// Replaces each value by its stored form, and returns the keys that have none.
    fn divide_keys(&mut self, metadata: &mut Metadata) -> Vec<String> {
        let mut left_out = Vec::new();
        for (key, value) in std::mem::take(metadata).entries() {
            let is_recoverable =
                |stored: &Value| value::narrow(stored, &value.type_name()).as_ref() == Some(value);
            match self.container.stored_value(key, value) {
                Some(stored) if stored == *value || !self.is_enabled => {
                    metadata.insert(key.clone(), stored);
                }
                Some(stored) if is_recoverable(&stored) => {
                    self.envelope.keys.push(Entry::type_of(key, value));
                    metadata.insert(key.clone(), stored);
                }
                _ => {
                    self.envelope.keys.push(Entry::whole(key, value));
                    left_out.push(key.to_string());
                }
            }
        }
        left_out
    }
}

/// The envelope is about to say that this file's order means nothing, so other formats will not
/// keep it. Only a fixed order lets the file come back from them byte for byte.
fn sort_by_name(model: &mut Model) -> Result<()> {
    let mut keys = Vec::from_iter(model.metadata.entries());
    keys.sort_unstable_by(|a, b| a.0.cmp(b.0));
    let mut sorted = Metadata::new();
    keys.into_iter().for_each(|(key, value)| _ = sorted.insert(key.clone(), value.clone()));
    model.metadata = sorted;
    let mut tensors = model.take_tensors();
    tensors.sort_unstable_by(|a, b| a.name().cmp(b.name()));
    model.extend(tensors.into_iter().map(Ok))
}

fn to_text(envelope: &Envelope) -> String {
    serde_json::to_string(envelope).expect("an envelope has only string keys")
}

fn note<'a>(model: &mut Model, what: &str, names: impl Iterator<Item = &'a str>) {
    let list = abridged(&Vec::from_iter(names.map(str::to_owned)));
    if !list.is_empty() {
        model.notes.push(format!("{what}: {list}"));
    }
}
