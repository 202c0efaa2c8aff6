//! Audio encoders that take the raw waveform through stages of convolutional blocks. A checkpoint
//! numbers the blocks within each stage, and GGUF numbers them all through.

use super::shared::*;
use super::towers::TEXT_HIDDEN;
use super::whisper::check_extractor;

pub(super) const STAGES: Dim = Computed(|config, _| Ok(depths(config)?.len() as u64));
pub(super) const BLOCKS: Dim = Computed(|config, _| Ok(depths(config)?.into_iter().sum()));

pub(super) const STAGE_KEYS: &[Key] = &[
    Flag("has_audio_encoder", true),
    Derived("audio.projection_dim", TEXT_HIDDEN),
    Derived("audio.block_count", BLOCKS),
    Derived("audio.attention.head_count", ONE),
    // The waveform's one channel.
    Derived("audio.num_mel_bins", ONE),
    Real("audio.attention.layer_norm_epsilon", "rms_norm_eps"),
    Counts("audio.depths", "depths"),
];

fn depths(config: &Config) -> Result<Vec<u64>> {
    let depths = config.settings.list::<u8>("depths")?.filter(|it| (1..=16).contains(&it.len()));
    let depths = depths.ok_or_else(|| bad_setting("depths", "this must list 1 to 16 stages"))?;
    Ok(depths.into_iter().map(u64::from).collect())
}

/// The stage that has `block`, and its number there.
pub(super) fn locate_block(config: &Config, mut block: u64) -> Result<(u64, u64)> {
    for (stage, depth) in (0..).zip(depths(config)?) {
        if block < depth {
            return Ok((stage, block));
        }
        block -= depth;
    }
    Err(bad_setting("depths", "this must list a block"))
}

/// The size for `stage` in the list `name`.
pub(super) fn of_stage(config: &Config, name: &str, stage: u64) -> Result<u64> {
    let size = config.settings.list::<u32>(name)?.and_then(|it| it.get(stage as usize).copied());
    let problem = || bad_setting(name, "this must list a number above zero for each stage");
    size.filter(|&size| size > 0).map(u64::from).ok_or_else(problem)
}

pub(super) fn check_sampling_rate(config: &Config, losses: &mut Losses) -> Result<()> {
    check_extractor(config, "sampling_rate", 24_000, losses)
}
