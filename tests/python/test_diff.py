"""`diff` has the command's pattern, tolerance and page."""

import math

import numpy as np
import pytest

import weighbridge as wb


def test_the_summary_follows_the_pattern_and_the_tolerance(tmp_path):
    ones = np.ones(4, np.float32)
    before = {"l.0.w": ones, "l.1.w": ones.copy()}
    after = {"l.0.w": ones * 1.25, "l.1.w": ones * np.nan}
    found = wb.diff(before, after, tolerance=0.5, html=tmp_path / "page.html", sync=False)
    assert [layer["relative_error"] for layer in found.layers] == [0.25, math.inf]
    assert (found.relative_error, found.within_tolerance, len(found.changed)) == (math.inf, 1, 1)
    assert "25.00%" in (tmp_path / "page.html").read_text()
    assert wb.diff(before, after, "l.0", tolerance=0.5).same
    with pytest.raises(wb.Error, match="pass force"):
        wb.diff(before, after, html=tmp_path / "page.html")
