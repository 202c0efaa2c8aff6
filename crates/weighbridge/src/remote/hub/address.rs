//! `hf://[models/]OWNER/NAME[@REVISION][/PATH]`. Every piece of a parsed address is safe in a file path.

use std::fmt;

use crate::error::{Error, Result};
use crate::io::is_contained;
use crate::remote::{encoded, encoded_path};

const DEFAULT_REVISION: &str = "main";

#[derive(Debug, PartialEq)]
pub(crate) struct Address {
    pub(crate) owner: String,
    pub(crate) name: String,
    /// A branch, a tag or a commit.
    pub(crate) revision: String,
    /// A file or a folder in the repository. Empty for its root.
    pub(crate) path: String,
}

impl Address {
    /// Parses what follows `hf://`.
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let invalid = || {
            Error::invalid(format!("'hf://{text}' is no address on the Hub"))
                .with_rule("hub.address")
                .with_hint("write hf://OWNER/NAME, then @REVISION and /FILE if you need them")
        };
        let (owner, rest) = match text.split_once('/').ok_or_else(invalid)? {
            ("models", rest) => rest.split_once('/').ok_or_else(invalid)?,
            (kind @ ("datasets" | "spaces" | "buckets" | "kernels"), _) => {
                let message = format!("only the Hub's models can be read, not its {kind}");
                return Err(Error::unsupported("hub.address", message)
                    .with_hint("fetch the files with the `hf` command, and name their folder"));
            }
            halves => halves,
        };
        let (name, rest) = rest.split_at(rest.find(['@', '/']).unwrap_or(rest.len()));
        let (revision, path) = match rest.strip_prefix('@') {
            Some(rest) => {
                // The Hub's own references, such as `refs/pr/7`, have two slashes inside.
                let inner = if rest.starts_with("refs/") { 2 } else { 0 };
                rest.split_at(rest.match_indices('/').nth(inner).map_or(rest.len(), |(at, _)| at))
            }
            None => (DEFAULT_REVISION, rest),
        };
        let revision = revision.replace("%2F", "/").replace("%2f", "/");
        let path = path.trim_matches('/');
        let is_name = |name: &str| {
            // The cache joins owner and name with `--`.
            !name.contains("--")
                && is_contained(name)
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        };
        if !(is_name(owner) && is_name(name) && is_contained(&revision))
            || !(path.is_empty() || is_contained(path))
        {
            return Err(invalid());
        }
        Ok(Self { owner: owner.into(), name: name.into(), revision, path: path.into() })
    }

    /// The path on the server that describes the revision.
    pub(crate) fn revision_route(&self) -> String {
        format!("/api/models/{}/{}/revision/{}", self.owner, self.name, encoded(&self.revision))
    }

    /// The path on the server that lists the files of `commit`, page after page.
    pub(crate) fn tree_route(&self, commit: &str) -> String {
        format!("/api/models/{}/{}/tree/{commit}?recursive=true", self.owner, self.name)
    }

    /// The path on the server of a file's content.
    pub(crate) fn file_route(&self, commit: &str, file: &str) -> String {
        format!("/{}/{}/resolve/{commit}/{}", self.owner, self.name, encoded_path(file))
    }
}

/// The repository and revision, without the path.
impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "hf://{}/{}", self.owner, self.name)?;
        if self.revision == DEFAULT_REVISION { Ok(()) } else { write!(f, "@{}", self.revision) }
    }
}

pub(crate) fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn revision_and_path_are_told_apart() {
        let cases = [
            ("a/b", "main", ""),
            ("a/b/", "main", ""),
            ("models/a/b/c", "main", "c"),
            ("a/b@v1.0", "v1.0", ""),
            ("a/b/sub/x@y.gguf", "main", "sub/x@y.gguf"),
            ("a/b@refs/pr/7/x.gguf", "refs/pr/7", "x.gguf"),
            ("a/b@team%2Ftrial/sub/", "team/trial", "sub"),
        ];
        for (text, revision, path) in cases {
            let address = Address::parse(text).unwrap();
            assert_eq!(
                [address.owner, address.name, address.revision, address.path],
                ["a", "b", revision, path]
            );
        }
    }

    #[test]
    fn nothing_that_could_leave_the_cache_parses() {
        let bad = [
            "",
            "a",
            "a/",
            "../b",
            "a/..",
            "a/b@",
            "a/b@..",
            "a/b@..%2Fx",
            "a/b/../c",
            "a--b/c",
            "a/b?x",
            "datasets/a/b",
            "buckets/a/b",
        ];
        for text in bad {
            assert_eq!(Address::parse(text).unwrap_err().rule(), Some("hub.address"), "{text}");
        }
    }

    #[test]
    fn names_stay_one_segment_of_a_route() {
        let address = Address::parse("a/b@refs/pr/7").unwrap();
        assert_eq!(address.revision_route(), "/api/models/a/b/revision/refs%2Fpr%2F7");
        assert_eq!(address.file_route("c", "d/é #?"), "/a/b/resolve/c/d/%C3%A9%20%23%3F");
    }
}
