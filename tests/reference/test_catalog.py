"""Each model of the catalog against the stored digests of the references' files, and back."""

import functools
import itertools
import json
import os
import random
import shutil
import subprocess

import catalog
import conversions
import numpy as np
import pytest

ROWS = {
    f"{module}:{name}": (row, catalog.digests_of(module).get(name))
    for module in catalog.modules()
    for name, row in catalog.rows_of(module).items()
}


@pytest.fixture(scope="module", params=ROWS)
def case(request, weigh, tmp_path_factory):
    """The row, its record, its checkpoint and our files."""
    (row, record), out = ROWS[request.param], tmp_path_factory.mktemp("row")
    folder = catalog.build(row, out / "model")
    return row, record, folder, conversions.ours(weigh, row, folder, out)


def test_the_files_are_the_references(case):
    row, record, _, files = case
    rerun = "run tests/reference/rerun_references.py for this row"
    assert record, rerun
    ours = {kind: conversions.digest_of_file(row, path, kind) for kind, path in files.items()}
    assert ours == {kind: record[kind] for kind in record if kind != "error"}, rerun


def test_the_way_back_gives_the_model_or_is_refused(weigh, case, tmp_path):
    row, _, folder, _ = case
    middle, back = tmp_path / "model.gguf", tmp_path / "back"
    weigh("convert", folder, middle, "--dtype", "f32", "--no-mmproj", *row.flags)
    done = weigh("convert", middle, f"{back}/", code=0 if row.back else 2)
    if not row.back:
        assert b"arch.inverse" in done.stderr
        return
    named = json.loads((back / "config.json").read_text())["architectures"][0]
    rebuilt, missing = catalog.load(row, back, named)
    assert not missing
    expected = catalog.compute(row, catalog.load(row, folder)[0])
    np.testing.assert_allclose(catalog.compute(row, rebuilt), expected, atol=1e-4, rtol=1e-4)


def settings_of(config, path=()):
    for name, value in config.items():
        yield (*path, name)
        if isinstance(value, dict):
            yield from settings_of(value, (*path, name))


def test_no_value_of_a_setting_crashes_it(weigh, case, request, tmp_path):
    """A seeded sample. `MUTATIONS=1000000` tries them all."""
    row, _, folder, _ = case
    copy = shutil.copytree(folder, tmp_path / "model")
    text = (folder / "config.json").read_text()
    values = [0, 1, 3, -0.5, 2**32 - 1, "x", None, [], [0], [2**31] * 3]
    changes = list(itertools.product(settings_of(json.loads(text)), values))
    count = min(len(changes), int(os.environ.get("MUTATIONS", "6")))
    for path, value in random.Random(request.node.name).sample(changes, count):
        config = json.loads(text)
        functools.reduce(dict.get, path[:-1], config)[path[-1]] = value
        (copy / "config.json").write_text(json.dumps(config))
        command = [weigh.path, "convert", copy, tmp_path / "m.gguf", "--dry-run", *row.flags]
        done = subprocess.run(command, capture_output=True, timeout=60, check=False)
        assert done.returncode in (0, 2) and b"panicked" not in done.stderr, (path, value, done)
