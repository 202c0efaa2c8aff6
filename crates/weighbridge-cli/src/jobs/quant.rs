//! The options of a conversion that choose types. They have `llama-quantize`'s names and forms.

use std::path::PathBuf;

use clap::Args;
use weighbridge::{Mix, Quantization, Type, Value};

use super::convert::editing::Layers;
use crate::failure::{Failure, Outcome, exclude, need};
use crate::units;

/// How to quantize.
#[derive(Args)]
pub struct Quant {
    /// Quantize for llama.cpp (such as q4_k_m, q8_0 or iq4_xs), MLX (mlx_4bit) or vLLM
    /// (fp8_dynamic, w4a16); or with several mixes, each to DST with its name in place of {quant}
    #[arg(long, value_name = "MIX,...", value_delimiter = ',')]
    pub quant: Vec<Mix>,

    /// Choose the types that fit a GGUF into this size, such as 4GB; best with --calibration or
    /// --imatrix. Several sizes give a file each
    #[arg(long, value_name = "SIZE,...", value_delimiter = ',', value_parser = units::parse_size)]
    pub size: Vec<u64>,

    /// Like --size, for this many bits per weight
    #[arg(long, value_name = "BITS,...", value_delimiter = ',')]
    pub bpw: Vec<f64>,

    /// Use these statistics from `weigh calibrate` to choose types and to round better
    #[arg(long, value_name = "FILE")]
    pub calibration: Option<PathBuf>,

    /// How many weights share a scale in mlx_2bit to mlx_8bit and in w4a16: 32, 64 or 128
    #[arg(long, value_name = "N")]
    pub group_size: Option<u32>,

    /// Give every matrix the main type of --quant, with no exceptions
    #[arg(long)]
    pub pure: bool,

    /// Round by this importance matrix from llama-imatrix
    #[arg(long, value_name = "FILE")]
    pub imatrix: Option<PathBuf>,

    /// Use the importance matrix only for tensors whose names contain this; may be repeated
    #[arg(long, value_name = "TEXT")]
    pub include_weights: Vec<String>,

    /// Do not use the importance matrix for tensors whose names contain this; may be repeated
    #[arg(long, value_name = "TEXT")]
    pub exclude_weights: Vec<String>,

    /// Quantize tensors that are quantized already, adding a second error to the first
    #[arg(long)]
    pub allow_requantize: bool,

    /// Keep output.weight as it is
    #[arg(long)]
    pub leave_output_tensor: bool,

    /// The type of output.weight, or of the embedding if it serves as the output too
    #[arg(long, value_name = "TYPE")]
    pub output_tensor_type: Option<Type>,

    /// The type of token_embd.weight
    #[arg(long, value_name = "TYPE")]
    pub token_embedding_type: Option<Type>,

    /// The type of matrices that match a regular expression; may be repeated, and the first wins
    #[arg(long, value_name = "PATTERN=TYPE")]
    pub tensor_type: Vec<String>,

    /// More --tensor-type entries, separated by spaces or lines
    #[arg(long, value_name = "FILE")]
    pub tensor_type_file: Vec<PathBuf>,

    /// Leave these layers out, such as 7 or 20-23, and renumber the rest
    #[arg(long, value_name = "LAYERS,...", value_delimiter = ',')]
    pub prune_layers: Vec<Layers>,

    /// Split the output as SRC is split
    #[arg(long)]
    pub keep_split: bool,

    /// Set a key; TYPE is int, float, bool or str. May be repeated
    #[arg(long, value_name = "KEY=TYPE:VALUE", value_parser = parse_override)]
    pub override_kv: Vec<(String, Value)>,
}

impl Quant {
    /// One for each output.
    pub(crate) fn mixes(&self) -> Vec<Mix> {
        let sizes = self.size.iter().copied().map(Mix::of_size);
        let bits = self.bpw.iter().copied().map(Mix::of_bits_per_weight);
        self.quant.iter().copied().chain(sizes).chain(bits).collect()
    }

    /// Whether the one output's types are fitted to a size.
    pub(crate) fn is_one_size(&self) -> bool {
        self.quant.is_empty() && self.mixes().len() == 1
    }

    pub(super) fn check(&self) -> Outcome<()> {
        let include = ("include_weights", !self.include_weights.is_empty());
        let skip = ("exclude_weights", !self.exclude_weights.is_empty());
        let imatrix = ("imatrix", self.imatrix.is_some());
        let calibration = ("calibration", self.calibration.is_some());
        need(&[include, skip], &[imatrix, calibration])?;
        exclude(calibration, &[imatrix])?;
        if !self.bpw.iter().all(|bits| (0.001..=64.0).contains(bits)) {
            return Err(Failure::option("bpw", "needs a number of bits above 0 and at most 64"));
        }
        exclude(include, &[skip])?;
        let of_a_mix = [
            imatrix,
            calibration,
            ("group_size", self.group_size.is_some()),
            ("pure", self.pure),
            ("leave_output_tensor", self.leave_output_tensor),
            ("output_tensor_type", self.output_tensor_type.is_some()),
            ("token_embedding_type", self.token_embedding_type.is_some()),
            ("tensor_type", !self.tensor_type.is_empty()),
            ("tensor_type_file", !self.tensor_type_file.is_empty()),
            ("keep_split", self.keep_split),
        ];
        need(&of_a_mix, &[("quant", !self.mixes().is_empty())])
    }

    pub(super) fn quantization(&self) -> Outcome<Option<Quantization>> {
        let Some(&mix) = self.mixes().first() else { return Ok(None) };
        let mut options = Quantization::new(mix)
            .pure(self.pure)
            .allow_requantize(self.allow_requantize)
            .leave_output_tensor(self.leave_output_tensor)
            .keep_split(self.keep_split);
        options = self.group_size.into_iter().fold(options, Quantization::group_size);
        options = self.imatrix.iter().fold(options, Quantization::imatrix);
        options = self.calibration.iter().fold(options, Quantization::calibration);
        options =
            self.output_tensor_type.into_iter().fold(options, Quantization::output_tensor_type);
        options =
            self.token_embedding_type.into_iter().fold(options, Quantization::token_embedding_type);
        options = self
            .include_weights
            .iter()
            .fold(options, |options, text| options.include_weights(text));
        options = self
            .exclude_weights
            .iter()
            .fold(options, |options, text| options.exclude_weights(text));
        options = self.tensor_type.iter().try_fold(options, |all, rule| with_rule(all, rule))?;
        for path in &self.tensor_type_file {
            let in_file = |fault: Failure| Failure::usage(format!("{}: {fault}", path.display()));
            let text = weighbridge::read_text(path)?;
            options = text.split_whitespace().try_fold(options, with_rule).map_err(in_file)?;
        }
        Ok(Some(options))
    }
}

fn with_rule(options: Quantization, rule: &str) -> Outcome<Quantization> {
    let (pattern, dtype) = rule
        .rsplit_once('=')
        .filter(|(pattern, _)| !pattern.is_empty())
        .ok_or_else(|| Failure::usage(format!("'{rule}' is not PATTERN=TYPE")))?;
    Ok(options.tensor_type(pattern, dtype.parse()?)?)
}

/// Parses `KEY=TYPE:VALUE`. The widths are the ones that `llama-quantize` writes.
pub fn parse_override(text: &str) -> Result<(String, Value), String> {
    let pair = || {
        let (key, typed) = text.split_once('=').filter(|(key, _)| !key.is_empty())?;
        let value = match typed.split_once(':')? {
            ("int", number) => Value::U32(number.parse().ok()?),
            ("float", number) => {
                let wide: f64 = number.parse().ok()?;
                let fits = (wide as f32).is_finite() || !wide.is_finite();
                fits.then_some(Value::F32(wide as f32))?
            }
            ("bool", flag) => Value::Bool(flag.parse().ok()?),
            ("str", text) => text.into(),
            _ => return None,
        };
        Some((key.to_owned(), value))
    };
    pair().ok_or_else(|| {
        "expected KEY=int:N (from 0 to 4294967295), KEY=float:X (of 32 bits), KEY=bool:true or KEY=str:TEXT"
            .into()
    })
}
