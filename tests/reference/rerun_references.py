"""Judges the catalog's models by the reference programs, and stores the digests that CI checks.

    . .ci/install && cargo build && export WEIGH=target/debug/weigh
    PYTHONPATH=tests python tests/reference/rerun_references.py [MODULE[:ROW] ...]

For each row it runs llama.cpp's converter and `llama-quantize`, whose files must equal ours. It
runs our file in llama.cpp against transformers, and our projector against the reference's.
`weigh verify` must pass each of the reference's files, unless llama.cpp itself refuses it.
"""

import argparse
import json
import logging
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import broken_models
import catalog
import conversions
import numpy as np
from conftest import Weigh, required_path
from tiny_models import relative_error

TOLERANCE = 0.001


def differences(ours, theirs):
    """A line for each of the first names that differ."""
    names = [name for name in sorted({*ours, *theirs}) if ours.get(name) != theirs.get(name)]
    lines = [f"{n}: ours {ours.get(n)!s:.150}, theirs {theirs.get(n)!s:.150}" for n in names[:40]]
    return lines + [f"and {len(names) - 40} more"] * (len(names) > 40)


def compare_files(row, folder, ours, out, faults):
    """The reference's files by kind."""
    theirs = {}
    if not row.no_reference:
        theirs["model"] = conversions.convert_theirs(row, folder, out / "theirs.gguf", "bf16")
    if row.senses and "projector" not in row.differs:
        path = out / "mmproj-theirs.gguf"
        theirs["projector"] = conversions.convert_theirs(row, folder, path, "f16", mmproj=True)
    # Tensors that differ on purpose could shift the choice of types for the others.
    source = theirs["model"] if "model" in theirs and not row.differs else ours["model"]
    theirs["mix"] = conversions.quantize_theirs(source, out / "theirs-mix.gguf")
    for kind, path in theirs.items():
        sides = [conversions.contents(row, side, kind) for side in (ours[kind], path)]
        if kind != "mix" or not faults:
            faults += [f"{kind}: {line}" for line in differences(*sides)]
    return theirs


def compare_outputs(weigh, row, folder, out, faults):
    """How far llama.cpp is from transformers."""
    weigh("convert", folder, out / "ours-f32.gguf", "--dtype", "f32", "--no-mmproj", *row.flags)
    model, missing = catalog.load(row, folder)
    assert not missing, f"transformers lacks {missing}"
    expected = catalog.compute(row, model)
    error = float(relative_error(conversions.run_text(row, out / "ours-f32.gguf"), expected))
    if not error < TOLERANCE:
        bound = TOLERANCE
        if not row.no_reference:
            path = conversions.convert_theirs(row, folder, out / "theirs-f32.gguf", "f32")
            bound = relative_error(conversions.run_text(row, path), expected) * 1.001
        if not (row.inexact and error <= bound):
            faults.append(f"llama.cpp is {error:.3%} off, and {bound:.3%} on the reference's file")
    return float(f"{error:.1e}")


def compare_projectors(row, ours, theirs, faults):
    for sense in row.senses:
        own = conversions.run_projector(ours["model"], ours["projector"], sense)
        if not (own.size and np.isfinite(own).all() and own.any()):
            faults.append(f"the projector gives no {sense} embeddings")
        elif "projector" in theirs:
            other = conversions.run_projector(ours["model"], theirs["projector"], sense)
            if own.shape != other.shape or not relative_error(own, other) < TOLERANCE:
                faults.append(f"the {sense} embeddings are not those of the reference's file")


def verify_files(weigh, theirs, faults):
    for kind, path in theirs.items():
        found = broken_models.faults(weigh.path, path)
        if found and (kind == "projector" or not broken_models.llama_refusal(path)):
            faults += [f"verify faults the reference's {kind}: {it['message']}" for it in found]


def judge(weigh, row, out):
    """The record to store, and what is wrong."""
    faults, folder = [], catalog.build(row, out / "model")
    ours = conversions.ours(weigh, row, folder, out)
    theirs = compare_files(row, folder, ours, out, faults)
    verify_files(weigh, theirs, faults)
    # Where there is no reference, the file that transformers has judged is pinned.
    record = {
        kind: conversions.digest_of_file(row, theirs.get(kind, ours[kind]), kind) for kind in ours
    }
    try:
        record["error"] = compare_outputs(weigh, row, folder, out, faults)
        compare_projectors(row, ours, theirs, faults)
    except Exception:
        faults.append(traceback.format_exc(-3))
    return record, faults


def rerun(weigh, module, wanted, work):
    """Whether all of the module's `wanted` rows pass."""
    rows, records, passed = catalog.rows_of(module), catalog.digests_of(module), True
    for name in wanted or rows:
        out = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=work))
        try:
            record, faults = judge(weigh, rows[name], out)
        except Exception:
            record, faults = None, [traceback.format_exc(-3)]
        print(f"{module}:{name}", f"FAILS, in {out}" if faults else f"ok, error {record['error']}")
        print("".join(f"    {fault}\n" for fault in faults), end="", flush=True)
        passed &= not faults
        records[name] = None if faults else record
    lines = [f'"{name}": {json.dumps(records[name])}' for name in rows if records.get(name)]
    if lines:
        (catalog.DIGESTS / f"{module}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", metavar="MODULE[:ROW,...]", default=catalog.modules())
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the files")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    build = required_path("LLAMA_CPP_BUILD")
    if not (build / "mtmd-probe").exists():
        subprocess.run(["cmake", "--build", build.parent, "--target", "mtmd-probe"], check=True)
    weigh = Weigh(required_path("WEIGH"))
    with tempfile.TemporaryDirectory() as work:
        choices = [choice.partition(":") for choice in arguments.rows]
        passed = [
            rerun(weigh, module, names.split(",") if names else None, arguments.keep or work)
            for module, _, names in choices
        ]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
