//! A sentence-transformers model's pooling, from its `modules.json` and back.

use serde_json::json;

use super::config::{Config, Dim, check_shape};
use super::keys::{KeyReader, KeyWriter};
use crate::error::{Error, ErrorKind, Result};
use crate::format;
use crate::io::Source;
use crate::model::{Format, Losses, Model, Settings, SideFile, Tensor, Value, json_file};

const MODULES: &str = "modules.json";
const KEY: &str = "pooling_type";
/// Our own key, for the way back. llama.cpp normalizes embeddings unless its caller says otherwise.
const NORMALIZE_KEY: &str = "pooling_normalize";
const RANK: u64 = 4;
/// GGUF's number, the flag of older pooling configs and the name in newer ones.
const MODES: [(u32, &str, &str); 3] = [
    (1, "pooling_mode_mean_tokens", "mean"),
    (2, "pooling_mode_cls_token", "cls"),
    (3, "pooling_mode_lasttoken", "lasttoken"),
];

#[derive(serde::Deserialize)]
struct Module {
    path: String,
    r#type: String,
}

impl Module {
    fn file<'a>(&self, model: &'a Model, name: &str) -> Result<&'a SideFile> {
        let name = format!("{}/{name}", self.path);
        model.side_file(&name).ok_or_else(|| {
            let message = format!("{MODULES} names this file, but it is missing");
            Error::new(ErrorKind::NotFound, message).with_rule("arch.config").in_file(&name)
        })
    }
}

/// Whether a side file describes the pooling.
pub(super) fn is_file(name: &str) -> bool {
    name == MODULES || name.ends_with("_Pooling/config.json") || name.contains("_Dense/")
}

pub(super) fn write(model: &Model, keys: &mut KeyWriter, losses: &mut Losses) -> Result<()> {
    write_modules(model, &[], keys, losses).map(drop)
}

/// Likewise, where llama.cpp runs one or two dense modules. Gives their matrices.
pub(super) fn write_with_dense(
    model: &Model,
    keys: &mut KeyWriter,
    losses: &mut Losses,
) -> Result<Vec<Tensor>> {
    let matrices = write_modules(model, &["dense_2", "dense_3"], keys, losses)?;
    let width = keys.get("embedding_length").and_then(Value::as_u64).unwrap_or(0);
    let inner = matrices.first().map_or(width, |first| first.shape[0]);
    let shapes = [[inner, width], [width, inner]];
    matrices.iter().zip(shapes).try_for_each(|(matrix, shape)| check_shape(matrix, &shape))?;
    if matrices.len() == 1 {
        keys.set_size("embedding_length_out", inner)?;
        // ColBERT projects each token, and its architectures read no other size.
        if keys.get(KEY).is_none() {
            return Ok(matrices);
        }
    }
    for matrix in &matrices {
        let name = matrix.name().trim_end_matches(".weight");
        keys.set_size(&format!("{name}_feat_in"), matrix.shape[1])?;
        keys.set_size(&format!("{name}_feat_out"), matrix.shape[0])?;
    }
    Ok(matrices)
}

/// The matrices of the dense modules, as many as there are `names` for.
fn write_modules(
    model: &Model,
    names: &[&str],
    keys: &mut KeyWriter,
    losses: &mut Losses,
) -> Result<Vec<Tensor>> {
    let Some(file) = model.side_file(MODULES) else { return Ok(Vec::new()) };
    let (mut pools, mut normalizes, mut matrices) = (false, false, Vec::new());
    for module in file.json::<Vec<Module>>()? {
        match module.r#type.rsplit('.').next() {
            Some("Transformer") => {}
            // A reranker's family has made its scores part of the model.
            Some("LogitScore") if keys.get(KEY).and_then(Value::as_u64) == Some(RANK) => {}
            Some("Normalize") => normalizes = true,
            Some("Pooling") => {
                write_mode(model, &module, keys, losses)?;
                pools = true;
            }
            Some("Dense") if !normalizes && matrices.len() < names.len() => {
                let name = format!("{}.weight", names[matrices.len()]);
                matrices.push(dense_matrix(model, &module, losses)?.renamed(&name));
            }
            _ => losses.lose("modules", format!("llama.cpp does not run {}", module.r#type)),
        }
    }
    if pools && !normalizes {
        keys.set(NORMALIZE_KEY, false);
        losses.notes.push("this model does not normalize its embeddings: tell llama.cpp not to");
    }
    Ok(matrices)
}

fn dense_matrix(model: &Model, module: &Module, losses: &mut Losses) -> Result<Tensor> {
    let settings: Settings = module.file(model, SideFile::CONFIG)?.json()?;
    let file = module.file(model, SideFile::MODULE_WEIGHTS[0])?;
    let source = Source::memory(file.name(), file.read()?);
    let weights = format::container(Format::SAFETENSORS).read(&source)?;
    let is_linear = settings.text("activation_function").is_some_and(|it| it.ends_with("Identity"));
    if !is_linear || weights.tensors().len() > 1 || settings.is_on("use_residual") {
        losses.lose("modules", format!("llama.cpp runs only the matrix of {}", module.path));
    }
    let matrix = weights.tensor("linear.weight").map_err(|error| error.in_file(file.name()))?;
    let shape = [settings.size("out_features")?, settings.size("in_features")?];
    check_shape(matrix, &shape).map_err(|error| error.in_file(file.name()))?;
    Ok(matrix.clone())
}

fn write_mode(
    model: &Model,
    module: &Module,
    keys: &mut KeyWriter,
    losses: &mut Losses,
) -> Result<()> {
    let pooling: Settings = module.file(model, SideFile::CONFIG)?.json()?;
    let flags =
        pooling.0.iter().filter(|&(name, on)| name.starts_with("pooling_mode_") && on == true);
    let chosen: Vec<_> =
        flags.map(|(name, _)| &**name).chain(pooling.text("pooling_mode")).collect();
    match MODES.iter().find(|&&(_, flag, name)| chosen == [flag] || chosen == [name]) {
        Some(&(number, ..)) => keys.set(KEY, number),
        None => losses.lose("pooling_mode", "llama.cpp pools by mean, first token or last token"),
    }
    Ok(())
}

/// The side files that describe the pooling, if the keys name one.
pub(super) fn read(keys: KeyReader, config: &Config) -> Result<Vec<SideFile>> {
    // A classifier's family has read its own pooling.
    if config.settings.get("id2label").is_some() && keys.count(KEY)? == Some(RANK) {
        return Ok(Vec::new());
    }
    // Zero is no pooling.
    let number = keys.get(KEY, |number| number.as_u64().filter(|&n| n <= MODES.len() as u64))?;
    let normalizes = keys.get(NORMALIZE_KEY, Value::as_bool)?.unwrap_or(true);
    if number.unwrap_or(0) == 0 {
        return Ok(Vec::new());
    }
    let mut pooling = Settings::default();
    pooling.set("word_embedding_dimension", config.dim(Dim::Hidden)?);
    MODES.iter().for_each(|&(own, flag, _)| pooling.set(flag, number == Some(own.into())));
    let modules = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")];
    let module = |(index, (path, class)): (usize, &(&str, &str))| {
        let class = format!("sentence_transformers.models.{class}");
        json!({"idx": index, "name": index.to_string(), "path": path, "type": class})
    };
    let modules = modules[..2 + usize::from(normalizes)].iter().enumerate().map(module);
    let modules = Vec::from_iter(modules);
    Ok(vec![json_file(MODULES, &modules), json_file("1_Pooling/config.json", &pooling.0)])
}
