"""Holds the Rust code to the structure that docs/architecture.md describes. Tests are exempt.

- A module of the library imports from lower rows of the table of layers, or from its own row
  without a cycle. Formats and codecs do not import each other, and no format imports another.
- The command's files do not import each other in a cycle.
- Only `format`, its registry and the GGUF mapping branch on a format.
- No string of the library names a flag, since each front end spells options for itself.
"""

import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

LIBRARY = "crates/weighbridge/src"
COMMAND = "crates/weighbridge-cli/src"
APART = {"format", "codec"}
MAY_BRANCH = ("format/", "model/format.rs", "arch/")
#: A comment, a raw string, a string or a character.
NOT_CODE = re.compile(r'//[^\n]*|\br(#*)".*?"\1|"(?:\\.|[^"\\])*"' r"|'(?:\\.|[^'\\])'", re.S)
#: Naming the container to read or write with is no branch.
BRANCH = re.compile(r"(?:\b(container|writable|format|read_from)\(\s*)?\bFormat::[A-Z_]{2,}\b")
# A whole command, which a user of any front end types into a shell as it stands.
COMMAND_LINE = re.compile(r"`(python|weigh) [^`]*`")
FLAG = re.compile(r"(?<![\w}-])--[a-z{][\w-]*")

Graph = dict[str, set[str]]


def read_rows(root: Path) -> dict[str, int]:
    """Each module's row, counted from the top."""
    section = (root / "docs/architecture.md").read_text().split("## Layers")[1].split("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    return {name: row for row, cell in enumerate(cells) for name in re.findall(r"`(\w+)`", cell)}


def product_files(source: Path) -> dict[Path, str]:
    """The text of each file up to its tests, by its path within `source`."""
    files = [file for file in sorted(source.rglob("*.rs")) if "tests" not in file.stem]
    if not files:
        raise FileNotFoundError(f"{source} has no Rust files")
    tests = re.compile(r"#\[cfg\(test\)\]\s*mod \w+ \{")
    return {file.relative_to(source): tests.split(file.read_text())[0] for file in files}


def module_of(file: Path) -> list[str]:
    return [part for part in file.with_suffix("").parts if part not in ("mod", "lib")]


def imports(file: Path, text: str) -> Iterator[list[str]]:
    """Every whole path from the crate's root that the file names, with groups expanded."""
    code = NOT_CODE.sub("", text)
    for found in re.finditer(r"\b(crate::|(?:super::)+)", code):
        path = [] if found[1] == "crate::" else module_of(file)[: -found[1].count("super")]
        groups: list[int] = []
        for token in re.finditer(r"(\w+)(\s*::(?!<))?|\S", code[found.end() : found.end() + 2000]):
            if token[0] == "{":
                groups.append(len(path))
            elif token[1]:
                path = [*path, token[1]]
                if not token[2]:
                    yield path
            elif token[0] == "*":
                yield path
            elif token[0] in ",}" and groups:
                path = path[: groups[-1] if token[0] == "," else groups.pop()]
            if not (groups or token[2]):
                break


def cycle_faults(graph: Graph) -> Iterator[str]:
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as cycle:
        yield f"these import each other in a cycle: {', '.join(cycle.args[1])}"


def layer_faults(files: dict[Path, str], rows: dict[str, int]) -> Iterator[str]:
    readers = [file for file, text in files.items() if "impl Container for" in text]
    formats = {file.parts[1] for file in readers if file.parts[0] == "format"}
    graph: Graph = {}
    for file, text in files.items():
        module, *inner = file.with_suffix("").parts
        for target, *rest in imports(file, text) if module != "lib" else []:
            if module not in rows or target not in rows:
                yield f"{file}: `{module}` or `{target}` is not in the table of layers"
            elif rows[target] < rows[module] or {module, target} == APART:
                yield f"{file}: `{module}` may not import `{target}`"
            elif target != module:
                graph.setdefault(module, set()).add(target)
            elif module == "format" and len(formats & {*inner[:1], *rest[:1]}) > 1:
                yield f"{file}: the format `{inner[0]}` may not import `{rest[0]}`"
    yield from cycle_faults(graph)


def file_graph(files: dict[Path, str]) -> Graph:
    """What each file imports. A parent counts as importing the modules that it declares."""
    by_module = {tuple(module_of(file)): str(file) for file in files}
    graph: Graph = {str(file): set() for file in files}
    for file, text in files.items():
        children = [[*module_of(file), name] for name in re.findall(r"\bmod (\w+);", text)]
        for path in [*children, *imports(file, text)]:
            starts = (tuple(path[:length]) for length in range(len(path), -1, -1))
            target = next(by_module[start] for start in starts if start in by_module)
            graph[str(file)] |= {target} - {str(file)}
    return graph


def text_faults(file: Path, text: str) -> Iterator[str]:
    for found in BRANCH.finditer(NOT_CODE.sub("", text)):
        if not found[1] and not file.as_posix().startswith(MAY_BRANCH):
            yield f"{file}: branches on {found[0]}; add a hook to the format's traits"
    strings = [found[0] for found in NOT_CODE.finditer(text) if not found[0].startswith("//")]
    for flag in FLAG.findall(COMMAND_LINE.sub("", "\n".join(strings))):
        yield f"{file}: names the flag {flag}; use Error::with_switch or with_option"


def faults(root: Path) -> list[str]:
    library = product_files(root / LIBRARY)
    found = [*layer_faults(library, read_rows(root))]
    found += cycle_faults(file_graph(product_files(root / COMMAND)))
    found += [fault for file, text in library.items() for fault in text_faults(file, text)]
    return list(dict.fromkeys(found))


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(__file__).resolve().parent.parent)) or None)
