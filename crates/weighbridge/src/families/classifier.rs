//! What the encoders that classify or rerank text share. llama.cpp calls their pooling "rank".

use serde_json::Value as Json;

use super::shared::*;

pub(super) const POOLING_KEY: &str = "pooling_type";
pub(super) const RANK_POOLING: u32 = 4;
pub(super) const LABELS_KEY: &str = "classifier.output_labels";
pub(super) const ACTIVATION_KEY: &str = "classifier.activation";

pub(super) const LABELS: Dim = Computed(|config, _| match config.settings.object("id2label") {
    Some(labels) if !labels.0.is_empty() => Ok(labels.0.len() as u64),
    _ => config.settings.size_or("num_labels", 2),
});
pub(super) const LABEL_FIELDS: &[Field] = &[Mapped(&["id2label", "num_labels"])];
pub(super) const SCORES: Rule = rule("classifier", "cls.output", &[LABELS, Hidden]).biased();

/// llama.cpp takes the number of scores from the labels.
pub(super) fn write_labels(config: &Config, keys: &mut KeyWriter) -> Result<()> {
    let named = config.settings.object("id2label").unwrap_or_default();
    let label = |id: u64| named.text(&id.to_string()).map_or(format!("LABEL_{id}"), String::from);
    let labels = Vec::from_iter((0..config.dim(LABELS)?).map(label));
    keys.set(LABELS_KEY, Array::from_iter(labels.iter().map(String::as_str)));
    keys.set(POOLING_KEY, RANK_POOLING);
    Ok(())
}

pub(super) fn read_labels(keys: KeyReader, config: &mut Config) -> Result<()> {
    let labels = keys.get(LABELS_KEY, |labels| {
        let text = |label| String::from_utf8_lossy(label).into_owned();
        Some(Vec::from_iter(labels.as_array()?.strings()?.map(text)))
    })?;
    let labels = labels.unwrap_or_else(|| vec!["LABEL_0".into()]).into_iter().enumerate();
    let by_id = labels.clone().map(|(id, label)| (id.to_string(), label));
    config.settings.set("id2label", Json::from_iter(by_id));
    config.settings.set("label2id", Json::from_iter(labels.map(|(id, label)| (label, id))));
    Ok(())
}

pub(super) fn ranks(keys: KeyReader) -> Result<bool> {
    Ok(keys.count(POOLING_KEY)? == Some(RANK_POOLING.into()))
}
