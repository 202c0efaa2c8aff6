//! What llama.cpp can do with RoPE, and the settings and keys that several kinds of it share.

use serde_json::Value as Json;

use crate::arch::config::{Config, Dim};
use crate::error::Result;
use crate::model::{Settings, bad_setting};

pub(super) const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";
pub(super) const ORIGINAL_CONTEXT_KEY: &str = "rope.scaling.original_context_length";
pub(super) const ATTENTION_FACTOR_KEY: &str = "rope.scaling.attn_factor";
pub(super) const FACTOR_KEY: &str = "rope.scaling.factor";

/// A capability of llama.cpp's RoPE for an architecture. Any of them implies plain RoPE.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Rope {
    /// For an architecture that has no other capability.
    Plain,
    Linear,
    Yarn,
    /// It reads YaRN's `beta_fast` and `beta_slow`.
    YarnBetas,
    /// It reads YaRN's `mscale_all_dim`.
    YarnMscale,
    /// YaRN as MLA (latent attention) has it: `mscale_all_dim` scales all of a head's attention.
    YarnForMla,
    /// It rounds the ends of YaRN's ramp although the published models do not, and they work.
    YarnToleratesTruncation,
    /// A divisor for each frequency, which gives Llama 3's scaling and any YaRN.
    Divisors,
    /// A partial RoPE has Llama 3's divisors, followed by ones for the rest of the head.
    PaddedDivisors,
    /// LongRoPE: one list of divisors for short contexts, and one for long.
    LongFactors,
    /// It can rotate only part of each head.
    Partial,
    /// Sliding layers have a plain RoPE with its own base.
    SlidingBase,
    /// M-RoPE, whose frequencies take a token's time, height and width in turn.
    Sections,
    /// M-RoPE with one block of frequencies for each axis. Without `mrope_section` it is plain.
    SectionBlocks,
    /// Queries grow with their position.
    Temperature,
    /// Full-attention layers rotate only the highest frequencies.
    Proportional,
}

impl Config {
    /// Gives one of RoPE's settings the value that transformers assumes, unless the config has it.
    pub(crate) fn default_rope(&mut self, name: &str, value: impl Into<Json>) {
        if self.rope().get(name).is_none() {
            let mut scaling = self.settings.object("rope_scaling").unwrap_or_default();
            scaling.set(name, value);
            self.settings.set("rope_scaling", scaling.0);
        }
    }
}

/// How much of each head is rotated.
pub(super) fn rotary_size(can: &[Rope], config: &Config) -> Result<u64> {
    config.dim(if can.contains(&Rope::Partial) { Dim::Rotary } else { Dim::HeadSize })
}

pub(super) fn positive(rope: &Settings, name: &str, default: Option<f64>) -> Result<f64> {
    let real = rope.real(name)?.or(default).filter(|&real| real > 0.0);
    real.ok_or_else(|| bad_setting(name, "RoPE needs a number above zero here"))
}

/// The context before scaling. As in transformers, one at the top of the config wins.
pub(super) fn original_context(config: &Config, rope: &Settings) -> Result<u32> {
    let holder = [&config.settings, rope].into_iter().find(|s| s.get(ORIGINAL_CONTEXT).is_some());
    let context = holder.map_or(config.dim(Dim::Positions), |holder| holder.size(ORIGINAL_CONTEXT));
    Ok(context? as u32)
}
