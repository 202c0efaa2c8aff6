//! One row for each type that has a codec.

use super::blocks::{self, NonFinite};
use super::simd::SimdPath;
use super::{fp4, iq4, k_affine, k_symmetric, lattice, plain, ternary, uniform};
use crate::model::Type;

pub(super) type Decoder = fn(SimdPath, &[u8], &mut [f32]);
type BlockEncoder = fn(SimdPath, &[f32], Option<&[f32]>, &mut [u8]) -> Result<(), NonFinite>;

#[derive(Clone, Copy)]
pub(super) enum Encoder {
    Cast(fn(SimdPath, &[f32], &mut [u8])),
    /// Takes the importance of each column, if there is one.
    Blocks(BlockEncoder),
}

#[derive(Clone, Copy)]
pub(super) struct Codec {
    pub(super) decode: Decoder,
    pub(super) encode: Option<Encoder>,
}

macro_rules! blocks {
    ($codec:ty) => {
        Codec {
            decode: blocks::decode::<$codec, _, _>,
            encode: Some(Encoder::Blocks(blocks::encode::<$codec, _, _>)),
        }
    };
    ($codec:ty, decode only) => {
        decode_only(blocks::decode::<$codec, _, _>)
    };
}

fn decode_only(decode: Decoder) -> Codec {
    Codec { decode, encode: None }
}

fn cast(decode: Decoder, encode: fn(SimdPath, &[f32], &mut [u8])) -> Codec {
    Codec { decode, encode: Some(Encoder::Cast(encode)) }
}

pub(super) fn codec(dtype: Type) -> Option<Codec> {
    Some(match dtype {
        Type::BOOL => decode_only(plain::from_bool),
        Type::BIT => decode_only(plain::from_packed::<1, false>),
        Type::U2 => decode_only(plain::from_packed::<2, false>),
        Type::I2 => decode_only(plain::from_packed::<2, true>),
        Type::U4 => decode_only(plain::from_packed::<4, false>),
        Type::I4 => decode_only(plain::from_packed::<4, true>),
        Type::U8 => decode_only(plain::from_u8),
        Type::I8 => decode_only(plain::from_i8),
        Type::U16 => decode_only(plain::from_u16),
        Type::I16 => decode_only(plain::from_i16),
        Type::U32 => decode_only(plain::from_u32),
        Type::I32 => decode_only(plain::from_i32),
        Type::U64 => decode_only(plain::from_u64),
        Type::I64 => decode_only(plain::from_i64),
        Type::F16 => cast(plain::from_f16, plain::to_f16),
        Type::BF16 => cast(plain::from_bf16, plain::to_bf16),
        Type::F32 => cast(plain::from_f32, plain::to_f32),
        Type::F64 => cast(plain::from_f64, plain::to_f64),
        Type::F8_E4M3 => cast(plain::from_e4m3, plain::to_e4m3),
        Type::F8_E5M2 => cast(plain::from_e5m2, plain::to_e5m2),
        Type::F8_E4M3FNUZ => cast(plain::from_e4m3_fnuz, plain::to_e4m3_fnuz),
        Type::F8_E5M2FNUZ => cast(plain::from_e5m2_fnuz, plain::to_e5m2_fnuz),
        Type::F8_E8M0 => cast(plain::from_e8m0, plain::to_e8m0),
        Type::F6_E2M3 => decode_only(plain::from_e2m3),
        Type::F6_E3M2 => decode_only(plain::from_e3m2),
        Type::F4_E2M1 => decode_only(plain::from_e2m1),
        Type::Q1_0 => blocks!(ternary::Q1_0),
        Type::Q2_0 => blocks!(ternary::Q2_0<64, 18>),
        Type::Q2_0_128 => blocks!(ternary::Q2_0<128, 34>),
        Type::Q4_0 => blocks!(uniform::Q4_0),
        Type::Q4_1 => blocks!(uniform::Q4_1),
        Type::Q5_0 => blocks!(uniform::Q5_0),
        Type::Q5_1 => blocks!(uniform::Q5_1),
        Type::Q8_0 => blocks!(uniform::Q8_0),
        Type::Q8_1 => blocks!(uniform::Q8_1, decode only),
        Type::Q2_K => blocks!(k_affine::Q2K),
        Type::Q3_K => blocks!(k_symmetric::Q3K),
        Type::Q4_K => blocks!(k_affine::Q4K),
        Type::Q5_K => blocks!(k_affine::Q5K),
        Type::Q6_K => blocks!(k_symmetric::Q6K),
        Type::Q8_K => blocks!(k_symmetric::Q8K, decode only),
        Type::IQ1_S => blocks!(lattice::Iq1S),
        Type::IQ1_M => blocks!(lattice::Iq1M),
        Type::IQ2_XXS => blocks!(lattice::Iq2Xxs),
        Type::IQ2_XS => blocks!(lattice::Iq2Xs),
        Type::IQ2_S => blocks!(lattice::Iq2S),
        Type::IQ3_XXS => blocks!(lattice::Iq3Xxs),
        Type::IQ3_S => blocks!(lattice::Iq3S),
        Type::IQ4_NL => blocks!(iq4::Iq4Nl),
        Type::IQ4_XS => blocks!(iq4::Iq4Xs),
        Type::TQ1_0 => blocks!(ternary::Tq1),
        Type::TQ2_0 => blocks!(ternary::Tq2),
        Type::MXFP4 => blocks!(fp4::Mxfp4),
        Type::NVFP4 => blocks!(fp4::Nvfp4),
        _ => return None,
    })
}
