//! What people ask of an adapter. It is told without a base, and of kinds that we cannot merge too.

use std::collections::BTreeSet;

use serde::Serialize;
use serde_json::Value as Json;

use super::{mlx, peft, suffixed};
use crate::error::Result;
use crate::model::{Model, Settings, Tensor};

/// An adapter's size and origin.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct AdapterOverview {
    /// Each rank that occurs, in rising order.
    pub ranks: Vec<u64>,
    /// Its alpha, if it states one for all modules.
    pub alpha: Option<f64>,
    /// The model that it says it was trained on.
    pub base: Option<String>,
}

impl AdapterOverview {
    /// That of `model`, or of the adapter in its folder. `None` if there is no adapter.
    pub(crate) fn of(model: &Model) -> Result<Option<Self>> {
        let model = model.provenance.adapter.as_deref().unwrap_or(model);
        let model = &model.clone().with_neighbours();
        let shown = BTreeSet::from_iter(model.tensors().iter().filter_map(rank_of));
        let is_configured = peft::is_peft(model) || (!shown.is_empty() && mlx::is_mlx(model)?);
        if shown.is_empty() && !is_configured && !suffixed::is_gguf_adapter(model) {
            return Ok(None);
        }
        // The config knows better: MLX turns its factors, and PEFT joins those of experts.
        let config = Settings::read(model, peft::CONFIG)?;
        let own = config.get("r").or(config.get("lora_parameters").map(|it| &it["rank"]));
        let patterns = config.object("rank_pattern").unwrap_or_default();
        let stated = own.into_iter().chain(patterns.0.values()).filter_map(Json::as_u64);
        let stated = BTreeSet::from_iter(stated);
        let keys =
            ["general.base_model.0.repo_url", "general.base_model.0.name", "ss_sd_model_name"];
        let keyed = keys.iter().find_map(|key| model.metadata.string(key)).map(str::to_owned);
        Ok(Some(Self {
            ranks: Vec::from_iter(if stated.is_empty() { shown } else { stated }),
            alpha: config
                .get("lora_alpha")
                .and_then(Json::as_f64)
                .or(suffixed::stated_alpha(model)?),
            base: peft::base_name(model)?.or(keyed),
        }))
    }
}

/// The rank, if `tensor` is the factor of a pair that shows it.
fn rank_of(tensor: &Tensor) -> Option<u64> {
    let downs = [".lora_A.", ".lora_embedding_A", ".lora_down.", ".lora.down."];
    match tensor.name() {
        name if name.ends_with(".lora_b") => tensor.shape.last().copied(),
        name if downs.iter().any(|down| name.contains(down)) => tensor.shape.first().copied(),
        _ => None,
    }
}
