//! Granite: Llama with four multipliers.

use super::llama::{LLAMA, LLAMA_KEYS};
use super::shared::*;

pub(super) const GRANITE: Family = Family {
    name: "granite",
    classes: &["GraniteForCausalLM"],
    components: &[Component {
        model_type: "granite",
        keys: &[
            SIZE_KEYS,
            DECODER_KEYS,
            LLAMA_KEYS,
            &[
                Real("attention.scale", "attention_multiplier"),
                Real("embedding_scale", "embedding_multiplier"),
                Real("residual_scale", "residual_multiplier"),
                Real("logit_scale", "logits_scaling"),
            ],
        ],
        read: read_granite,
        ..LLAMA.components[0]
    }],
    tokenizer: &[Capability::PreTokenizerName("refact")],
    ..LLAMA
};

fn read_granite(_: &Model, keys: KeyReader, config: &mut Config) -> Result<()> {
    // This is llama.cpp's switch for Granite's rope, which transformers' class always has.
    keys.get("rope.scaling.finetuned", |is_on| Value::as_bool(is_on).filter(|&is_on| is_on))?;
    let usual_attention = (config.dim(HeadSize)? as f64).sqrt().recip();
    let usual = [
        ("attention_multiplier", usual_attention),
        ("embedding_multiplier", 1.0),
        ("residual_multiplier", 1.0),
    ];
    for (setting, usual) in usual {
        let stated = config.settings.real(setting)?.filter(|&stated| stated != 0.0);
        config.settings.set(setting, stated.unwrap_or(usual));
    }
    Ok(())
}
