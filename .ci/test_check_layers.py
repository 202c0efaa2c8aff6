"""Each check of check_layers.py passes a small sound tree, and fails it after one change."""

from pathlib import Path

import check_layers
import pytest

TABLE = "## Layers\n| `open` |\n| `families` |\n| `arch` |\n| `format`, `codec` |\n| `model` |\n"
SOUND = {
    "docs/architecture.md": TABLE,
    "library/lib.rs": "pub use open::open;",
    "library/open.rs": """
        use crate::{families::ALL, format::{self, gguf}};
        // Format::ZT == crate::nowhere, for --force
        fn read() { format::container(Format::GGUF); join('"', "models--{a}--b", "---") }
        #[cfg(test)]
        mod tests { fn test() { assert!(format == Format::ZT, "--force") } }
    """,
    "library/families/mod.rs": "use crate::arch::Family;",
    "library/arch/mod.rs": "fn maps() -> bool { format == Format::GGUF }",
    "library/format/gguf/mod.rs": "impl Container for Gguf {} use super::Script;",
    "library/format/zt/mod.rs": "impl Container for Zt {} fn is() { a == Format::ZT }",
    "command/lib.rs": "mod commands; mod console;",
    "command/console.rs": "",
    "command/commands/mod.rs": "mod cat; mod ls;",
    "command/commands/cat.rs": "use super::ls::Row; use crate::{commands::ls, console::Console};",
    "command/commands/ls.rs": "pub(super) struct Row;",
}
CIRCLE = {"library/arch/row.rs": "fn all() { crate::families::ALL.iter() }"}
ONE_ROW = {"docs/architecture.md": TABLE.replace("`families` |\n| ", "`families`, ")}


def faults(root: Path, changes: dict[str, str]) -> list[str]:
    for name, text in (SOUND | changes).items():
        name = name.replace("library", check_layers.LIBRARY)
        path = root / name.replace("command/", f"{check_layers.COMMAND}/", 1)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return check_layers.faults(root)


def test_a_sound_tree_passes(tmp_path: Path) -> None:
    assert faults(tmp_path, {}) == []


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (CIRCLE, "`arch` may not import `families`"),
        (CIRCLE | ONE_ROW, "in a cycle"),
        ({"library/codec.rs": "use crate::{model::Type, format::*};"}, "may not import `format`"),
        ({"library/format/zt/read.rs": "use super::super::gguf::Gguf;"}, "may not import `gguf`"),
        ({"library/extra.rs": "use crate::model::Type;"}, "not in the table"),
        ({"command/console.rs": "use crate::commands::Cli;"}, "in a cycle"),
        ({"command/commands/ls.rs": "use super::Cli;"}, "in a cycle"),
        ({"command/commands/ls.rs": "fn run() { super::cat::run() }"}, "in a cycle"),
        ({"library/open.rs": "if a == Some(Format::ZT) {}"}, "branches on Format::ZT"),
        ({"library/families/a.rs": "match a { Format::NPY => 1 }"}, "branches on Format::NPY"),
        ({"library/arch/a.rs": 'hint("to do so, \\\n pass --force")'}, "the flag --force"),
        ({"library/arch/a.rs": 'hint(r#"pass "--raw""#)'}, "the flag --raw"),
        ({"library/arch/a.rs": 'hint("run `weigh a --raw`, or pass `--wrap`")'}, "the flag --wrap"),
    ],
)
def test_one_fault_is_found(tmp_path: Path, changes: dict[str, str], expected: str) -> None:
    (fault,) = faults(tmp_path, changes)
    assert expected in fault


def test_a_missing_crate_is_no_pass(tmp_path: Path) -> None:
    with pytest.raises(FileNotFoundError):
        check_layers.faults(tmp_path)
