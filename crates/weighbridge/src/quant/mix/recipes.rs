//! The mixes: for each, a base type and the exceptions to it.
//!
//! The names, numbers and choices of type are llama.cpp's, as of commit f5e6915c2. Among a mix's rules
//! the first that fits a tensor wins.

use std::fmt;
use std::str::FromStr;

use super::budget::Budget;
use super::role::Role::{
    self, AttentionOutput, Down, Embedding, Gate, Head, Key, Query, Up, Value,
};
use super::schemes::SCHEMES;
use crate::codec::runtime::Scheme;
use crate::error::{Error, Result};
use crate::model::Type;

/// A rule for which tensor gets which type: one of llama.cpp's quantization mixes, a size, or a
/// scheme of MLX or of compressed-tensors.
///
/// It prints as its lower-case name and parses from it in any letter case.
///
/// ```
/// use weighbridge::Mix;
///
/// assert_eq!("Q4_K_M".parse::<Mix>()?, Mix::Q4_K_M);
/// assert_eq!(Mix::Q4_K_M.to_string(), "q4_k_m");
/// # Ok::<(), weighbridge::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Mix(Known, Option<Budget>, pub(super) Option<Scheme>);

/// A condition on the model, or on a tensor's place among those of its role.
#[derive(Clone, Copy)]
pub(super) enum When {
    /// Among the first so many.
    First(u64),
    /// Within the first part of so many equal ones.
    FirstPart(u64),
    /// In neither the first eighth nor the last.
    Middle,
    /// In the first eighth, in the last, or every third between them.
    Spread,
    /// Four or more query heads share each key head, which makes the values cheap to keep well.
    SharedHeads,
    EightExperts,
    FourExpertsOrMore,
    Falcon,
    NotFalcon,
    Weighted,
    Unweighted,
}

pub(super) struct Rule(pub(super) Role, pub(super) &'static [When], pub(super) Type);

/// Which of the rules that several mixes share apply to this one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Family {
    /// No exceptions at all.
    Uniform,
    Standard,
    /// Under three bits a weight.
    Lean,
    /// The base type is for stacks of experts. All else is `q8_0`.
    ExpertsOnly,
}

pub(super) struct Recipe {
    mix: Mix,
    name: &'static str,
    /// `general.file_type` and the type of an ordinary matrix. `copy` has neither.
    pub(super) base: Option<(u32, Type)>,
    pub(super) family: Family,
    pub(super) rules: &'static [Rule],
}

macro_rules! rules {
    ($($role:ident $(if $($when:expr),+)? => $dtype:ident;)*) => {{
        #[allow(unused_imports)]
        use When::*;
        &[$(Rule($role, &[$($($when),+)?], Type::$dtype)),*]
    }};
}

macro_rules! mixes {
    ($($constant:ident $name:literal $number:literal $base:ident $family:ident { $($rules:tt)* })*) => {
        #[derive(Clone, Copy, PartialEq, Eq, Hash)]
        #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
        enum Known { $($constant,)* COPY }

        impl Mix {
            $(
                #[doc = concat!("`", $name, "`: mostly [`Type::", stringify!($base), "`].")]
                pub const $constant: Mix = Mix(Known::$constant, None, None);
            )*
            /// `copy`: every tensor keeps its type.
            pub const COPY: Mix = Mix(Known::COPY, None, None);
        }

        const RECIPES: &[Recipe] = &[
            $(Recipe {
                mix: Mix::$constant,
                name: $name,
                base: Some(($number, Type::$base)),
                family: Family::$family,
                rules: rules! { $($rules)* },
            },)*
            Recipe { mix: Mix::COPY, name: "copy", base: None, family: Family::Uniform, rules: &[] },
        ];
    };
}

// Constant, name, `general.file_type`, base type, family, rules.
mixes! {
    F32 "f32" 0 F32 Uniform {}
    F16 "f16" 1 F16 Uniform {}
    BF16 "bf16" 32 BF16 Uniform {}
    Q8_0 "q8_0" 7 Q8_0 Standard { Head => Q8_0; }
    Q6_K "q6_k" 18 Q6_K Standard {}
    Q5_K_M "q5_k_m" 17 Q5_K Standard {
        Value if Spread => Q6_K;
        Down if Spread => Q6_K;
    }
    Q5_K_S "q5_k_s" 16 Q5_K Standard {}
    Q5_1 "q5_1" 9 Q5_1 Standard {}
    Q5_0 "q5_0" 8 Q5_0 Standard { Down if Weighted, FirstPart(8) => Q5_1; }
    Q4_K_M "q4_k_m" 15 Q4_K Standard {
        Value if Spread => Q6_K;
        AttentionOutput if NotFalcon, EightExperts => Q5_K;
        Down if NotFalcon, Spread => Q6_K;
        Down if Falcon, FirstPart(16) => Q6_K;
        Down if Falcon, Spread => Q5_K;
    }
    Q4_K_S "q4_k_s" 14 Q4_K Standard {
        Value if First(4) => Q5_K;
        AttentionOutput if NotFalcon, EightExperts => Q5_K;
        Down if NotFalcon, FirstPart(8) => Q5_K;
    }
    Q4_1 "q4_1" 3 Q4_1 Standard {}
    Q4_0 "q4_0" 2 Q4_0 Standard { Down if Weighted, FirstPart(8) => Q4_1; }
    IQ4_NL "iq4_nl" 25 IQ4_NL Standard {
        Value if SharedHeads => Q5_K;
        AttentionOutput if NotFalcon, EightExperts => Q5_K;
        Down if Unweighted, FirstPart(8) => Q5_K;
    }
    IQ4_XS "iq4_xs" 30 IQ4_XS Standard {
        Value if SharedHeads => Q5_K;
        AttentionOutput if NotFalcon, EightExperts => Q5_K;
        Down if Unweighted, FirstPart(8) => Q5_K;
    }
    MXFP4_MOE "mxfp4_moe" 38 MXFP4 ExpertsOnly { Head => Q8_0; }
    Q3_K_L "q3_k_l" 13 Q3_K Standard {
        Value => Q5_K;
        AttentionOutput if Falcon => Q4_K;
        AttentionOutput if EightExperts => Q3_K;
        AttentionOutput => Q5_K;
        Down if Falcon => Q4_K;
        Down => Q5_K;
    }
    Q3_K_M "q3_k_m" 12 Q3_K Standard {
        Value if First(2) => Q5_K;
        Value => Q4_K;
        AttentionOutput if NotFalcon, EightExperts => Q5_K;
        AttentionOutput if NotFalcon => Q4_K;
        Down if FirstPart(16) => Q5_K;
        Down if NotFalcon => Q4_K;
        Down if Spread => Q4_K;
    }
    Q3_K_S "q3_k_s" 11 Q3_K Standard { AttentionOutput if NotFalcon, EightExperts => Q5_K; }
    IQ3_M "iq3_m" 27 IQ3_S Standard {
        Value => Q4_K;
        AttentionOutput if NotFalcon, EightExperts => Q5_K;
        AttentionOutput if NotFalcon => Q4_K;
        Down if FirstPart(8) => Q4_K;
        Down if EightExperts, Spread => Q4_K;
    }
    IQ3_S "iq3_s" 26 IQ3_S Standard {
        Value if SharedHeads => Q4_K;
        AttentionOutput if NotFalcon, EightExperts => Q5_K;
    }
    IQ3_XS "iq3_xs" 22 IQ3_S Standard {
        Query => IQ3_XXS;
        Key => IQ3_XXS;
        Value if SharedHeads => Q4_K;
        AttentionOutput if NotFalcon, EightExperts => Q5_K;
        Gate if Middle => IQ3_XXS;
        Up if Middle => IQ3_XXS;
    }
    IQ3_XXS "iq3_xxs" 23 IQ3_XXS Standard {
        Head => Q5_K;
        Embedding => IQ3_S;
        Query => IQ2_S;
        Key => IQ2_S;
        Value if SharedHeads => Q4_K;
        Value if Unweighted => IQ3_S;
        AttentionOutput if NotFalcon, EightExperts => Q5_K;
        AttentionOutput if NotFalcon => IQ3_S;
        Down if Unweighted, FirstPart(8) => Q4_K;
        Down if Unweighted => Q3_K;
    }
    Q2_K "q2_k" 10 Q2_K Standard {
        Value if SharedHeads => Q4_K;
        Value => Q3_K;
        AttentionOutput if NotFalcon, EightExperts => Q5_K;
        AttentionOutput if NotFalcon => Q3_K;
        Down => Q3_K;
    }
    Q2_K_S "q2_k_s" 21 Q2_K Standard {
        Value if SharedHeads => Q4_K;
        Down if FirstPart(8) => Q4_K;
    }
    IQ2_M "iq2_m" 29 IQ2_S Lean {
        Embedding => IQ3_S;
        Value => IQ3_S;
        AttentionOutput => IQ3_S;
        Down if FirstPart(8) => IQ3_S;
    }
    IQ2_S "iq2_s" 28 IQ2_XS Lean {
        Embedding => IQ3_S;
        Value => IQ3_S;
        AttentionOutput => IQ3_S;
        Down if FirstPart(8) => IQ3_S;
    }
    IQ2_XS "iq2_xs" 20 IQ2_XS Lean {
        Embedding => Q2_K;
        Value => Q2_K;
        Down if FirstPart(8) => Q2_K;
    }
    IQ2_XXS "iq2_xxs" 19 IQ2_XXS Lean {
        Embedding => Q2_K;
        Value => Q2_K;
        Down if FirstPart(8) => Q2_K;
    }
    IQ1_M "iq1_m" 31 IQ1_M Lean {
        Embedding => Q2_K;
        Value => Q2_K;
        AttentionOutput => IQ2_XXS;
        Down if FirstPart(8) => Q2_K;
    }
    IQ1_S "iq1_s" 24 IQ1_S Lean {
        Embedding => Q2_K;
        Value => Q2_K;
        AttentionOutput => IQ2_XXS;
        Down if FirstPart(8) => Q2_K;
    }
    TQ2_0 "tq2_0" 37 TQ2_0 Standard { Embedding => Q4_K; }
    TQ1_0 "tq1_0" 36 TQ1_0 Standard { Embedding => Q4_K; }
    Q2_0 "q2_0" 41 Q2_0 Standard { Embedding => Q4_K; }
    Q1_0 "q1_0" 40 Q1_0 Standard {}
}

const ALIASES: [(&str, Mix); 3] =
    [("q3_k", Mix::Q3_K_M), ("q4_k", Mix::Q4_K_M), ("q5_k", Mix::Q5_K_M)];

impl Family {
    /// The rules that come before a mix's own.
    pub(super) fn rules(self) -> &'static [Rule] {
        match self {
            Family::Uniform | Family::ExpertsOnly => &[],
            Family::Standard => rules! {
                Key if EightExperts => Q8_0;
                Value if EightExperts => Q8_0;
            },
            Family::Lean => rules! {
                Head => Q5_K;
                Key if EightExperts => Q4_K;
                Value if SharedHeads => Q4_K;
                Value if FourExpertsOrMore => Q4_K;
                AttentionOutput if EightExperts => Q5_K;
            },
        }
    }
}

/// The type with short blocks, and no fewer bits, that stands in where rows do not divide.
pub(super) fn stand_in(wanted: Type) -> Type {
    match wanted {
        Type::Q6_K => Type::Q8_0,
        Type::Q5_K => Type::Q5_1,
        Type::Q4_K => Type::Q5_0,
        Type::IQ1_S | Type::IQ1_M | Type::IQ2_XXS | Type::IQ2_XS | Type::IQ2_S => Type::IQ4_NL,
        Type::IQ3_XXS | Type::IQ3_S | Type::IQ4_XS => Type::IQ4_NL,
        _ => Type::Q4_0,
    }
}

impl Mix {
    /// The types that keep the model closest to the original in a GGUF of at most `bytes`.
    pub const fn of_size(bytes: u64) -> Self {
        Self(Known::Q4_K_M, Some(Budget::Bytes(bytes)), None)
    }

    /// Likewise, with at most this many `bits` for each weight, to a thousandth.
    pub fn of_bits_per_weight(bits: f64) -> Self {
        Self(Known::Q4_K_M, Some(Budget::Millibits((bits * 1e3).round() as u32)), None)
    }

    pub(super) const fn of_scheme(scheme: Scheme) -> Self {
        Self(Known::COPY, None, Some(scheme))
    }

    pub(crate) fn budget(self) -> Option<Budget> {
        self.1
    }

    /// The `general.file_type` of a file that is mostly `dtype`.
    pub(super) fn file_type_of(dtype: Type) -> Option<u32> {
        RECIPES.iter().filter_map(|recipe| recipe.base).find(|base| base.1 == dtype).map(|it| it.0)
    }

    /// The mix that a GGUF's `general.file_type` stands for.
    pub(crate) fn of_file_type(number: u64) -> Option<Self> {
        let is_it = |recipe: &&Recipe| recipe.base.is_some_and(|base| u64::from(base.0) == number);
        RECIPES.iter().find(is_it).map(|recipe| recipe.mix)
    }

    pub(super) fn recipe(self) -> &'static Recipe {
        &RECIPES[self.0 as usize]
    }

    /// Whether llama.cpp holds `dtype` to be useless in this mix without an importance matrix.
    pub(super) fn wants_importance(self, dtype: Type) -> bool {
        matches!(dtype, Type::IQ1_S | Type::IQ1_M | Type::IQ3_XXS)
            || matches!(dtype, Type::IQ2_XXS | Type::IQ2_XS | Type::IQ2_S)
            || (self, dtype) == (Mix::Q2_K_S, Type::Q2_K)
    }
}

impl fmt::Display for Mix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name =
            SCHEMES.iter().find(|row| row.1 == *self).map_or(self.recipe().name, |row| row.0);
        f.pad(&self.1.map_or(name.to_owned(), |budget| budget.to_string()))
    }
}

impl fmt::Debug for Mix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Mix {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let mixes = || RECIPES.iter().map(|recipe| (recipe.name, recipe.mix)).chain(SCHEMES);
        // A type may have another tool's name, such as `fp16`.
        let own = name.parse::<Type>().map_or_else(|_| name.to_owned(), |dtype| dtype.to_string());
        let found = mixes().chain(ALIASES).find(|row| row.0.eq_ignore_ascii_case(&own));
        found.map(|row| row.1).ok_or_else(|| {
            let names: Vec<_> = mixes().map(|row| row.0).collect();
            Error::invalid(format!("there is no quant mix '{name}'")).with_hint(format!(
                "a mix is a preset that gives each tensor a quant type; the mixes are {}",
                names.join(", ")
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_mix_parses_from_its_name_in_any_case() {
        for Recipe { mix, name, .. } in RECIPES {
            assert_eq!(mix.to_string(), *name);
            assert_eq!(name.to_uppercase().parse::<Mix>().unwrap(), *mix);
        }
        assert_eq!("Q5_k".parse::<Mix>().unwrap(), Mix::Q5_K_M);
        assert!("q4_k_xl".parse::<Mix>().unwrap_err().to_string().contains("q4_k_m"));
    }
}
