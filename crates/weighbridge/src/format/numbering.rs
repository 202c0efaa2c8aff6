//! The `NAME-00002-of-00005.EXT` convention that llama.cpp and Hugging Face share.

/// One file name of a numbered set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Numbered<'a> {
    pub(crate) stem: &'a str,
    /// With its dot, if there is one.
    pub(crate) extension: &'a str,
    pub(crate) count: usize,
    digits: [usize; 2],
}

impl<'a> Numbered<'a> {
    /// The set of `count` files that stands for the single file `name`.
    pub(crate) fn new(name: &'a str, count: usize) -> Self {
        let (stem, extension) = name.split_at(name.rfind('.').unwrap_or(name.len()));
        Self { stem, extension, count, digits: [5, 5] }
    }

    /// The set that `name` belongs to, if it is numbered.
    pub(crate) fn parse(name: &'a str) -> Option<Self> {
        let (front, back) = name.rsplit_once("-of-")?;
        let (stem, number) = front.rsplit_once('-')?;
        let (count, extension) = back.split_at(back.find('.').unwrap_or(back.len()));
        let digits = [number.len(), count.len()];
        let is_number =
            |text: &str| (5..=6).contains(&text.len()) && text.bytes().all(|b| b.is_ascii_digit());
        (is_number(number) && is_number(count)).then_some(())?;
        let count = count.parse().ok()?;
        (1..=count).contains(&number.parse().ok()?).then_some(Self {
            stem,
            extension,
            count,
            digits,
        })
    }

    /// The file names, in order.
    pub(crate) fn names(self) -> impl Iterator<Item = String> {
        let Self { stem, extension, count, digits: [a, b] } = self;
        (1..=count).map(move |number| format!("{stem}-{number:0a$}-of-{count:0b$}{extension}"))
    }

    /// The name that the model would have as a single file.
    pub(crate) fn single(self) -> String {
        format!("{}{}", self.stem, self.extension)
    }
}
