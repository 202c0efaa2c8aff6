//! A GGUF whose `prism.hadamard.*` keys say that some weights are stored in a rotated basis.
//!
//! A stored row is the weight's row times a sign for each column, and then, block by block, times
//! the normalised Hadamard matrix. Both steps are their own inverse. The keys are llama.cpp's.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use crate::decode::{Values, from_rows};
use crate::error::{Error, Result};
use crate::io::Scratch;
use crate::model::{Array, Metadata, Model, Tensor, Value};

const PREFIX: &str = "prism.hadamard.";
const WEIGHTS: &str = "weight_names";
/// Tables whose rows are looked up. They are stored in the same way.
const TABLES: &str = "inverse_weight_names";
#[rustfmt::skip]
const KEYS: [&str; 11] = [
    "version", "block_size", "transform", "axis", "sign_mode", "sign_widths", "sign_values",
    WEIGHTS, TABLES, "tied_output", "gdn_v_grouped",
];
/// A row is transformed in one piece.
const LONGEST_ROW: u64 = 1 << 20;

pub(crate) fn is_rotated(model: &Model) -> bool {
    model.metadata.iter().any(|(key, _)| key.starts_with(PREFIX))
}

pub(super) struct Rotation {
    /// The weights that are to be rotated back.
    pub(super) names: HashSet<String>,
    block: u64,
    /// By the length of a row. `None` where every sign is positive.
    signs: Option<HashMap<u64, Arc<[f32]>>>,
    /// The numbers of value heads and key heads, if `ssm_out` has its columns grouped by key head.
    grouped_heads: Option<(u64, u64)>,
}

fn fault(key: &str) -> Error {
    Error::unsupported("decoded.rotation", "the weights are rotated in a way that cannot be undone")
        .at_key(&format!("{PREFIX}{key}"))
}

impl Rotation {
    /// Reads the keys, and takes the weights that are `chosen` out of them.
    pub(super) fn take(keys: &mut Metadata, chosen: &dyn Fn(&str) -> bool) -> Result<Self> {
        let stated = keys.iter().filter_map(|(key, _)| key.strip_prefix(PREFIX));
        if let Some(unknown) = stated.into_iter().find(|key| !KEYS.contains(key)) {
            return Err(fault(unknown));
        }
        let get = |key| keys.get(&format!("{PREFIX}{key}"));
        let text = |key| get(key).and_then(Value::as_str);
        let items = |key| get(key).and_then(Value::as_array).into_iter().flat_map(Array::iter);
        let names = |key| Vec::from_iter(items(key).filter_map(|v| Some(v.as_str()?.to_owned())));
        let block = get("block_size").and_then(Value::as_u64).unwrap_or(0);
        let (weights, tables) = (names(WEIGHTS), names(TABLES));
        let checks = [
            ("version", matches!(get("version").and_then(Value::as_u64), Some(1 | 2))),
            ("block_size", block.is_power_of_two()),
            ("transform", text("transform") == Some("normalized-sylvester-walsh-hadamard")),
            ("axis", text("axis") == Some("input-last-dimension")),
            ("sign_mode", matches!(text("sign_mode"), Some("identity" | "explicit"))),
            (WEIGHTS, !weights.is_empty()),
        ];
        if let Some((key, _)) = checks.iter().find(|(_, holds)| !holds) {
            return Err(fault(key));
        }

        let mut values =
            items("sign_values").map(|sign| sign.as_i64().filter(|s| matches!(s, 1 | -1)));
        let mut signs_of = |width: Value| {
            let width = width.as_u64()?;
            let signs: Option<_> = (0..width).map(|_| Some(values.next()?? as f32)).collect();
            Some((width, signs?))
        };
        let signs = (text("sign_mode") == Some("explicit"))
            .then(|| items("sign_widths").map(&mut signs_of).collect::<Option<_>>())
            .map(|signs| signs.ok_or_else(|| fault("sign_values")))
            .transpose()?;
        drop(values);
        let architecture = keys.string("general.architecture").unwrap_or_default();
        let count = |key| keys.unsigned(&format!("{architecture}.ssm.{key}")).unwrap_or(0);
        let grouped_heads = get("gdn_v_grouped")
            .filter(|flag| flag.as_bool().map_or(flag.as_u64() != Some(0), |flag| flag))
            .map(|_| (count("time_step_rank"), count("group_count")));

        let (mut names, kept): (Vec<_>, Vec<_>) =
            weights.into_iter().partition(|name| chosen(name));
        // llama.cpp takes no rotated table without rotated weights, and a table may serve as one.
        if kept.is_empty() || tables.iter().any(|name| chosen(name)) {
            names.extend(kept.into_iter().chain(tables));
            keys.retain(|key, _| !key.starts_with(PREFIX));
        } else {
            let kept = kept.iter().map(String::as_str).collect();
            keys.set(&format!("{PREFIX}{WEIGHTS}"), Value::Array(kept));
        }
        Ok(Self { names: names.into_iter().collect(), block, signs, grouped_heads })
    }

    /// `tensor` in the model's own basis.
    pub(super) fn undo(&self, tensor: &Tensor) -> Result<Tensor> {
        let (width, block) = (tensor.row_len(), self.block as usize);
        if width > LONGEST_ROW || !width.is_multiple_of(self.block) {
            return Err(fault("block_size"));
        }
        let signs = self.signs.as_ref().map(|signs| signs.get(&width).cloned());
        let signs = signs.map(|signs| signs.ok_or_else(|| fault("sign_widths"))).transpose()?;
        let (value_heads, key_heads) =
            self.grouped_heads.filter(|_| tensor.name.contains(".ssm_out.")).unwrap_or((1, 1));
        if value_heads == 0
            || !width.is_multiple_of(value_heads)
            || !value_heads.is_multiple_of(key_heads)
        {
            return Err(fault("gdn_v_grouped"));
        }
        let (stored, head_len) = (Values::of(tensor)?, width / value_heads);
        let norm = (block as f32).sqrt().recip();
        from_rows(&tensor.name, tensor.shape.clone(), move |row, first, out| {
            let mut scratch = Scratch::for_floats(width as usize);
            let values = scratch.floats();
            stored.read(row * width, values)?;
            values.chunks_mut(block).for_each(hadamard);
            for (column, out) in (first..).zip(out) {
                // An ordinary GGUF has the value heads tiled: consecutive ones differ in key head.
                let head = column / head_len;
                let grouped = head % key_heads * (value_heads / key_heads) + head / key_heads;
                let at = (grouped * head_len + column % head_len) as usize;
                *out = values[at] * norm * signs.as_ref().map_or(1.0, |signs| signs[at]);
            }
            Ok(())
        })
    }
}

/// The fast Walsh-Hadamard transform, not normalised.
fn hadamard(block: &mut [f32]) {
    for half in (0..block.len().ilog2()).map(|level| 1 << level) {
        for pair in block.chunks_mut(2 * half) {
            let (low, high) = pair.split_at_mut(half);
            low.iter_mut().zip(high).for_each(|(a, b)| (*a, *b) = (*a + *b, *a - *b));
        }
    }
}
