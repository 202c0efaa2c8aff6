//! The flags of `weigh convert` that choose types. They have `llama-quantize`'s names and forms.

use std::path::PathBuf;

use clap::Args;
use weighbridge::{Mix, Quantization, Type, Value};

use crate::failure::{Failure, Outcome};

#[derive(Args)]
#[command(next_help_heading = "Quantizing")]
pub(super) struct QuantArgs {
    /// Quantize with this llama.cpp mix, such as q4_k_m, q5_k_m, q8_0 or iq4_xs; or with several,
    /// each to the file that DST names with {quant} in it
    #[arg(long, value_name = "MIX,...", value_delimiter = ',')]
    pub(super) quant: Vec<Mix>,

    /// Give every matrix the mix's base type
    #[arg(long, requires = "quant")]
    pure: bool,

    /// Spend precision as this importance matrix from llama-imatrix says
    #[arg(long, value_name = "FILE", requires = "quant")]
    pub(super) imatrix: Option<PathBuf>,

    /// Use the importance matrix only for tensors whose names hold this; may be repeated
    #[arg(long, value_name = "TEXT", requires = "imatrix", conflicts_with = "exclude_weights")]
    include_weights: Vec<String>,

    /// Do not use the importance matrix for tensors whose names hold this; may be repeated
    #[arg(long, value_name = "TEXT", requires = "imatrix")]
    exclude_weights: Vec<String>,

    /// Quantize tensors that are quantized already, adding a second error to the first
    #[arg(long)]
    pub(super) allow_requantize: bool,

    /// Keep output.weight as it is
    #[arg(long, requires = "quant")]
    leave_output_tensor: bool,

    /// The type of output.weight, or of the embedding if it serves as the output too
    #[arg(long, value_name = "TYPE", requires = "quant")]
    output_tensor_type: Option<Type>,

    /// The type of token_embd.weight
    #[arg(long, value_name = "TYPE", requires = "quant")]
    token_embedding_type: Option<Type>,

    /// The type of matrices that match a regular expression; may be repeated, and the first wins
    #[arg(long, value_name = "PATTERN=TYPE", requires = "quant")]
    tensor_type: Vec<String>,

    /// More --tensor-type entries, separated by spaces or lines
    #[arg(long, value_name = "FILE", requires = "quant")]
    tensor_type_file: Vec<PathBuf>,

    /// Leave these layers out and renumber the rest
    #[arg(long, value_name = "L0,L1,...", value_delimiter = ',', requires = "quant")]
    prune_layers: Vec<u64>,

    /// Split the output as SRC is split
    #[arg(long, requires = "quant", conflicts_with = "max_shard_size")]
    keep_split: bool,

    /// Set a key; TYPE is int, float, bool or str. May be repeated
    #[arg(long, value_name = "KEY=TYPE:VALUE", value_parser = parse_override, requires = "quant")]
    override_kv: Vec<(String, Value)>,
}

impl QuantArgs {
    pub(super) fn quantization(&self) -> Outcome<Option<Quantization>> {
        let Some(&mix) = self.quant.first() else { return Ok(None) };
        let mut options = Quantization::new(mix)
            .pure(self.pure)
            .allow_requantize(self.allow_requantize)
            .leave_output_tensor(self.leave_output_tensor)
            .prune_layers(self.prune_layers.iter().copied())
            .keep_split(self.keep_split);
        options = self.imatrix.iter().fold(options, Quantization::imatrix);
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
        for (key, value) in &self.override_kv {
            options = options.override_kv(key, value.clone());
        }
        for entry in self.tensor_types()? {
            let (pattern, dtype) = entry
                .rsplit_once('=')
                .filter(|(pattern, _)| !pattern.is_empty())
                .ok_or_else(|| Failure::usage(format!("'{entry}' is not PATTERN=TYPE")))?;
            options = options.tensor_type(pattern, dtype.parse()?)?;
        }
        Ok(Some(options))
    }

    fn tensor_types(&self) -> Outcome<Vec<String>> {
        let mut entries = self.tensor_type.clone();
        for path in &self.tensor_type_file {
            entries.extend(crate::args::read_text(path)?.split_whitespace().map(str::to_owned));
        }
        Ok(entries)
    }
}

/// The widths are the ones that `llama-quantize` writes.
fn parse_override(text: &str) -> Result<(String, Value), String> {
    let pair = || {
        let (key, typed) = text.split_once('=').filter(|(key, _)| !key.is_empty())?;
        let value = match typed.split_once(':')? {
            ("int", number) => Value::U32(number.parse().ok()?),
            ("float", number) => Value::F32(number.parse::<f64>().ok()? as f32),
            ("bool", flag) => Value::Bool(flag.parse().ok()?),
            ("str", text) => text.into(),
            _ => return None,
        };
        Some((key.to_owned(), value))
    };
    pair().ok_or_else(|| {
        "expected KEY=int:N (from 0 to 4294967295), KEY=float:X, KEY=bool:true or KEY=str:TEXT"
            .into()
    })
}
