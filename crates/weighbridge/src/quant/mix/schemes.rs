//! The mixes for MLX and for compressed-tensors, and the options that they take.

use super::{Mix, Quantization};
use crate::codec::runtime::Scheme;
use crate::error::{Error, Result};
use crate::model::{Tensor, Type};
use crate::quant::floats::is_plain;

macro_rules! schemes {
    ($($constant:ident $name:literal $what:literal $scheme:expr;)*) => {
        impl Mix {$(
            #[doc = concat!("`", $name, "`: a folder for ", $what, ".")]
            pub const $constant: Mix = Mix::of_scheme($scheme);
        )*}

        pub(super) const SCHEMES: [(&str, Mix); [$($name),*].len()] = [$(($name, Mix::$constant)),*];
    };
}

const fn affine(bits: u8) -> Scheme {
    Scheme::MlxAffine { bits, group: 64 }
}

schemes! {
    MLX_2BIT "mlx_2bit" "MLX, with codes of 2 bits" affine(2);
    MLX_3BIT "mlx_3bit" "MLX, with codes of 3 bits" affine(3);
    MLX_4BIT "mlx_4bit" "MLX, with codes of 4 bits" affine(4);
    MLX_5BIT "mlx_5bit" "MLX, with codes of 5 bits" affine(5);
    MLX_6BIT "mlx_6bit" "MLX, with codes of 6 bits" affine(6);
    MLX_8BIT "mlx_8bit" "MLX, with codes of 8 bits" affine(8);
    MLX_MXFP4 "mlx_mxfp4" "MLX, in MXFP4" Scheme::MlxMxfp4;
    FP8_DYNAMIC "fp8_dynamic" "vLLM, in FP8 with a scale for each row" Scheme::Fp8Rows;
    FP8_BLOCK "fp8_block" "vLLM, in FP8 with a scale for each 128 × 128" Scheme::Fp8Blocks;
    W4A16 "w4a16" "vLLM, with integers of 4 bits" Scheme::Int4 { group: 128 };
    NVFP4A16 "nvfp4a16" "vLLM, in NVFP4" Scheme::Nvfp4;
    MXFP4A16 "mxfp4a16" "vLLM, in MXFP4" Scheme::Mxfp4;
}

impl Quantization {
    /// The scheme of each of `mixes`, or none if they are llama.cpp's. An option that would do
    /// nothing for them is refused.
    pub(crate) fn schemes(&self, mixes: &[Mix]) -> Result<Vec<Scheme>> {
        let refusal = |option, fault: &str| {
            Err(Error::invalid(fault).with_rule("mix.options").about_option(option))
        };
        let mut schemes = Vec::from_iter(mixes.iter().filter_map(|mix| mix.2));
        if let Some(size) = self.group_size {
            let Ok(size @ (32 | 64 | 128)) = u8::try_from(size) else {
                return refusal("group_size", "a group has 32, 64 or 128 weights");
            };
            if schemes.iter().all(|scheme| scheme.with_group(size).is_none()) {
                return refusal("group_size", "only mlx_2bit to mlx_8bit and w4a16 offer a choice");
            }
            schemes.iter_mut().for_each(|it| *it = it.with_group(size).unwrap_or(*it));
        }
        let of_llama_cpp = [
            ("pure", self.pure),
            ("leave_output_tensor", self.leave_output_tensor),
            ("output_tensor_type", self.output_tensor_type.is_some()),
            ("token_embedding_type", self.token_embedding_type.is_some()),
            ("calibration", self.is_calibrated),
            ("imatrix", self.imatrix.is_some()),
            ("include_weights", !self.include_weights.is_empty()),
            ("exclude_weights", !self.exclude_weights.is_empty()),
            ("prune_layers", !self.prune_layers.is_empty()),
            ("keep_split", self.keep_split),
            ("override_kv", !self.overrides.is_empty()),
        ];
        match of_llama_cpp.iter().find(|(_, is_given)| *is_given) {
            _ if schemes.is_empty() => Ok(schemes),
            _ if schemes.len() < mixes.len() => refusal(
                "quant",
                "one run writes either GGUF files or folders for MLX and vLLM, not both",
            ),
            Some(&(option, _)) => refusal(option, "it applies only to llama.cpp's quant types"),
            None => Ok(schemes),
        }
    }

    /// For each tensor, the float type that a pattern gives it instead of a scheme.
    pub(crate) fn float_types(
        &self,
        tensors: &[Tensor],
        is_quantized: impl Fn(&Tensor) -> bool,
    ) -> Result<Vec<Option<Type>>> {
        let mut is_used = vec![false; self.tensor_types.len()];
        let types = Vec::from_iter(tensors.iter().map(|tensor| {
            let name = Some(tensor.name()).filter(|_| is_quantized(tensor))?;
            self.tensor_types.matching(name).for_each(|rule| is_used[rule] = true);
            self.type_by_pattern(name)
        }));
        if let Some(dtype) = types.iter().flatten().find(|&&dtype| !is_plain(dtype)) {
            let fault = format!("beside this scheme a matrix can be f32, f16 or bf16, not {dtype}");
            return Err(Error::invalid(fault).with_rule("mix.options").about_option("tensor_type"));
        }
        self.tensor_types.check_all_used(&is_used, self.allows_idle_patterns).map(|()| types)
    }
}
