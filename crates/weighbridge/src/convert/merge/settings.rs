//! Whether two models' weights mean the same, and the second under the first's names.
//!
//! Two configs, or two converters' keys, can say the same in different words. So where the words
//! differ and the architecture is known, both are mapped to llama.cpp's keys and those are compared.

use std::collections::BTreeMap;

use serde_json::Value as Json;

use super::vocabulary;
use crate::error::{Error, Result};
use crate::families::{self, REGISTRY};
use crate::model::{Model, Notes, SideFile, Value, abridged};
use crate::{arch, tokenizer};

const ARCHITECTURE: &str = "general.architecture";
/// Pieces of the names of config fields that do not bear on what a weight means.
const BOOKKEEPING: &str = "_name_or_path _version _token_id _attn_implementation architectures \
    auto_map dropout pdrop dtype gradient_checkpointing initializer_range max_position_embeddings \
    tie_word_embeddings unsloth use_cache";

/// A setting, and its values in the first model and the other.
struct Difference {
    name: String,
    values: [Option<String>; 2],
    /// Whether the values are sentences, on why GGUF cannot express the setting.
    is_loss: bool,
}

impl Difference {
    fn new(name: &str, values: [Option<String>; 2]) -> Self {
        Self { name: name.to_owned(), values, is_loss: false }
    }

    fn message(&self) -> String {
        let (name, values) = (&self.name, self.values.each_ref().map(Option::as_deref));
        match values {
            [_, Some(why)] if self.is_loss => format!("{name} differs: here {why}"),
            [Some(why), _] if self.is_loss => format!("{name} differs: in the first model {why}"),
            _ => {
                let [ours, theirs] = values.map(|value| value.unwrap_or("not set"));
                format!("{name} is {theirs} here, and {ours} in the first model")
            }
        }
    }
}

/// `other` with the tensor names and layout of `first`, unless the two cannot be merged.
pub(super) fn aligned(
    first: &Model,
    other: Model,
    options: &arch::Options,
    notes: &mut Notes,
) -> Result<Model> {
    let pair = [first, &other];
    let fields = field_differences(pair)?;
    let (differences, renamed) = match (pair.map(arch::is_mapped), pair.map(arch::has_config)) {
        ([true, true], _) => (between_ggufs(pair, options)?, None),
        ([true, false], [_, true]) => {
            let [checkpoint, gguf] = in_gguf_terms(&other, first)?;
            (key_differences([&gguf, &checkpoint])?, Some(checkpoint))
        }
        ([false, true], [true, _]) => {
            let checkpoint = families::from_gguf(other.clone(), options)
                .map_err(|error| error.with_hint("or name the GGUF first, and write a GGUF"))?;
            (key_differences(in_gguf_terms(first, &other)?.each_ref())?, Some(checkpoint))
        }
        (_, [true, true]) => (between_checkpoints(pair, &fields)?, None),
        (_, [one, another]) => {
            if one || another {
                notes.push("only one model has a config, so their settings are not compared");
            }
            (Vec::new(), None)
        }
    };
    let mut faults = Vec::new();
    let mut lose = |name: &str, error: Error| match options.allow_loss.iter().any(|it| it == name) {
        true => notes.push(format!("the first model's {name} is kept: {error}")),
        false => faults.push(error.with_option("to keep the first model's", "allow_loss", name)),
    };
    for difference in differences {
        let mut error = Error::refused("merge.settings", difference.message());
        if !fields.is_empty() {
            let names = Vec::from_iter(fields.iter().map(|field| field.name.as_str()));
            error =
                error.with_hint(format!("their configs differ in {}", abridged(&names, "fields")));
        }
        lose(&difference.name, error);
    }
    if let Some(fault) = vocabulary::difference(pair) {
        lose("vocabulary", Error::refused("merge.vocabulary", fault));
    }
    for file in pair.iter().flat_map(|model| &model.side_files).filter(|file| has_weights(file)) {
        let bytes = pair.map(|model| model.side_file(&file.name).map(SideFile::read).transpose());
        if !matches!(bytes, [Ok(ours), Ok(theirs)] if ours == theirs || renamed.is_some()) {
            let message = format!("the weights in {} differ, and are not merged", file.name);
            lose("modules", Error::refused("merge.modules", message));
            break;
        }
    }
    Error::all(faults, "differences keep the models from being merged")?;
    Ok(renamed.unwrap_or(other))
}

fn has_weights(file: &SideFile) -> bool {
    [".safetensors", ".bin", ".pt"].iter().any(|ending| file.name.ends_with(ending))
}

/// Both with GGUF's tensors, and with the keys in which they differ.
fn in_gguf_terms(checkpoint: &Model, gguf: &Model) -> Result<[Model; 2]> {
    let mut checkpoint = checkpoint.clone();
    checkpoint.side_files.retain(|file| !tokenizer::is_file(&file.name));
    arch::compare(&REGISTRY, checkpoint, gguf.clone(), &mut Vec::new())
}

fn between_ggufs(pair: [&Model; 2], options: &arch::Options) -> Result<Vec<Difference>> {
    let own_keys = |model: &Model| {
        let (mut own, prefix) = (model.clone(), model.architecture().unwrap_or_default() + ".");
        own.metadata.retain(|key, _| key.starts_with(&prefix) || &**key == ARCHITECTURE);
        own
    };
    let literal = key_differences(pair.map(own_keys).each_ref())?;
    if literal.is_empty() {
        return Ok(literal);
    }
    let checkpoint = families::from_gguf(pair[0].clone(), options);
    match checkpoint.and_then(|checkpoint| in_gguf_terms(&checkpoint, pair[1])) {
        Ok(canonical) => key_differences(canonical.each_ref()),
        Err(_) => Ok(literal),
    }
}

fn between_checkpoints(pair: [&Model; 2], fields: &[Difference]) -> Result<Vec<Difference>> {
    let by_own_name = |field: &Difference| {
        Difference::new(field.name.rsplit('.').next().unwrap_or_default(), field.values.clone())
    };
    if fields.is_empty() {
        return Ok(Vec::new());
    }
    let [Ok([ours, _]), Ok([theirs, _])] = pair.map(|model| in_gguf_terms(model, &Model::new()))
    else {
        return Ok(fields.iter().map(by_own_name).collect());
    };
    // The keys say nothing of a tower, nor all of a setting that GGUF cannot express.
    let is_lossy = ours.metadata.iter().any(|(key, _)| !key.contains('.'));
    let unseen = fields.iter().filter(|field| {
        let is_of_tower =
            field.name.contains("vision_config.") || field.name.contains("audio_config.");
        (is_lossy || is_of_tower) && field.values.iter().all(Option::is_some)
    });
    Ok(key_differences([&ours, &theirs])?.into_iter().chain(unseen.map(by_own_name)).collect())
}

/// Of two models with GGUF's names: their keys, and the tensors that hold RoPE's factors.
fn key_differences(pair: [&Model; 2]) -> Result<Vec<Difference>> {
    let mut all = BTreeMap::<&str, [Option<&Value>; 2]>::new();
    for (side, model) in pair.iter().enumerate() {
        model
            .metadata
            .iter()
            .for_each(|(key, value)| all.entry(key).or_default()[side] = Some(value));
    }
    all.retain(|key, values| {
        let is_alike = match *values {
            [Some(ours), Some(theirs)] => {
                ours == theirs || ours.as_f64().is_some_and(|it| theirs.as_f64() == Some(it))
            }
            _ => false,
        };
        let is_idle = [".context_length", ".vocab_size"].iter().any(|end| key.ends_with(end));
        !is_alike && !is_idle && !key.starts_with("tokenizer.")
    });
    if let Some(values) = all.remove(ARCHITECTURE) {
        all = BTreeMap::from([(ARCHITECTURE, values)]);
    }
    let difference = |(key, values): (&str, [Option<&Value>; 2])| {
        let is_loss = !key.contains('.');
        let shown = |value: &Value| {
            value.as_str().filter(|_| is_loss).map_or_else(|| value.to_string(), str::to_owned)
        };
        Difference { is_loss, ..Difference::new(key, values.map(|value| value.map(shown))) }
    };
    let mut differences = Vec::from_iter(all.into_iter().map(difference));
    for name in ["rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"] {
        // No head has more dimensions, so a larger tensor is not read.
        let small = pair.map(|model| model.get(name).filter(|it| it.elements() <= 1 << 16));
        let [ours, theirs] = small.map(|tensor| tensor.map_or(Ok(Vec::new()), |it| it.to_f32()));
        let (ours, theirs) = (ours?, theirs?);
        let is_apart = |index: &usize| match (ours.get(*index), theirs.get(*index)) {
            (Some(one), Some(other)) => (one - other).abs() > 1e-4 * one.abs(),
            _ => true,
        };
        if let Some(index) = (0..ours.len().max(theirs.len())).find(is_apart) {
            let shown =
                |all: &Vec<f32>| all.get(index).map(|it| format!("{it} for frequency {index}"));
            differences.push(Difference::new("rope_scaling", [&ours, &theirs].map(shown)));
            break;
        }
    }
    Ok(differences)
}

/// The fields in which the configs differ, by their paths. None unless both models have one.
fn field_differences(pair: [&Model; 2]) -> Result<Vec<Difference>> {
    type Fields = BTreeMap<String, [Option<Json>; 2]>;
    fn add(all: &mut Fields, path: &str, json: Json, side: usize) {
        match json {
            Json::Null => {}
            Json::Object(fields) => {
                for (name, value) in fields {
                    // RoPE's scaling depends on the length that the model had at first.
                    if name.starts_with("original_max_")
                        || !BOOKKEEPING.split(' ').any(|piece| name.contains(piece))
                    {
                        add(all, format!("{path}.{name}").trim_start_matches('.'), value, side);
                    }
                }
            }
            value => {
                // 10000 and 10000.0 are one number.
                let value = value.as_f64().map_or(value, Json::from);
                all.entry(path.to_owned()).or_default()[side] = Some(value);
            }
        }
    }
    let (Some(ours), Some(theirs)) = (pair[0].config()?, pair[1].config()?) else {
        return Ok(Vec::new());
    };
    let mut all = Fields::new();
    add(&mut all, "", ours, 0);
    add(&mut all, "", theirs, 1);
    let shown = |value: Json| value.to_string().trim_end_matches(".0").to_owned();
    let differing = all.into_iter().filter(|(_, [ours, theirs])| ours != theirs);
    Ok(differing
        .map(|(name, values)| Difference::new(&name, values.map(|it| it.map(shown))))
        .collect())
}
