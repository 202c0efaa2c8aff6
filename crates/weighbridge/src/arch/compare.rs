//! A checkpoint and a GGUF in the same terms, so that they can be compared.

use super::config::Dim;
use super::export::{self, Weights, replace};
use super::family::Registry;
use super::keys::{self, ARCHITECTURE, KeyReader, are_alike};
use super::mapping::Mapping;
use super::{import, pooling, rope};
use crate::error::Result;
use crate::model::{Losses, Metadata, Model, Value};
use crate::tokenizer;

const PRE: &str = "tokenizer.ggml.pre";

/// `checkpoint` with GGUF's tensors, and `gguf`. Each keeps only the keys in which the two make
/// llama.cpp run differently. Weights and settings that GGUF has no place for keep their names.
pub(crate) fn compare(
    registry: &'static Registry,
    checkpoint: Model,
    mut gguf: Model,
    notes: &mut Vec<String>,
) -> Result<[Model; 2]> {
    let (mapping, mut losses) = (Mapping::of_checkpoint(registry, &checkpoint)?, Losses::default());
    let Weights { mut tensors, metadata: mut keys, towers, left_out } =
        export::weights(&checkpoint, &mapping, false, &mut losses)?;
    tensors.extend(towers.into_iter().chain(left_out).cloned());
    // Joined tensors of other shapes than the checkpoint's are compared as they are.
    if let Ok(unjoined) = import::unjoined(&gguf, &mapping) {
        gguf.take_tensors();
        gguf.extend(unjoined.into_values().map(Ok))?;
    }
    let has_tokenizer = checkpoint.side_files.iter().any(|file| tokenizer::is_file(file.name()));
    if has_tokenizer {
        write_tokenizer(&checkpoint, &mapping, gguf.metadata.string(PRE), &mut keys, &mut losses);
    } else {
        notes.push("the checkpoint has no tokenizer to compare".into());
    }
    let mut checkpoint = replace(checkpoint, tensors, keys, Vec::new())?;

    let pair = [&checkpoint, &gguf];
    // Keys that no config gives are compared as they are.
    let [mut ours, mut theirs] = match pair.map(|model| canonical_keys(registry, model)) {
        [Ok(ours), Ok(theirs)] => [ours, theirs],
        _ => pair.map(|model| own_keys(&model.metadata)),
    };
    for (key, value) in checkpoint.metadata.iter().filter(|(key, _)| key.starts_with("tokenizer."))
    {
        let other = gguf.metadata.get(key);
        if !tokenizes_alike(key, value, other, &gguf.metadata) {
            ours.set(key, value.clone());
            other.into_iter().for_each(|other| theirs.set(key, other.clone()));
        }
    }
    for (key, value) in gguf.metadata.iter().filter(|_| has_tokenizer) {
        if key.starts_with("tokenizer.chat_template") && checkpoint.metadata.get(key).is_none() {
            theirs.set(key, value.clone());
        }
    }
    let is_shared = |key: &str, value: &Value| theirs.get(key).is_some_and(|v| are_alike(value, v));
    let shared = ours.iter().filter(|(key, value)| is_shared(key, value));
    for key in Vec::from_iter(shared.map(|(key, _)| key.to_owned())) {
        ours.remove(&key);
        theirs.remove(&key);
    }
    losses.lost.into_iter().for_each(|(setting, effect)| ours.set(setting, effect));
    (checkpoint.metadata, gguf.metadata) = (ours, theirs);
    Ok([checkpoint, gguf])
}

/// A tokenizer that does not convert is a loss. `their_pre` stands in for an unknown pre-tokenizer.
fn write_tokenizer(
    checkpoint: &Model,
    mapping: &Mapping,
    their_pre: Option<&str>,
    keys: &mut Metadata,
    losses: &mut Losses,
) {
    let mut write =
        |pre| tokenizer::write(checkpoint, &mapping.tokenizer_target(pre)?, keys, losses);
    if let Err(error) = write(None).or_else(|_| write(their_pre)) {
        losses.lose("tokenizer", error.without_hints().to_string());
    }
}

/// Whether `theirs`, a key of the GGUF that has `all`, acts as `ours` does. Converters differ in
/// which optional keys they write.
fn tokenizes_alike(key: &str, ours: &Value, theirs: Option<&Value>, all: &Metadata) -> bool {
    let (model, pre) = (all.string("tokenizer.ggml.model"), all.string(PRE).unwrap_or("default"));
    let default = |is_on: bool| ours.as_bool() == Some(is_on);
    match (key.trim_start_matches("tokenizer.").trim_start_matches("ggml."), theirs) {
        ("pre", _) => {
            model != Some("gpt2")
                || ours.as_str().is_some_and(|ours| tokenizer::splits_alike(ours, pre))
        }
        (_, Some(theirs)) => are_alike(ours, theirs),
        ("add_bos_token", None) => {
            default(model != Some("gpt2") || tokenizer::starts_by_default(pre))
        }
        ("add_eos_token", None) => model == Some("bert") || default(false),
        ("add_space_prefix", None) => model != Some("llama") || default(true),
        ("model" | "tokens" | "token_type" | "scores" | "merges", None) => false,
        ("bos_token_id" | "eos_token_id", None) => model == Some("bert"),
        (name, None) => !name.starts_with("chat_template"),
    }
}

/// The architecture's name and the keys under it.
fn own_keys(metadata: &Metadata) -> Metadata {
    let prefix = format!("{}.", metadata.string(ARCHITECTURE).unwrap_or_default());
    let mut own = metadata.clone();
    own.retain(|key, _| key.starts_with(&prefix) || &**key == ARCHITECTURE);
    own
}

/// The keys of the mapped `model` as we would write them, so that two ways to say the same agree.
fn canonical_keys(registry: &'static Registry, model: &Model) -> Result<Metadata> {
    let asked = Default::default();
    let keys @ KeyReader { architecture, .. } = KeyReader::new(&model.metadata, &asked);
    let mut mapping = Mapping::of_gguf(registry, model, keys)?;
    for part in &mut mapping.parts {
        // This confirms the number of layers, which sizes the keys.
        part.slots(model.tensors().len())?;
        if !part.component.rope.is_empty() {
            part.config.settings.set("head_dim", part.config.dim(Dim::HeadSize)?);
        }
    }
    mapping.read_attention(model, keys)?;
    pooling::read(keys, mapping.text())?;
    let mut canonical = Metadata::new();
    canonical.set(ARCHITECTURE, architecture);
    mapping.write_keys(false, &mut canonical, &mut Losses::default())?;
    let pooling = format!("{architecture}.pooling_type");
    let pooling =
        model.metadata.iter().filter(|&(key, value)| key == pooling && value.as_u64() != Some(0));
    for (key, value) in keys::unapplied(keys, &canonical).into_iter().chain(pooling) {
        canonical.set(key, value.clone());
    }
    canonical.retain(|key, value| !rope::is_idle_key(key, value));
    Ok(canonical)
}
