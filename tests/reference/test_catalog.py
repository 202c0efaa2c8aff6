"""Each model of the catalog against the stored digests of the references' files, and back."""

import json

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
