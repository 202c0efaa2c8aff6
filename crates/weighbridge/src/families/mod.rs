//! The supported architectures, as data for the engine in `arch`, and the entry points that give it
//! that data. A new architecture is a file here and a line in [`FAMILIES`] or [`PROJECTORS`].
//!
//! Names and keys are llama.cpp's. `transformers.json` has the fields and defaults of transformers'
//! config classes, and `tests/reference/config_fields.py` writes it.

mod afmoe;
mod apertus;
mod arcee;
mod beam;
mod bert;
mod bitnet;
mod bloom;
mod chameleon;
mod classifier;
mod cohere;
mod dbrx;
mod decoder_parts;
mod deepseek;
mod deepseek_v32;
mod deepseek_v4;
mod deepseek_v4_vision;
mod dots1;
mod dots3_note;
mod dots3_note_towers;
mod dsa;
mod ernie;
mod eurobert;
mod exaone4;
mod exaone4_vision;
mod falcon;
mod falcon_h1;
mod flint;
mod gemma;
mod gemma3n;
mod gemma3n_projector;
mod gemma4;
mod gemma4_projector;
mod glm4;
mod glm4_moe;
mod glm4v;
mod glm5_next;
mod gpt2;
mod gpt_neox;
mod gpt_oss;
mod granite;
mod granite_hybrid;
mod granite_vision;
mod hrm;
mod hunyuan;
mod hunyuan_vision;
mod hy_v4;
mod hybrid;
mod hyper_connections;
mod inkling2;
mod inkling2_projector;
mod jais2;
mod jamba;
mod janus;
mod kda;
mod kimi_linear;
mod kolibri;
mod laguna;
mod layer_lists;
mod lfm;
mod lfm_vl;
mod llama;
mod llama4;
mod mamba;
mod mellum;
mod mimo;
mod minicpm3;
mod minicpm_v;
mod minimax;
mod minimax_vision;
mod mistral_large4;
mod mla;
mod modernbert;
mod muse_glimmer;
mod muse_spark;
mod native_resolution;
mod nemotron4;
mod nemotron_h;
mod nemotron_transcribe;
mod nomic_bert;
mod olmo;
mod paddleocr;
mod phi;
mod pixtral;
mod qwen;
mod qwen35;
mod qwen3_next;
mod qwen4_exp;
mod qwen_omni;
mod qwen_retrieval;
mod qwen_vision;
mod qwen_vl;
mod routing;
mod seed_oss;
mod shared;
mod smolvlm;
mod stablelm;
mod stages;
mod starcoder;
mod step3;
mod step3_vision;
mod t5;
mod towers;
mod vibevoice;
mod voxtral;
mod whisper;
mod youtu;
mod zaya;

use crate::arch::{self, Family, Mapped, Options, Places, Projector, Registry};
use crate::error::Result;
use crate::model::Model;

pub(crate) const FAMILIES: &[&Family] = &[
    &afmoe::AFMOE,
    &apertus::APERTUS,
    &arcee::ARCEE,
    &beam::BEAM,
    &bert::BERT,
    &bert::BERT_CLASSIFIER,
    &bert::ROBERTA,
    &bert::ROBERTA_CLASSIFIER,
    &bert::XLM_ROBERTA,
    &bert::XLM_ROBERTA_CLASSIFIER,
    &bert::CAMEMBERT,
    &bert::CAMEMBERT_CLASSIFIER,
    &bert::DISTILBERT,
    &bert::DISTILBERT_CLASSIFIER,
    &bitnet::BITNET,
    &bloom::BLOOM,
    &chameleon::CHAMELEON,
    &cohere::COMMAND_R,
    &cohere::COHERE2,
    &cohere::COHERE2_MOE,
    &dbrx::DBRX,
    &deepseek::DEEPSEEK_V2,
    &deepseek::DEEPSEEK_V3,
    &deepseek_v32::DEEPSEEK_V32,
    &deepseek_v32::GLM_DSA,
    &deepseek_v4::DEEPSEEK_V4,
    &dots1::DOTS1,
    &dots3_note::DOTS3_NOTE,
    &ernie::ERNIE4_5,
    &ernie::ERNIE4_5_MOE,
    &eurobert::EUROBERT,
    &exaone4::EXAONE4,
    &exaone4::EXAONE_MOE,
    &falcon::FALCON,
    &falcon_h1::FALCON_H1,
    &flint::FLINT,
    &gemma::GEMMA,
    &gemma::GEMMA2,
    &gemma::GEMMA3,
    &gemma::EMBEDDING_GEMMA,
    &gemma::CAUSAL_EMBEDDER,
    &gemma3n::GEMMA3N,
    &gemma4::GEMMA4,
    &gemma4::GEMMA4_UNIFIED,
    &gemma4::EMBEDDING_GEMMA2,
    &glm4::GLM4,
    &glm4::CHATGLM,
    &glm4_moe::GLM4_MOE,
    &glm4_moe::GLM4_MOE_LITE,
    &glm4_moe::SOLAR_OPEN,
    &glm4v::GLM4V,
    &glm4v::GLM_OCR,
    &glm4v::GLM4V_MOE,
    &glm5_next::GLM5_NEXT,
    &gpt2::GPT2,
    &gpt_neox::GPT_NEOX,
    &gpt_oss::GPT_OSS,
    &granite::GRANITE,
    &granite::GRANITE_MOE,
    &granite::GRANITE_MOE_SHARED,
    &granite::GRANITE_SWA,
    &granite::GRANITE_MOE_SWA,
    &granite_hybrid::GRANITE_HYBRID,
    &granite_hybrid::WITHOUT_MIXERS,
    &granite_hybrid::MOE_WITHOUT_MIXERS,
    &granite_hybrid::BAMBA,
    &granite_vision::GRANITE_VISION,
    &granite_vision::ON_GRANITE,
    &granite_vision::ON_GRANITE_HYBRID,
    &hrm::HRM_TEXT,
    &hunyuan::HUNYUAN_DENSE,
    &hunyuan::HUNYUAN_MOE,
    &hunyuan::HUNYUAN_VL_TEXT,
    &hunyuan::HY_V3,
    &hy_v4::HY_V4,
    &inkling2::INKLING2,
    &inkling2::INKLING2_LOOP,
    &jais2::JAIS2,
    &jamba::JAMBA,
    &janus::JANUS,
    &kimi_linear::KIMI_LINEAR,
    &kolibri::KOLIBRI1,
    &laguna::LAGUNA,
    &lfm::LFM2,
    &lfm::LFM2_MOE,
    &lfm::LFM3,
    &llama::LLAMA,
    &llama::MISTRAL,
    &llama::MIXTRAL,
    &llama::MISTRAL3,
    &llama::MINISTRAL3,
    &llama::SMOLLM3,
    &llama4::LLAMA4,
    &mamba::MAMBA,
    &mamba::FALCON_MAMBA,
    &mamba::MAMBA2,
    &mellum::MELLUM,
    &mimo::MIMO_V2_FLASH,
    &minicpm3::MINICPM3,
    &minicpm_v::MINICPM_V47,
    &minicpm_v::MINICPM_V47_MOE,
    &minimax::MINIMAX_M2,
    &minimax::MINIMAX_M3,
    &mistral_large4::MISTRAL_LARGE4,
    &modernbert::MODERNBERT,
    &modernbert::MODERNBERT_CLASSIFIER,
    &muse_glimmer::MUSE_GLIMMER,
    &muse_spark::MUSE_SPARK,
    &nemotron4::NEMOTRON,
    &nemotron_h::NEMOTRON_H,
    &nemotron_h::NEMOTRON_H_MOE,
    &nomic_bert::NOMIC_BERT,
    &olmo::OLMO,
    &olmo::OLMO2,
    &olmo::OLMO3,
    &olmo::OLMOE,
    &paddleocr::PADDLEOCR_TEXT,
    &phi::PHI2,
    &phi::PHI3,
    &pixtral::LLAVA,
    &qwen::QWEN2,
    &qwen::QWEN2_MOE,
    &qwen::QWEN3,
    &qwen::QWEN3_MOE,
    &qwen35::QWEN35,
    &qwen35::QWEN35_MOE,
    &qwen3_next::QWEN3_NEXT,
    &qwen4_exp::QWEN4_EXP,
    &qwen_omni::QWEN3_OMNI,
    &qwen_omni::QWEN3_ASR,
    &qwen_vl::QWEN2_VL,
    &qwen_vl::QWEN25_VL,
    &qwen_vl::QWEN3_VL,
    &qwen_vl::QWEN3_VL_MOE,
    &seed_oss::SEED_OSS,
    &stablelm::STABLELM,
    &starcoder::STARCODER,
    &starcoder::STARCODER2,
    &step3::STEP35,
    &t5::T5,
    &t5::MT5,
    &t5::UMT5,
    &t5::T5_ENCODER,
    &t5::MT5_ENCODER,
    &t5::UMT5_ENCODER,
    &vibevoice::VIBEVOICE_ASR,
    &voxtral::VOXTRAL,
    &voxtral::VOXTRAL_REALTIME,
    &whisper::QWEN2_AUDIO,
    &youtu::YOUTU,
    &zaya::ZAYA,
];

const PROJECTORS: &[&Projector] = &[
    &deepseek_v4_vision::DEEPSEEK_V4_PROJECTOR,
    &dots3_note_towers::DOTS3_NOTE_PROJECTOR,
    &exaone4_vision::EXAONE4_5,
    &gemma::GEMMA3_PROJECTOR,
    &gemma3n_projector::GEMMA3N,
    &gemma4_projector::GEMMA4,
    &gemma4_projector::EMBEDDING_GEMMA2,
    &gemma4_projector::GEMMA4_UNIFIED,
    &glm4v::GLM4V_PROJECTOR,
    &glm4v::GLM4V_MOE_PROJECTOR,
    &glm4v::GLM_OCR_PROJECTOR,
    &glm4v::GLM5_PROJECTOR,
    &granite_vision::GRANITE_VISION_PROJECTOR,
    &hunyuan_vision::HUNYUAN_VL,
    &inkling2_projector::INKLING2,
    &inkling2_projector::INKLING2_LOOP,
    &janus::JANUS_PROJECTOR,
    &lfm_vl::LFM2_VL,
    &lfm_vl::LFM3_VL,
    &llama4::LLAMA4_PROJECTOR,
    &minicpm_v::MINICPM_V46_PROJECTOR,
    &minicpm_v::MINICPM_V47_PROJECTOR,
    &minicpm_v::MINICPM_OCR_PROJECTOR,
    &minimax_vision::MINIMAX_M3_VL,
    &mistral_large4::MISTRAL_LARGE4_PROJECTOR,
    &muse_glimmer::MUSE_GLIMMER_PROJECTOR,
    &muse_spark::MUSE_SPARK_PROJECTOR,
    &nemotron_transcribe::NEMOTRON_TRANSCRIBE,
    &paddleocr::PADDLEOCR_VL,
    &pixtral::PIXTRAL,
    &pixtral::MISTRAL3,
    &qwen35::QWEN35_PROJECTOR,
    &qwen35::QWEN35_MOE_PROJECTOR,
    &qwen4_exp::QWEN4_EXP_PROJECTOR,
    &qwen_omni::QWEN3_ASR_PROJECTOR,
    &qwen_omni::QWEN3_OMNI_PROJECTOR,
    &qwen_vl::QWEN2_VL_PROJECTOR,
    &qwen_vl::QWEN25_VL_PROJECTOR,
    &qwen_vl::QWEN3_VL_PROJECTOR,
    &qwen_vl::QWEN3_VL_MOE_PROJECTOR,
    &smolvlm::IDEFICS3,
    &smolvlm::SMOLVLM,
    &step3_vision::STEP3P7,
    &vibevoice::VIBEVOICE_ASR_PROJECTOR,
    &voxtral::VOXTRAL_PROJECTOR,
    &voxtral::VOXTRAL_REALTIME_PROJECTOR,
    &whisper::QWEN2_AUDIO_PROJECTOR,
    &whisper::AUDIO_FLAMINGO3_PROJECTOR,
];

pub(crate) static REGISTRY: Registry = Registry {
    families: FAMILIES,
    projectors: PROJECTORS,
    classes: include_str!("transformers.json"),
};

/// See [`arch::to_gguf`].
pub(crate) fn to_gguf(model: Model, options: &Options) -> Result<Mapped> {
    arch::to_gguf(&REGISTRY, model, options)
}

/// See [`arch::from_gguf`].
pub(crate) fn from_gguf(model: Model, options: &Options) -> Result<Model> {
    arch::from_gguf(&REGISTRY, model, options)
}

pub(crate) fn places(model: &Model) -> Result<Places> {
    Places::of(&REGISTRY, model)
}

/// Every architecture that a checkpoint can be mapped to.
pub fn architectures() -> Vec<arch::Architecture> {
    arch::list(&REGISTRY)
}
