//! Meta's and Mistral's `params.json` as a `config.json`.
//!
//! Each setting is carried, told by the tensors, or refused. What Meta's file leaves unsaid is
//! filled in as transformers' `convert_llama_weights_to_hf.py` does for each release.

use serde_json::{Value as Json, json};

use crate::error::{Error, Result};
use crate::model::{Model, Settings};

pub(super) const FILE: &str = "params.json";

/// Settings that only change their name.
const RENAMED: [(&str, &str); 8] = [
    ("dim", "hidden_size"),
    ("n_layers", "num_hidden_layers"),
    ("n_heads", "num_attention_heads"),
    ("n_kv_heads", "num_key_value_heads"),
    ("head_dim", "head_dim"),
    ("norm_eps", "rms_norm_eps"),
    ("rope_theta", "rope_theta"),
    ("tied_embeddings", "tie_word_embeddings"),
];
/// Those that are read below, told by the tensors, or no concern of the text model.
const OTHERS: &str = "max_position_embeddings max_seq_len sliding_window moe yarn llama_4_scaling \
                      use_scaled_rope vocab_size hidden_dim multiple_of ffn_dim_multiplier \
                      quantization causal max_batch_size vision_encoder";

fn fault(name: &str, problem: impl Into<String>) -> Error {
    Error::unsupported("arch.config", problem).at_key(name).in_file(FILE)
}

/// Refuses a `config.json` that describes another model than the `params.json` beside it, in the
/// settings that no shape confirms.
pub(super) fn check_against(model: &Model, config: &Json) -> Result<()> {
    let (params, text) =
        (Settings::read(model, FILE)?, config.get("text_config").unwrap_or(config));
    for (own, usual) in RENAMED {
        let theirs = text[usual].as_f64().or(text["rope_parameters"][usual].as_f64());
        if let (Some(ours), Some(theirs)) = (params.get(own).and_then(Json::as_f64), theirs)
            && ours != theirs
        {
            let problem = format!("it is {ours}, but config.json has {theirs} for {usual}");
            return Err(fault(own, problem).with_hint("remove the file that is wrong"));
        }
    }
    Ok(())
}

pub(super) fn to_config(model: &mut Model) -> Result<Json> {
    let params = Settings::read(model, FILE)?;
    for (name, value) in &params.0 {
        let mut known = RENAMED.iter().map(|row| row.0).chain(OTHERS.split(' '));
        let is_off = value.is_null() || value == false;
        if (name == "causal" && value == false) || !(is_off || known.any(|known| known == name)) {
            return Err(fault(name, format!("{value} is not supported, and may change the model"))
                .with_hint("put a config.json for transformers beside the weights"));
        }
    }
    let mut needed = ["dim", "n_layers", "n_heads", "norm_eps"].into_iter();
    if let Some(name) = needed.find(|name| !params.is_on(name)) {
        return Err(fault(name, "this must be a number above zero"));
    }
    let rows = |name: &str| model.get(name).and_then(|tensor| tensor.shape.first().copied());
    let width = ["w1", "experts.0.w1"].map(|w| rows(&format!("layers.0.feed_forward.{w}.weight")));
    let mut config = json!({
        "vocab_size": rows("tok_embeddings.weight"),
        "intermediate_size": width[0].or(width[1]),
        "num_key_value_heads": params.get("n_heads"),
        "tie_word_embeddings": false,
    });
    for (own, usual) in RENAMED {
        params.get(own).into_iter().for_each(|value| config[usual] = value.clone());
    }
    // Meta derives the feed-forward width, and Mistral states it.
    let (model_type, class, usual_context) = match params.get("hidden_dim") {
        None => complete_llama(&params, &mut config),
        Some(_) => complete_mistral(&params, &mut config)?,
    };
    let context = params.get("max_position_embeddings").or(params.get("max_seq_len"));
    config["max_position_embeddings"] = context.cloned().unwrap_or(usual_context.into());
    (config["model_type"], config["architectures"]) = (json!(model_type), json!([class]));
    if context.is_none() {
        model.notes.push(format!("{FILE} has no context length, so it is set to {usual_context}"));
    }
    Ok(config)
}

/// The model type, the class, and the context length of the releases that have such settings.
type Kind = (&'static str, &'static str, u64);

fn complete_llama(params: &Settings, config: &mut Json) -> Kind {
    let number = |name: &str| config[name].as_f64().unwrap_or(0.0);
    let context = if params.is_on("use_scaled_rope") {
        // Llama 3.2's 1B and 3B models.
        let size = (number("hidden_size"), number("num_hidden_layers"));
        let is_small = [(2048.0, 16.0), (3072.0, 28.0)].contains(&size);
        config["rope_scaling"] = json!({
            "rope_type": "llama3", "factor": if is_small { 32.0 } else { 8.0 },
            "low_freq_factor": 1.0, "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        });
        131_072
    } else if number("vocab_size") >= 128_000.0 {
        8192
    } else if number("rope_theta") > 10_000.0 {
        // Code Llama.
        16_384
    } else if number("rms_norm_eps") < 1e-5 {
        2048
    } else {
        4096
    };
    ("llama", "LlamaForCausalLM", context)
}

fn complete_mistral(params: &Settings, config: &mut Json) -> Result<Kind> {
    const CONTEXT: u64 = 32_768;
    const ORIGINAL: &str = "original_max_position_embeddings";
    if params.is_on("use_scaled_rope") {
        return Err(fault("use_scaled_rope", "this is Llama's, and hidden_dim is Mistral's"));
    }
    // A list has a window for each layer in turn, and the smallest hides the most.
    let window = match params.get("sliding_window") {
        Some(Json::Array(sizes)) => json!(sizes.iter().filter_map(Json::as_u64).min()),
        size => json!(size),
    };
    if params.get("rope_theta").is_none() {
        // Only Mistral 7B v0.1, which has a window, has the smaller base.
        config["rope_theta"] = json!(if window.is_null() { 1e6 } else { 1e4 });
    }
    config["sliding_window"] = window;
    let mut rope = json!({"rope_type": "default", "rope_theta": config["rope_theta"]});
    if let Some(yarn) = params.object("yarn") {
        rope["rope_type"] = json!("yarn");
        let names = [("factor", "factor"), ("beta", "beta_fast"), ("alpha", "beta_slow")];
        for (own, usual) in names.into_iter().chain([(ORIGINAL, ORIGINAL)]) {
            rope[usual] = json!(yarn.get(own));
        }
        if yarn.flag("apply_scale") == Some(false) {
            (rope["mscale"], rope["mscale_all_dim"]) = (json!(1.0), json!(1.0));
        }
    }
    let mut kind = ("mistral", "MistralForCausalLM", CONTEXT);
    if let Some(scaling) = params.object("llama_4_scaling") {
        if !rope[ORIGINAL].is_null() && scaling.get(ORIGINAL) != Some(&rope[ORIGINAL]) {
            return Err(fault("llama_4_scaling", format!("its {ORIGINAL} must be YaRN's")));
        }
        rope[ORIGINAL] = json!(scaling.get(ORIGINAL));
        rope["llama_4_scaling_beta"] = json!(scaling.get("beta"));
        kind = ("ministral3", "Ministral3ForCausalLM", CONTEXT);
    }
    config["rope_parameters"] = rope;
    if let Some(moe) = params.object("moe") {
        let is_mixtral = kind.0 == "mistral" && moe.0.len() == 2;
        let counts = moe.get("num_experts").zip(moe.get("num_experts_per_tok"));
        let Some((all, used)) = counts.filter(|_| is_mixtral) else {
            return Err(fault("moe", "only Mixtral's kind of experts is supported"));
        };
        (config["num_local_experts"], config["num_experts_per_tok"]) = (all.clone(), used.clone());
        kind = ("mixtral", "MixtralForCausalLM", CONTEXT);
    }
    Ok(kind)
}
