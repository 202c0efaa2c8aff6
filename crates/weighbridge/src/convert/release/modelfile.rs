//! The Modelfile from which `ollama create` imports a GGUF.
//!
//! It has only paths and numbers. Ollama takes the chat template and the end tokens from the GGUF,
//! and its parser has no escapes, so text from the model could not be quoted safely.

use super::Member;
use crate::format;
use crate::model::Value;
use crate::quant::mix::Mix;

/// Each key under `general.sampling` that Ollama has a parameter for.
const PARAMETERS: [(&str, &str); 6] = [
    ("temp", "temperature"),
    ("top_k", "top_k"),
    ("top_p", "top_p"),
    ("min_p", "min_p"),
    ("penalty_repeat", "repeat_penalty"),
    ("penalty_last_n", "repeat_last_n"),
];

/// `None` if there is an [`obstacle`].
pub(super) fn text(members: &[Member]) -> Option<String> {
    let models = Vec::from_iter(models(members).filter(|model| model.obstacle().is_none()));
    // Ollama's own library serves this mix by default.
    let chosen = models.iter().position(|model| model.mix() == Some(Mix::Q4_K_M)).unwrap_or(0);
    let keys = models.get(chosen)?.keys();

    // Without `./`, a leading `~` would be a home folder.
    let from = |member: &Member| format!("FROM \"./{}\"\n", member.paths[0]);
    let mut text = String::from("# ollama create NAME\n");
    for (place, model) in models.iter().enumerate() {
        text += if place == chosen { "" } else { "# " };
        text += &from(model);
    }
    text.extend(members.iter().filter(|member| member.target.is_projector).map(from));
    for (key, parameter) in PARAMETERS {
        let number = match keys.get(&format!("general.sampling.{key}")) {
            Some(Value::F32(real)) if real.is_finite() => Some(real.to_string()),
            value => value.and_then(Value::as_i64).map(|whole| whole.to_string()),
        };
        text.extend(number.map(|number| format!("PARAMETER {parameter} {number}\n")));
    }
    Some(text)
}

/// Why Ollama can load none of the models.
pub(super) fn obstacle(members: &[Member]) -> Option<&'static str> {
    models(members).map(Member::obstacle).collect::<Option<Vec<_>>>()?.first().copied()
}

fn models<'a>(members: &'a [Member]) -> impl Iterator<Item = &'a Member<'a>> {
    members.iter().filter(|member| !member.target.is_projector)
}

impl Member<'_> {
    fn obstacle(&self) -> Option<&'static str> {
        let container = format::writable(self.target.forecast.format());
        let kind = self.keys().string("general.type").unwrap_or("model");
        match () {
            _ if !container.is_ok_and(|it| it.is_for_llama_cpp()) => Some("it needs a GGUF"),
            _ if kind != "model" || self.keys().get("tokenizer.ggml.model").is_none() => {
                Some("it needs a whole language model with its tokenizer")
            }
            _ if self.paths.len() > 1 => Some("Ollama loads no GGUF that is split into shards"),
            _ => None,
        }
    }
}
