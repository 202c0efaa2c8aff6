//! Four lanes with NEON. The parent module says why the CPU is known to have it.

use std::arch::aarch64::*;
use std::arch::asm;

use super::Simd;

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Neon(uint32x4_t);

plain_lanes!(Neon);

#[inline(always)]
fn transpose([a, b, c, d]: [Neon; 4]) -> [Neon; 4] {
    // SAFETY: the CPU has NEON.
    unsafe {
        let (ac_low, ac_high) = (vzip1q_u32(a.0, c.0), vzip2q_u32(a.0, c.0));
        let (bd_low, bd_high) = (vzip1q_u32(b.0, d.0), vzip2q_u32(b.0, d.0));
        [
            Neon(vzip1q_u32(ac_low, bd_low)),
            Neon(vzip2q_u32(ac_low, bd_low)),
            Neon(vzip1q_u32(ac_high, bd_high)),
            Neon(vzip2q_u32(ac_high, bd_high)),
        ]
    }
}

impl Simd for Neon {
    const LANES: usize = 4;

    #[inline(never)]
    fn enable<R>(body: impl FnOnce() -> R) -> R {
        body()
    }

    operations! {
        add(a, b) = vaddq_f32(a, b);
        sub(a, b) = vsubq_f32(a, b);
        mul(a, b) = vmulq_f32(a, b);
        div(a, b) = vdivq_f32(a, b);
        sqrt(a) = vsqrtq_f32(a);
        mul_add(a, b, c) = vfmaq_f32(c, a, b);
        rough_inverse(a) = vdivq_f32(vdupq_n_f32(1.0), a);
        // NEON's own minimum and maximum treat NaN and zeros differently.
        min(a, b) = vbslq_f32(vcltq_f32(a, b), a, b);
        max(a, b) = vbslq_f32(vcgtq_f32(a, b), a, b);
        round(a) = vrndnq_f32(a);
        to_int(a) = vcvtq_s32_f32(a);
        lt(a, b) = vcltq_f32(a, b);
        le(a, b) = vcleq_f32(a, b);
        eq(a, b) = vceqq_f32(a, b);
        to_float(a) = vcvtq_f32_s32(a);
        int_add(a, b) = vaddq_u32(a, b);
        int_sub(a, b) = vsubq_u32(a, b);
        int_min(a, b) = vminq_s32(a, b);
        int_max(a, b) = vmaxq_s32(a, b);
        unsigned_min(a, b) = vminq_u32(a, b);
        int_eq(a, b) = vceqq_u32(a, b);
        and(a, b) = vandq_u32(a, b);
        or(a, b) = vorrq_u32(a, b);
        xor(a, b) = veorq_u32(a, b);
        select(mask, yes, no) = vbslq_u32(mask, yes, no);
    }

    #[inline(always)]
    fn splat(bits: u32) -> Self {
        // SAFETY: the CPU has NEON.
        Self(unsafe { vdupq_n_u32(bits) })
    }

    #[inline(always)]
    fn load(from: &[u32]) -> Self {
        // SAFETY: the CPU has NEON, and the slice has the 16 bytes.
        Self(unsafe { vld1q_u32(from[..4].as_ptr()) })
    }

    #[inline(always)]
    fn store(a: Self, to: &mut [u32]) {
        // SAFETY: the CPU has NEON, and the slice has the 16 bytes.
        unsafe { vst1q_u32(to[..4].as_mut_ptr(), a.0) }
    }

    // The binary16 intrinsics are newer than the oldest Rust that this crate supports.
    #[inline(always)]
    fn load_halves(from: &[u8]) -> Self {
        let wide;
        // SAFETY: the CPU has NEON, the slice has the 8 bytes, and only registers are touched.
        unsafe {
            let halves = vld1_u8(from[..8].as_ptr());
            asm!("fcvtl {:v}.4s, {:v}.4h", out(vreg) wide, in(vreg) halves,
                options(pure, nomem, nostack));
        }
        Self(wide)
    }

    #[inline(always)]
    fn store_halves(a: Self, to: &mut [u8]) {
        let halves: uint8x8_t;
        // SAFETY: the CPU has NEON, the slice has the 8 bytes, and only registers are touched.
        unsafe {
            asm!("fcvtn {:v}.4h, {:v}.4s", out(vreg) halves, in(vreg) a.0,
                options(pure, nomem, nostack));
            vst1_u8(to[..8].as_mut_ptr(), halves);
        }
    }

    #[inline(always)]
    fn gather_columns<'a>(row: impl Fn(usize) -> &'a [u8; 16]) -> [Self; 4] {
        let mut rows = [Self::splat(0); 4];
        for (i, rows) in rows.iter_mut().enumerate() {
            // SAFETY: the CPU has NEON, and the row has the 16 bytes.
            rows.0 = unsafe { vreinterpretq_u32_u8(vld1q_u8(row(i).as_ptr())) };
        }
        transpose(rows)
    }

    #[inline(always)]
    fn compress(mask: Self, a: Self, to: &mut [u32]) -> usize {
        let (to, mut len) = (&mut to[..4], 0);
        let [mask, lanes]: [[u32; 4]; 2] = bytemuck::cast([mask, a]);
        for i in 0..4 {
            to[len] = lanes[i];
            len += mask[i] as usize & 1;
        }
        len
    }

    #[inline(always)]
    fn store_columns(words: [Self; 4], to: &mut [u8], stride: usize) {
        for (i, row) in transpose(words).iter().enumerate() {
            // SAFETY: the CPU has NEON, and the slice has the 16 bytes.
            unsafe { vst1q_u8(to[i * stride..][..16].as_mut_ptr(), vreinterpretq_u8_u32(row.0)) }
        }
    }

    #[inline(always)]
    fn shift_left(a: Self, count: u32) -> Self {
        // SAFETY: the CPU has NEON.
        Self(unsafe { vshlq_u32(a.0, vdupq_n_s32(count as i32)) })
    }

    #[inline(always)]
    fn shift_right(a: Self, count: u32) -> Self {
        // SAFETY: the CPU has NEON.
        Self(unsafe { vshlq_u32(a.0, vdupq_n_s32(-(count as i32))) })
    }

    #[inline(always)]
    fn least(a: Self) -> i32 {
        // SAFETY: the CPU has NEON.
        unsafe { vminvq_s32(vreinterpretq_s32_u32(a.0)) }
    }

    #[inline(always)]
    fn lookup(table: &[u8; 16], index: Self) -> Self {
        // SAFETY: the CPU has NEON, and the table has the 16 bytes.
        let bytes = unsafe {
            let table = vld1q_u8(table.as_ptr());
            vreinterpretq_u32_u8(vqtbl1q_u8(table, vreinterpretq_u8_u32(index.0)))
        };
        Self::and(Self(bytes), Self::splat(0xff))
    }

    #[inline(always)]
    fn bitmask(mask: Self) -> u32 {
        // SAFETY: the CPU has NEON.
        unsafe { vaddvq_u32(Self::and(mask, Self::load(&[1, 2, 4, 8])).0) }
    }
}
