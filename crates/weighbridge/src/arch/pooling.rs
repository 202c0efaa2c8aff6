//! A sentence-transformers model's pooling, from its `modules.json` and back.

use serde_json::json;

use super::config::{Config, Dim};
use super::keys::{KeyReader, KeyWriter};
use crate::error::{Error, ErrorKind, Result};
use crate::model::{Losses, Model, Settings, SideFile, Value, json_file};

const MODULES: &str = "modules.json";
const KEY: &str = "pooling_type";
/// Our own key, for the way back. llama.cpp normalizes embeddings unless its caller says otherwise.
const NORMALIZE_KEY: &str = "pooling_normalize";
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

/// Whether a side file describes the pooling.
pub(super) fn is_file(name: &str) -> bool {
    name == MODULES || name.ends_with("_Pooling/config.json")
}

pub(super) fn write(model: &Model, keys: &mut KeyWriter, losses: &mut Losses) -> Result<()> {
    let Some(file) = model.side_file(MODULES) else { return Ok(()) };
    let (mut pools, mut normalizes) = (false, false);
    for module in file.json::<Vec<Module>>()? {
        match module.r#type.rsplit('.').next() {
            Some("Transformer") => {}
            Some("Normalize") => normalizes = true,
            Some("Pooling") => {
                write_mode(model, &module, keys, losses)?;
                pools = true;
            }
            _ => losses.lose("modules", format!("llama.cpp does not run {}", module.r#type)),
        }
    }
    if pools && !normalizes {
        keys.set(NORMALIZE_KEY, false);
        losses.notes.push("this model does not normalize its embeddings: tell llama.cpp not to");
    }
    Ok(())
}

fn write_mode(
    model: &Model,
    module: &Module,
    keys: &mut KeyWriter,
    losses: &mut Losses,
) -> Result<()> {
    let name = format!("{}/config.json", module.path);
    let Some(file) = model.side_file(&name) else {
        let message = format!("{MODULES} names this file, but it is missing");
        return Err(Error::new(ErrorKind::NotFound, message)
            .with_rule("arch.config")
            .in_file(name));
    };
    let pooling: Settings = file.json()?;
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
    // Zero is no pooling. Higher numbers are for rerankers.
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
