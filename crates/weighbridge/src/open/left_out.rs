//! Telling, by name, which of the weight files that opening passed over would add to the model.

use crate::format::pytorch::is_trainer_state;

/// In the names of other copies of the model, and of what is made from it.
const NO_ADDITIONS: &str = "model consolidated mp_rank tokenizer imatrix";
/// How the folders of earlier saves and of exports start.
const OTHER_COPIES: &str = "checkpoint global_step step epoch iter onnx openvino coreml original";

/// Whether the file `name` adds to the model that was read from the file `read`, as a value head
/// or a second adapter does.
pub(super) fn adds_weights(name: &str, read: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let (folder, file) = name.split_once('/').unwrap_or(("", &name));
    let Some((stem, extension)) = file.rsplit_once('.') else { return false };
    let is_adapter = stem == "adapter_model";
    let is_addition = is_adapter
        || !(is_trainer_state(stem) || NO_ADDITIONS.split(' ').any(|word| stem.contains(word)));
    if folder.is_empty() {
        let own = read.split(['.', '-']).next().unwrap_or_default().to_ascii_lowercase();
        // MLX keeps each earlier save as `0000100_adapters.safetensors`.
        let unnumbered = stem.trim_start_matches(|c: char| c.is_ascii_digit() || c == '_');
        let is_copy = unnumbered.split(['.', '-']).next() == Some(&own);
        return is_addition && !is_copy && ["safetensors", "bin", "pt", "pth"].contains(&extension);
    }
    // Pickles in other folders are mostly data.
    is_addition
        && (extension == "safetensors" || is_adapter && extension == "bin")
        && !OTHER_COPIES.split(' ').any(|start| folder.starts_with(start))
}
