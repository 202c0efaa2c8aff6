//! mlx-lm's adapters: `adapters.safetensors`, with an `adapter_config.json` of its own kind.

use super::adapter::{Adapter, Update, floats, matrix_of, not_implemented};
use super::peft::CONFIG;
use super::suffixed::pairs;
use crate::error::{Error, Result};
use crate::model::{Model, Settings, limits};
use crate::ops::{self, Lines};

/// What mlx-lm calls a layer's experts.
const STACKS: [&str; 3] = [".switch_mlp.", ".experts.switch_glu.", ".experts."];

pub(super) fn is_mlx(model: &Model) -> Result<bool> {
    let config = Settings::read(model, CONFIG)?;
    Ok(config.get("lora_parameters").is_some() && config.get("peft_type").is_none())
}

/// The config's other settings are the trainer's, and mlx-lm does not read them to load an adapter.
pub(super) fn read(model: &Model, scale: f32) -> Result<Adapter> {
    let config = Settings::read(model, CONFIG)?;
    let kind = config.text("fine_tune_type").unwrap_or("lora");
    if !["lora", "dora"].contains(&kind) {
        let error = not_implemented("fine_tune_type", &format!("this MLX adapter is '{kind}'"));
        return Err(error.with_hint("make a model of it with mlx_lm.fuse, and convert that"));
    }
    let own = config.get("lora_parameters").and_then(|parameters| parameters["scale"].as_f64());
    let own = own.ok_or_else(|| {
        Error::malformed("lora.config", "it has no scale").at_key("lora_parameters").in_file(CONFIG)
    })?;
    let scale = |_| Ok(f64::from(scale) * own);
    // A tied head is the embeddings' own module in MLX.
    let mut adapter = Adapter { keeps_tie: true, ..Adapter::default() };
    let mut used = 0;
    for (module, a, b) in pairs(model)? {
        let (a, b) = (floats(a)?, floats(b)?);
        used += 2;
        let stack = STACKS.iter().find_map(|stack| module.split_once(stack));
        if let (Some((block, projection)), &[experts, _, rank]) = (stack, &b.shape[..]) {
            limits::EXPERTS.check(experts).map_err(|error| error.in_tensor(&b.name))?;
            let a = a.reshaped(&[experts, rank, a.row_len()])?;
            for expert in 0..experts {
                let target = format!("{block}.experts.{expert}.{projection}.weight");
                let factors = (matrix_of(&b, expert)?, matrix_of(&a, expert)?);
                adapter.updates.push(Update::new(target, factors, scale)?);
            }
            continue;
        }
        // The product is `[in, out]`, which for embeddings is how they are stored.
        let is_embedding = module.ends_with("embed_tokens") || module.ends_with("wte");
        let factors =
            if is_embedding { (a, b) } else { (ops::transpose(&b)?, ops::transpose(&a)?) };
        let mut update = Update::new(format!("{module}.weight"), factors, scale)?;
        update.is_embedding = is_embedding;
        if kind == "dora" || config.is_on("use_dora") {
            let lengths = model.tensor(&format!("{module}.m"))?;
            update.lengths = Some((update.checked_lengths(lengths)?, Lines::Rows));
            used += 1;
        }
        adapter.updates.push(update);
    }
    if used < model.tensors().len() {
        let message = "it has tensors that are no piece of a LoRA or DoRA update of MLX";
        return Err(Error::unsupported("lora.tensor", message));
    }
    Ok(adapter)
}
