//! Eight lanes with AVX2, F16C and FMA. The parent module says why the CPU is known to have them.

use std::arch::x86_64::*;

use super::Simd;

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Avx2(__m256);

plain_lanes!(Avx2);

/// For each byte, the numbers of the bits that are set.
static SET_BITS: [[u8; 8]; 256] = {
    let mut table = [[0; 8]; 256];
    let mut i = 0;
    while i < 256 * 8 {
        let (byte, bit) = (i / 8, i % 8);
        table[byte][(byte & ((1 << bit) - 1)).count_ones() as usize] = bit as u8;
        i += 1;
    }
    table
};

/// Transposes the 4 x 4 matrix in each 128-bit half.
#[inline(always)]
fn transpose([a, b, c, d]: [Avx2; 4]) -> [Avx2; 4] {
    // SAFETY: the CPU has AVX2.
    unsafe {
        let (ab_low, ab_high) = (_mm256_unpacklo_ps(a.0, b.0), _mm256_unpackhi_ps(a.0, b.0));
        let (cd_low, cd_high) = (_mm256_unpacklo_ps(c.0, d.0), _mm256_unpackhi_ps(c.0, d.0));
        [
            Avx2(_mm256_shuffle_ps::<0x44>(ab_low, cd_low)),
            Avx2(_mm256_shuffle_ps::<0xee>(ab_low, cd_low)),
            Avx2(_mm256_shuffle_ps::<0x44>(ab_high, cd_high)),
            Avx2(_mm256_shuffle_ps::<0xee>(ab_high, cd_high)),
        ]
    }
}

impl Simd for Avx2 {
    const LANES: usize = 8;

    #[inline(always)]
    fn enable<R>(body: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx2,f16c,fma,popcnt")]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: the CPU has all these features.
        unsafe { enabled(body) }
    }

    operations! {
        add(a, b) = _mm256_add_ps(a, b);
        sub(a, b) = _mm256_sub_ps(a, b);
        mul(a, b) = _mm256_mul_ps(a, b);
        div(a, b) = _mm256_div_ps(a, b);
        sqrt(a) = _mm256_sqrt_ps(a);
        mul_add(a, b, c) = _mm256_fmadd_ps(a, b, c);
        rough_inverse(a) = _mm256_rcp_ps(a);
        min(a, b) = _mm256_min_ps(a, b);
        max(a, b) = _mm256_max_ps(a, b);
        round(a) = _mm256_round_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(a);
        to_int(a) = _mm256_cvttps_epi32(a);
        lt(a, b) = _mm256_cmp_ps::<_CMP_LT_OQ>(a, b);
        le(a, b) = _mm256_cmp_ps::<_CMP_LE_OQ>(a, b);
        eq(a, b) = _mm256_cmp_ps::<_CMP_EQ_OQ>(a, b);
        to_float(a) = _mm256_cvtepi32_ps(a);
        int_add(a, b) = _mm256_add_epi32(a, b);
        int_sub(a, b) = _mm256_sub_epi32(a, b);
        int_min(a, b) = _mm256_min_epi32(a, b);
        int_max(a, b) = _mm256_max_epi32(a, b);
        unsigned_min(a, b) = _mm256_min_epu32(a, b);
        int_eq(a, b) = _mm256_cmpeq_epi32(a, b);
        and(a, b) = _mm256_and_ps(a, b);
        or(a, b) = _mm256_or_ps(a, b);
        xor(a, b) = _mm256_xor_ps(a, b);
        select(mask, yes, no) = _mm256_blendv_ps(no, yes, mask);
    }

    #[inline(always)]
    fn splat(bits: u32) -> Self {
        // SAFETY: the CPU has AVX2.
        Self(unsafe { _mm256_set1_ps(f32::from_bits(bits)) })
    }

    #[inline(always)]
    fn load(from: &[u32]) -> Self {
        // SAFETY: the CPU has AVX2, and the slice has the 32 bytes.
        Self(unsafe { _mm256_loadu_ps(from[..8].as_ptr().cast()) })
    }

    #[inline(always)]
    fn store(a: Self, to: &mut [u32]) {
        // SAFETY: the CPU has AVX2, and the slice has the 32 bytes.
        unsafe { _mm256_storeu_ps(to[..8].as_mut_ptr().cast(), a.0) }
    }

    #[inline(always)]
    fn load_halves(from: &[u8]) -> Self {
        // SAFETY: the CPU has F16C, and the slice has the 16 bytes.
        Self(unsafe { _mm256_cvtph_ps(_mm_loadu_si128(from[..16].as_ptr().cast())) })
    }

    #[inline(always)]
    fn store_halves(a: Self, to: &mut [u8]) {
        let to = to[..16].as_mut_ptr().cast();
        // SAFETY: the CPU has F16C, and the slice has the 16 bytes.
        unsafe { _mm_storeu_si128(to, _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a.0)) }
    }

    #[inline(always)]
    fn gather_columns<'a>(row: impl Fn(usize) -> &'a [u8; 16]) -> [Self; 4] {
        let mut rows = [Self::splat(0); 4];
        for (i, rows) in rows.iter_mut().enumerate() {
            // SAFETY: the CPU has AVX2, and each row has the 16 bytes.
            rows.0 =
                unsafe { _mm256_loadu2_m128(row(i + 4).as_ptr().cast(), row(i).as_ptr().cast()) };
        }
        transpose(rows)
    }

    #[inline(always)]
    fn compress(mask: Self, a: Self, to: &mut [u32]) -> usize {
        let bits = Self::bitmask(mask) as u8;
        // SAFETY: the CPU has AVX2, and the entry has the 8 bytes.
        let packed = unsafe {
            let lanes = _mm_loadl_epi64(SET_BITS[usize::from(bits)].as_ptr().cast());
            _mm256_permutevar8x32_ps(a.0, _mm256_cvtepu8_epi32(lanes))
        };
        Self::store(Self(packed), to);
        bits.count_ones() as usize
    }

    #[inline(always)]
    fn store_columns(words: [Self; 4], to: &mut [u8], stride: usize) {
        let to = to[..7 * stride + 16].as_mut_ptr();
        for (i, row) in transpose(words).iter().enumerate() {
            // SAFETY: the CPU has AVX2, and the slice reaches the end of row 7.
            unsafe {
                let (low, high) = (to.add(i * stride), to.add((i + 4) * stride));
                _mm256_storeu2_m128(high.cast(), low.cast(), row.0);
            }
        }
    }

    #[inline(always)]
    fn shift_left(a: Self, count: u32) -> Self {
        // SAFETY: the CPU has AVX2.
        unsafe {
            let count = _mm_cvtsi32_si128(count as i32);
            Self(_mm256_castsi256_ps(_mm256_sll_epi32(_mm256_castps_si256(a.0), count)))
        }
    }

    #[inline(always)]
    fn shift_right(a: Self, count: u32) -> Self {
        // SAFETY: the CPU has AVX2.
        unsafe {
            let count = _mm_cvtsi32_si128(count as i32);
            Self(_mm256_castsi256_ps(_mm256_srl_epi32(_mm256_castps_si256(a.0), count)))
        }
    }

    #[inline(always)]
    fn least(a: Self) -> i32 {
        // SAFETY: the CPU has AVX2.
        unsafe {
            let a = _mm256_castps_si256(a.0);
            let a = _mm_min_epi32(_mm256_castsi256_si128(a), _mm256_extracti128_si256::<1>(a));
            let a = _mm_min_epi32(a, _mm_shuffle_epi32::<0b1110>(a));
            _mm_cvtsi128_si32(_mm_min_epi32(a, _mm_shuffle_epi32::<0b01>(a)))
        }
    }

    #[inline(always)]
    fn lookup(table: &[u8; 16], index: Self) -> Self {
        // SAFETY: the CPU has AVX2, and the table has the 16 bytes.
        let bytes = unsafe {
            let table = _mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast()));
            _mm256_castsi256_ps(_mm256_shuffle_epi8(table, _mm256_castps_si256(index.0)))
        };
        Self::and(Self(bytes), Self::splat(0xff))
    }

    #[inline(always)]
    fn bitmask(mask: Self) -> u32 {
        // SAFETY: the CPU has AVX2.
        unsafe { _mm256_movemask_ps(mask.0) as u32 }
    }
}
