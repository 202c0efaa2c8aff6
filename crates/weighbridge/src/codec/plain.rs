//! Types with one value per element.

pub(super) fn encode<const N: usize>(
    values: &[f32],
    out: &mut [u8],
    cast: impl Fn(f32) -> [u8; N],
) {
    for (element, &value) in out.as_chunks_mut().0.iter_mut().zip(values) {
        *element = cast(value);
    }
}

pub(super) fn decode<const N: usize>(bytes: &[u8], out: &mut [f32], cast: impl Fn([u8; N]) -> f32) {
    for (value, &element) in out.iter_mut().zip(bytes.as_chunks().0) {
        *value = cast(element);
    }
}
