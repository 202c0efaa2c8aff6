"""Writes the table of what llama.cpp's loader asks of each architecture in `families`.

    pip install tree-sitter==0.27.0 tree-sitter-cpp==0.23.4
    . .ci/install && cargo build && export WEIGH=target/debug/weigh
    python tests/reference/loader_table

It reads the names, shapes and conditions from llama.cpp's source. `test_loadable.py` then holds
the table to the loader itself. `format/gguf/loader/table.rs` describes the notation.
"""

import json
import os
import subprocess
from collections import Counter
from pathlib import Path
from typing import Any

from facts import Facts
from source import Source
from terms import UNKNOWN, Term, is_a

TABLE = Path(__file__).parents[3] / "crates/weighbridge/src/format/gguf/loader/table.txt"
HEADING = """\
; What the loader of llama.cpp (MIT licence, commit f5e6915c2) asks of a file, by architecture.
; Written by tests/reference/loader_table. The notation is described in table.rs.
"""


def can_tell(fact: tuple[Any, ...]) -> bool:
    """Whether a file could be faulted by it, or is spared by it from a surplus tensor."""
    kind, _, when, *rest = fact
    is_sure = UNKNOWN not in (when.operands if is_a(when, "and") else [when])
    return kind in ("tensor", "reshaped") or (is_sure and rest[0] not in (UNKNOWN, 1))


class Writer:
    """Gives a name to each term that is long and is used more than once."""

    def __init__(self, facts: list[tuple[Any, ...]], labels: dict[Term, str]) -> None:
        self.labels, self.uses, self.counts = labels, Counter(), Counter()
        self.written: dict[Term, str] = {}
        self.definitions: list[str] = []
        for fact in facts:
            self.count(fact)

    def count(self, formulas: tuple[Any, ...]) -> None:
        for formula in (it for it in formulas if isinstance(it, Term)):
            self.uses[formula] += 1
            if self.uses[formula] == 1:
                self.count(formula.operands)

    def line(self, formulas: tuple[Any, ...]) -> str:
        return " ".join(self.term(it) if isinstance(it, Term) else str(it) for it in formulas)

    def term(self, term: Term) -> str:
        if term not in self.written:
            words = f"({term.operation} {self.line(term.operands)})"
            if self.uses[term] > 1 and len(words) > 32:
                label = self.labels.get(term, "term")
                self.counts[label] += 1
                self.definitions.append(f"${label}.{self.counts[label]} {words}")
                words = self.definitions[-1].split()[0]
            self.written[term] = words
        return self.written[term]


def main() -> None:
    source = Source(Path(os.environ["LLAMA_CPP_SOURCE"]))
    listed = subprocess.check_output([os.environ["WEIGH"], "architectures", "--json"])
    names = sorted({row["name"] for row in json.loads(listed)} - {"clip"})
    sections, labels, unread = {}, {}, set()
    for name in names:
        facts = Facts(source, name)
        sections[name] = list(dict.fromkeys(filter(can_tell, facts.found)))
        labels, unread = facts.labels | labels, unread | facts.unread
    common = [it for it in sections[names[0]] if all(it in facts for facts in sections.values())]
    own = {name: [it for it in facts if it not in common] for name, facts in sections.items()}
    sections = {"*": common} | own
    writer = Writer([fact for facts in sections.values() for fact in facts], labels)
    lines = {name: [writer.line(fact) for fact in facts] for name, facts in sections.items()}
    parts = ({"terms": writer.definitions} | lines).items()
    TABLE.write_text(
        HEADING + "".join(f"\n[{name}]\n" + "\n".join(it) + "\n" for name, it in parts)
    )
    print(f"{len(names)} architectures. Calls that were not followed:", *sorted(unread))


main()
