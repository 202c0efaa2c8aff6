//! What `weigh calibrate` adds to an importance matrix, for each matrix `NAME`:
//!
//! - `NAME.sensitivity`: each input's mean square, weighted by the squared gradient at its token.
//! - `NAME.in_factor`, `[columns, rank]`: the low-rank part of the inputs' correlation.

use std::collections::{BTreeMap, BTreeSet};

use super::imatrix::{check_within, columns_of_all_experts};
use super::{Quantization, role};
use crate::decode::Values;
use crate::error::{Error, Result};
use crate::model::{Model, Tensor};

/// Gains take time by its cube, and we write at most 128.
const HIGHEST_RANK: u64 = 512;

pub(super) struct Calibration {
    /// Every matrix that the file has an entry for, whether that is selected or not.
    names: BTreeSet<String>,
    sensitivities: BTreeMap<String, Tensor>,
    factors: BTreeMap<String, Tensor>,
}

impl Calibration {
    pub(super) fn of(file: &Model, options: &Quantization) -> Result<Self> {
        let ending = |suffix: &'static str| {
            let all = file.tensors().iter();
            all.filter_map(move |it| Some((it.name.strip_suffix(suffix)?.to_owned(), it.clone())))
        };
        let selected = |suffix, range: std::ops::RangeInclusive<f32>| {
            let checked = ending(suffix).filter(|entry| options.weighs(&entry.0)).map(|entry| {
                let checked = check_within(&Values::of(&entry.1)?, range.clone());
                checked.map_err(|error| error.in_tensor(&entry.0)).map(|()| entry)
            });
            checked.collect::<Result<BTreeMap<_, _>>>()
        };
        if ending(".sensitivity").next().is_none() {
            return Err(Self::absent());
        }
        Ok(Self {
            names: ending(".in_sum2").map(|entry| entry.0).collect(),
            sensitivities: selected(".sensitivity", 0.0..=f32::MAX)?,
            factors: selected(".in_factor", -1.01..=1.01)?,
        })
    }

    pub(super) fn absent() -> Error {
        Error::malformed("calibration.format", "`weigh calibrate` did not write this file")
            .with_option("for an importance matrix", "imatrix", "FILE")
    }

    /// Refuses the statistics of another model, as far as names and sizes tell.
    pub(super) fn check_fit(&self, model: &Model) -> Result<()> {
        let misfit = |name: &str, fault: &str| {
            let error = Error::refused("calibration.fit", fault).in_tensor(name);
            error.with_hint("run `weigh calibrate` on this same model")
        };
        let mut faults = Vec::new();
        for name in &self.names {
            let Some(tensor) = model.get(name) else {
                faults.push(misfit(name, "the calibration has it, and the model does not"));
                continue;
            };
            let is_factor = |it: &Tensor| matches!(it.shape[..], [columns, 1..=HIGHEST_RANK] if columns == tensor.row_len());
            let is_sensitivity = |it: &Tensor| it.elements() == columns_of_all_experts(tensor);
            if !(self.factors.get(name).is_none_or(is_factor)
                && self.sensitivities.get(name).is_none_or(is_sensitivity))
            {
                faults.push(misfit(name, "its statistics are for a matrix of another size"));
            }
        }
        // MTP layers do not run, so they have none.
        let key = |key| {
            let architecture = model.metadata.string("general.architecture")?;
            model.metadata.unsigned(&format!("{architecture}.{key}"))
        };
        let layers = key("block_count")
            .unwrap_or(0)
            .saturating_sub(key("nextn_predict_layers").unwrap_or(0));
        let deepest = self.names.iter().filter_map(|name| role::layer(name)).max();
        let is_deeper = |it: &&Tensor| {
            it.shape.len() > 1
                && role::layer(&it.name).is_some_and(|n| n < layers && Some(n) > deepest)
        };
        let deeper = model.tensors().iter().find(is_deeper);
        faults.extend(deeper.map(|it| misfit(&it.name, "the calibration ends before its layer")));
        faults.truncate(5);
        Error::all(faults, "of the tensors do not fit the calibration")
    }

    pub(super) fn sensitivity(&self, name: &str) -> Result<Option<Values>> {
        self.sensitivities
            .get(name)
            .filter(|_| self.names.contains(name))
            .map(Values::of)
            .transpose()
    }

    pub(super) fn factor(&self, name: &str) -> Result<Option<Values>> {
        self.factors.get(name).filter(|_| self.names.contains(name)).map(Values::of).transpose()
    }
}
