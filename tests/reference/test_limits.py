"""A small file that claims huge counts or sizes is refused under a cap on memory."""

import subprocess

import pytest

from bench.claims import CAPPED, claims


@pytest.mark.parametrize("claim", list(claims()), ids=lambda claim: f"{claim.kind}: {claim.what}")
def test_a_huge_claim_is_refused(weigh, tmp_path, claim):
    assert sum(map(len, claim.files.values())) < 16_000
    command = [*CAPPED, weigh.path, *claim.written(tmp_path)]
    before = set(tmp_path.iterdir())
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, f"[{claim.rule}]" in done.stderr) == (2, True), done.stderr
    assert set(tmp_path.iterdir()) == before


def test_the_cap_holds():
    grab = ["python", "-c", "bytearray(200_000_000)"]
    assert b"MemoryError" in subprocess.run([*CAPPED, *grab], capture_output=True).stderr
