"""Fixtures for the tests that hold `weigh` against the reference programs.

`.ci/run` installs those programs and sets the variables. Anything missing fails; nothing skips.
"""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def required_path(variable):
    assert variable in os.environ, f"set {variable}, or run .ci/run"
    path = Path(os.environ[variable]).resolve()
    assert path.exists(), f"{variable} names {path}, which does not exist"
    return path


class Weigh:
    """Runs the command under test and checks its exit code."""

    def __init__(self, path):
        self.path = path

    def __call__(self, *arguments, code=0, env=None, **options):
        done = subprocess.run(
            [self.path, *map(str, arguments)],
            capture_output=True,
            env=os.environ | (env or {}),
            check=False,
            **options,
        )
        assert done.returncode == code, done.stderr.decode(errors="replace")
        return done

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)


@pytest.fixture(scope="session", autouse=True)
def hear_ctrl_c():
    """A shell starts its background jobs with the signal ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def weigh():
    return Weigh(required_path("WEIGH"))


@pytest.fixture(scope="session")
def fixtures():
    return required_path("WEIGHBRIDGE_FIXTURES")


@pytest.fixture(scope="session")
def smollm2():
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "model.safetensors", "README.md"]
    return Path(snapshot_download(SMOLLM2, allow_patterns=wanted, ignore_patterns=["*/*"]))
