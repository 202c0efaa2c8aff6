"""Writes the manual's table of architectures from that of `weigh`.

PYTHONPATH=tests WEIGH=target/debug/weigh python tests/reference/architecture_table.py
"""

import re
from pathlib import Path

from conftest import Weigh, required_path

PAGE = Path(__file__).resolve().parents[2] / "docs/models.md"
HEADING = "| GGUF architecture | Classes | Converts back |\n|---|---|---|\n"


def page(weigh):
    """The page, with today's table in place of its own."""
    *models, projectors = weigh.json("architectures")

    def row(name, classes, back):
        cells = (f"`{it}`" + " (P)" * (it in projectors["classes"]) for it in classes)
        return f"| {name} | {', '.join(cells)} | {'yes' if back else 'no'} |\n"

    rows = [row(f"`{it['name']}`", it["classes"], it["converts_back"]) for it in models]
    listed = {name for model in models for name in model["classes"]}
    others = [name for name in projectors["classes"] if name not in listed]
    rows.append(row("That of its text model", others, True))
    old = re.compile(re.escape(HEADING) + r"(\|.*\n)*")
    return old.sub(lambda _: HEADING + "".join(rows), PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(page(Weigh(required_path("WEIGH"))))
