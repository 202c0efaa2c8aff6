//! Fitting types to a size: each tensor's candidates, what they cost, and the best that fit.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::budget::{Budget, Choice, share_out};
use super::choose::{Architecture, Chooser};
use super::role::Role;
use super::sample::Sample;
use super::{Mix, Mixer, Quantization, divides, role, sensitivity, storable};
use crate::error::{Error, Result};
use crate::io::locked;
use crate::model::{Layout, Metadata, Model, Tensor, Type, Value};

/// From the smallest up. Each of the others is no better than one of these of its size.
#[rustfmt::skip]
const LONG_BLOCKS: [Type; 14] = [
    Type::IQ1_S, Type::IQ1_M, Type::IQ2_XXS, Type::IQ2_XS, Type::IQ2_S, Type::Q2_K, Type::IQ3_XXS,
    Type::IQ3_S, Type::Q3_K, Type::IQ4_XS, Type::Q4_K, Type::Q5_K, Type::Q6_K, Type::Q8_0,
];
/// For rows that do not divide by 256.
const SHORT_BLOCKS: [Type; 5] = [Type::IQ4_NL, Type::Q4_1, Type::Q5_0, Type::Q5_1, Type::Q8_0];
/// The lattice encoders are slow, so no type under this share of the mean bits is tried.
const LEAST_SHARE_OF_BITS: f64 = 0.55;

/// llama.cpp's mixes, from the largest down.
#[rustfmt::skip]
const LADDER: [Mix; 12] = [
    Mix::Q6_K, Mix::Q5_K_M, Mix::Q5_K_S, Mix::Q4_K_M, Mix::Q4_K_S, Mix::IQ4_XS, Mix::Q3_K_L,
    Mix::Q3_K_M, Mix::Q3_K_S, Mix::IQ3_XXS, Mix::IQ2_M, Mix::IQ2_XXS,
];

/// What has been measured of one tensor, for every size of a set.
#[derive(Clone, Default)]
pub(super) struct Measured {
    costs: HashMap<Type, f64>,
    /// The cost of a relative error of one, if a calibration tells it.
    sensitivity: Option<f64>,
}

impl Mixer<'_> {
    /// A type for each tensor. `None` is for one whose type the size does not choose.
    pub(super) fn fitted(
        &self,
        budget: Budget,
        chooser: &Chooser,
        options: &Quantization,
        (keys, architecture): (&Metadata, Option<&Architecture>),
        notes: &mut Vec<String>,
    ) -> Result<Vec<Option<Type>>> {
        let tensors = self.model.tensors();
        let alignment =
            keys.unsigned("general.alignment").unwrap_or(0).max(options.alignment).max(32);
        let alignment = if budget.option() == "size" { alignment } else { 1 };
        let bytes = |tensor: &Tensor, dtype: Option<Type>| {
            let len = dtype.and_then(|dtype| dtype.byte_len(tensor.elements()));
            len.unwrap_or(tensor.byte_len()).div_ceil(alignment).saturating_mul(alignment)
        };
        let (mut free, mut fixed) = (Vec::new(), 0_u64);
        for (place, tensor) in tensors.iter().enumerate() {
            let head = options.output_tensor_type.filter(|_| chooser.is_head(tensor));
            let dtype = match chooser.asked(tensor).or(head) {
                _ if !chooser.may_change(tensor) || tensor.elements() == 0 => None,
                Some(asked) => Some(storable(tensor, asked).unwrap_or(Type::F16)),
                None => {
                    free.push((place, self.candidates(place, options)));
                    continue;
                }
            };
            fixed = fixed.saturating_add(bytes(tensor, dtype));
        }

        let weights = tensors.iter().map(|it| it.elements() as f64).sum::<f64>().max(1.0);
        let total = match budget {
            Budget::Bytes(bytes) => {
                fixed = fixed.saturating_add(header_len(keys, &self.model) + alignment);
                bytes
            }
            Budget::Millibits(millibits) => (weights * f64::from(millibits) / 8e3) as u64,
        };
        let sum = |free: &[(usize, Vec<Type>)], pick: fn(&[Type]) -> Option<&Type>| {
            let each = free.iter().map(|(place, all)| bytes(&tensors[*place], pick(all).copied()));
            each.fold(fixed, u64::saturating_add)
        };
        let (least, most) = (sum(&free, <[_]>::first), sum(&free, <[_]>::last));
        if least > total {
            return Err(self.too_small(budget, least, weights));
        }
        if most < total - total / 100 {
            notes.push(format!(
                "the model takes less than {budget} even in its highest-precision types"
            ));
        }
        let free_weights = free.iter().map(|it| tensors[it.0].elements() as f64).sum::<f64>();
        let floor = LEAST_SHARE_OF_BITS * (total - fixed) as f64 / free_weights;
        let protected = self.protected(options, architecture, total + total / 100);
        let mut likely = free.clone();
        for (place, all) in &mut likely {
            let own = protected.get(place).and_then(|dtype| dtype.byte_len(256));
            let floor = own.map_or(floor, |len| floor.max(len as f64 / 256.0));
            let is_small =
                |it: &&Type| it.byte_len(256).is_some_and(|len| (len as f64) < 256.0 * floor);
            all.drain(..all.iter().take_while(is_small).count().min(all.len() - 1));
        }
        let free = if sum(&likely, <[_]>::first) <= total { likely } else { free };

        let measured = self.measure(&free)?;
        let layers = architecture.map_or(1, |model| model.layers);
        let usual = |place: usize| {
            sensitivity::usual(
                &tensors[place].name,
                chooser.is_head(&tensors[place]),
                layers,
                self.imatrix.is_some(),
            )
        };
        // The table stands in where a calibration has nothing, and so must be in its units.
        let known = free.iter().filter_map(|it| Some((measured[it.0].sensitivity?, usual(it.0))));
        let known = known.fold((0.0, 0.0), |sum, it| (sum.0 + it.0, sum.1 + it.1));
        let unit = if known.0 > 0.0 { known.0 / known.1 } else { 1.0 };
        let choices = Vec::from_iter(free.iter().map(|(place, all)| {
            let Measured { costs, sensitivity } = &measured[*place];
            let cost = |measured: f64| match sensitivity {
                Some(_) => measured,
                None => unit * usual(*place) * sensitivity::cautious(measured),
            };
            Vec::from_iter(all.iter().map(|dtype| Choice {
                bytes: bytes(&tensors[*place], Some(*dtype)),
                cost: cost(costs[dtype]).min(1e200),
            }))
        }));
        let mut types = vec![None; tensors.len()];
        for ((place, all), chosen) in free.iter().zip(share_out(&choices, total - fixed)) {
            types[*place] = Some(all[chosen]);
        }
        Ok(types)
    }

    /// How much the head and the values matter differs a hundredfold between families. Where that
    /// is not measured, they get at least their types in the largest mix that fits `bytes`.
    fn protected(
        &self,
        options: &Quantization,
        architecture: Option<&Architecture>,
        bytes: u64,
    ) -> HashMap<usize, Type> {
        let tensors = self.model.tensors();
        let of_mix = |mix: Mix| {
            let (options, names) =
                (Quantization { mix, ..options.clone() }, tensors.iter().map(Tensor::name));
            let mut chooser = Chooser::new(&options, architecture, self.imatrix.is_some(), names);
            let (mut protected, mut left) = (HashMap::new(), bytes);
            for (place, tensor) in tensors.iter().enumerate() {
                let dtype = chooser.wanted(tensor).and_then(|wanted| storable(tensor, wanted));
                let len = dtype.and_then(|dtype| dtype.byte_len(tensor.elements()));
                left = left.checked_sub(len.unwrap_or(tensor.byte_len()))?;
                let matters = chooser.is_head(tensor) || Role::of(&tensor.name) == Role::Value;
                protected.extend(
                    dtype
                        .filter(|_| matters && self.sensitivities[place].is_none())
                        .map(|it| (place, it)),
                );
            }
            Some(protected)
        };
        LADDER.into_iter().find_map(of_mix).unwrap_or_default()
    }

    /// From the smallest to one that loses nothing.
    fn candidates(&self, place: usize, options: &Quantization) -> Vec<Type> {
        let (tensor, is_weighted) =
            (&self.model.tensors()[place], self.importances[place].is_some());
        let is_wide = !tensor.is_plain() || tensor.dtype.bits().is_some_and(|bits| bits != 16);
        let own = if is_wide { Type::F16 } else { tensor.dtype };
        let architecture = self.model.metadata.string("general.architecture").unwrap_or_default();
        let is_ternary = tensor.layout == Layout::BitPlanes
            || (architecture == "bitnet" && role::layer(&tensor.name).is_some());
        let is_known_to_matter = self.sensitivities[place].is_none()
            && role::needs_eight_bits(architecture, &tensor.name);
        let blocks: &[Type] = match divides(tensor, Type::Q4_K) {
            _ if is_known_to_matter => &[Type::Q8_0],
            // It loses nothing but the last bits of a scale.
            true if is_ternary => return vec![Type::TQ2_0],
            true => &LONG_BLOCKS,
            false => &SHORT_BLOCKS,
        };
        let is_candidate = |&dtype: &Type| {
            divides(tensor, dtype)
                && dtype.byte_len(256) < own.byte_len(256)
                && (is_weighted || !options.mix.wants_importance(dtype))
                && self.form(tensor, dtype, (is_weighted, false), options).is_ok()
        };
        blocks.iter().copied().filter(is_candidate).chain([own]).collect()
    }

    /// Measures the candidates that no earlier size has.
    fn measure(&self, free: &[(usize, Vec<Type>)]) -> Result<Vec<Measured>> {
        let tensors = self.model.tensors();
        locked(&self.measured).resize(tensors.len(), Measured::default());
        let measure_one = |(place, all): &(usize, Vec<Type>)| {
            let (tensor, mut measured) = (&tensors[*place], locked(&self.measured)[*place].clone());
            let new = Vec::from_iter(all.iter().filter(|it| !measured.costs.contains_key(it)));
            if new.is_empty() {
                return Ok(());
            }
            let sensitivity = self.sensitivities[*place].as_ref();
            let sample = Sample::of(tensor, self.importances[*place].as_ref(), sensitivity)?;
            measured.sensitivity = sensitivity.map(|_| sample.whole());
            for &dtype in new {
                let cost = if dtype == tensor.dtype { 0.0 } else { sample.cost(dtype)? };
                measured.costs.insert(dtype, cost);
            }
            locked(&self.measured)[*place] = measured;
            Ok(())
        };
        let next = AtomicUsize::new(0);
        let work = || {
            let mut ours = std::iter::from_fn(|| free.get(next.fetch_add(1, Ordering::Relaxed)));
            ours.try_for_each(|it| {
                measure_one(it).map_err(|e: Error| e.in_tensor(&tensors[it.0].name))
            })
        };
        std::thread::scope(|scope| {
            let threads = Vec::from_iter((1..self.threads).map(|_| scope.spawn(work)));
            let own = work();
            threads.into_iter().try_for_each(|it| it.join().expect("it does not panic")).and(own)
        })?;
        Ok(locked(&self.measured).clone())
    }

    fn too_small(&self, budget: Budget, least: u64, weights: f64) -> Error {
        let least = match budget {
            Budget::Bytes(_) => {
                format!(
                    "{least} bytes, so ask for {}",
                    Budget::Bytes(least.next_multiple_of(100_000))
                )
            }
            Budget::Millibits(_) => {
                format!("{} bits per weight", (least as f64 * 8e3 / weights).ceil() / 1e3)
            }
        };
        let message = format!("{budget} cannot be reached: the smallest is {least}");
        let error = Error::refused("mix.size", message).about_option(budget.option());
        let is_quantized = self.model.provenance.code_bits.is_some()
            || self.model.tensors().iter().any(|tensor| tensor.dtype.is_quantized());
        match self.imatrix {
            _ if is_quantized && !self.options.allow_requantize => {
                error.with_switch("to quantize weights a second time", "allow_requantize")
            }
            None => error
                .with_option("to allow the types under 2.6 bits as well", "imatrix", "FILE")
                .with_option("or instead", "calibration", "FILE"),
            Some(_) => error,
        }
    }
}

/// At least the bytes of a GGUF before its data, with room for the keys of a later step.
fn header_len(keys: &Metadata, model: &Model) -> u64 {
    fn value_len(value: &Value) -> u64 {
        match value {
            Value::Array(all) => all.iter().map(|it| value_len(&it)).sum::<u64>() + 12,
            Value::String(text) => 8 + text.len() as u64,
            Value::U64(_) | Value::I64(_) | Value::F64(_) => 8,
            _ => 4,
        }
    }
    let keys = keys.iter().map(|(key, value)| key.len() as u64 + 12 + value_len(value));
    let table = model.tensors().iter().map(|it| (it.name.len() + 24 + 8 * it.shape.len()) as u64);
    // The envelope holds them as text, which may be twice as long.
    let files =
        model.side_files.iter().map(|file| file.data.len.saturating_mul(2).saturating_add(512));
    keys.chain(table).chain(files).fold(256, u64::saturating_add)
}
