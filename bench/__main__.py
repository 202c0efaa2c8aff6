"""Prints every figure of docs/performance.md, or those of the sections named."""

import argparse
import importlib
from pathlib import Path

from bench.common import machine


def sections() -> list[str]:
    """The modules here that have a `run` function."""
    files = sorted(Path(__file__).parent.glob("*.py"))
    return [file.stem for file in files if "\ndef run(" in file.read_text()]


def main() -> None:
    known = sections()
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("section", nargs="*", help=f"any of: {', '.join(known)}")
    chosen = parser.parse_args().section or known
    if unknown := set(chosen) - set(known):
        parser.error(f"no such section: {', '.join(sorted(unknown))}")
    print(machine())
    for name in chosen:
        print(f"\n## {name}\n", flush=True)
        importlib.import_module(f"bench.{name}").run()


if __name__ == "__main__":
    main()
