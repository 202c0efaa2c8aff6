"""Holds the library's imports to the table of layers in docs/architecture.md.

A module imports from lower rows, or from its own row without a cycle. Formats and codecs do not
import each other, and no format imports another. Tests may import anything.
"""

import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCE = ROOT / "crates/weighbridge/src"
APART = {"format", "codec"}


def read_rows() -> dict[str, int]:
    """Each module's row, counted from the top."""
    section = (ROOT / "docs/architecture.md").read_text().split("## Layers")[1].split("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    return {name: row for row, cell in enumerate(cells) for name in re.findall(r"`(\w+)`", cell)}


def product_code(file: Path) -> str:
    code = re.split(r"#\[cfg\(test\)\]\s*mod \w+ \{", file.read_text())[0]
    return "" if "tests" in file.stem else re.sub(r'"(?:\\.|[^"\\\n])*"|//.*', "", code)


def imports(file: Path) -> Iterator[list[str]]:
    """Every path from the crate's root that the file names, with groups expanded."""
    here = [part for part in file.relative_to(SOURCE).with_suffix("").parts if part != "mod"]
    code = product_code(file)
    for found in re.finditer(r"\b(crate::|(?:super::)+)", code):
        path = [] if found[1] == "crate::" else here[: -found[1].count("super")]
        groups: list[int] = []
        for token in re.finditer(r"\w+|::|\S", code[found.end() : found.end() + 2000]):
            if token[0] == "{":
                groups.append(len(path))
            elif token[0].isidentifier():
                path = [*path, token[0]]
                yield path
            elif token[0] in ",}" and groups:
                path = path[: groups[-1] if token[0] == "," else groups.pop()]
                if not groups:
                    break
            elif token[0] != "::":
                break


def faults() -> Iterator[str]:
    rows = read_rows()
    folders = (SOURCE / "format").glob("*/mod.rs")
    formats = {file.parent.name for file in folders if "impl Container for" in file.read_text()}
    graph: dict[str, set[str]] = {}
    for file in sorted(set(SOURCE.rglob("*.rs")) - {SOURCE / "lib.rs"}):
        module, *inner = file.relative_to(SOURCE).with_suffix("").parts
        for target, *rest in imports(file):
            if module not in rows or target not in rows:
                yield f"{file}: `{module}` or `{target}` is not in the table of layers"
            elif rows[target] < rows[module] or {module, target} == APART:
                yield f"{file}: `{module}` may not import `{target}`"
            elif target != module:
                graph.setdefault(module, set()).add(target)
            elif module == "format" and len(formats & {*inner[:1], *rest[:1]}) > 1:
                yield f"{file}: the format `{inner[0]}` may not import `{rest[0]}`"
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as cycle:
        yield f"these import each other in a cycle: {cycle.args[1]}"


if __name__ == "__main__":
    sys.exit("\n".join(dict.fromkeys(faults())) or None)
