use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::model::planes;

/// [`Vector`]'s contract in plain code. It lets any CPU check the kernel at AVX-512's width, and
/// panics where a 16-bit lane would overflow.
#[derive(Clone, Copy)]
struct Emulated([u8; WIDEST]);

impl Emulated {
    fn zip(self, other: Self, with: impl Fn(u8, u8) -> u8) -> Self {
        Self(std::array::from_fn(|i| with(self.0[i], other.0[i])))
    }

    fn short(self, lane: usize) -> i32 {
        bytemuck::cast::<_, [i16; 32]>(self.0)[lane].into()
    }
}

impl Vector for Emulated {
    const WIDTH: usize = WIDEST;

    fn splat(byte: u8) -> Self {
        Self([byte; WIDEST])
    }

    fn load(bytes: &[u8]) -> Self {
        Self(*bytes.first_chunk().unwrap())
    }

    fn planes(self, next: Self) -> (Self, Self) {
        let halves = |half: usize| {
            Self(std::array::from_fn(|i| [self, next][i / 8 % 2].0[i / 16 * 16 + half + i % 8]))
        };
        (halves(0), halves(8))
    }

    fn and(self, other: Self) -> Self {
        self.zip(other, |a, b| a & b)
    }

    fn and_not(self, other: Self) -> Self {
        self.zip(other, |a, b| a & !b)
    }

    fn add_bytes(self, other: Self) -> Self {
        self.zip(other, u8::wrapping_add)
    }

    fn average_bytes(self, other: Self) -> Self {
        self.zip(other, |a, b| (u16::from(a) + u16::from(b)).div_ceil(2) as u8)
    }

    fn high_nibbles(self) -> Self {
        Self(self.0.map(|byte| byte >> 4 | 0xf0))
    }

    fn add_products(self, small: Self, signed: Self) -> Self {
        let product = |i: usize| i32::from(small.0[i]) * i32::from(signed.0[i] as i8);
        let lane = |i| i16::try_from(self.short(i) + product(2 * i) + product(2 * i + 1)).unwrap();
        Self(bytemuck::cast(std::array::from_fn::<_, 32, _>(lane)))
    }

    fn add_widened(self, ones: Self, fours: Self) -> Self {
        let short = |i| i32::from(i16::try_from(ones.short(i) + fours.short(i) / 4).unwrap());
        let wide: [i32; 16] = bytemuck::cast(self.0);
        let lane = |i: usize| wide[i] + short(2 * i) + short(2 * i + 1);
        Self(bytemuck::cast(std::array::from_fn::<_, 16, _>(lane)))
    }

    fn sum(self) -> i32 {
        bytemuck::cast::<_, [i32; 16]>(self.0).iter().sum()
    }
}

/// Checks every path against the plain dot product of each row of `trits`, and returns those.
fn check(trits: &[i8], codes: &[i8]) -> Vec<i32> {
    let dot = |row: &[i8]| row.iter().zip(codes).map(|(&w, &x)| i32::from(w) * i32::from(x)).sum();
    let expected: Vec<i32> = trits.chunks(codes.len()).map(dot).collect();
    let planes = planes::pack_rows(trits, codes.len());
    for path in SimdPath::available() {
        let mut sums = vec![i32::MIN; expected.len()];
        Arranged::new(path, codes).sum_rows(&planes, &mut sums);
        assert_eq!(sums, expected, "{path}, {} columns", codes.len());
    }
    let (widest, mut sums) = (arrange(codes, WIDEST), vec![i32::MIN; expected.len()]);
    sum_rows::<Emulated>(&planes, bytemuck::cast_slice(&widest), total(codes), &mut sums);
    assert_eq!(sums, expected, "emulated, {} columns", codes.len());
    expected
}

#[test]
fn extreme_rows_do_not_overflow() {
    for columns in [1, 64, 1024, 2048, 2049, 6912, 70_001] {
        let trits = [vec![1; columns], vec![-1; columns], vec![0; columns]].concat();
        let most = 128 * columns as i32;
        assert_eq!(check(&trits, &vec![-128; columns]), [-most, most, 0]);
        check(&trits, &vec![127; columns]);
    }
}

#[test]
fn empty_beats_do_not_put_off_widening() {
    let trits: Vec<i8> = (0..3072).map(|column| i8::from(column / 64 % 16 != 15)).collect();
    assert_eq!(check(&trits, &[-128; 3072]), [-368_640]);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 100,
        rng_seed: RngSeed::Fixed(5),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_path_gives_the_dot_product(
        (trits, codes) in (1..4_usize, prop_oneof![1..200_usize, 200..4500_usize])
            .prop_flat_map(|(rows, columns)| (vec(-1..=1_i8, rows * columns), vec(any::<i8>(), columns)))
    ) {
        check(&trits, &codes);
    }
}
