//! What vision encoders share that take a picture at its own size, and merge squares of patches.

use super::shared::*;

/// llama.cpp counts a picture's tokens as if every square had two patches on a side.
pub(super) const MERGES_FOUR: Field = Fixed("spatial_merge_size", "[2]");
pub(super) const MERGE_KEY: Key = Derived("vision.spatial_merge_size", TWO);
pub(super) const FOUR: Dim = Constant(4);

pub(super) const MOST_PIXELS: Dim =
    Computed(|config, _| pixels(config, "processor.max_pixels", "longest_edge"));
pub(super) const PIXEL_BOUNDS: &[Key] = &[
    Derived("vision.image_max_pixels", MOST_PIXELS),
    Derived(
        "vision.image_min_pixels",
        Computed(|config, _| pixels(config, "processor.min_pixels", "shortest_edge")),
    ),
];

/// transformers saves the bounds on the number of pixels as edges of a `size`.
fn pixels(config: &Config, name: &str, edge: &str) -> Result<u64> {
    match config.settings.object("processor.size") {
        Some(size) if config.settings.get(name).is_none() => size.size(edge),
        _ => config.settings.size(name),
    }
}
