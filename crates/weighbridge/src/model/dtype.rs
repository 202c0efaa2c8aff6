//! Element and block types, and their geometry.
//!
//! A type's values come in blocks: one element for the plain types, a few for the ones narrower
//! than a byte, up to 256 for ggml's. Geometry is all that lives here; `codec` knows the values.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, Result};

/// How values are stored: a plain element type such as [`Type::BF16`], or a block type such as
/// [`Type::Q4_K`].
///
/// It prints as its lower-case name and parses from it in any letter case. The names of other
/// tools, such as `fp16`, `float16` and `torch.bfloat16`, parse too.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Type(Identity);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Identity {
    Known(Known),
    /// A GGUF type number that is not in the table. Nothing is known of its geometry.
    UnknownGgml(u32),
    /// Elements of this many bits, at least 1, whose meaning only their owner knows.
    Opaque(u32),
}

/// What kind of values a type holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    Bool,
    Signed,
    Unsigned,
    Float,
    Complex,
    /// Codes and their scales together in one block.
    Quantized,
    Unknown,
}

/// The smallest run of elements that fills whole bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Block {
    pub(crate) elements: usize,
    pub(crate) bytes: usize,
}

struct Row {
    dtype: Type,
    name: &'static str,
    class: Class,
    block: Block,
}

macro_rules! types {
    ($($constant:ident $name:literal $class:ident $elements:literal $bytes:literal $doc:literal;)*) => {
        #[derive(Clone, Copy, PartialEq, Eq, Hash)]
        #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
        enum Known { $($constant),* }

        impl Type {
            $(#[doc = $doc] pub const $constant: Type = Type(Identity::Known(Known::$constant));)*
        }

        const TABLE: &[Row] = &[$(Row {
            dtype: Type::$constant,
            name: $name,
            class: Class::$class,
            block: Block { elements: $elements, bytes: $bytes },
        }),*];
    };
}

// Constant, name, class, elements per block, bytes per block. The block sizes are ggml's.
types! {
    BOOL "bool" Bool 1 1 "A byte that is 0 or 1.";
    BIT "bit" Bool 8 1 "A bool in one bit, packed from the lowest bit up.";
    U2 "u2" Unsigned 4 1 "2-bit unsigned integer, packed from the lowest bit up.";
    I2 "i2" Signed 4 1 "2-bit signed integer, packed from the lowest bit up.";
    U4 "u4" Unsigned 2 1 "4-bit unsigned integer, low nibble first.";
    I4 "i4" Signed 2 1 "4-bit signed integer, low nibble first.";
    U8 "u8" Unsigned 1 1 "8-bit unsigned integer.";
    I8 "i8" Signed 1 1 "8-bit signed integer.";
    U16 "u16" Unsigned 1 2 "16-bit unsigned integer.";
    I16 "i16" Signed 1 2 "16-bit signed integer.";
    U32 "u32" Unsigned 1 4 "32-bit unsigned integer.";
    I32 "i32" Signed 1 4 "32-bit signed integer.";
    U64 "u64" Unsigned 1 8 "64-bit unsigned integer.";
    I64 "i64" Signed 1 8 "64-bit signed integer.";
    F16 "f16" Float 1 2 "IEEE 754 binary16.";
    BF16 "bf16" Float 1 2 "The upper half of an `f32`.";
    F32 "f32" Float 1 4 "IEEE 754 binary32.";
    F64 "f64" Float 1 8 "IEEE 754 binary64.";
    F128 "f128" Float 1 16 "IEEE 754 binary128.";
    C64 "c64" Complex 1 8 "Two `f32`: the real part, then the imaginary.";
    C128 "c128" Complex 1 16 "Two `f64`: the real part, then the imaginary.";
    F8_E4M3 "f8_e4m3" Float 1 1 "OCP 8-bit float without infinities, also called e4m3fn.";
    F8_E5M2 "f8_e5m2" Float 1 1 "OCP 8-bit float with infinities.";
    F8_E4M3FNUZ "f8_e4m3fnuz" Float 1 1 "8-bit float with bias 8, one NaN and one zero.";
    F8_E5M2FNUZ "f8_e5m2fnuz" Float 1 1 "8-bit float with bias 16, one NaN and one zero.";
    F8_E8M0 "f8_e8m0" Float 1 1 "A power of two: the scale of the OCP MX formats.";
    F6_E2M3 "f6_e2m3" Float 4 3 "OCP 6-bit float, packed from the lowest bit up.";
    F6_E3M2 "f6_e3m2" Float 4 3 "OCP 6-bit float, packed from the lowest bit up.";
    F4_E2M1 "f4_e2m1" Float 2 1 "OCP 4-bit float, low nibble first.";
    TRIT "trit" Quantized 64 16 "Ternary bit planes: a `u64` that marks each +1, then one for each -1.";
    Q1_0 "q1_0" Quantized 128 18 "ggml: signs with a scale.";
    Q2_0 "q2_0" Quantized 64 18 "ggml: 2-bit codes with a scale.";
    Q2_0_128 "q2_0_128" Quantized 128 34 "Fucina's `q2_0`, with blocks twice as long as ggml's.";
    Q4_0 "q4_0" Quantized 32 18 "ggml: 4-bit codes with a scale.";
    Q4_1 "q4_1" Quantized 32 20 "ggml: 4-bit codes with a scale and a minimum.";
    Q5_0 "q5_0" Quantized 32 22 "ggml: 5-bit codes with a scale.";
    Q5_1 "q5_1" Quantized 32 24 "ggml: 5-bit codes with a scale and a minimum.";
    Q8_0 "q8_0" Quantized 32 34 "ggml: 8-bit codes with a scale.";
    Q8_1 "q8_1" Quantized 32 36 "ggml: 8-bit codes with a scale and their sum.";
    Q2_K "q2_k" Quantized 256 84 "ggml K-quant, 2 bits.";
    Q3_K "q3_k" Quantized 256 110 "ggml K-quant, 3 bits.";
    Q4_K "q4_k" Quantized 256 144 "ggml K-quant, 4 bits.";
    Q5_K "q5_k" Quantized 256 176 "ggml K-quant, 5 bits.";
    Q6_K "q6_k" Quantized 256 210 "ggml K-quant, 6 bits.";
    Q8_K "q8_k" Quantized 256 292 "ggml K-quant, 8 bits, for activations.";
    IQ1_S "iq1_s" Quantized 256 50 "ggml i-quant, 1.56 bits per weight.";
    IQ1_M "iq1_m" Quantized 256 56 "ggml i-quant, 1.75 bits per weight.";
    IQ2_XXS "iq2_xxs" Quantized 256 66 "ggml i-quant, 2.06 bits per weight.";
    IQ2_XS "iq2_xs" Quantized 256 74 "ggml i-quant, 2.31 bits per weight.";
    IQ2_S "iq2_s" Quantized 256 82 "ggml i-quant, 2.56 bits per weight.";
    IQ3_XXS "iq3_xxs" Quantized 256 98 "ggml i-quant, 3.06 bits per weight.";
    IQ3_S "iq3_s" Quantized 256 110 "ggml i-quant, 3.44 bits per weight.";
    IQ4_NL "iq4_nl" Quantized 32 18 "ggml: 4-bit codes for unevenly spaced levels.";
    IQ4_XS "iq4_xs" Quantized 256 136 "ggml: `iq4_nl`'s levels with 6-bit scales.";
    TQ1_0 "tq1_0" Quantized 256 54 "ggml: ternary, five weights to a byte.";
    TQ2_0 "tq2_0" Quantized 256 66 "ggml: ternary, four weights to a byte.";
    TQ2_0_FX4 "tq2_0_fx4" Quantized 256 130 "Fucina: two tied ternary planes. Four rows' blocks are interleaved.";
    MXFP4 "mxfp4" Quantized 32 17 "ggml: 4-bit floats with a power-of-two scale.";
    NVFP4 "nvfp4" Quantized 64 36 "ggml: 4-bit floats with 8-bit float scales.";
}

/// What PyTorch, NumPy and most command lines call the types, where [`RESPELLINGS`] do not tell.
const ALIASES: [(&str, Type); 6] = [
    ("half", Type::F16),
    ("float", Type::F32),
    ("double", Type::F64),
    ("f8_e4m3fn", Type::F8_E4M3),
    ("f8_e8m0fnu", Type::F8_E8M0),
    ("f4_e2m1fn", Type::F4_E2M1),
];

/// How their names start, and how ours do.
const RESPELLINGS: [(&str, &str); 6] =
    [("bfloat", "bf"), ("float", "f"), ("fp", "f"), ("uint", "u"), ("int", "i"), ("complex", "c")];

impl Type {
    /// The bytes that `elements` values take. `None` if they are no whole number of blocks, the
    /// count overflows, or the type is unknown.
    pub fn byte_len(self, elements: u64) -> Option<u64> {
        let block = self.block()?;
        let per_block = block.elements as u64;
        elements.is_multiple_of(per_block).then_some(())?;
        (elements / per_block).checked_mul(block.bytes as u64)
    }

    /// The values in one block: 1 for a plain type. `None` if the type is unknown.
    pub fn block_elements(self) -> Option<u64> {
        Some(self.block()?.elements as u64)
    }

    /// Whether this is a block type that stores codes with their scales.
    pub fn is_quantized(self) -> bool {
        self.class() == Class::Quantized
    }

    /// Whether this is a real floating-point element type, of any width.
    pub fn is_float(self) -> bool {
        self.class() == Class::Float
    }

    pub(crate) fn unknown_ggml(number: u32) -> Self {
        Self(Identity::UnknownGgml(number))
    }

    pub(crate) fn unknown_ggml_number(self) -> Option<u32> {
        match self.0 {
            Identity::UnknownGgml(number) => Some(number),
            _ => None,
        }
    }

    /// A private or unregistered type that can be copied but not decoded. Its name is one of the
    /// tensor's leftovers.
    pub(crate) fn opaque(bits: u32) -> Self {
        Self(Identity::Opaque(bits.max(1)))
    }

    pub(crate) fn is_opaque(self) -> bool {
        matches!(self.0, Identity::Opaque(_))
    }

    /// Reads back whatever `Display` prints, opaque and unknown types included.
    pub(crate) fn from_stored_name(name: &str) -> Option<Self> {
        let number = |prefix| name.strip_prefix(prefix)?.parse::<u32>().ok();
        let opaque = number("opaque_").filter(|&bits| bits > 0).map(Self::opaque);
        opaque.or_else(|| number("ggml_").map(Self::unknown_ggml)).or_else(|| name.parse().ok())
    }

    pub(crate) fn is_integer(self) -> bool {
        matches!(self.class(), Class::Signed | Class::Unsigned)
    }

    /// The width of one element. `None` for a block type or an unknown one.
    pub(crate) fn bits(self) -> Option<u32> {
        let block = self.block().filter(|_| !self.is_quantized())?;
        Some((block.bytes as u64 * 8 / block.elements as u64) as u32)
    }

    /// Like [`byte_len`](Self::byte_len), but the last block may be partly used.
    pub(crate) fn padded_byte_len(self, elements: u64) -> Option<u64> {
        self.byte_len(elements.checked_next_multiple_of(self.block_elements()?)?)
    }

    pub(crate) fn block(self) -> Option<Block> {
        if let Identity::Opaque(bits) = self.0 {
            let shared = bits.trailing_zeros().min(3);
            return Some(Block { elements: 8 >> shared, bytes: (bits >> shared) as usize });
        }
        Some(self.row()?.block)
    }

    pub(crate) fn class(self) -> Class {
        self.row().map_or(Class::Unknown, |row| row.class)
    }

    /// Every type in the table.
    #[cfg(test)]
    pub(crate) fn known() -> impl Iterator<Item = Type> {
        TABLE.iter().map(|row| row.dtype)
    }

    fn row(self) -> Option<&'static Row> {
        match self.0 {
            Identity::Known(known) => Some(&TABLE[known as usize]),
            _ => None,
        }
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Identity::Known(known) => f.pad(TABLE[known as usize].name),
            Identity::UnknownGgml(number) => f.pad(&format!("ggml_{number}")),
            Identity::Opaque(bits) => f.pad(&format!("opaque_{bits}")),
        }
    }
}

impl fmt::Debug for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Type {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let named = |name: &str| {
            let mut all = TABLE.iter().map(|row| (row.name, row.dtype)).chain(ALIASES);
            all.find(|row| row.0 == name).map(|row| row.1)
        };
        let lower = name.to_ascii_lowercase();
        let bare = lower.strip_prefix("torch.").unwrap_or(&lower);
        let respelt = |&(theirs, ours): &(&str, &str)| {
            named(&format!("{ours}{}", bare.strip_prefix(theirs)?))
        };
        match named(bare).or_else(|| RESPELLINGS.iter().find_map(respelt)) {
            Some(dtype) => Ok(dtype),
            None => {
                let names: Vec<_> = TABLE.iter().map(|row| row.name).collect();
                Err(Error::invalid(format!("there is no type '{name}'"))
                    .with_hint(format!("the types are {}", names.join(", "))))
            }
        }
    }
}
