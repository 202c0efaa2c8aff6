//! Paths that come from a file or a server.

/// Whether `name` stays inside the folder that it is joined to, on any system.
pub(crate) fn is_contained(name: &str) -> bool {
    !name.contains(['\\', ':', '\0'])
        && name.split('/').all(|part| !matches!(part, "" | "." | ".."))
}
