//! Sixteen lanes with AVX-512. The parent module says why the CPU is known to have it.
//!
//! Masks travel as vectors, like everywhere else; the compiler folds them back into mask registers.

use std::arch::x86_64::*;

use super::Simd;

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Avx512(__m512);

plain_lanes!(Avx512);

/// Transposes the 4 x 4 matrix in each 128-bit quarter.
#[inline(always)]
fn transpose([a, b, c, d]: [Avx512; 4]) -> [Avx512; 4] {
    // SAFETY: the CPU has AVX-512.
    unsafe {
        let (ab_low, ab_high) = (_mm512_unpacklo_ps(a.0, b.0), _mm512_unpackhi_ps(a.0, b.0));
        let (cd_low, cd_high) = (_mm512_unpacklo_ps(c.0, d.0), _mm512_unpackhi_ps(c.0, d.0));
        [
            Avx512(_mm512_shuffle_ps::<0x44>(ab_low, cd_low)),
            Avx512(_mm512_shuffle_ps::<0xee>(ab_low, cd_low)),
            Avx512(_mm512_shuffle_ps::<0x44>(ab_high, cd_high)),
            Avx512(_mm512_shuffle_ps::<0xee>(ab_high, cd_high)),
        ]
    }
}

impl Simd for Avx512 {
    const LANES: usize = 16;
    const SPLITS_LOOPS: bool = true;

    #[inline(always)]
    fn enable<R>(body: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,popcnt")]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: the CPU has all these features.
        unsafe { enabled(body) }
    }

    operations! {
        add(a, b) = _mm512_add_ps(a, b);
        sub(a, b) = _mm512_sub_ps(a, b);
        mul(a, b) = _mm512_mul_ps(a, b);
        div(a, b) = _mm512_div_ps(a, b);
        sqrt(a) = _mm512_sqrt_ps(a);
        mul_add(a, b, c) = _mm512_fmadd_ps(a, b, c);
        rough_inverse(a) = _mm512_rcp14_ps(a);
        min(a, b) = _mm512_min_ps(a, b);
        max(a, b) = _mm512_max_ps(a, b);
        round(a) = _mm512_roundscale_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(a);
        to_int(a) = _mm512_cvttps_epi32(a);
        lt(a, b) = _mm512_movm_epi32(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b));
        le(a, b) = _mm512_movm_epi32(_mm512_cmp_ps_mask::<_CMP_LE_OQ>(a, b));
        eq(a, b) = _mm512_movm_epi32(_mm512_cmp_ps_mask::<_CMP_EQ_OQ>(a, b));
        to_float(a) = _mm512_cvtepi32_ps(a);
        int_add(a, b) = _mm512_add_epi32(a, b);
        int_sub(a, b) = _mm512_sub_epi32(a, b);
        int_min(a, b) = _mm512_min_epi32(a, b);
        int_max(a, b) = _mm512_max_epi32(a, b);
        unsigned_min(a, b) = _mm512_min_epu32(a, b);
        int_eq(a, b) = _mm512_movm_epi32(_mm512_cmpeq_epi32_mask(a, b));
        and(a, b) = _mm512_and_si512(a, b);
        or(a, b) = _mm512_or_si512(a, b);
        xor(a, b) = _mm512_xor_si512(a, b);
        select(mask, yes, no) = _mm512_mask_blend_ps(_mm512_movepi32_mask(mask), no, yes);
    }

    #[inline(always)]
    fn splat(bits: u32) -> Self {
        // SAFETY: the CPU has AVX-512.
        Self(unsafe { _mm512_set1_ps(f32::from_bits(bits)) })
    }

    #[inline(always)]
    fn load(from: &[u32]) -> Self {
        // SAFETY: the CPU has AVX-512, and the slice has the 64 bytes.
        Self(unsafe { _mm512_loadu_ps(from[..16].as_ptr().cast()) })
    }

    #[inline(always)]
    fn store(a: Self, to: &mut [u32]) {
        // SAFETY: the CPU has AVX-512, and the slice has the 64 bytes.
        unsafe { _mm512_storeu_ps(to[..16].as_mut_ptr().cast(), a.0) }
    }

    #[inline(always)]
    fn load_halves(from: &[u8]) -> Self {
        // SAFETY: the CPU has AVX-512, and the slice has the 32 bytes.
        Self(unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(from[..32].as_ptr().cast())) })
    }

    #[inline(always)]
    fn store_halves(a: Self, to: &mut [u8]) {
        let to = to[..32].as_mut_ptr().cast();
        // SAFETY: the CPU has AVX-512, and the slice has the 32 bytes.
        unsafe { _mm256_storeu_si256(to, _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a.0)) }
    }

    #[inline(always)]
    fn gather_columns<'a>(row: impl Fn(usize) -> &'a [u8; 16]) -> [Self; 4] {
        let mut rows = [Self::splat(0); 4];
        for (i, rows) in rows.iter_mut().enumerate() {
            // SAFETY: the CPU has AVX-512, and each row has the 16 bytes.
            rows.0 = unsafe {
                let low = _mm256_loadu2_m128(row(i + 4).as_ptr().cast(), row(i).as_ptr().cast());
                let high =
                    _mm256_loadu2_m128(row(i + 12).as_ptr().cast(), row(i + 8).as_ptr().cast());
                _mm512_insertf32x8::<1>(_mm512_castps256_ps512(low), high)
            };
        }
        transpose(rows)
    }

    #[inline(always)]
    fn compress(mask: Self, a: Self, to: &mut [u32]) -> usize {
        let bits = Self::bitmask(mask) as u16;
        // SAFETY: the CPU has AVX-512.
        Self::store(Self(unsafe { _mm512_mask_compress_ps(a.0, bits, a.0) }), to);
        bits.count_ones() as usize
    }

    #[inline(always)]
    fn store_columns(words: [Self; 4], to: &mut [u8], stride: usize) {
        let to = to[..15 * stride + 16].as_mut_ptr();
        for (i, row) in transpose(words).iter().enumerate() {
            // SAFETY: the CPU has AVX-512, and the slice reaches the end of row 15.
            unsafe {
                let at = |quarter: usize| to.add((i + 4 * quarter) * stride).cast();
                _mm256_storeu2_m128(at(1), at(0), _mm512_castps512_ps256(row.0));
                _mm256_storeu2_m128(at(3), at(2), _mm512_extractf32x8_ps::<1>(row.0));
            }
        }
    }

    #[inline(always)]
    fn shift_left(a: Self, count: u32) -> Self {
        // SAFETY: the CPU has AVX-512.
        unsafe {
            let count = _mm_cvtsi32_si128(count as i32);
            Self(_mm512_castsi512_ps(_mm512_sll_epi32(_mm512_castps_si512(a.0), count)))
        }
    }

    #[inline(always)]
    fn shift_right(a: Self, count: u32) -> Self {
        // SAFETY: the CPU has AVX-512.
        unsafe {
            let count = _mm_cvtsi32_si128(count as i32);
            Self(_mm512_castsi512_ps(_mm512_srl_epi32(_mm512_castps_si512(a.0), count)))
        }
    }

    #[inline(always)]
    fn least(a: Self) -> i32 {
        // SAFETY: the CPU has AVX-512.
        unsafe { _mm512_reduce_min_epi32(_mm512_castps_si512(a.0)) }
    }

    #[inline(always)]
    fn lookup(table: &[u8; 16], index: Self) -> Self {
        // SAFETY: the CPU has AVX-512, and the table has the 16 bytes.
        unsafe {
            let table = _mm512_cvtepu8_epi32(_mm_loadu_si128(table.as_ptr().cast()));
            Self(_mm512_permutexvar_ps(_mm512_castps_si512(index.0), _mm512_castsi512_ps(table)))
        }
    }

    #[inline(always)]
    fn bitmask(mask: Self) -> u32 {
        // SAFETY: the CPU has AVX-512.
        unsafe { _mm512_movepi32_mask(_mm512_castps_si512(mask.0)).into() }
    }
}
