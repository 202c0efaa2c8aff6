//! The kernel's vector on NEON.

use std::arch::aarch64::*;

use super::kernel::{self, Vector};

#[target_feature(enable = "neon")]
pub(super) fn sum_rows(planes: &[u8], codes: &[u8], total: i32, sums: &mut [i32]) {
    kernel::sum_rows::<Neon>(planes, codes, total, sums);
}

/// Private to this file, where only a function with the feature names it.
#[derive(Clone, Copy)]
struct Neon(uint8x16_t);

impl Vector for Neon {
    const WIDTH: usize = 16;

    #[inline(always)]
    fn splat(byte: u8) -> Self {
        // SAFETY: the type's features are enabled.
        Self(unsafe { vdupq_n_u8(byte) })
    }

    #[inline(always)]
    fn load(bytes: &[u8]) -> Self {
        // SAFETY: the type's features are enabled, and the slice is as long as the load.
        Self(unsafe { vld1q_u8(bytes[..Self::WIDTH].as_ptr()) })
    }

    #[inline(always)]
    fn planes(self, next: Self) -> (Self, Self) {
        // SAFETY: the type's features are enabled.
        unsafe {
            (
                Self(vcombine_u8(vget_low_u8(self.0), vget_low_u8(next.0))),
                Self(vcombine_u8(vget_high_u8(self.0), vget_high_u8(next.0))),
            )
        }
    }

    #[inline(always)]
    fn and(self, other: Self) -> Self {
        // SAFETY: the type's features are enabled.
        Self(unsafe { vandq_u8(self.0, other.0) })
    }

    #[inline(always)]
    fn and_not(self, other: Self) -> Self {
        // SAFETY: the type's features are enabled.
        Self(unsafe { vbicq_u8(self.0, other.0) })
    }

    #[inline(always)]
    fn add_bytes(self, other: Self) -> Self {
        // SAFETY: the type's features are enabled.
        Self(unsafe { vaddq_u8(self.0, other.0) })
    }

    #[inline(always)]
    fn average_bytes(self, other: Self) -> Self {
        // SAFETY: the type's features are enabled.
        Self(unsafe { vrhaddq_u8(self.0, other.0) })
    }

    #[inline(always)]
    fn high_nibbles(self) -> Self {
        // SAFETY: the type's features are enabled.
        Self(unsafe { vshrq_n_u8::<4>(self.0) })
    }

    #[inline(always)]
    fn add_products(self, small: Self, signed: Self) -> Self {
        // SAFETY: the type's features are enabled.
        unsafe {
            let (small, signed) = (vreinterpretq_s8_u8(small.0), vreinterpretq_s8_u8(signed.0));
            let low =
                vmlal_s8(vreinterpretq_s16_u8(self.0), vget_low_s8(small), vget_low_s8(signed));
            Self(vreinterpretq_u8_s16(vmlal_high_s8(low, small, signed)))
        }
    }

    #[inline(always)]
    fn add_widened(self, ones: Self, fours: Self) -> Self {
        // SAFETY: the type's features are enabled.
        unsafe {
            let narrow =
                vsraq_n_s16::<2>(vreinterpretq_s16_u8(ones.0), vreinterpretq_s16_u8(fours.0));
            Self(vreinterpretq_u8_s32(vpadalq_s16(vreinterpretq_s32_u8(self.0), narrow)))
        }
    }

    #[inline(always)]
    fn sum(self) -> i32 {
        // SAFETY: the type's features are enabled.
        unsafe { vaddvq_s32(vreinterpretq_s32_u8(self.0)) }
    }
}
