//! What people ask of a model, from a GGUF's keys or a folder's files. No tensor is read.

use serde::Serialize;
use serde_json::Value as Json;

use crate::error::Result;
use crate::lora::overview::AdapterOverview;
use crate::model::{Model, Settings, SideFile, Value};
use crate::normalize;
use crate::quant::mix::Mix;
use crate::tokenizer::overview::{chat_templates, end_tokens};

/// Where the configs of multimodal models keep the text model's settings.
const TEXT_MODELS: [&str; 4] =
    ["text_config", "llm_config", "language_config", "thinker_config.text_config"];

/// What a model says of itself. Whatever it does not say is missing.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Overview {
    /// From its keys, or else its folder or repository.
    pub name: Option<String>,
    /// A GGUF's mix, or the method that a folder was quantized with.
    pub mix: Option<String>,
    /// The text model's.
    pub layers: Option<u64>,
    /// In each layer that has any.
    pub experts: Option<u64>,
    /// In tokens.
    pub context_length: Option<u64>,
    /// The number of tokens.
    pub vocabulary: Option<u64>,
    /// The usual one is called `default`.
    pub chat_templates: Vec<ChatTemplate>,
    /// The tokens at which generation stops.
    pub end_tokens: Vec<Token>,
    /// If it is an adapter, or has one in its folder.
    pub adapter: Option<AdapterOverview>,
    /// Why some of this could not be read.
    #[serde(skip)]
    pub notes: Vec<String>,
}

/// A chat template, without its long text.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ChatTemplate {
    /// Such as `default` or `tool_use`.
    pub name: String,
    /// Its length.
    pub characters: usize,
}

/// A token, of which a model may tell only the id or only the text.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Token {
    /// Its row of the embeddings.
    pub id: Option<u64>,
    /// As the vocabulary spells it.
    pub text: Option<String>,
}

impl Overview {
    /// A file of settings that cannot be read gives a note, since broken models get looked at too.
    pub fn of(model: &Model) -> Self {
        let mut notes = Vec::new();
        let outer = or_note(Settings::read(model, SideFile::CONFIG), &mut notes);
        let mut config = outer.clone();
        let text_model = TEXT_MODELS.iter().find_map(|path| outer.object_at(path));
        config.0.extend(text_model.into_iter().flat_map(|it| it.0).filter(|it| !it.1.is_null()));

        let keys = &model.metadata;
        let architecture = keys.string("general.architecture").unwrap_or_default();
        let count = |key: &str, settings: &str| {
            let configured = || settings.split(' ').find_map(|name| config.get(name)?.as_u64());
            keys.unsigned(&format!("{architecture}.{key}")).or_else(configured)
        };
        let tokens = keys.get("tokenizer.ggml.tokens").and_then(Value::as_array);
        let mix = keys.unsigned("general.file_type").and_then(Mix::of_file_type);
        let templates = or_note(chat_templates(model), &mut notes).into_iter();
        let ends = or_note(end_tokens(model, &config), &mut notes).into_iter();
        Self {
            name: keys
                .string("general.name")
                .map(str::to_owned)
                .or_else(|| normalize::label(model)),
            mix: mix.map(|mix| mix.to_string()).or_else(|| method(&config)),
            layers: count("block_count", "num_hidden_layers n_layer n_layers num_layers"),
            experts: count("expert_count", "num_local_experts num_experts n_routed_experts")
                .filter(|&experts| experts > 1),
            context_length: count(
                "context_length",
                "max_position_embeddings n_positions n_ctx seq_length max_seq_len",
            ),
            vocabulary: (tokens.map(|tokens| tokens.len() as u64))
                .or_else(|| count("vocab_size", "vocab_size")),
            chat_templates: templates
                .map(|(name, text)| ChatTemplate { name, characters: text.chars().count() })
                .collect(),
            end_tokens: ends.map(|(id, text)| Token { id, text }).collect(),
            adapter: or_note(AdapterOverview::of(model), &mut notes),
            notes,
        }
    }
}

fn or_note<T: Default>(read: Result<T>, notes: &mut Vec<String>) -> T {
    read.unwrap_or_else(|error| {
        let note = error.without_hints().to_string();
        notes.extend((!notes.contains(&note)).then_some(note));
        T::default()
    })
}

/// Such as `gptq, 4 bits`.
fn method(config: &Settings) -> Option<String> {
    let scheme = config.object("quantization_config").or(config.object("quantization"))?;
    // Only MLX names no method.
    let name = scheme.text("quant_method").or(config.get("quantization").map(|_| "mlx"))?;
    Some(match scheme.get("bits").and_then(Json::as_u64) {
        Some(bits) => format!("{name}, {bits} bits"),
        None => name.to_owned(),
    })
}
