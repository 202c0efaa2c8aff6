//! The supported architectures, as data for the engine in `arch`, and the entry points that give it
//! that data. A new architecture is a [`Family`] here and a line in [`FAMILIES`].
//!
//! Names and keys are llama.cpp's. `transformers.json` has the fields and defaults of transformers'
//! config classes, and `tests/reference/config_fields.py` writes it.

mod deepseek;
mod gemma;
mod gemma4;
mod llama;
mod others;
mod qwen;
mod qwen35;
mod shared;

use std::sync::LazyLock;

use crate::arch::{self, Family, Options, Places, Registry};
use crate::error::Result;
use crate::model::Model;

pub(crate) const FAMILIES: &[&Family] = &[
    &llama::LLAMA,
    &llama::MISTRAL,
    &llama::MIXTRAL,
    &llama::MISTRAL3,
    &llama::MINISTRAL3,
    &llama::GRANITE,
    &llama::SMOLLM3,
    &qwen::QWEN2,
    &qwen::QWEN3,
    &qwen::QWEN3_MOE,
    &qwen35::QWEN35,
    &qwen35::QWEN35_MOE,
    &gemma::GEMMA2,
    &gemma::GEMMA3,
    &gemma4::GEMMA4,
    &gemma4::GEMMA4_UNIFIED,
    &deepseek::DEEPSEEK_V2,
    &deepseek::DEEPSEEK_V3,
    &deepseek::GLM4_MOE,
    &others::PHI3,
    &others::GPT_OSS,
    &others::GPT2,
    &others::BERT,
    &others::BITNET,
];

pub(crate) static REGISTRY: LazyLock<Registry> = LazyLock::new(|| Registry {
    families: FAMILIES,
    classes: serde_json::from_str(include_str!("transformers.json")).expect("it is generated"),
});

/// See [`arch::to_gguf`].
pub(crate) fn to_gguf(model: Model, options: &Options) -> Result<Model> {
    arch::to_gguf(&REGISTRY, model, options)
}

/// See [`arch::from_gguf`].
pub(crate) fn from_gguf(model: Model, options: &Options) -> Result<Model> {
    arch::from_gguf(&REGISTRY, model, options)
}

pub(crate) fn places(model: &Model) -> Result<Places> {
    Places::of(&REGISTRY, model)
}
