//! Sizes and counts as people write them.

use bytesize::ByteSize;

/// Parses `500MB`, `1.5G` or `64KiB`. Without the `i`, units are powers of 1000, as they are for
/// Hugging Face and llama.cpp.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let size = text.parse().ok().map(|size: ByteSize| size.as_u64());
    let size = size.filter(|size| (1..u64::MAX).contains(size));
    size.ok_or_else(|| "expected a size such as 4096, 64KiB, 500MB or 2G".to_owned())
}

pub(crate) fn size(bytes: u64) -> String {
    scaled(bytes, [" B", " kB", " MB", " GB", " TB"])
}

/// A count of weights, as models are named: `134.5M`.
pub(crate) fn weights(count: u64) -> String {
    scaled(count, ["", "K", "M", "B", "T"])
}

/// Four significant digits, with an exponent only where they would drown in zeros.
pub(crate) fn figure(value: f64) -> String {
    match value.abs() {
        size @ 1e-3..1e4 => format!("{value:.*}", (3.0 - size.log10().floor()) as usize),
        size if size == 0.0 || !size.is_finite() => value.to_string(),
        _ => format!("{value:.3e}"),
    }
}

/// `1 tensor`, `2 tensors`.
pub(crate) fn count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn scaled(amount: u64, units: [&str; 5]) -> String {
    match (amount.max(1).ilog10() / 3).min(4) {
        0 => format!("{amount}{}", units[0]),
        power => {
            format!("{:.1}{}", amount as f64 / 1000_f64.powi(power as i32), units[power as usize])
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_parse_in_both_kinds_of_unit() {
        let good =
            [("4096", 4096), ("64KiB", 65536), ("500 MB", 500_000_000), ("1.5g", 1_500_000_000)];
        for (text, bytes) in good {
            assert_eq!(parse_size(text), Ok(bytes));
        }
        for bad in ["", "0", "-1", "MB", "5X", "1iB", "nan", "99999999999T"] {
            assert!(parse_size(bad).is_err(), "{bad}");
        }
    }
}
