"""Two real MPI ranks, which talk through this machine's memory and loopback."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest


def launch(scene, folder):
    mpiexec = shutil.which("mpiexec", path=sysconfig.get_path("scripts"))
    assert mpiexec, 'the extra "dev" brings mpiexec'
    local = ["-launcher", "fork", "-hosts", "127.0.0.1", "-iface", "lo", "-localhost", "127.0.0.1"]
    command = [mpiexec, *local, "-n", "2", sys.executable, "-m", "tests.train.ranks", scene, folder]
    environment = os.environ | {
        "MPIEXEC_TIMEOUT": "120",
        "FI_PROVIDER": "tcp",
        "FI_TCP_IFACE": "lo",
        "UCX_TLS": "sm,self",
    }
    return subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("scene", ["work", "finalise"])
def test_two_ranks_match_one_process_and_stop_together(scene, tmp_path):
    result = launch(scene, tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert sorted(path.name for path in tmp_path.glob("done *")) == ["done 0", "done 1"]


@pytest.mark.parametrize(("scene", "done"), [("stall", ["done 0"]), ("die", [])])
def test_a_rank_that_stalls_or_dies_ends_the_job(scene, done, tmp_path):
    result = launch(scene, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == done, result.stderr
    assert "Traceback" not in result.stderr
    assert result.returncode
    assert "timed out" not in (result.stdout + result.stderr).lower()  # as mpiexec's own limit would say
