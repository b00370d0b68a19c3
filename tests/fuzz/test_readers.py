import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.linux
@pytest.mark.parametrize(("kind", "cases"), [("files", 1000), ("flags", 800), ("aipp", 400)])
def test_bad_input_gets_a_typed_error_within_bounds_of_time_and_memory(kind, cases):
    command = [sys.executable, "-m", "tests.fuzz.readers", kind, "0", str(cases)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert cases / 4 < int(done.stdout.split()[0]) < cases  # some get through, so the later checks are reached too
