//! Telling a tensor's layer and kind from its name.

/// The place of a tensor such as `model.layers.3.mlp.experts.7.up_proj.weight`.
pub(crate) struct InLayer<'a> {
    /// What precedes the first number: `model.layers`. A vision tower is a stack of its own.
    pub(crate) stack: &'a str,
    pub(crate) layer: u64,
    /// What follows it, with `*` for any other number: `mlp.experts.*.up_proj.weight`.
    pub(crate) kind: String,
}

impl<'a> InLayer<'a> {
    /// `None` for a tensor outside the layers, such as the embeddings.
    pub(crate) fn of(name: &'a str) -> Option<Self> {
        let mut start = 0;
        for word in name.split('.') {
            let end = start + word.len();
            if let Some(layer) = number(word) {
                let stack = &name[..start.saturating_sub(1)];
                return Some(Self {
                    stack,
                    layer,
                    kind: folded(name.get(end + 1..).unwrap_or("")),
                });
            }
            start = end + 1;
        }
        None
    }

    /// Such as `model.layers.3`.
    pub(crate) fn layer_name(&self) -> String {
        match self.stack {
            "" => self.layer.to_string(),
            stack => format!("{stack}.{}", self.layer),
        }
    }
}

fn number(word: &str) -> Option<u64> {
    word.parse().ok().filter(|_| !word.starts_with('+'))
}

/// `name` with `*` for each number, which makes it a pattern for its like.
pub(crate) fn folded(name: &str) -> String {
    let words = name.split('.').map(|word| number(word).map_or(word, |_| "*"));
    Vec::from_iter(words).join(".")
}

/// Sorted numbers as `0-2,5,8`.
pub(crate) fn ranges(numbers: &[u64]) -> String {
    let runs = numbers.chunk_by(|a, b| a.checked_add(1) == Some(*b)).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    Vec::from_iter(runs).join(",")
}
