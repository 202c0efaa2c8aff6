//! Sliding-window attention, from a config and back.

use serde_json::Value as Json;

use super::config::{Config, Dim, FULL, SLIDING};
use super::keys::{KeyReader, KeyWriter};
use crate::error::Result;
use crate::model::{Array, Losses, Value};

const SIZE: &str = "attention.sliding_window";
const PERIOD: &str = "attention.sliding_window_pattern";
/// Where a class has this switch, its window is off without it.
const SWITCH: &str = "use_sliding_window";

/// What llama.cpp makes of a component's `sliding_window`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Window {
    None,
    /// GGUF has no place for it.
    Lost,
    /// GGUF records it, and llama.cpp runs without it, so the context is capped at the window.
    CapsContext,
    /// It applies to all layers but every n-th, where `usual` is the default n on both sides. If
    /// it is `optional`, llama.cpp takes a file without a window to have none.
    Periodic {
        usual: u64,
        optional: bool,
    },
    /// llama.cpp reads a list that says of each layer whether it slides. Without `layer_types`,
    /// all do but every n-th. The keys are written only if some layer slides.
    Listed {
        usual: u64,
    },
}

/// With `may_drop`, a window that llama.cpp ignores is given up, and the context kept.
pub(super) fn write(
    kind: Window,
    config: &Config,
    may_drop: bool,
    keys: &mut KeyWriter,
    losses: &mut Losses,
) -> Result<()> {
    let settings = &config.settings;
    let is_off = config.defaults.get(SWITCH).is_some() && settings.flag(SWITCH) != Some(true);
    if kind == Window::None || is_off {
        return Ok(());
    }
    let layers = config.layers()?;
    let size = settings.count("sliding_window")?.unwrap_or(0);
    // A window that covers the whole context hides nothing.
    let hides = (1..config.dim(Dim::Positions)?).contains(&size.into());
    let listed = listed_layers(config)?;
    let effect = format!("llama.cpp attends to all tokens, not the last {size}");
    match kind {
        Window::CapsContext => {
            keys.set(SIZE, size);
            if hides && may_drop {
                losses.lose("sliding_window", effect);
            } else if hides {
                keys.set("context_length", size);
                losses.notes.push(format!(
                    "the context length is set to the sliding window, {size} tokens, since \
                     llama.cpp runs this architecture without one"
                ));
            }
        }
        Window::Periodic { usual, optional } => {
            let period = settings.count("sliding_window_pattern")?.map_or(usual, u64::from);
            let sliding = listed.unwrap_or_else(|| pattern(period, layers));
            if !optional || sliding.contains(&true) {
                write_periodic(usual, &sliding, size, keys, losses);
            }
        }
        Window::Listed { usual } => {
            let mut sliding = listed.unwrap_or_else(|| pattern(usual, layers));
            sliding.resize(config.blocks()? as usize, false);
            if size > 0 && sliding.contains(&true) {
                keys.set(SIZE, size);
                keys.set(PERIOD, Array::from_iter(sliding));
            }
        }
        _ => {
            let first = settings.count("max_window_layers")?.map_or(0, u64::from);
            let slides = listed.map_or(first < layers, |list| list.contains(&true));
            if hides && slides {
                losses.lose("sliding_window", effect);
            }
        }
    }
    Ok(())
}

fn write_periodic(
    usual: u64,
    sliding: &[bool],
    size: u32,
    keys: &mut KeyWriter,
    losses: &mut Losses,
) {
    match size {
        0 => losses.lose("sliding_window", "it is off, and llama.cpp needs one"),
        _ => keys.set(SIZE, size),
    }
    let layers = sliding.len() as u64;
    if sliding == pattern(usual, layers) {
        return;
    }
    let period = sliding.iter().take_while(|&&slides| slides).count() as u32 + 1;
    if period > 1 && sliding == pattern(period.into(), layers) {
        keys.set(PERIOD, period);
    } else {
        losses.lose("layer_types", format!("llama.cpp gives one layer in {usual} full attention"));
    }
}

/// Which layers slide, when every `period`-th does not.
fn pattern(period: u64, layers: u64) -> Vec<bool> {
    (1..=layers).map(|layer| !layer.is_multiple_of(period)).collect()
}

fn listed_layers(config: &Config) -> Result<Option<Vec<bool>>> {
    let slides = |layer| Ok(!config.attends_fully(layer, SLIDING, 1)?);
    let layers = config.layers()?;
    config.settings.get("layer_types").map(|_| (0..layers).map(slides).collect()).transpose()
}

pub(super) fn read(kind: Window, keys: KeyReader, config: &mut Config) -> Result<()> {
    let size = keys.count(SIZE)?.filter(|&size| size > 0);
    match kind {
        Window::None => {}
        Window::Lost if config.defaults.get(SWITCH).is_some() => {}
        Window::Lost => config.settings.set("sliding_window", Json::Null),
        Window::CapsContext => config.settings.set("sliding_window", size),
        Window::Periodic { usual, .. } | Window::Listed { usual } => {
            let is_off = size.is_none() && kind != Window::Periodic { usual, optional: false };
            let layers = config.layers()?;
            let sliding = match keys.count(PERIOD) {
                _ if is_off => vec![false; layers as usize],
                Ok(period) => pattern(period.unwrap_or(usual), layers),
                Err(_) => keys.list(PERIOD, config.blocks()?, Value::as_bool)?.unwrap_or_default(),
            };
            let name = |slides| if slides { SLIDING } else { FULL };
            let kinds: Vec<_> = sliding.into_iter().take(layers as usize).map(name).collect();
            config.settings.set("layer_types", kinds);
            if let Some(size) = size {
                config.settings.set("sliding_window", size);
            }
        }
    }
    Ok(())
}
