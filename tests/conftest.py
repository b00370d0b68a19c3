"""Keeps the tests out of the user's kernel cache."""

import os
import tempfile

import pytest


def pytest_configure(config):
    # Parallel workers inherit the controller's environment, so all share one cache and compile each kernel once.
    if hasattr(config, "workerinput"):
        return
    folder = tempfile.TemporaryDirectory(prefix="gearline-tests-")
    patch = pytest.MonkeyPatch()
    patch.setitem(os.environ, "GEARLINE_CACHE_DIR", folder.name)
    config.add_cleanup(folder.cleanup)
    config.add_cleanup(patch.undo)
