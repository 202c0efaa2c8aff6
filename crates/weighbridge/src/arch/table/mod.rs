//! The supported architectures. A new one is a [`Family`] here and a line in [`FAMILIES`].
//!
//! Names and keys are llama.cpp's; the defaults are those of transformers' config classes.

mod deepseek;
mod gemma;
mod gemma4;
mod llama;
mod others;
mod qwen;
mod qwen35;
mod shared;

use super::dim::Dim::{Hidden, Vocabulary};
use super::family::Family;
use super::row::{Row, row};

/// Of those with one GGUF name, the way back takes the first, unless a later one has its mark.
pub(super) const FAMILIES: &[&Family] = &[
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

pub(super) const OUTPUT: Row = row("lm_head", "output", &[Vocabulary, Hidden]);
