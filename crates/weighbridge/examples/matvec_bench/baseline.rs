//! The `.trit` specification's method, tuned for each instruction set: turn each plane into a mask
//! over the activations, sum the two selections, and subtract.

/// The sum of one row of planes against codes that are padded to whole beats.
pub type Kernel = unsafe fn(&[u8], &[i8]) -> i32;

/// The kernel for the instruction set called `name`, if this CPU has it.
pub fn kernel(name: &str) -> Option<Kernel> {
    match name {
        #[cfg(target_arch = "x86_64")]
        "avx512" if is_x86_feature_detected!("avx512bw") => {
            is_x86_feature_detected!("avx512vnni").then_some(x86::avx512)
        }
        #[cfg(target_arch = "x86_64")]
        "avx2" => is_x86_feature_detected!("avx2").then_some(x86::avx2),
        #[cfg(target_arch = "aarch64")]
        "neon" => Some(neon),
        _ => None,
    }
}

/// Each beat's two planes, as `[positive, negative]`, and its 64 codes.
fn beats<'a>(row: &'a [u8], codes: &'a [i8]) -> impl Iterator<Item = (&'a [u8; 16], &'a [i8; 64])> {
    row.as_chunks().0.iter().zip(codes.as_chunks().0)
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::beats;

    #[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
    pub fn avx512(row: &[u8], codes: &[i8]) -> i32 {
        // Two beats are in flight, which hides the latency of the sums.
        let [mut sums, mut others] = [[_mm512_setzero_si512(); 2]; 2];
        for (beat, codes) in beats(row, codes) {
            for (sum, plane) in sums.iter_mut().zip(beat.as_chunks().0) {
                // SAFETY: `codes` has the 64 bytes.
                let chosen =
                    unsafe { _mm512_maskz_loadu_epi8(u64::from_le_bytes(*plane), codes.as_ptr()) };
                *sum = _mm512_dpbusd_epi32(*sum, _mm512_set1_epi8(1), chosen);
            }
            (sums, others) = (others, sums);
        }
        let [positive, negative] = [0, 1].map(|i| _mm512_add_epi32(sums[i], others[i]));
        _mm512_reduce_add_epi32(_mm512_sub_epi32(positive, negative))
    }

    #[target_feature(enable = "avx2")]
    pub fn avx2(row: &[u8], codes: &[i8]) -> i32 {
        const EACH_BYTE: i64 = 0x0101_0101_0101_0101;
        let spread = _mm256_setr_epi64x(0, EACH_BYTE, 2 * EACH_BYTE, 3 * EACH_BYTE);
        let bits = _mm256_set1_epi64x(0x8040_2010_0804_0201_u64 as i64);
        let mut wide = _mm256_setzero_si256();
        // 32 beats cannot overflow a 16-bit lane.
        for (row, codes) in row.chunks(32 * 16).zip(codes.chunks(32 * 64)) {
            let mut sums = [_mm256_setzero_si256(); 2];
            for (beat, codes) in beats(row, codes) {
                for (word, mask) in beat.as_chunks().0.iter().enumerate() {
                    let mask = _mm256_set1_epi32(i32::from_le_bytes(*mask));
                    let mask = _mm256_and_si256(_mm256_shuffle_epi8(mask, spread), bits);
                    // SAFETY: at least 32 bytes of `codes` are left.
                    let x = unsafe { _mm256_loadu_si256(codes[word % 2 * 32..].as_ptr().cast()) };
                    let chosen = _mm256_and_si256(_mm256_cmpeq_epi8(mask, bits), x);
                    let pairs = _mm256_maddubs_epi16(_mm256_set1_epi8(1), chosen);
                    sums[word / 2] = _mm256_add_epi16(sums[word / 2], pairs);
                }
            }
            let narrow = _mm256_sub_epi16(sums[0], sums[1]);
            wide = _mm256_add_epi32(wide, _mm256_madd_epi16(narrow, _mm256_set1_epi16(1)));
        }
        // SAFETY: both types are 32 plain bytes.
        unsafe { std::mem::transmute::<__m256i, [i32; 8]>(wide) }.iter().sum()
    }
}

#[cfg(target_arch = "aarch64")]
#[target_feature(enable = "neon")]
fn neon(row: &[u8], codes: &[i8]) -> i32 {
    use std::arch::aarch64::*;

    let bits = vreinterpretq_u8_u64(vdupq_n_u64(0x8040_2010_0804_0201));
    let mut wide = vdupq_n_s32(0);
    // 16 beats cannot overflow a 16-bit lane.
    for (row, codes) in row.chunks(16 * 16).zip(codes.chunks(16 * 64)) {
        let mut sums = [vdupq_n_s16(0); 2];
        for (beat, codes) in beats(row, codes) {
            // SAFETY: a beat has 16 bytes.
            let beat = unsafe { vld1q_u8(beat.as_ptr()) };
            for pair in 0..8 {
                let spread = vcombine_u8(vdup_n_u8(2 * pair), vdup_n_u8(2 * pair + 1));
                let mask = vreinterpretq_s8_u8(vtstq_u8(vqtbl1q_u8(beat, spread), bits));
                // SAFETY: at least 16 bytes of `codes` are left.
                let x = unsafe { vld1q_s8(codes[usize::from(pair % 4) * 16..].as_ptr()) };
                let sum = &mut sums[usize::from(pair / 4)];
                *sum = vpadalq_s8(*sum, vandq_s8(mask, x));
            }
        }
        wide = vpadalq_s16(wide, vsubq_s16(sums[0], sums[1]));
    }
    vaddvq_s32(wide)
}
