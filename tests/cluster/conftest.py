"""These tests open ports, so they run only where loopback is the one route: see .ci/python."""

from pathlib import Path

import pytest


@pytest.fixture(scope="session", autouse=True)
def only_loopback():
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    assert all(route.startswith("lo\t") for route in routes), "run these in a network namespace"
