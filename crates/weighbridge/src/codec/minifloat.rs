//! Floats of eight bits and fewer: OCP's, and the two `fnuz` kinds. Casts are PyTorch's.

/// A sign, an exponent and a mantissa, with subnormals.
#[derive(Clone, Copy)]
pub(super) struct Minifloat {
    bits: u32,
    mantissa: u32,
    bias: u32,
    specials: Specials,
}

#[derive(Clone, Copy)]
enum Specials {
    /// Every code is a number.
    None,
    /// The top exponent is for infinity and NaN. Overflow gives infinity.
    Ieee,
    /// The top code of each sign is NaN. Overflow saturates.
    TopIsNan,
    /// The negative zero is NaN. Overflow gives it.
    NegativeZeroIsNan,
}

const fn minifloat(bits: u32, mantissa: u32, bias: u32, specials: Specials) -> Minifloat {
    Minifloat { bits, mantissa, bias, specials }
}

pub(super) const E4M3: Minifloat = minifloat(8, 3, 7, Specials::TopIsNan);
pub(super) const E5M2: Minifloat = minifloat(8, 2, 15, Specials::Ieee);
pub(super) const E4M3_FNUZ: Minifloat = minifloat(8, 3, 8, Specials::NegativeZeroIsNan);
pub(super) const E5M2_FNUZ: Minifloat = minifloat(8, 2, 16, Specials::NegativeZeroIsNan);
pub(super) const E2M3: Minifloat = minifloat(6, 3, 1, Specials::None);
pub(super) const E3M2: Minifloat = minifloat(6, 2, 3, Specials::None);
pub(super) const E2M1: Minifloat = minifloat(4, 1, 1, Specials::None);

const fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((exponent + 127) as u32) << 23)
}

impl Minifloat {
    pub(super) const fn value(self, code: u8) -> f32 {
        let sign = 1 << (self.bits - 1);
        let (is_negative, size) = (code as u32 & sign != 0, code as u32 & (sign - 1));
        let (exponent, fraction) = (size >> self.mantissa, size & ((1 << self.mantissa) - 1));
        let is_top = exponent == (sign - 1) >> self.mantissa;
        let magnitude = match self.specials {
            Specials::Ieee if is_top && fraction == 0 => f32::INFINITY,
            Specials::Ieee if is_top => f32::NAN,
            Specials::TopIsNan if size == sign - 1 => f32::NAN,
            Specials::NegativeZeroIsNan if is_negative && size == 0 => return f32::NAN,
            _ => {
                let (exponent, steps) = match exponent {
                    0 => (1, fraction),
                    _ => (exponent, fraction | 1 << self.mantissa),
                };
                steps as f32 * power_of_two(exponent as i32 - (self.bias + self.mantissa) as i32)
            }
        };
        if is_negative { -magnitude } else { magnitude }
    }

    /// The value of every code.
    pub(super) const fn values<const N: usize>(self) -> [f32; N] {
        let mut values = [0.0; N];
        let mut code = 0;
        while code < N {
            values[code] = self.value(code as u8);
            code += 1;
        }
        values
    }

    /// The nearest code of an 8-bit kind, ties to even.
    #[inline(always)]
    pub(super) fn cast(self, value: f32) -> u8 {
        let (sign, bits) = (value.to_bits() >> 24 & 0x80, value.abs().to_bits());
        let dropped = 23 - self.mantissa;
        let size = if value.abs() < power_of_two(1 - self.bias as i32) {
            // This float's last place is one subnormal step, so the addition does the rounding.
            let rounder = power_of_two(24 - (self.bias + self.mantissa) as i32);
            (value.abs() + rounder).to_bits() - rounder.to_bits()
        } else {
            let rounded = bits + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1);
            (rounded >> dropped) - ((127 - self.bias) << self.mantissa)
        };
        (match self.specials {
            Specials::NegativeZeroIsNan if size > 0x7f => 0x80,
            Specials::NegativeZeroIsNan if size == 0 => 0,
            Specials::Ieee | Specials::TopIsNan if value.is_nan() => sign | 0x7f,
            Specials::Ieee => sign | size.min(0x80 - (1 << self.mantissa)),
            Specials::TopIsNan => sign | size.min(0x7e),
            Specials::NegativeZeroIsNan | Specials::None => sign | size.min(0x7f),
        }) as u8
    }
}

#[inline(always)]
pub(super) fn e8m0_value(code: u8) -> f32 {
    match code {
        0 => f32::MIN_POSITIVE / 2.0,
        0xff => f32::NAN,
        _ => f32::from_bits(u32::from(code) << 23),
    }
}

/// The nearest power of two, ties up. The sign is dropped, and zero becomes the least power.
#[inline(always)]
pub(super) fn e8m0_cast(value: f32) -> u8 {
    match value.abs().to_bits() {
        0..=0x40_0000 => 0,
        bits => ((bits + 0x40_0000) >> 23).min(0xff) as u8,
    }
}
