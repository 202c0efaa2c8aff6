//! Which instruction set runs: the best that the CPU has, unless `WEIGHBRIDGE_SIMD` names one.

use std::fmt;
use std::sync::LazyLock;

use crate::error::{Error, Result};

const VARIABLE: &str = "WEIGHBRIDGE_SIMD";

/// An instruction set that kernels are compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SimdPath {
    Scalar,
    /// AVX2, F16C, FMA and POPCNT.
    Avx2,
    /// AVX-512 F, BW, DQ and VL.
    Avx512,
    Neon,
}

impl SimdPath {
    /// Slowest first.
    const ALL: [Self; 4] = [Self::Scalar, Self::Neon, Self::Avx2, Self::Avx512];

    /// The path for this process. The environment is read once.
    pub(crate) fn current() -> Result<Self> {
        static CHOSEN: LazyLock<Result<SimdPath, String>> = LazyLock::new(|| {
            SimdPath::choose(&std::env::var_os(VARIABLE).unwrap_or_default().to_string_lossy())
        });
        CHOSEN.clone().map_err(|fault| {
            let names: Vec<_> = Self::available().map(|path| path.to_string()).collect();
            Error::invalid(fault)
                .with_hint(format!("unset it, or set it to one of: {}", names.join(", ")))
        })
    }

    /// The paths that this CPU can run, slowest first.
    pub(crate) fn available() -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().filter(|path| path.is_available())
    }

    pub(crate) fn is_available(self) -> bool {
        match self {
            Self::Scalar => true,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => {
                is_x86_feature_detected!("avx2")
                    && is_x86_feature_detected!("f16c")
                    && is_x86_feature_detected!("fma")
                    && is_x86_feature_detected!("popcnt")
            }
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => {
                Self::Avx2.is_available()
                    && is_x86_feature_detected!("avx512f")
                    && is_x86_feature_detected!("avx512bw")
                    && is_x86_feature_detected!("avx512dq")
                    && is_x86_feature_detected!("avx512vl")
            }
            #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
            Self::Neon => std::arch::is_aarch64_feature_detected!("neon"),
            _ => false,
        }
    }

    fn choose(name: &str) -> Result<Self, String> {
        if name.is_empty() {
            return Ok(Self::available().last().unwrap_or(Self::Scalar));
        }
        match Self::ALL.into_iter().find(|path| path.to_string().eq_ignore_ascii_case(name)) {
            Some(path) if path.is_available() => Ok(path),
            Some(path) => Err(format!("{VARIABLE} asks for {path}, which this CPU does not have")),
            None => Err(format!("{VARIABLE} is '{name}', which names no instruction set")),
        }
    }
}

impl fmt::Display for SimdPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Scalar => "scalar",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
            Self::Neon => "neon",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_picks_its_path_or_is_refused() {
        assert_eq!(SimdPath::choose("").ok(), SimdPath::available().last());
        assert_eq!(SimdPath::choose("Scalar"), Ok(SimdPath::Scalar));
        assert!(SimdPath::choose("sse9").unwrap_err().contains("names no instruction set"));
        let foreign = if cfg!(target_arch = "aarch64") { "avx2" } else { "neon" };
        assert!(SimdPath::choose(foreign).unwrap_err().contains("this CPU does not have"));
    }
}
