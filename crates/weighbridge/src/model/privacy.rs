//! What may be said of a path or an address in a file that will be published.

/// `text` without what may name or admit its author. Of an absolute path, Unix or Windows, that
/// leaves the last part, and of an address, all but its login and its query. Any other text, such as
/// a relative path, keeps its bytes.
pub(crate) fn publishable(text: &[u8]) -> Vec<u8> {
    let find = |text: &[u8], any_of: &[u8]| {
        text.iter().position(|byte| any_of.contains(byte)).unwrap_or(text.len())
    };
    let (start, rest) = text.split_at(find(text, b":/\\ "));
    let is_absolute = match (start, rest) {
        // `/home`, `\\server\share` and `~alice/models`.
        ([] | [b'~', ..], [b'/' | b'\\', ..]) => true,
        ([drive], [b':', b'/' | b'\\', ..]) => drive.is_ascii_alphabetic(),
        // `file:/home`, and scp's `alice@host:models`.
        (_, [b':', ..]) => start.eq_ignore_ascii_case(b"file") || start.contains(&b'@'),
        _ => false,
    };
    if is_absolute {
        let mut parts = rest.rsplit(|byte| b"/\\".contains(byte));
        let last = parts.find(|part| !part.is_empty()).unwrap_or_default();
        return last.strip_prefix(b":").unwrap_or(last).to_vec();
    }
    let Some(rest) = rest.strip_prefix(b"://") else { return text.to_vec() };
    let login_end = rest[..find(rest, b"/?")].iter().rposition(|&byte| byte == b'@');
    let rest = &rest[login_end.map_or(0, |at| at + 1)..];
    // A fragment names a place in the page, unless it too holds parameters.
    let end = find(rest, if rest.contains(&b'=') { b"?#" } else { b"?" });
    [start, b"://", &rest[..end]].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_absolute_paths_logins_and_queries_are_removed() {
        let cut = [
            ("/home/alice/my data/", "my data"),
            ("~alice/a.dat", "a.dat"),
            (r"C:\Users\alice\a.dat", "a.dat"),
            ("c:/Users/alice/a.dat", "a.dat"),
            (r"\\server\alice\a.dat", "a.dat"),
            ("file:///home/alice/a.dat", "a.dat"),
            ("alice@host:a.dat", "a.dat"),
            ("https://alice:p@ss@example.com/a@b?sig=c", "https://example.com/a@b"),
            ("s3://bucket/a#token=b", "s3://bucket/a"),
        ];
        let kept = ["../data/a.dat", "owner/name", "a@example.com", "https://example.com/a#b", ""];
        for (text, expected) in cut.into_iter().chain(kept.map(|text| (text, text))) {
            assert_eq!(String::from_utf8(publishable(text.as_bytes())).unwrap(), expected);
        }
    }
}
