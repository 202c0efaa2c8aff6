//! The payload's hash. The specification calls it FNV-1a, but the reference writer's multiplier
//! has one zero too many.

use crate::format::SerialHash;

pub(super) type UpstreamHash = Fnv<0x1000_0000_01b3>;
pub(super) type StandardHash = Fnv<0x0100_0000_01b3>;

#[derive(Clone, Copy)]
pub(super) struct Fnv<const MULTIPLIER: u64>(pub(super) u64);

impl<const MULTIPLIER: u64> Fnv<MULTIPLIER> {
    pub(super) const EMPTY: Self = Self(0xcbf2_9ce4_8422_2325);

    #[inline]
    pub(super) fn with(self, byte: u8) -> Self {
        Self((self.0 ^ u64::from(byte)).wrapping_mul(MULTIPLIER))
    }
}

impl SerialHash for UpstreamHash {
    fn update(&mut self, bytes: &[u8]) {
        *self = bytes.iter().fold(*self, |hash, &byte| hash.with(byte));
    }

    fn finish(&self) -> Vec<u8> {
        self.0.to_le_bytes().into()
    }
}
