"""Keeps the tests out of the user's kernel cache, skips those of another system, and chooses the `quick` sample."""

import os
import sys
import tempfile
from unittest import mock

import numpy as np
import pytest

from tests.cpu import amx
from tests.cpu.kernels.comparing import RNG

# Files that have no cheap test, and whose part of the source the sample reaches through other files.
NOT_SAMPLED = {"train/test_digits.py", "train/test_ranks.py"}

HERE, ELSEWHERE = ("windows", "linux") if sys.platform == "win32" else ("linux", "windows")
collect_ignore = [f"system/{ELSEWHERE}"]
if HERE == "windows":
    collect_ignore += ["export", "train/test_ranks.py"]  # C programs, and MPI


def pytest_configure(config):
    config.addinivalue_line("markers", "quick: in the sample of every part, which is the first test of each file")
    for system in "linux", "windows":
        config.addinivalue_line("markers", f"{system}: of what only {system.title()} has, and skipped elsewhere")
    # Parallel workers inherit the controller's environment, so all share one cache and compile each kernel once.
    if hasattr(config, "workerinput"):
        return
    folder = tempfile.TemporaryDirectory(prefix="gearline-tests-")
    patch = pytest.MonkeyPatch()
    patch.setitem(os.environ, "GEARLINE_CACHE_DIR", folder.name)
    config.add_cleanup(folder.cleanup)
    config.add_cleanup(patch.undo)


@pytest.fixture(autouse=True, scope="session")
def amx_on_any_processor():
    with mock.patch("gearline.cpu.kernels.microkernel.TileRegisters", amx.registers):
        yield


@pytest.fixture(autouse=True)
def same_numbers_in_any_order():
    RNG.bit_generator.state = np.random.PCG64(0).state


@pytest.hookimpl(tryfirst=True)  # before -m reads the marks
def pytest_collection_modifyitems(config, items):
    """A rule rather than a list, so that a new file is sampled without anyone remembering to."""
    seen = {config.rootpath / "tests" / name for name in NOT_SAMPLED}
    for item in items:
        if item.get_closest_marker(ELSEWHERE):
            item.add_marker(pytest.mark.skip(f"needs {ELSEWHERE.title()}"))
        elif item.path not in seen:
            seen.add(item.path)
            item.add_marker("quick")
