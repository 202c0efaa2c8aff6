//! An adapter to merge: `PATH[:SCALE]`.

use std::ffi::OsString;
use std::path::Path;

use super::host::Source;

/// An adapter, and what its own scale is multiplied by.
#[derive(Clone)]
pub struct Adapter {
    /// A PEFT folder, a GGUF adapter or a Fucina checkpoint.
    pub source: Source,
    /// 1 merges it as it was trained.
    pub scale: f32,
}

impl From<OsString> for Adapter {
    fn from(argument: OsString) -> Self {
        let (path, scale) = split(Path::new(&argument));
        Self { source: Source::Path(path.into()), scale }
    }
}

/// What follows the last colon is a scale if it is a number, unless a file has the whole name.
fn split(argument: &Path) -> (&Path, f32) {
    let scaled = || {
        let (path, scale) = argument.to_str()?.rsplit_once(':')?;
        Some((Path::new(path), scale.parse().ok()?))
    };
    scaled().filter(|_| !argument.exists()).unwrap_or((argument, 1.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_number_after_the_last_colon_is_a_scale() {
        let cases = [
            ("a:0.5", "a", 0.5),
            ("hf://owner/name:-1", "hf://owner/name", -1.0),
            ("hf://owner/name", "hf://owner/name", 1.0),
            (r"C:\adapter", r"C:\adapter", 1.0),
        ];
        for (argument, path, scale) in cases {
            assert_eq!(split(Path::new(argument)), (Path::new(path), scale));
        }
    }
}
