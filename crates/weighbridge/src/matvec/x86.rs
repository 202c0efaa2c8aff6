//! The kernel's vector on AVX2 and AVX-512. One macro gives both, so they differ only in width.

use std::arch::x86_64::*;

use super::kernel::{self, Vector};

#[target_feature(enable = "avx2")]
pub(super) fn sum_rows_avx2(planes: &[u8], codes: &[u8], total: i32, sums: &mut [i32]) {
    kernel::sum_rows::<Avx2>(planes, codes, total, sums);
}

#[target_feature(enable = "avx512f,avx512bw")]
pub(super) fn sum_rows_avx512(planes: &[u8], codes: &[u8], total: i32, sums: &mut [i32]) {
    kernel::sum_rows::<Avx512>(planes, codes, total, sums);
}

macro_rules! vector {
    (
        $name:ident($register:ty),
        $splat8:ident, $splat16:ident, $load:ident, $low_halves:ident, $high_halves:ident,
        $and:ident, $not_and:ident, $add8:ident, $add16:ident, $add32:ident, $average:ident,
        $shift:ident, $signed_shift:ident, $multiply8:ident, $multiply16:ident
    ) => {
        /// Private to this file, where only a function with the features names it.
        #[derive(Clone, Copy)]
        struct $name($register);

        impl Vector for $name {
            const WIDTH: usize = size_of::<$register>();

            #[inline(always)]
            fn splat(byte: u8) -> Self {
                // SAFETY: the type's features are enabled.
                Self(unsafe { $splat8(byte as i8) })
            }

            #[inline(always)]
            fn load(bytes: &[u8]) -> Self {
                // SAFETY: the type's features are enabled, and the slice is as long as the load.
                Self(unsafe { $load(bytes[..Self::WIDTH].as_ptr().cast()) })
            }

            #[inline(always)]
            fn planes(self, next: Self) -> (Self, Self) {
                // SAFETY: the type's features are enabled.
                unsafe { (Self($low_halves(self.0, next.0)), Self($high_halves(self.0, next.0))) }
            }

            #[inline(always)]
            fn and(self, other: Self) -> Self {
                // SAFETY: the type's features are enabled.
                Self(unsafe { $and(self.0, other.0) })
            }

            #[inline(always)]
            fn and_not(self, other: Self) -> Self {
                // SAFETY: the type's features are enabled.
                Self(unsafe { $not_and(other.0, self.0) })
            }

            #[inline(always)]
            fn add_bytes(self, other: Self) -> Self {
                // SAFETY: the type's features are enabled.
                Self(unsafe { $add8(self.0, other.0) })
            }

            #[inline(always)]
            fn average_bytes(self, other: Self) -> Self {
                // SAFETY: the type's features are enabled.
                Self(unsafe { $average(self.0, other.0) })
            }

            #[inline(always)]
            fn high_nibbles(self) -> Self {
                // SAFETY: the type's features are enabled.
                Self(unsafe { $shift::<4>(self.0) })
            }

            #[inline(always)]
            fn add_products(self, small: Self, signed: Self) -> Self {
                // SAFETY: the type's features are enabled.
                Self(unsafe { $add16(self.0, $multiply8(small.0, signed.0)) })
            }

            #[inline(always)]
            fn add_widened(self, ones: Self, fours: Self) -> Self {
                // SAFETY: the type's features are enabled.
                unsafe {
                    let narrow = $add16(ones.0, $signed_shift::<2>(fours.0));
                    Self($add32(self.0, $multiply16(narrow, $splat16(1))))
                }
            }

            #[inline(always)]
            fn sum(self) -> i32 {
                // SAFETY: both types are plain bits of one size.
                let lanes: [i32; Self::WIDTH / 4] = unsafe { std::mem::transmute(self.0) };
                lanes.into_iter().fold(0, i32::wrapping_add)
            }

            #[inline(always)]
            fn prefetch(address: *const u8) {
                // SAFETY: a prefetch never faults.
                unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
            }
        }
    };
}

vector! {
    Avx2(__m256i),
    _mm256_set1_epi8, _mm256_set1_epi16, _mm256_loadu_si256, _mm256_unpacklo_epi64,
    _mm256_unpackhi_epi64, _mm256_and_si256, _mm256_andnot_si256, _mm256_add_epi8,
    _mm256_add_epi16, _mm256_add_epi32, _mm256_avg_epu8, _mm256_srli_epi16, _mm256_srai_epi16,
    _mm256_maddubs_epi16, _mm256_madd_epi16
}

vector! {
    Avx512(__m512i),
    _mm512_set1_epi8, _mm512_set1_epi16, _mm512_loadu_si512, _mm512_unpacklo_epi64,
    _mm512_unpackhi_epi64, _mm512_and_si512, _mm512_andnot_si512, _mm512_add_epi8,
    _mm512_add_epi16, _mm512_add_epi32, _mm512_avg_epu8, _mm512_srli_epi16, _mm512_srai_epi16,
    _mm512_maddubs_epi16, _mm512_madd_epi16
}
